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


def relative_error(got: Tensor, expected: Tensor) -> float:
    return float((precise(got) - precise(expected)).norm() / precise(expected).norm())


def errors_by_row(got: Tensor, expected: Tensor) -> Tensor:
    """Relative errors. A row near zero is judged by the size of a usual one."""
    sizes = expected.norm(dim=-1)
    return (got - expected).norm(dim=-1) / sizes.clamp_min(sizes[sizes > 0].median())
