"""The losses over the vocabulary, with their gradients written out by hand.

Autograd on `divergences.py` gives the same numbers, in three times as many passes over the logits.
Logits are [N, T, V], and each gradient is with respect to them and has their shape.
"""

import torch
from torch import Tensor


def jsd_and_gradient(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each variant's KL(P_j || M), [N, T], and the gradient of their sum.

    Their mean over variants is the Jensen-Shannon divergence. The mixture M can be treated as a constant,
    since the gradient that flows through it sums to zero.
    """
    log_probs = logits.log_softmax(-1)
    probs = log_probs.exp()
    return _kl_and_gradient(log_probs, probs, probs.mean(0))


def di_and_gradient(logits: Tensor, reference_logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each variant's KL(P_j || M_ref), [N, T], and the gradient of their sum.

    M_ref is the mixture of the reference's distributions, with these `weights`, [N, T].
    """
    log_probs = logits.log_softmax(-1)
    mixture = reference_logits.softmax(-1).mul_(weights[..., None]).sum(0)
    return _kl_and_gradient(log_probs, log_probs.exp(), mixture)


def add_log_prob_gradient(
    gradient: Tensor, logits: Tensor, ids: Tensor, temperatures: Tensor, log_prob_grads: Tensor
) -> None:
    """Backpropagates through log softmax(logits / temperatures)[ids], and adds the result to `gradient`.

    `ids` and `temperatures` are [T]. `log_prob_grads`, [N, T], is the loss's gradient on those log-probs.
    """
    scaled_grads = (log_prob_grads / temperatures)[..., None]
    gradient.addcmul_((logits / temperatures[:, None]).softmax(-1), scaled_grads, value=-1)
    gradient.scatter_add_(-1, ids.expand(len(logits), -1)[..., None], scaled_grads)


def _kl_and_gradient(log_probs: Tensor, probs: Tensor, mixture: Tensor) -> tuple[Tensor, Tensor]:
    """Uses d KL(P || M) / dz = P (log P - log M - KL), and overwrites `log_probs` and `mixture`."""
    log_mixture = mixture.clamp_min_(torch.finfo(mixture.dtype).tiny).log_()
    terms = log_probs.sub_(log_mixture).mul_(probs)
    kl = terms.sum(-1)
    return kl, terms.addcmul_(probs, kl[..., None], value=-1)
