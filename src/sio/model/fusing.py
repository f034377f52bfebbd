"""Runs norms and LoRA adapters in few kernels.

Written out step by step, as in transformers and PEFT, they take a GPU longer than its matrix multiplications.
Each replacement is set as an instance's `forward`, so the model's classes and weights stay as they are.
"""

from collections.abc import Iterable
from functools import partial
from inspect import signature

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear, rms_norm

from sio.losses.precision import errors_by_row, is_half_precision, upcast

DEVICES = ("cuda",)
"""The devices that have a single kernel for RMSNorm."""
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.05


def fuse_norms(norms: Iterable[nn.Module]) -> None:
    """Fuses the norms that a probe finds to be standard RMSNorm. Gemma's is not: it scales by 1 + weight."""
    is_standard: dict[tuple[type, torch.Size], bool] = {}
    for norm in norms:
        weight = norm.weight
        if not isinstance(weight, nn.Parameter) or weight.device.type not in DEVICES:
            continue
        if "forward" in vars(norm):  # the model's owner has replaced it
            continue
        kind = (type(norm), weight.shape)
        if kind not in is_standard:
            is_standard[kind] = _is_standard_rms_norm(norm)
        if is_standard[kind]:
            vars(norm)["forward"] = partial(_norm_forward, norm)


def fuse_adapters(loras: Iterable[LoraLayer]) -> None:
    for lora in loras:
        if type(lora.get_base_layer()) is nn.Linear:
            vars(lora)["forward"] = partial(_lora_forward, lora)


def _norm_forward(norm: nn.Module, hidden: Tensor) -> Tensor:
    weight = norm.weight
    assert isinstance(weight, Tensor)
    return rms_norm(hidden, weight.shape, weight, vars(norm)["variance_epsilon"])


@torch.inference_mode(False)
@torch.enable_grad()
def _is_standard_rms_norm(norm: nn.Module) -> bool:
    """Compares the norm's outputs and gradients with the fused kernel's, on two random rows."""
    epsilon = vars(norm).get("variance_epsilon")
    takes_a_gate = len(signature(norm.forward).parameters) > 1
    if epsilon is None or takes_a_gate:
        return False
    like = norm.get_parameter("weight")
    # The rows' mean is not zero, which exposes a LayerNorm. The first is so small that epsilon counts.
    samples = torch.rand(5, *like.shape, generator=torch.Generator().manual_seed(0)).to(like)
    samples[0] *= 1e-3
    rows = samples[:2].requires_grad_()
    weight = samples[2].requires_grad_()
    grad_output = samples[3:] - 0.5

    def with_gradients(output: Tensor) -> tuple[Tensor, ...]:
        return output, *torch.autograd.grad(output, (rows, weight), grad_output)

    fused = with_gradients(rms_norm(rows, weight.shape, weight, epsilon))
    original = with_gradients(functional_call(norm, {"weight": weight}, rows))
    tolerance = _HALF_PRECISION_TOLERANCE if is_half_precision(like.dtype) else _TOLERANCE
    return all(
        errors_by_row(upcast(actual), upcast(expected)).max() < tolerance
        for actual, expected in zip(fused, original, strict=True)
    )


def _lora_forward(lora: LoraLayer, inputs: Tensor) -> Tensor:
    """Casts LoRA's matrices to the input's dtype, as autocast would. PEFT would widen the input instead."""
    rows = inputs.flatten(0, -2)
    output = lora.base_layer(rows)
    if not lora.disable_adapters:
        down = lora.lora_A["default"].weight.to(rows.dtype)
        up = lora.lora_B["default"].weight.to(rows.dtype)
        output.addmm_(linear(rows, down), up.T, alpha=lora.scaling["default"])
    return output.unflatten(0, inputs.shape[:-1])
