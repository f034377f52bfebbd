"""The losses over the vocabulary, with their gradients written out by hand.

Autograd on `divergences.py` gives the same numbers, in three times as many passes over the logits.
Logits are [N, T, V]. Each function returns its gradient with respect to them.
"""

import torch
from torch import Tensor


def jsd_and_gradient(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each variant's KL(P_j || M), whose mean is the JSD, and the gradient of their sum.

    M may be held fixed: what flows through it sums to zero.
    """
    log_probs = logits.log_softmax(-1)
    probs = log_probs.exp()
    return _kl_and_gradient(log_probs, probs, probs.mean(0))


def di_and_gradient(logits: Tensor, reference_logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each variant's KL(P_j || M_ref), and the gradient of their sum. The weights, [N, T], mix M_ref."""
    log_probs = logits.log_softmax(-1)
    mixture = reference_logits.softmax(-1).mul_(weights[..., None]).sum(0)
    return _kl_and_gradient(log_probs, log_probs.exp(), mixture)


def add_log_prob_gradient(
    gradient: Tensor, logits: Tensor, ids: Tensor, temperatures: Tensor, slopes: Tensor
) -> None:
    """Adds the gradient of sum(slopes * log softmax(logits / temperatures)[ids]). [T], [T], [N, T]."""
    slopes = (slopes / temperatures)[..., None]
    gradient.addcmul_((logits / temperatures[:, None]).softmax(-1), slopes, value=-1)
    gradient.scatter_add_(-1, ids.expand(len(logits), -1)[..., None], slopes)


def _kl_and_gradient(log_probs: Tensor, probs: Tensor, mixture: Tensor) -> tuple[Tensor, Tensor]:
    """d KL(P || M) / dz = P (log P - log M - KL). Overwrites `log_probs` and `mixture`."""
    terms = log_probs.sub_(mixture.clamp_min_(torch.finfo(mixture.dtype).tiny).log_()).mul_(probs)
    kl = terms.sum(-1)
    return kl, terms.addcmul_(probs, kl[..., None], value=-1)
