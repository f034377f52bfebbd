"""Small divergences drown in half precision: two bf16 distributions can have a negative JSD."""

import torch
from torch import Tensor


def precise(tensor: Tensor) -> Tensor:
    """In float32, or float64 if it already is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def precise_log_probs(log_probs: Tensor) -> Tensor:
    """Log-probabilities rounded to half precision no longer sum to one, so they are normalised again."""
    widened = precise(log_probs)
    return widened if widened.dtype == log_probs.dtype else widened.log_softmax(-1)
