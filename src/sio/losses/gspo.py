"""Group Sequence Policy Optimization, as Section 3.3 uses it."""

import torch
from torch import Tensor

from sio.losses.precision import precise


def gspo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    mask: Tensor,
    advantages: Tensor,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> Tensor:
    """The negated clipped surrogate, averaged over responses. [G, T] three times, [G] -> scalar."""
    mask = mask.bool()
    change = (precise(log_probs) - precise(old_log_probs.detach())).where(mask, 0).sum(-1)
    ratio = sequence_ratio(change, mask.sum(-1).clamp_min(1))
    return -clipped_surrogate(ratio, advantages, clip_low, clip_high).mean()


def sequence_ratio(log_prob_change: Tensor, lengths: Tensor) -> Tensor:
    """s = (pi(y|x) / pi_old(y|x)) ** (1 / |y|)."""
    return (log_prob_change / lengths).exp()


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """min(s A, clip(s, 1 - low, 1 + high) A), for each response."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def group_advantages(rewards: Tensor, shares: Tensor) -> Tensor:
    """A = R - mean R, where each response counts by its share of the group. Not divided by a deviation."""
    # Measured from one reward, equal rewards give exactly zero, whose sign the DI weights depend on.
    relative = rewards - rewards[:1]
    return relative - (shares * relative).sum()
