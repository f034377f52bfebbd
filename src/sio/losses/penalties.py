"""Penalties that keep the posterior from drifting away from the prior, or from the task's labels."""

from torch import Tensor


def value_l2(activations: Tensor, gram: Tensor) -> Tensor:
    """Returns the squared norm of the value head's logits, z_v = B a, with shape [...].

    It is computed as a' (B'B) a, so that no tensor has the vocabulary's size. `activations` is a,
    [..., rank], and `gram` is B'B, [rank, rank].
    """
    return ((activations @ gram) * activations).sum(-1)


def off_label_loss(label_log_probs: Tensor) -> Tensor:
    """Returns -log P(the response is one of the labels), averaged over the variants of [N, labels]."""
    return -label_log_probs.logsumexp(-1).mean()
