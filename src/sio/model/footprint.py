"""How much memory a model needs, from its config, and the batches that a GPU then has room for."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from sio.model.adapters import lora_config
from sio.model.settings import AdapterConfig, MemoryConfig
from sio.model.source import ModelSource

_LOGIT_CHUNKS = 4 * 16 * 2**27
_USUAL_ROW = 2048
"""The tokens of a prompt and its response."""


@dataclass(frozen=True)
class Footprint:
    """In bytes. All but the first are for a token."""

    weights: int
    cache: int
    in_a_layer: int
    between_layers: int
    layers: int

    @classmethod
    def of(cls, model: PreTrainedModel, itemsize: int) -> Self:
        text = model.config.get_text_config()
        width, layers, heads = text.hidden_size, text.num_hidden_layers, text.num_attention_heads
        head_size = getattr(text, "head_dim", None) or width // heads
        inner = getattr(text, "intermediate_size", None)
        numbers = (
            sum(parameter.numel() for parameter in model.parameters()),
            2 * layers * (getattr(text, "num_key_value_heads", None) or heads) * head_size,
            16 * width + 4 * (inner if isinstance(inner, int) else 4 * width),
            width,
        )
        return cls(*(itemsize * count for count in numbers), layers=layers)  # type: ignore[misc]

    def kept(self, checkpointing: bool) -> int:
        """For the way back."""
        if checkpointing:
            return self.layers * self.between_layers + self.in_a_layer
        return self.layers * self.in_a_layer

    def update(self, checkpointing: bool, prompt_tokens: int, response_tokens: int) -> int:
        # The prompts' keys are held as they are, and in float32 beside their gradient.
        return self.kept(checkpointing) * (prompt_tokens + response_tokens) + 5 * self.cache * prompt_tokens

    def fit(self, memory: MemoryConfig, free: int, training: bool) -> MemoryConfig:
        """Chooses what the user has not. A fifth of what the weights leave stays free."""
        room = 0.8 * (free - self.weights) - min(_LOGIT_CHUNKS, free / 4)
        token = self.update(memory.checkpointing, 1, 1) if training else 2 * self.cache + self.in_a_layer
        chosen = {
            "batch_tokens": _power_of_two(room / token, 512, 16_384),
            "sampling_rows": _power_of_two(room / (_USUAL_ROW * self.cache), 16, 256),
        }
        return MemoryConfig.parse(chosen | memory.model_dump(exclude_unset=True))


def fit_batch_sizes(
    memory: MemoryConfig, source: ModelSource, device: torch.device, dtype: torch.dtype, training: bool
) -> MemoryConfig:
    """Before the weights are loaded. A CPU gains nothing from larger batches."""
    if device.type != "cuda":
        return memory
    footprint = Footprint.of(_without_weights(source.config, source.trust_remote_code), dtype.itemsize)
    return footprint.fit(memory, torch.cuda.mem_get_info(device)[0], training)


def training_gigabytes(
    config: PreTrainedConfig,
    adapter: AdapterConfig,
    memory: MemoryConfig,
    prompt: int,
    response: int,
    variants: int,
) -> dict[str, float]:
    """For one process in bfloat16, given the longest prompt and response in tokens."""
    model = _without_weights(config)
    footprint = Footprint.of(model, 2)
    adapted = [model.get_submodule(name) for name in lora_config(model, adapter).target_modules]
    adapted += [model.get_output_embeddings()] if adapter.value_head else []
    tokens = (max(memory.batch_tokens, variants * length) for length in (prompt, response))
    sizes = {
        "weights": footprint.weights,
        "adapters and optimiser": 16 * adapter.rank * sum(sum(module.weight.shape) for module in adapted),
        "update": footprint.update(memory.checkpointing, *tokens),
        "logit chunks": _LOGIT_CHUNKS,
        "sampling (between updates)": footprint.cache
        * (memory.sampling_rows * response + 2 * variants * prompt),
    }
    return {name: size / 2**30 for name, size in sizes.items()}


def _without_weights(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(deepcopy(config), trust_remote_code=trust_remote_code)
    model.tie_weights()
    return model


def _power_of_two(most: float, low: int, high: int) -> int:
    """So that a little more or less free memory changes nothing."""
    return 1 << (int(min(max(most, low), high)).bit_length() - 1)
