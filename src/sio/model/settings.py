"""The settings of a model that runs in this process. Importing them does not import torch."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sio.support.settings import Settings

Dtype = Literal["auto", "float32", "bfloat16"]
Engine = Literal["local", "vllm", "auto"]
DEFAULT_ENCODER = "intfloat/e5-small-v2"
NO_ENCODER = "none"


class AdapterConfig(Settings):
    """Which parts of the model are trained, and how large the adapters are."""

    rank: int = Field(16, ge=1, le=1024)
    """The rank of each LoRA, and of the value head."""
    alpha: int = Field(4, ge=1)
    """Updates are scaled by alpha / sqrt(rank)."""
    norms: bool = True
    """Whether to train the weights of the normalisation layers."""
    value_head: bool = True
    """Whether to train the value head, a LoRA on the output layer. It is always off without a reward."""


class MemoryConfig(Settings):
    """How much is held in memory at once.

    None of these changes a result beyond rounding, so a run may resume with other values. On a GPU, the two
    batch sizes default to what its free memory holds.
    """

    batch_tokens: int = Field(2048, ge=1)
    """How many tokens' activations are in memory at once."""
    checkpointing: bool = False
    """Whether to recompute each layer's activations in the backward pass, instead of keeping them."""
    shard: bool = False
    """Whether to split the frozen layers over the processes, in training. They are then recomputed too."""
    reference_gb: float = Field(4.0, ge=0)
    """The room for the reference's hidden states between epochs. What does not fit is recomputed."""
    sampling_rows: int = Field(64, ge=1)
    """The most responses that are sampled at once."""


class SamplerConfig(Settings):
    """What samples the responses. Each engine draws from the same distribution, so a run may switch."""

    engine: Engine = "local"
    """`auto` means vLLM on a GPU where it is installed, and `local` elsewhere."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """Arguments for `vllm.LLM`."""

    @model_validator(mode="after")
    def _check_arguments_are_used(self) -> Self:
        if self.vllm and self.engine == "local":
            raise ValueError("Arguments for vLLM need --sampler vllm")
        return self
