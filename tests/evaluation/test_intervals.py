import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks.coverage import simulate, worlds
from sio.evaluation import intervals
from sio.evaluation.intervals import estimate_difference, estimate_mean, standard_error

HARDEST = [
    "5 questions, yes or no, rate 0.5",
    "20 questions, 4 variants, rate 0.05",
    "200 questions, yes or no, rate 0.005",
    "5 clusters of 8, tight, rate 0.3",
    "20 clusters of 1 to 20, tight, rate 0.02",
    "5 divergences, gamma of shape 0.2",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", HARDEST)
def test_intervals_hold_the_truth_and_equal_models_are_seldom_called_different(name):
    outcome = simulate(next(world for world in worlds() if world.name == name), trials=100)
    assert min(outcome.covered, outcome.difference_covered) >= 0.93 and outcome.called_different <= 0.06


@pytest.mark.parametrize(("right", "n"), [(5, 5), (0, 20), (3, 40), (120, 200)])
def test_yes_or_no_values_get_the_exact_interval_by_either_route(right, n):
    values, exact = np.arange(n) < right, binomtest(right, n).proportion_ci()
    found = estimate_mean([*values, *[None] * 195])
    assert (found.low, found.high, found.n) == pytest.approx((exact.low, exact.high, n))
    assert intervals._bootstrap(values * 1.0, np.ones(n), 0, 1, 0.025) == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize(("up", "down"), [(0, 0), (4, 0), (5, 0), (6, 0), (7, 1), (9, 1), (14, 6), (30, 12)])
def test_a_difference_leaves_out_zero_when_the_exact_sign_test_does(up, down):
    found = estimate_difference([1] * up + [-1] * down + [0] * (200 - up - down))
    assert (found.low > 0) == (up > 0 and binomtest(up, up + down).pvalue < 0.05)
    assert found.high - found.low > 0.03


def test_copies_of_a_question_in_one_cluster_are_no_more_evidence():
    values = np.random.default_rng(0).random(30)
    once, copied = estimate_mean(values), estimate_mean(values.repeat(10), np.arange(30).repeat(10).tolist())
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high), abs=0.005)
    assert standard_error(values.repeat(10), np.arange(30).repeat(10).tolist()) == pytest.approx(
        values.std() / 30**0.5
    )


def test_weighting_like_values_together_matches_a_weight_for_each():
    rng = np.random.default_rng(0)
    values = rng.beta(0.3, 3, 1500)
    weights = rng.dirichlet(np.ones(1501), 4000)
    plain = [np.quantile(weights @ [*values, end], q) for end, q in ((0, 0.025), (1, 0.975))]
    found = estimate_mean(values)
    assert (found.low, found.high) == pytest.approx(plain, abs=0.03 * (found.high - found.low))
