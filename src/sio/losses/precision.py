"""Helpers for numerical precision.

Small divergences are lost in half precision, where two distributions can even have a negative one. So losses
and comparisons are computed in at least float32.
"""

import torch
from torch import Tensor


def is_half_precision(dtype: torch.dtype) -> bool:
    return dtype.itemsize < torch.float32.itemsize


def upcast(tensor: Tensor) -> Tensor:
    """Converts the tensor to float32, unless it is already float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def precise_log_probs(log_probs: Tensor) -> Tensor:
    """Widens log-probabilities. Those in half precision no longer sum to one, and are normalised again."""
    widened = upcast(log_probs)
    return widened if widened.dtype == log_probs.dtype else widened.log_softmax(-1)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((upcast(actual) - upcast(expected)).norm() / upcast(expected).norm())


def errors_by_row(actual: Tensor, expected: Tensor) -> Tensor:
    """Returns each row's relative error. A row that is near zero is judged by the median row's norm."""
    norms = expected.norm(dim=-1)
    return (actual - expected).norm(dim=-1) / norms.clamp_min(norms[norms > 0].median())
