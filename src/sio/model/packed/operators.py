"""Products with frozen weights through oneDNN, which uses the whole width of any processor's vectors."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 2**16  # below it, setting a product up costs more than doing it
_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MOST_ROWS = 128 if _WIDE_VECTORS and "Intel" in torch.cpu.get_capabilities()["cpu_name"] else math.inf
"""On Intel's own processors, MKL is the faster past a few rows."""


def has_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def speed_up_products(model: nn.Module) -> None:
    """For a model whose weights are all frozen."""
    for module in model.modules():
        if type(module) is nn.Linear and _suits_onednn(module.weight):
            vars(module)["forward"] = partial(_forward, module)


def frozen_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if _suits_onednn(weight) and inputs.shape[:-1].numel() <= _MOST_ROWS:
        return _FrozenProduct.apply(weight, bias, inputs)
    return nn.functional.linear(inputs, weight, bias)


def product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """As a linear layer, without a gradient. The weight may be one that oneDNN has packed."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _suits_onednn(weight: Tensor) -> bool:
    return _WIDE_VECTORS and has_onednn(weight) and weight.numel() >= _SMALLEST_WEIGHT


def _forward(linear: nn.Linear, inputs: Tensor) -> Tensor:
    return frozen_linear(linear.weight, linear.bias, inputs)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        context.weight = weight
        return product(weight, bias, inputs).detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, product(context.weight.T, None, gradient)
