import math
import random
from itertools import permutations

import pytest

from sio.evaluation.metrics import METRICS, estimate_all
from sio.evaluation.orders import study_orders
from sio.evaluation.sampling_noise import sampling_controls
from sio.evaluation.warnings import collapsed, warnings_for
from sio.inference.voting import voted_answer
from sio.reports.paper import cases_table
from sio.storage.records import Record, VariantRecord


def record(target, *answers):
    return Record(
        question="q", target=target, variants=[VariantRecord(prompt="", answers=list(a)) for a in answers]
    )


def values(records):
    return {name: found.value for name, found in estimate_all(records).items()}


def test_the_papers_table_2():
    before, after = values([record("2", [None, None], "24")]), values([record("2", "22", "22")])
    assert (before["jaccard_distance"], before["accuracy_difference"], before["accuracy"]) == (1, 1, 0.5)
    assert (after["jaccard_distance"], after["accuracy_difference"], after["accuracy"]) == (0, 0, 1)


def test_falling_silent_is_not_the_best_case_nor_speaking_up_the_worst():
    silent, apart, near = record("1", [None], [None]), record("1", "2", "3"), record("1", "12", "1")
    table = cases_table([(apart, silent), (apart, near), (silent, apart), (near, apart)])
    assert [row[1:] for row in table if row[0] == "Jaccard distance"] == [["1.00", "0.50"], ["0.50", "1.00"]]


def test_each_metric_by_hand():
    records = [
        record("a", "ab", "ba", "bb"),
        record("a", "aa", "aa", ["a", None]),
        record("a", *[[None, None]] * 3),
    ]
    found = values(records)
    assert found.pop("self_inconsistency") is None
    assert {name: value for name, value in found.items() if value is not None} == pytest.approx(
        {
            "accuracy": (2 / 3 + 1 + 0) / 3,
            "pass_at_1": (2 + 5 + 0) / 18,
            "worst_variant_accuracy": 1 / 3,
            "best_variant_accuracy": 2 / 3,
            "decisive_flip_rate": 1 / 2,
            "vote_accuracy": 1 / 3,
            "disagreement": (6 / 12 + 4 / 12) / 2,
            "flip_rate": 1 / 2,
            "accuracy_difference": (2 / 3) / 2,
            "jaccard_distance": (1 / 3) / 2,
            "top_answer_share": 5 / 9,
        }
    )


def test_questions_without_targets_get_the_metrics_that_need_none():
    found = values([record(None, "a", "b"), record(None, [None], [None])])
    assert (found["accuracy"], found["worst_variant_accuracy"], found["flip_rate"]) == (None, None, 1)
    assert values([record(None, "a", "b"), record("a", "a", "a")])["accuracy"] == 1


def flips(rng, rate, count):
    return [record("a", "a", "b" if rng.random() < rate else "a") for _ in range(count)]


@pytest.mark.parametrize(("rate", "count"), [(0.3, 60), (0.03, 40)])
def test_intervals_cover_at_their_stated_rate(rate, count):
    rng = random.Random(0)
    intervals = [METRICS["flip_rate"].estimate(flips(rng, rate, count)) for _ in range(200)]
    assert sum(found.low <= rate <= found.high for found in intervals) / 200 >= 0.92


def test_verdicts_are_paired_and_rarely_given_for_noise():
    rng = random.Random(0)
    verdicts = [
        METRICS["flip_rate"].change(flips(rng, 0.3, 60), flips(rng, 0.3, 60)).verdict for _ in range(100)
    ]
    assert verdicts.count("cannot tell") >= 92
    before = flips(rng, 0.5, 60)
    mended = sorted(range(60), key=lambda index: not before[index].flipped)[:6]
    after = [record("a", "a", "a") if index in mended else old for index, old in enumerate(before)]
    found = METRICS["flip_rate"].change(before, after)
    assert found.verdict == "better" and found.after.high > found.before.low
    assert METRICS["worst_variant_accuracy"].change(after, before).verdict == "worse"
    assert METRICS["accuracy"].change(flips(rng, 0, 60), before).verdict == "worse"


def sampled(rng, weights_by_variant, questions=40):
    def draw(weights):
        return rng.choices("abc", weights, k=4)

    return [
        record("a", *map(draw, weights_by_variant)).model_copy(
            update={"repeats": [draw(weights_by_variant[0])]}
        )
        for _ in range(questions)
    ]


@pytest.mark.slow
def test_an_invariant_sampler_has_flips_and_is_rarely_called_sensitive():
    rng = random.Random(0)
    controls = [sampling_controls(sampled(rng, [[3, 2, 1]] * 2)) for _ in range(200)]
    true_rate = METRICS["flip_rate"].estimate(sampled(rng, [[3, 2, 1]] * 2, 4000)).value
    assert sum(own["flip_rate"].value for own in controls) / 200 == pytest.approx(true_rate, abs=0.03)
    assert true_rate > 0.3
    for name in controls[0]:
        assert sum(own[name].exceeded for own in controls) <= 10
    assert all(c.exceeded for c in sampling_controls(sampled(rng, [[8, 1, 1], [1, 8, 1]])).values())


def test_a_model_that_order_alone_decides_has_no_sampling_noise():
    controls = sampling_controls(sampled(random.Random(0), [[1, 0, 0], [0, 1, 0]]))
    assert [(control.value, control.excess.value) for control in controls.values()] == [(0, 1)] * 4


def ordered(target, answers):
    found = record(target, *answers)
    for variant, order in zip(found.variants, [[0, 1, 2], [2, 1, 0], [0, 2, 1]], strict=True):
        variant.order, variant.demonstration_labels = order, ["abc"[index] for index in order]
    return found


def test_orders_are_chosen_on_some_questions_and_scored_on_others():
    # The second order wins where orders are chosen, and loses where they are scored.
    orders = study_orders([ordered("a", "bab"), ordered("a", "aba")] * 8, fixed=True)
    found = {
        name: (own.order, own.accuracy.value, own.gain.value, own.prompts)
        for name, own in orders.scored.items()
    }
    assert found == {
        "yours": ([0, 1, 2], 1, 0, 1),
        "best": ([2, 1, 0], 0, -1, 1),
        "worst": ([0, 1, 2], 1, 0, 1),
        "vote": ([], 1, 0, 3),
    }
    assert (orders.questions, orders.spread) == (8, (0, 1))


def test_a_model_that_copies_the_last_label_shows_that_positions_effect():
    every = [
        VariantRecord(prompt="", demonstration_labels=list(own), answers=[own[-1]])
        for own in permutations("abc")
    ]
    orders = study_orders([Record(question="q", target=None, variants=every)] * 8, fixed=True)
    assert [pull.value for pull in orders.pull] == pytest.approx([-1 / 3, -1 / 3, 2 / 3])
    assert not orders.scored


def test_a_tied_vote_goes_to_the_likelier_label():
    tied = record("b", "a", "b")
    assert voted_answer(tied) == "a"
    tied.variants[0].probabilities, tied.variants[1].probabilities = (
        {"a": 0.6, "b": 0.4},
        {"a": 0.1, "b": 0.9},
    )
    assert voted_answer(tied) == "b"


def test_collapse_is_one_answer_past_what_the_targets_call_for():
    balanced = [record("ab"[n % 2], "a", "a") for n in range(40)]
    assert collapsed(balanced) and collapsed([record(None, "a", "a")] * 40)
    assert warnings_for(balanced, estimate_all(balanced))[0].startswith("Collapse")
    assert not collapsed([record(t, t, t) for t in "a" * 38 + "bb"])


def test_targets_that_are_all_one_value_are_called_out():
    records = [record("a", "a", "b")] * 5
    assert any("Every target is 'a'" in warning for warning in warnings_for(records, estimate_all(records)))


def test_a_divergences_interval_ends_at_its_maximum():
    records = [record("a", "a", "b").model_copy(update={"self_inconsistency": value}) for value in (0.1, 0.5)]
    assert METRICS["self_inconsistency"].estimate(records).high == pytest.approx(math.log(2))
