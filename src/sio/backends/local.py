"""Choosing what draws the responses."""

from importlib.util import find_spec
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sio.backends import Sampler
from sio.backends.sampling import LocalSampler
from sio.backends.vllm import VllmSampler
from sio.model.policy import Policy
from sio.model.source import Source
from sio.support.errors import UserError
from sio.support.settings import Settings

Engine = Literal["local", "vllm", "auto"]


class Sampling(Settings):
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

    def sampler(self, policy: Policy, source: Source, rows: int) -> Sampler:
        installed = find_spec("vllm") is not None
        if self.engine == "vllm" and not installed:
            raise UserError("--sampler vllm needs vLLM: install sio with its `vllm` extra.")
        if self.engine == "vllm" or (self.engine == "auto" and installed and policy.device.type == "cuda"):
            return VllmSampler(policy, source, self.vllm)
        return LocalSampler(policy, rows)
