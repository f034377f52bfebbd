"""Float32 products with frozen weights on a CPU, through oneDNN.

PyTorch sends them to MKL, which leaves AVX-512 unused on AMD's processors and so runs at under half the rate.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 2**16  # below it, setting a product up costs more than doing it


def has_onednn(model: nn.Module) -> bool:
    weight = next(model.parameters())
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        frozen = not any(weight.requires_grad for weight in module.parameters(recurse=False))
        if type(module) is nn.Linear and frozen and module.weight.numel() >= _SMALLEST_WEIGHT:
            vars(module)["forward"] = partial(_forward, module)


def product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """As a linear layer, without a gradient. The weight may be one that oneDNN has packed."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _forward(linear: nn.Linear, inputs: Tensor) -> Tensor:
    return _FrozenProduct.apply(linear.weight, linear.bias, inputs)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        context.weight = weight
        return product(weight, bias, inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, product(context.weight.T, None, gradient)
