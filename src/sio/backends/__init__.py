"""What an evaluation asks of a model, wherever that runs. A back end serves one task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from sio.model.packed.prefix_tree import TokenIds
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, Variant


class ModelIdentity(BaseModel):
    model: str
    model_fingerprint: str | None = None
    vocabulary: str | None = None
    dtype: str | None
    revision: str | None = None
    sampler: str | None = None
    server: dict[str, str | int | float] | None = None


class GenerationRequest(NamedTuple):
    """One reply for each seed."""

    prompt: Prompt
    temperature: float
    seeds: Sequence[int]


class Reply(NamedTuple):
    text: str
    finished: bool
    ids: TokenIds | None = None
    refused: bool = False
    """The request was filtered or turned down, so the model has said nothing."""
    probabilities: Mapping[str, float] | None = None
    """Of each label, as far as a server's likeliest tokens show them. Not normalised."""


ScoringRequest = tuple[Sequence[Prompt], Sequence[TokenIds]]
"""Prompts, and the responses to score under each of them."""


class Backend(ABC):
    """Making one neither loads weights nor sends a request."""

    deterministic: bool
    """Whether a prompt always gets the same reply at temperature 0."""

    @abstractmethod
    def identity(self) -> ModelIdentity: ...

    @abstractmethod
    def rows(self) -> int:
        """How many replies it does well to be asked for at once."""

    @abstractmethod
    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        """`count` variants that differ as this model gets them."""

    @abstractmethod
    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt | None:
        """None if it leaves no room to respond."""

    @abstractmethod
    def generate(self, asks: Sequence[GenerationRequest], max_new_tokens: int) -> list[list[Reply]]: ...

    def keep_replies(self, file: Path) -> None:  # noqa: B027
        """Where replies that cost money may be stored as they come, so that none is asked for twice."""

    def warnings(self) -> list[str]:
        return []


class ScoringBackend(Backend):
    """One that can also be given a response, and say how likely it finds each token."""

    @abstractmethod
    def labels(self, question: Question) -> list[TokenIds]:
        """The responses to choose from, in a choice task."""

    @abstractmethod
    def log_probs(self, groups: Sequence[ScoringRequest]) -> list[np.ndarray]:
        """Of each whole response: [prompts, responses] for each group."""

    @abstractmethod
    def self_inconsistency(self, groups: Sequence[ScoringRequest]) -> list[float]: ...

    @abstractmethod
    def moved(self, groups: Sequence[ScoringRequest]) -> list[float]:
        """The total variation distance between two prompts, as a mean over response tokens."""

    @abstractmethod
    def rounding_noise(self, prompt: Prompt, response: TokenIds) -> float:
        """The Self-Inconsistency between a prompt and itself, computed in batches of two shapes."""

    @abstractmethod
    def holding(self, prompts: Sequence[Prompt]) -> AbstractContextManager[None]:
        """Inside, these prompts may be read once for all that is generated and scored."""
