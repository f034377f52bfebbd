"""Runs frozen linear layers through oneDNN on a CPU.

PyTorch multiplies float32 matrices with MKL, which uses AVX-512 in full only on Intel's processors. oneDNN
uses it on any processor that has it.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_MIN_WEIGHT_ELEMENTS = 2**16
"""With fewer elements in the weight, setting up a oneDNN call costs more than the multiplication."""
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MAX_ROWS = 128 if _HAS_AVX512 and "Intel" in torch.cpu.get_capabilities()["cpu_name"] else math.inf
"""The most input rows that go through oneDNN. On Intel's processors, MKL is faster for more than a few."""


def has_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def speed_up_linear_layers(model: nn.Module) -> None:
    """Makes the model's large linear layers use `frozen_linear`. All of its weights must be frozen."""
    for module in model.modules():
        if type(module) is nn.Linear and _gains_from_onednn(module.weight):
            vars(module)["forward"] = partial(_frozen_forward, module)


def frozen_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Applies a linear layer whose weight and bias need no gradient, by the faster library."""
    rows = inputs.shape[:-1].numel()
    if rows > _MAX_ROWS or not _gains_from_onednn(weight):
        return nn.functional.linear(inputs, weight, bias)
    if inputs.requires_grad:
        return _FrozenLinear.apply(weight, bias, inputs)
    return onednn_linear(weight, bias, inputs).detach()  # a decoding step is too short to repay autograd


def onednn_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Applies a linear layer without any gradient. The weight may be one that oneDNN has packed."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _gains_from_onednn(weight: Tensor) -> bool:
    return _HAS_AVX512 and has_onednn(weight) and weight.numel() >= _MIN_WEIGHT_ELEMENTS


def _frozen_forward(linear: nn.Linear, inputs: Tensor) -> Tensor:
    return frozen_linear(linear.weight, linear.bias, inputs)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weight)  # asking for it is what gathers a sharded layer again
        # oneDNN returns a view, which autograd would not let callers change in place.
        return onednn_linear(weight, bias, inputs).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None, Tensor]:
        (weight,) = ctx.saved_tensors
        return None, None, onednn_linear(weight.T, None, grad_output)
