"""Norms and adapters in few kernels. Written out step by step, they take a GPU longer than the products."""

from collections.abc import Iterable
from functools import partial
from inspect import signature

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear, rms_norm

from sio.losses.precision import errors_by_row, precise

DEVICES = ("cuda",)
"""Those with a kernel for a whole norm."""


def fuse_norms(norms: Iterable[nn.Module]) -> None:
    """Only those that a probe finds to be plain RMSNorm. Gemma's, for one, scales by 1 + w."""
    plain: dict[tuple[type, torch.Size], bool] = {}
    for norm in norms:
        weight = norm.weight
        if isinstance(weight, nn.Parameter) and weight.device.type in DEVICES and "forward" not in vars(norm):
            if (kind := (type(norm), weight.shape)) not in plain:
                plain[kind] = _is_plain(norm)
            if plain[kind]:
                vars(norm)["forward"] = partial(_normed, norm)


def fuse_adapters(loras: Iterable[LoraLayer]) -> None:
    for lora in loras:
        if type(lora.get_base_layer()) is nn.Linear:
            vars(lora)["forward"] = partial(_adapted, lora)


def _normed(norm: nn.Module, hidden: Tensor) -> Tensor:
    weight, epsilon = norm.weight, vars(norm)["variance_epsilon"]
    assert isinstance(weight, Tensor)
    return rms_norm(hidden, weight.shape, weight, epsilon)


@torch.inference_mode(False)
@torch.enable_grad()
def _is_plain(norm: nn.Module) -> bool:
    """By outputs and gradients. The probe's rows are off centre, and one is so small that epsilon counts."""
    epsilon, like = vars(norm).get("variance_epsilon"), norm.get_parameter("weight")
    if epsilon is None or len(signature(norm.forward).parameters) > 1:  # as with a gate
        return False
    drawn = torch.rand(5, *like.shape, generator=torch.Generator().manual_seed(0)).to(like)
    drawn[0] *= 1e-3
    rows, weight, slope = drawn[:2].requires_grad_(), drawn[2].requires_grad_(), drawn[3:] - 0.5
    outputs = rms_norm(rows, weight.shape, weight, epsilon), functional_call(norm, {"weight": weight}, rows)
    got, expected = ((own, *torch.autograd.grad(own, (rows, weight), slope)) for own in outputs)
    tolerance = 1e-4 if like.itemsize >= 4 else 0.05
    return all(
        errors_by_row(precise(ours), precise(theirs)).max() < tolerance
        for ours, theirs in zip(got, expected, strict=True)
    )


def _adapted(lora: LoraLayer, inputs: Tensor) -> Tensor:
    """The factors take the input's dtype, as under autocast. PEFT would widen the input instead."""
    rows = inputs.flatten(0, -2)
    output = lora.base_layer(rows)
    if not lora.disable_adapters:
        down, up = (factor["default"].weight.to(rows.dtype) for factor in (lora.lora_A, lora.lora_B))
        output.addmm_(linear(rows, down), up.T, alpha=lora.scaling["default"])
    return output.unflatten(0, inputs.shape[:-1])
