"""The terms that hold the posterior in place."""

from torch import Tensor


def value_l2(activations: Tensor, gram: Tensor) -> Tensor:
    """||z_v||^2 for z_v = B a, as a'(B'B)a: nothing has the vocabulary's size. [..., r], [r, r] -> [...]."""
    return ((activations @ gram) * activations).sum(-1)


def off_label_loss(label_log_probs: Tensor) -> Tensor:
    """-log P(the response is one of the labels), averaged over variants. [N, C] -> scalar."""
    return -label_log_probs.logsumexp(-1).mean()
