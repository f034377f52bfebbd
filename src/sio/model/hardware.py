"""Which device and dtype a model runs in, and what to say when it does not fit."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, get_args

import torch
from transformers import PreTrainedModel

from sio.model.settings import Dtype
from sio.support.errors import UserError


def choose_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=_best_device() if name == "auto" else name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"Device '{name}' is not available here. Try 'cpu' or 'cuda'.") from None


def choose_dtype(name: Dtype, device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it faster. Emulated, it is far slower than float32."""
    if name == "auto":
        return torch.bfloat16 if _has_bfloat16(device) else torch.float32
    if name not in get_args(Dtype):
        raise UserError(f"--dtype is one of {', '.join(get_args(Dtype))}, not '{name}'.")
    return getattr(torch, name)


def where_float64_works(tensor: torch.Tensor) -> torch.Tensor:
    """Apple's GPUs, among others, have none."""
    return tensor if tensor.is_cuda else tensor.cpu()


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _gains_from_bfloat16(torch.cpu.get_capabilities())


def _gains_from_bfloat16(cpu: Mapping[str, Any]) -> bool:
    """Without AMX, Intel's bfloat16 instructions run at half the rate of its float32 ones."""
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"]))


@contextmanager
def memory_advice(settings: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f"Out of memory. Try {settings}, or lower.") from None


@contextmanager
def reduced_precision_matmul(model: PreTrainedModel) -> Iterator[None]:
    """TF32 for the float32 value head beside a bfloat16 model, and never in a float32 one.

    Rotary angles are left out: TF32 would round positions past 2,048.
    """
    products = torch.backends.cuda.matmul
    before = products.fp32_precision

    def use(precision: str, *_: object) -> None:
        products.fp32_precision = precision

    with ExitStack() as stack:
        if model.dtype == torch.bfloat16:
            stack.callback(use, before)
            use("tf32")
            for module in (own for own in model.modules() if "Rotary" in type(own).__name__):
                stack.enter_context(module.register_forward_pre_hook(partial(use, "ieee")))
                stack.enter_context(module.register_forward_hook(partial(use, "tf32")))
        yield
