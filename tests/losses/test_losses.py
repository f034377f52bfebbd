"""The losses, against their definitions."""

import doctest
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

from sio.losses import distributional_inconsistency, divergences, generalized_jsd, gspo, gspo_loss
from sio.losses.divergences import reward_aligned_weights
from sio.losses.gspo import group_advantages
from sio.losses.penalties import value_l2

from oracle import kl


def draw(*shape, seed=0, spread=1.0):
    generator = torch.Generator().manual_seed(seed)
    return (spread * torch.randn(shape, generator=generator, dtype=torch.float64)).log_softmax(-1)


def test_jsd_of_two_is_scipys():
    log_probs = draw(2, 9)
    assert generalized_jsd(log_probs).item() == pytest.approx(jensenshannon(*log_probs.exp().numpy()) ** 2)


@given(st.integers(2, 6), st.integers(0, 1000), st.sampled_from([1e-6, 1.0, 200.0]))
def test_jsd_lies_between_zero_and_log_n(count, seed, spread):
    jsd = generalized_jsd(draw(count, 3, 11, seed=seed, spread=spread).float())
    assert jsd.shape == (3,)
    assert (jsd >= 0).all() and (jsd <= math.log(count) + 1e-6).all()


def test_weighted_jsd_is_definition_1():
    log_probs, weights = draw(3, 4, 7), torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
    mixture = torch.einsum("n,ntv->tv", weights, log_probs.exp())
    torch.testing.assert_close(generalized_jsd(log_probs, weights), weights @ kl(log_probs.exp(), mixture))


def test_di_runs_from_the_policy_to_the_frozen_reference_mixture():
    log_probs, reference = draw(2, 7).requires_grad_(), draw(2, 7, seed=1).requires_grad_()
    di = distributional_inconsistency(log_probs, reference)
    torch.testing.assert_close(di, kl(log_probs.exp(), reference.exp().mean(0)).mean())
    di.backward()
    assert reference.grad is None


def test_si_sends_the_true_gradient_to_every_side():
    assert torch.autograd.gradcheck(
        lambda z: generalized_jsd(z.log_softmax(-1)), draw(3, 2, 5).requires_grad_()
    )


def test_impossible_tokens_and_zero_weights_stay_finite():
    logits = torch.tensor([[0.0, -math.inf, -math.inf], [-math.inf, 0.0, -math.inf]], requires_grad=True)
    jsd = generalized_jsd(logits)
    jsd.backward()
    assert jsd.item() == pytest.approx(math.log(2))
    assert logits.grad.isfinite().all()
    assert generalized_jsd(logits, torch.tensor([1.0, 0.0])).item() == 0


def test_close_half_precision_distributions_keep_their_small_divergence():
    first = draw(4000).float()
    log_probs = torch.stack([first, first + 0.02 * draw(4000, seed=1).float()]).log_softmax(-1).bfloat16()
    jsd = generalized_jsd(log_probs)
    assert jsd.dtype == torch.float32
    assert jsd.item() == pytest.approx(generalized_jsd(log_probs.double().log_softmax(-1)).item(), rel=0.01)


def test_the_ratio_is_length_normalised():
    old = torch.full((1, 1000), -1.0, dtype=torch.float64)
    loss = gspo_loss(old + 1e-4, old, torch.ones(1, 1000), torch.ones(1))
    assert loss.item() == pytest.approx(-math.exp(1e-4), abs=1e-12)


@pytest.mark.parametrize(
    ("change", "advantage", "expected", "moves"),
    [
        (0.1, 1, -1.0004, False),
        (0.1, -1, math.exp(0.1), True),
        (-0.1, 1, -math.exp(-0.1), True),
        (-0.1, -1, 0.9997, False),
    ],
)
def test_the_clip_acts_on_one_side_and_padding_is_ignored(change, advantage, expected, moves):
    log_probs = torch.tensor([[change, change, math.nan]], dtype=torch.float64, requires_grad=True)
    loss = gspo_loss(log_probs, torch.zeros(1, 3), torch.tensor([[1, 1, 0]]), torch.tensor([advantage]))
    loss.backward()
    assert loss.item() == pytest.approx(expected)
    assert (log_probs.grad[0] != 0).tolist() == [moves, moves, False]


def test_advantages_are_centred_and_not_scaled():
    assert group_advantages(torch.tensor([4.0, 0, 0, 0]), torch.full((4,), 0.25)).tolist() == [3, -1, -1, -1]
    assert group_advantages(torch.full((7,), 1.2), torch.full((7,), 1 / 7)).tolist() == [0] * 7


def test_reward_aligned_weights_follow_the_advantages_sign():
    weights = reward_aligned_weights(
        torch.tensor([[0.75] * 3, [0.25] * 3]).log(), torch.tensor([5.0, -0.1, 0])
    )
    torch.testing.assert_close(weights[0], torch.tensor([0.75, 0.25, 0.5]))


def test_l2_equals_the_norm_of_the_whole_value_logits():
    up, activations = draw(50, 4), draw(6, 4, seed=1)
    torch.testing.assert_close(value_l2(activations, up.T @ up), (activations @ up.T).square().sum(-1))


@pytest.mark.parametrize("module", [divergences, gspo])
def test_the_examples_in_the_docstrings_are_right(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed
