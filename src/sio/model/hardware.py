"""Chooses the device and dtype that a model runs in, and deals with that device's limits."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, get_args

import psutil  # type: ignore[import-untyped]
import torch
from transformers import PreTrainedModel

from sio.model.settings import Dtype
from sio.support import processes
from sio.support.errors import UserError


def choose_device(name: str) -> torch.device:
    """Resolves "auto" or a device's name to a device that works, with its index filled in."""
    try:
        return torch.empty(0, device=_best_device() if name == "auto" else name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"Device '{name}' is not available here. Try 'cpu' or 'cuda'.") from None


def choose_dtype(name: Dtype, device: torch.device) -> torch.dtype:
    """Resolves "auto" to bfloat16 only where the hardware has it. Emulated, it is far slower than float32."""
    if name == "auto":
        return torch.bfloat16 if _has_bfloat16(device) else torch.float32
    if name not in get_args(Dtype):
        raise UserError(f"--dtype is one of {', '.join(get_args(Dtype))}, not '{name}'.")
    return getattr(torch, name)


def where_float64_works(tensor: torch.Tensor) -> torch.Tensor:
    """Moves the tensor to the CPU unless it is on CUDA. Apple's GPUs, among others, have no float64."""
    return tensor if tensor.is_cuda else tensor.cpu()


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):  # the question is put to the current device
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _gains_from_bfloat16(torch.cpu.get_capabilities())


def _gains_from_bfloat16(cpu: Mapping[str, Any]) -> bool:
    """Without AMX, Intel's bfloat16 instructions run at half the rate of its float32 ones."""
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"]))


def free_memory(device: torch.device) -> float:
    """Returns the bytes that PyTorch can still allocate on a CUDA device, and infinity for any other."""
    if device.type != "cuda":
        return math.inf
    unreserved, _ = torch.cuda.mem_get_info(device)
    return unreserved + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def memory_per_process(device: torch.device) -> float:
    """Returns the bytes that a process can count on. On a CPU, that is its share of the machine's memory."""
    if device.type == "cpu":
        return psutil.virtual_memory().total / processes.count_on_this_machine()
    return free_memory(device)


def is_out_of_memory(error: RuntimeError) -> bool:
    """A GPU raises an error of a special type, and a CPU an ordinary one with these words."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def memory_advice(settings: str) -> Iterator[None]:
    """Turns running out of memory into a message that suggests these smaller settings."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"Out of memory. Try {settings}, or lower.") from None


@contextmanager
def reduced_precision_matmul(model: PreTrainedModel) -> Iterator[None]:
    """Allows TF32 for the float32 value head of a bfloat16 model. A float32 model is left exact.

    Rotary embeddings are left out, since TF32 would round positions past 2,048.
    """
    matmul = torch.backends.cuda.matmul

    def set_precision(precision: str, *hook_arguments: object) -> None:
        matmul.fp32_precision = precision

    with ExitStack() as stack:
        if model.dtype == torch.bfloat16:
            stack.callback(set_precision, matmul.fp32_precision)
            set_precision("tf32")
            for module in model.modules():
                if "Rotary" in type(module).__name__:
                    stack.enter_context(module.register_forward_pre_hook(partial(set_precision, "ieee")))
                    stack.enter_context(module.register_forward_hook(partial(set_precision, "tf32")))
        yield
