"""Drawing responses from a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sio.model.codec import Codec
from sio.model.packed.forest import Ids


class Request(NamedTuple):
    """One response for each temperature and seed. Zero is greedy; nothing else shapes the distribution."""

    prompt: Ids
    temperatures: Sequence[float]
    seeds: Sequence[int]


class Response(NamedTuple):
    ids: Ids  # with the stop token, if it finished
    finished: bool


class Sampler(Protocol):
    rows: int
    """How many responses it does well to be asked for at once."""

    def sample(self, requests: Sequence[Request], codec: Codec, max_new_tokens: int) -> list[list[Response]]:
        """For each request, its responses in order."""
