"""The interface to a model, whether its weights are in this process or behind a server.

A backend is bound to one task, because the task decides how a question becomes a prompt.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from sio.data.task_data import TaskData
from sio.model.packed.prefix_tree import TokenIds
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, Variant

Refusal = Literal["filter", "context", "error"]
"""Why a server gave no reply: its content filter, the length of its context, or faults on this prompt."""


class ModelIdentity(BaseModel):
    """Says which model gave a reply, so that one model's replies never pass for another's."""

    model: str
    model_fingerprint: str | None = None
    """A digest of the weights, config and tokenizer. A server does not reveal them."""
    vocabulary: str | None = None
    dtype: str | None
    revision: str | None = None
    sampler: str | None = None
    server: dict[str, str | int | float] | None = None
    """The server's `base_url`, with digests of its `query` and of the `request` fields around the prompt."""


class GenerationRequest(NamedTuple):
    """Asks for one reply. A temperature of 0 is greedy decoding."""

    prompt: Prompt
    temperature: float
    seed: int
    is_repeat: bool = False
    """Whether the same prompt is asked for again, to see whether the reply changes."""


class ScoringRequest(NamedTuple):
    """Asks for each of the responses to be scored under each of the prompts."""

    prompts: Sequence[Prompt]
    responses: Sequence[TokenIds]


class Reply(BaseModel):
    """What a model wrote, before any answer is read from it. The response cache stores these."""

    text: str = ""
    finished: bool = True
    """False if the reply was cut off at the token limit."""
    ids: TokenIds | None = None
    refusal: Refusal | None = None
    probabilities: Mapping[str, float] | None = None
    """Each label's probability, as far as a server's top log-probs show it. They need not sum to 1."""
    confidence: float | None = None
    """The probability of the answer that was given, where that is known."""


OnReply = Callable[[int, Reply], None]
"""Is called with a request's index and its reply as soon as that arrives, possibly from another thread."""


class Backend(ABC):
    """A model that writes replies. Creating one neither loads weights nor sends a request."""

    data: TaskData
    deterministic: ClassVar[bool]
    """Whether a prompt always gets the same reply at temperature 0."""
    reply_type: ClassVar[type[Reply]] = Reply

    @abstractmethod
    def identity(self) -> ModelIdentity: ...

    @abstractmethod
    def for_task(self, data: TaskData) -> "Backend":
        """Returns a backend for another task on the same model."""

    @abstractmethod
    def batch_size(self) -> int:
        """Returns how many requests at once keep the model busy."""

    def questions_that_fit(self, prompts: Sequence[Prompt]) -> float:
        """Returns how many questions with such prompts a batch has memory for."""
        return math.inf

    @abstractmethod
    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        """Returns `count` variants of a question that still differ once rendered for this model.

        `draw` seeds the choice of demonstrations and the orders.
        """

    @abstractmethod
    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt | None:
        """Renders one variant, or returns None if it leaves no room for a reply."""

    @abstractmethod
    def generate(self, requests: Sequence[GenerationRequest], max_new_tokens: int, on_reply: OnReply) -> None:
        """Gets a reply to each request, and hands it to `on_reply`."""

    def in_use(self) -> AbstractContextManager[None]:
        """Returns the context inside which the model may be called."""
        return nullcontext()

    def observe(self, reply: Reply) -> None:  # noqa: B027
        """Takes note of a cached reply, so that a resumed job gives the same warnings as an unbroken one."""

    def forget_observed(self) -> None:  # noqa: B027
        """Starts the count of replies behind the warnings anew."""

    def warnings(self) -> list[str]:
        return []


class ScoringBackend(Backend):
    """A backend that can also be given a response, and say how likely it finds each token."""

    @abstractmethod
    def labels(self, question: Question) -> list[TokenIds]:
        """Returns the responses that a question of a choice task chooses from."""

    @abstractmethod
    def log_probs(self, requests: Sequence[ScoringRequest]) -> list[np.ndarray]:
        """Returns the log-probs of whole responses, as a [prompts, responses] array for each request."""

    @abstractmethod
    def self_inconsistency(self, requests: Sequence[ScoringRequest]) -> list[float]:
        """Returns the Jensen-Shannon divergence between the prompts, averaged over response tokens."""

    @abstractmethod
    def total_variation(self, requests: Sequence[ScoringRequest]) -> list[float]:
        """Returns the total variation distance between two prompts, averaged over response tokens."""

    @abstractmethod
    def rounding_noise(self, prompt: Prompt, response: TokenIds) -> float:
        """Returns the Self-Inconsistency between a prompt and itself, computed in batches of two shapes."""

    @abstractmethod
    def prefilled(self, prompts: Sequence[Prompt]) -> AbstractContextManager[None]:
        """Returns a context inside which these prompts are run once, for both sampling and scoring."""
