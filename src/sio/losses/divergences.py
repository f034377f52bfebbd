"""The consistency losses of Section 3.3, in nats. Variants lie along the first dimension."""

import torch
from torch import Tensor

from sio.losses.precision import precise_log_probs

# exp() of this is zero in every dtype. It stands in for -inf, whose differences and gradients are NaN.
_LOG_ZERO = -1e30


def generalized_jsd(log_probs: Tensor, weights: Tensor | None = None) -> Tensor:
    """Definition 1: sum_j w_j KL(P_j || M), with M = sum_j w_j P_j. With uniform weights, the SI loss.

    [N, ..., V], [N] or [N, ...] -> [...]. The weights sum to one. All N sides receive gradient.
    """
    log_probs = _finite(log_probs)
    weights = _broadcastable(weights, log_probs)
    return _mean_kl(log_probs, _log_mixture(log_probs, weights), weights)


def distributional_inconsistency(
    log_probs: Tensor, ref_log_probs: Tensor, weights: Tensor | None = None
) -> Tensor:
    """The DI loss: sum_j w_j KL(P_j || M_ref), with M_ref = sum_j w_j P_ref,j.

    [N, ..., V] twice, [N] or [N, ...] -> [...]. The weights sum to one. The reference is frozen.
    """
    log_probs = _finite(log_probs)
    weights = _broadcastable(weights, log_probs)
    return _mean_kl(log_probs, _log_mixture(_finite(ref_log_probs.detach()), weights), weights)


def reward_aligned_weights(mean_log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Appendix E.1: lean on the variants that favour a good response, or disfavour a bad one.

    [N, G] mean token log-probs of each response under each variant, [G] -> [N, G].
    """
    return (advantages.sign() * mean_log_probs).softmax(0)


def _log_mixture(log_probs: Tensor, weights: Tensor) -> Tensor:
    log_weights = weights.clamp_min(torch.finfo(weights.dtype).tiny).log().where(weights > 0, _LOG_ZERO)
    return (log_probs + log_weights[..., None]).logsumexp(0)


def _mean_kl(log_probs: Tensor, log_mixture: Tensor, weights: Tensor) -> Tensor:
    divergence = (weights * (log_probs.exp() * (log_probs - log_mixture)).sum(-1)).sum(0)
    # Rounding can leave -1e-8. Lift the value only: a clamp would also drop the gradient.
    return divergence - divergence.detach().clamp_max(0)


def _finite(log_probs: Tensor) -> Tensor:
    return precise_log_probs(log_probs).clamp_min(_LOG_ZERO)


def _broadcastable(weights: Tensor | None, log_probs: Tensor) -> Tensor:
    count = len(log_probs)
    if weights is None:
        weights = log_probs.new_full((count,), 1 / count)
    weights = torch.as_tensor(weights, dtype=log_probs.dtype, device=log_probs.device)
    if len(weights) != count:
        raise ValueError(f"Got {len(weights)} weights for {count} distributions.")
    return weights.reshape(*weights.shape, *[1] * (log_probs.ndim - 1 - weights.ndim))
