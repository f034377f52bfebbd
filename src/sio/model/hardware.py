"""Which device and dtype a model runs in, and what to say when it does not fit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig

from sio.model.adapters import lora_config
from sio.model.settings import Adapter, Dtype, Memory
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


def training_gigabytes(
    config: PreTrainedConfig, adapter: Adapter, memory: Memory, prompt: int, response: int, variants: int
) -> dict[str, float]:
    """For one process in bfloat16, given the longest prompt and response in tokens."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    text = config.get_text_config()
    width, layers, heads = text.hidden_size, text.num_hidden_layers, text.num_attention_heads
    adapted = [model.get_submodule(name) for name in lora_config(model, adapter).target_modules]
    adapted += [model.get_output_embeddings()] if adapter.value_head else []
    trained = adapter.rank * sum(sum(module.weight.shape) for module in adapted)
    head_size = getattr(text, "head_dim", None) or width // heads
    cached = 2 * layers * getattr(text, "num_key_value_heads", heads) * head_size  # numbers a token
    a_layer = 16 * width + 4 * (getattr(text, "intermediate_size", None) or 4 * width)
    kept = layers * width + a_layer if memory.checkpointing else layers * a_layer
    tokens = max(memory.batch_tokens, variants * response) + max(memory.batch_tokens, variants * prompt)
    sizes = {
        "weights": 2 * sum(parameter.numel() for parameter in model.parameters()),
        "adapters and optimiser": 16 * trained,
        # The prompts' keys are held in bfloat16, and in float32 beside their gradient.
        "update": 2 * kept * tokens + 10 * cached * max(memory.batch_tokens, variants * prompt),
        "logit chunks": 4 * 16 * 2**27,
        "sampling (between updates)": 2 * cached * (memory.sampling_rows * response + 2 * variants * prompt),
    }
    return {name: size / 2**30 for name, size in sizes.items()}
