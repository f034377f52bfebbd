"""Group Sequence Policy Optimization (GSPO), as Section 3.3 of the paper uses it.

GSPO is PPO's clipped objective with one importance ratio for each whole response, and not one for each token.
"""

import torch
from torch import Tensor

from sio.losses.precision import upcast


def gspo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    mask: Tensor,
    advantages: Tensor,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> Tensor:
    """Computes the GSPO loss: the negated clipped surrogate, averaged over a group's responses.

    Args:
        log_probs: [G, T], the log-probability of each response token under the policy that is trained.
        old_log_probs: [G, T], the same under the policy that sampled the responses. They receive no gradient.
        mask: [G, T], true or 1 for a response's tokens, and false or 0 for padding.
        advantages: [G], each response's reward less the group's mean.
        clip_low: How far a response's ratio may fall below 1 before it is clipped.
        clip_high: How far it may rise above 1.

    Returns:
        The loss, as a scalar.

    Example:
        >>> log_probs = torch.full((2, 2), -1.0, requires_grad=True)
        >>> mask = torch.tensor([[1, 1], [1, 0]])
        >>> gspo_loss(log_probs, log_probs.detach(), mask, advantages=torch.tensor([1.0, -1.0])).backward()
        >>> log_probs.grad  # a step makes the first response more likely, and the second less
        tensor([[-0.2500, -0.2500],
                [ 0.5000,  0.0000]])
    """
    mask = mask.bool()
    change = (upcast(log_probs) - upcast(old_log_probs.detach())).where(mask, 0).sum(-1)
    ratio = sequence_ratio(change, mask.sum(-1).clamp_min(1))
    return -clipped_surrogate(ratio, advantages, clip_low, clip_high).mean()


def sequence_ratio(log_prob_change: Tensor, lengths: Tensor) -> Tensor:
    """Returns each response's importance ratio, s = (pi(y|x) / pi_old(y|x)) ** (1 / |y|)."""
    return (log_prob_change / lengths).exp()


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Returns min(s A, clip(s, 1 - low, 1 + high) A) for each response."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def group_advantages(rewards: Tensor, shares: Tensor) -> Tensor:
    """Returns each reward less the group's mean, in which each response counts by its share. All are [G].

    Unlike GRPO's advantages, these are not divided by a standard deviation.
    """
    # Measured from one reward, equal rewards give exactly zero, whose sign the DI weights depend on.
    relative = rewards - rewards[:1]
    return relative - (shares * relative).sum()
