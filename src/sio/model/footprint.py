"""Estimates a model's memory from its config, and chooses batch sizes that a GPU has room for."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from sio.model.adapters import lora_config
from sio.model.hardware import free_memory
from sio.model.head import GPU_CHUNK_LOGITS
from sio.model.packed.backbone import kv_cache_elements
from sio.model.settings import AdapterConfig, MemoryConfig
from sio.model.sharding import shardable_weights
from sio.model.source import ModelSource
from sio.support import processes

_LOGIT_BYTES = 16 * torch.float32.itemsize * GPU_CHUNK_LOGITS
"""This allows for 16 float32 tensors the size of a chunk of logits, while the losses are computed."""
_BYTES_PER_TRAINED_WEIGHT = 4 * torch.float32.itemsize
"""A trained weight comes with its gradient and Adam's two moments."""
_PROMPT_CACHE_COPIES = 5
"""In training, a prompt's keys are held in half precision, and in float32 beside their float32 gradient."""
_TYPICAL_SEQUENCE_TOKENS = 2048
"""This only sets the most responses in a batch. The sampler takes fewer where the real lengths need it."""
_GATHERED_COPIES = 2
"""A sharded layer arrives in one buffer, and is copied from there into its weights."""
_USABLE_SHARE = 0.8
_BATCH_TOKENS_RANGE = (512, 16_384)
_SAMPLING_ROWS_RANGE = (16, 256)
_GIB = 2**30


@dataclass(frozen=True)
class Footprint:
    """A model's memory needs, in bytes."""

    weights: int
    """What one process holds."""
    kv_cache_per_token: int
    layer_activations_per_token: int
    hidden_state_per_token: int
    layer_count: int

    @classmethod
    def of(cls, model: PreTrainedModel, itemsize: int, shards: int = 1) -> Self:
        text = model.config.get_text_config()
        mlp_size = getattr(text, "intermediate_size", None)
        if not isinstance(mlp_size, int):
            mlp_size = 4 * text.hidden_size
        weight_count = sum(parameter.numel() for parameter in model.parameters())
        if shards > 1:
            by_layer = [sum(weight.numel() for weight in weights) for weights in shardable_weights(model)]
            weight_count += (
                sum(by_layer) // shards - sum(by_layer) + _GATHERED_COPIES * max(by_layer, default=0)
            )
        return cls(
            weights=itemsize * weight_count,
            kv_cache_per_token=itemsize * kv_cache_elements(model.config),
            # A layer keeps roughly 16 tensors of the hidden size, and 4 of its MLP's.
            layer_activations_per_token=itemsize * (16 * text.hidden_size + 4 * mlp_size),
            hidden_state_per_token=itemsize * text.hidden_size,
            layer_count=text.num_hidden_layers,
        )

    def update_bytes(self, checkpointing: bool, prompt_tokens: int, response_tokens: int) -> int:
        """Returns what a micro-batch keeps for its backward pass."""
        if checkpointing:
            activations = self.layer_count * self.hidden_state_per_token + self.layer_activations_per_token
        else:
            activations = self.layer_count * self.layer_activations_per_token
        prompt_cache = _PROMPT_CACHE_COPIES * self.kv_cache_per_token * prompt_tokens
        return activations * (prompt_tokens + response_tokens) + prompt_cache

    def fit(self, memory: MemoryConfig, free_bytes: float, training: bool) -> MemoryConfig:
        """Chooses the batch sizes that the user has not set."""
        room = _USABLE_SHARE * (free_bytes - self.weights) - min(_LOGIT_BYTES, free_bytes / 4)
        if training:
            token_bytes = self.update_bytes(
                memory.checkpointing or memory.shard, prompt_tokens=1, response_tokens=1
            )
        else:
            token_bytes = 2 * self.kv_cache_per_token + self.layer_activations_per_token
        sequence_bytes = _TYPICAL_SEQUENCE_TOKENS * self.kv_cache_per_token
        fitted = {
            "batch_tokens": _round_down_to_power_of_two(room / token_bytes, *_BATCH_TOKENS_RANGE),
            "sampling_rows": _round_down_to_power_of_two(room / sequence_bytes, *_SAMPLING_ROWS_RANGE),
        }
        return MemoryConfig.parse(fitted | memory.model_dump(exclude_unset=True))


def fit_batch_sizes(
    memory: MemoryConfig, source: ModelSource, device: torch.device, dtype: torch.dtype, training: bool
) -> MemoryConfig:
    """Fits the batch sizes to a GPU, before the weights are loaded. A CPU gains nothing from larger ones."""
    if device.type != "cuda":
        return memory
    model = _without_weights(source.config, source.trust_remote_code)
    footprint = Footprint.of(model, dtype.itemsize, shard_count(memory))
    return footprint.fit(memory, free_memory(device), training)


def shard_count(memory: MemoryConfig) -> int:
    """Returns how many ways the layers are split. A dry run with no launcher plans for the visible GPUs."""
    if not memory.shard:
        return 1
    return processes.launched_count() if processes.launched_count() > 1 else max(2, torch.cuda.device_count())


def training_gigabytes(
    config: PreTrainedConfig,
    adapter: AdapterConfig,
    memory: MemoryConfig,
    prompt: int,
    response: int,
    variants: int,
    dtype: torch.dtype = torch.bfloat16,
    trust_remote_code: bool = False,
) -> dict[str, float]:
    """Estimates each part of one process's memory, in GiB.

    `prompt` and `response` are the longest of each, in tokens.
    """
    model = _without_weights(config, trust_remote_code)
    footprint = Footprint.of(model, dtype.itemsize, shard_count(memory))
    adapted = [model.get_submodule(name) for name in lora_config(model, adapter).target_modules]
    if adapter.value_head:
        adapted.append(model.get_output_embeddings())
    trained_weights = adapter.rank * sum(sum(module.weight.shape) for module in adapted)
    # A micro-batch holds at least one response under every variant, whatever the budget.
    prompt_tokens = max(memory.batch_tokens, variants * prompt)
    response_tokens = max(memory.batch_tokens, variants * response)
    sampling_tokens = memory.sampling_rows * response + 2 * variants * prompt
    sizes = {
        "weights": footprint.weights,
        "adapters and optimiser": _BYTES_PER_TRAINED_WEIGHT * trained_weights,
        "update": footprint.update_bytes(
            memory.checkpointing or memory.shard, prompt_tokens, response_tokens
        ),
        "logit chunks": _LOGIT_BYTES,
        "sampling (between updates)": footprint.kv_cache_per_token * sampling_tokens,
    }
    return {name: size / _GIB for name, size in sizes.items()}


def _without_weights(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(deepcopy(config), trust_remote_code=trust_remote_code)
    model.tie_weights()
    return model


def _round_down_to_power_of_two(value: float, low: int, high: int) -> int:
    """Rounds a value, clamped to the range, so that a little more or less free memory changes nothing."""
    clamped = int(min(max(value, low), high))
    return 1 << (clamped.bit_length() - 1)
