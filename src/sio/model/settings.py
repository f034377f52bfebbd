"""The settings of a model in this process."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sio.support.settings import Settings

Dtype = Literal["auto", "float32", "bfloat16"]
Engine = Literal["local", "vllm", "auto"]
DEFAULT_ENCODER, NO_ENCODER = "intfloat/e5-small-v2", "none"


class AdapterConfig(Settings):
    rank: int = Field(16, ge=1, le=1024)
    alpha: int = Field(4, ge=1)
    """Updates are scaled by alpha / sqrt(rank)."""
    norms: bool = True
    """Train the weights of the normalisation layers."""
    value_head: bool = True
    """Train z_v. It is always off without a reward."""


class MemoryConfig(Settings):
    """None of these changes a result beyond rounding, so a run may resume with others.

    On a GPU, the two sizes of batch default to what its free memory holds.
    """

    batch_tokens: int = Field(2048, ge=1)
    """Tokens whose activations are in memory at once."""
    checkpointing: bool = False
    """Recompute each layer's activations on the way back."""
    reference_gb: float = Field(4.0, ge=0)
    """Room for the reference's hidden states between epochs. TrainingProvenance it they are recomputed."""
    sampling_rows: int = Field(64, ge=1)
    """Responses sampled at once."""


class SamplerConfig(Settings):
    """Each engine draws from the same distribution, so a run may resume with another."""

    engine: Engine = "local"
    """`auto` is vLLM on a GPU where it is installed."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """Arguments for `vllm.LLM`."""

    @model_validator(mode="after")
    def _used(self) -> Self:
        if self.vllm and self.engine == "local":
            raise ValueError("Arguments for vLLM need --sampler vllm")
        return self
