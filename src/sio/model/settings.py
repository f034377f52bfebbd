"""The settings that shape a model in memory."""

from typing import Literal

from pydantic import Field

from sio.support.settings import Settings

Dtype = Literal["auto", "float32", "bfloat16"]


class Adapter(Settings):
    rank: int = Field(16, ge=1, le=1024)
    alpha: int = Field(4, ge=1)
    """Updates are scaled by alpha / sqrt(rank)."""
    norms: bool = True
    """Train the weights of the normalisation layers."""
    value_head: bool = True
    """Train z_v. It is always off without a reward."""


class Memory(Settings):
    """None of these changes a result beyond rounding, so a run may resume with others."""

    batch_tokens: int = Field(2048, ge=1)
    """Tokens whose activations are in memory at once."""
    checkpointing: bool = False
    """Recompute each layer's activations on the way back."""
    reference_gb: float = Field(4.0, ge=0)
    """Room for the reference's hidden states between epochs. Past it they are recomputed."""
    sampling_rows: int = Field(64, ge=1)
    """Responses sampled at once."""
