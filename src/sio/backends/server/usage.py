"""Counts the calls that a command sends to a server and the tokens that they use, and caps the calls."""

from threading import Lock
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from sio.support.errors import UserError


class CallLimitReached(UserError):
    """Is raised in place of sending a request that would go past the cap on calls."""


class TokenUsage(BaseModel):
    """The tokens of one reply, as the server counted them."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    """These include the tokens of any reasoning."""
    cached_tokens: int = 0
    """The prompt tokens that the server read from its prefix cache."""

    @classmethod
    def read(cls, usage: Any) -> Self | None:
        """Reads the `usage` field of a response. Returns None if the server did not give one."""
        if not isinstance(usage, dict):
            return None
        cached_tokens = max(
            token_count(usage.get("prompt_tokens_details"), "cached_tokens"),  # OpenAI, vLLM
            token_count(usage, "prompt_cache_hit_tokens"),  # DeepSeek
            token_count(usage, "cache_read_input_tokens"),  # gateways to Anthropic
        )
        return cls(
            prompt_tokens=token_count(usage, "prompt_tokens"),
            completion_tokens=token_count(usage, "completion_tokens"),
            cached_tokens=cached_tokens,
        )


class ServerUsage(NamedTuple):
    """What a command has used so far. A reply from the response cache uses nothing."""

    calls: int = 0
    """Every HTTP request counts, including retries and requests that failed."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


class UsageMeter:
    """Keeps the totals for one endpoint. Several threads may use it."""

    def __init__(self, max_calls: int | None) -> None:
        self.max_calls = max_calls
        self.total = ServerUsage()
        self._lock = Lock()

    @property
    def calls_left(self) -> int | None:
        return None if self.max_calls is None else self.max_calls - self.total.calls

    def count_call(self) -> None:
        """Counts a call that is about to be sent, or raises `CallLimitReached` if it may not be."""
        with self._lock:
            if self.max_calls is not None and self.total.calls >= self.max_calls:
                raise CallLimitReached(
                    f"The limit of {self.max_calls} calls (--max-calls) was reached. Run it again to go on."
                )
            self.total = self.total._replace(calls=self.total.calls + 1)

    def count_tokens(self, tokens: TokenUsage) -> None:
        with self._lock:
            self.total = self.total._replace(
                prompt_tokens=self.total.prompt_tokens + tokens.prompt_tokens,
                completion_tokens=self.total.completion_tokens + tokens.completion_tokens,
                cached_tokens=self.total.cached_tokens + tokens.cached_tokens,
            )


def token_count(usage: Any, name: str) -> int:
    """Returns one count from a `usage` field, or 0 if it is missing or malformed."""
    count = usage.get(name) if isinstance(usage, dict) else None
    return max(count, 0) if isinstance(count, int) else 0
