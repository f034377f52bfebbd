"""The consistency losses of Section 3.3, in nats. Variants lie along the first dimension."""

import torch
from torch import Tensor

from sio.losses.precision import precise_log_probs

# exp() of this is zero in every dtype. It stands in for -inf, whose differences and gradients are NaN.
_LOG_ZERO = -1e30


def generalized_jsd(log_probs: Tensor, weights: Tensor | None = None) -> Tensor:
    """Computes the Jensen-Shannon divergence between N distributions (Definition 1 of the paper).

    This is sum_j w_j KL(P_j || M), where M = sum_j w_j P_j. With uniform weights it is the
    Self-Inconsistency (SI) loss. All N distributions receive a gradient.

    Args:
        log_probs: [N, ..., V], each variant's log-probabilities over the vocabulary.
        weights: [N] or [N, ...], summing to one over the variants. They are uniform by default.

    Returns:
        The divergence at each position, [...], in nats and in at least float32. It lies in [0, log N].

    Example:
        >>> probs = torch.tensor([[0.9, 0.1], [0.1, 0.9]])  # two orders that disagree
        >>> generalized_jsd(probs.log())
        tensor(0.3681)
    """
    log_probs = _finite(log_probs)
    weights = _broadcastable(weights, log_probs)
    return _mean_kl(log_probs, _log_mixture(log_probs, weights), weights)


def distributional_inconsistency(
    log_probs: Tensor, ref_log_probs: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Computes the Distributional Inconsistency (DI) loss: how far the variants lie from the reference.

    This is sum_j w_j KL(P_j || M_ref), where M_ref = sum_j w_j P_ref,j is the reference model's mixture over
    the same variants.

    Args:
        log_probs: [N, ..., V], each variant's log-probabilities under the model that is trained.
        ref_log_probs: [N, ..., V], the same under the reference model. They receive no gradient.
        weights: [N] or [N, ...], summing to one over the variants. They are uniform by default.

    Returns:
        The loss at each position, [...], in nats and in at least float32.

    Example:
        >>> reference = torch.tensor([[0.9, 0.1], [0.1, 0.9]])  # its mixture is [0.5, 0.5]
        >>> probs = torch.tensor([[0.8, 0.2], [0.8, 0.2]])  # consistent, but away from that mixture
        >>> distributional_inconsistency(probs.log(), reference.log())
        tensor(0.1927)
    """
    log_probs = _finite(log_probs)
    weights = _broadcastable(weights, log_probs)
    return _mean_kl(log_probs, _log_mixture(_finite(ref_log_probs.detach()), weights), weights)


def reward_aligned_weights(mean_log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Weights the variants that favour a good response, or disfavour a bad one, more highly (Appendix E.1).

    `mean_log_probs` is [N, G]: each response's mean token log-prob under each variant. `advantages` is [G].
    The result is [N, G], and sums to one over the variants.
    """
    return (advantages.sign() * mean_log_probs).softmax(0)


def _log_mixture(log_probs: Tensor, weights: Tensor) -> Tensor:
    """Returns log sum_j w_j P_j, [..., V]. The clamp keeps a zero weight's gradient finite."""
    log_weights = weights.clamp_min(torch.finfo(weights.dtype).tiny).log().where(weights > 0, _LOG_ZERO)
    return (log_probs + log_weights[..., None]).logsumexp(0)


def _mean_kl(log_probs: Tensor, log_mixture: Tensor, weights: Tensor) -> Tensor:
    kl_by_variant = (log_probs.exp() * (log_probs - log_mixture)).sum(-1)
    divergence = (weights * kl_by_variant).sum(0)
    # Rounding can leave -1e-8. Only the value is raised to zero, since a clamp would also drop the gradient.
    return divergence - divergence.detach().clamp_max(0)


def _finite(log_probs: Tensor) -> Tensor:
    return precise_log_probs(log_probs).clamp_min(_LOG_ZERO)


def _broadcastable(weights: Tensor | None, log_probs: Tensor) -> Tensor:
    """Returns the weights, uniform if none are given, in a shape that broadcasts against [N, ...]."""
    count = len(log_probs)
    if weights is None:
        weights = log_probs.new_full((count,), 1 / count)
    weights = torch.as_tensor(weights, dtype=log_probs.dtype, device=log_probs.device)
    if len(weights) != count:
        raise ValueError(f"Got {len(weights)} weights for {count} distributions.")
    missing_dimensions = log_probs.ndim - 1 - weights.ndim
    return weights.reshape(weights.shape + (1,) * missing_dimensions)
