"""Works out what a server's error is about: a busy moment, one prompt, a field, or the user's settings.

Servers share no error codes, so this has to read their messages.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

from sio.backends import Refusal

# These patterns are matched against the message's words in lower case, joined by single spaces.
_CONTENT_FILTER = re.compile(
    r"content (filter|polic|management|moderation|safety|exists risk)|responsibleai|invalid prompt .*polic"
    r"|usage polic|flagged|moderation|guardrail|(prohibited|inappropriate|sensitive|unsafe) content"
    r"|data inspection failed|safety (system|filter|setting|reason|polic)"
)
_PROMPT_TOO_LONG = re.compile(
    r"context (length|size|window|limit)|exceed\w* context|max\w* model len|reduce the length"
    r"|(prompt|input|message|request)s? (\w+ )?too (long|large)|too many (input )?tokens|string above max"
    r"|input (token count|length) .*exceed|inputs tokens max new tokens must"
)
_OUTPUT_LIMIT_REACHED = re.compile(
    r"could not finish the message|(output limit|max (completion |output )?tokens) (was |were )?reached"
)
_RATE_LIMITED = re.compile(r"rate limit|too many requests|resource exhausted")
_OUTAGE = re.compile(r"(server|internal) error|overloaded|unavailable|timeout|timed out")

# The keys of an error's JSON that describe it. Others, such as `input`, may echo the request.
_DESCRIPTIVE_KEYS = ("message", "msg", "detail", "error", "code", "type", "param", "loc", "metadata", "raw")
# OpenAI names the field at fault in `param`, and FastAPI in `loc`.
_FIELD_POINTER = re.compile(r"""["'](?:param|loc)["']: ?(["']\w+|[\[(][^\])]*)""")
_ECHOED_FIELD = re.compile(r"""["']\w+\\?["']: ?(?=[-\d{\[]|\\?["']|[Tt]rue|[Ff]alse)""")
_GEMINI_RETRY_DELAY = re.compile(r"""retryDelay\\*["']: ?\\*["'](\d+(?:\.\d+)?)s""")
_SECONDS_PER_UNIT = {"retry-after-ms": 0.001, "retry-after": 1.0}

_STATUSES_ABOUT_THE_REQUEST = (200, 400, 403, 413, 422, 451)
_MAX_MESSAGE_LENGTH = 20_000
_WORDS_IN_A_QUOTE = 3


class ServerError(Exception):
    """A response that holds no usable reply.

    Errors often quote the request, so words that come from the prompt are never taken as the server's.
    """

    def __init__(
        self, status: int, text: str, request: Mapping[str, Any], headers: Mapping[str, str] | None = None
    ) -> None:
        try:
            content = json.loads(text)
            descriptions = list(_strings(content, _DESCRIPTIVE_KEYS))
        except (ValueError, RecursionError):
            content = None
            descriptions = []
        self.message = " ".join(dict.fromkeys(descriptions)) or text
        self.retry_after = _retry_after(headers or {}, text)
        """How many seconds the server asks us to wait, or 0 if it does not say."""

        prompt_texts = list(_strings([request.get(name) for name in ("messages", "prompt", "tools")]))
        without_echoed_fields = _ECHOED_FIELD.sub(" ", self.message[:_MAX_MESSAGE_LENGTH])
        self._words = _unquoted_words(without_echoed_fields, prompt_texts)
        self._plain_message = " ".join(self._words).replace("_", " ")
        pointed_at = _words(" ".join(_FIELD_POINTER.findall(text)))
        self._fields_pointed_at = [name for name in pointed_at if name in request and name != "model"]

        self.status = self._status_inside(content) if status == 200 else status
        self._is_failed_generation = False

    @classmethod
    def failed_generation(cls, reason: str) -> Self:
        """Returns the error for a response that reports success, but whose reply is missing or broken."""
        error = cls(200, "", {})
        error.message = reason
        error._is_failed_generation = True
        return error

    @property
    def refusal(self) -> Refusal | None:
        """Why the server turns down this prompt in particular, or None if that is not the error."""
        is_about_request = self.status in _STATUSES_ABOUT_THE_REQUEST
        # A 5xx that mentions moderation means that the filter is down, and not that it objects.
        if is_about_request and _CONTENT_FILTER.search(self._plain_message):
            return "filter"
        if (is_about_request or self.status == 500) and _PROMPT_TOO_LONG.search(self._plain_message):
            return "context"
        # One request may be larger than a whole minute's allowance of tokens, and then no wait helps.
        if self.status == 413 or (self.status == 429 and "request too large" in self._plain_message):
            return "context"
        return None

    @property
    def is_rate_limit(self) -> bool:
        return self.status == 429 and not self.refusal and "insufficient_quota" not in self._words

    @property
    def is_transient(self) -> bool:
        """Whether the same request may well succeed in a moment."""
        is_server_fault = self.status in (408, 409) or self.status >= 500
        return self._is_failed_generation or (is_server_fault and not self.refusal)

    @property
    def is_bad_request(self) -> bool:
        """Whether the server objects to something in the request, other than by a `refusal`."""
        return self.status in (400, 422) and not self.refusal

    @property
    def is_cut_off(self) -> bool:
        """Whether the reply ran into the token limit, which OpenAI's reasoning models report as an error."""
        return self.is_bad_request and bool(_OUTPUT_LIMIT_REACHED.search(self._plain_message))

    def mentions(self, field: str) -> bool:
        """Returns whether the message names a field, whether as `top_k` or as `topK`."""
        return field in self._words or field.replace("_", "") in self._words

    def blames(self, field: str) -> bool:
        """Returns whether the server gives this field of the request as the cause."""
        if self.status not in _STATUSES_ABOUT_THE_REQUEST or self.refusal:
            return False
        if self._fields_pointed_at:
            return field in self._fields_pointed_at
        return self.mentions(field)

    def _status_inside(self, content: Any) -> int:
        """Returns the status of an error that a gateway sent under 200, as it had already begun to answer."""
        match content:
            case {"error": {"code": code}} if re.fullmatch(r"[45]\d\d", str(code)):
                return int(code)
        if _RATE_LIMITED.search(self._plain_message):
            return 429
        if _OUTAGE.search(self._plain_message):
            return 503
        return 200


def _retry_after(headers: Mapping[str, str], text: str) -> float:
    for header, unit in _SECONDS_PER_UNIT.items():
        with suppress(KeyError, ValueError):
            seconds = float(headers[header]) * unit
            if seconds > 0:
                return seconds
    delay = _GEMINI_RETRY_DELAY.search(text)
    return float(delay[1]) if delay else 0.0


def _strings(value: Any, keys: tuple[str, ...] | None = None) -> Iterator[str]:
    """Yields the strings in a JSON value. If `keys` are given, it looks only under those."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, keys)
    elif isinstance(value, Mapping):
        yield from _strings([value.get(key) for key in keys or value], keys)


def _unquoted_words(message: str, sources: list[str]) -> list[str]:
    """Returns the words of a message, without any run of words that is also in one of the sources."""
    source_ngrams: set[tuple[str, ...]] = set()
    for source in sources:
        source_ngrams.update(_ngrams(_words(source)))

    words = _words(message)
    quoted: set[int] = set()
    for start, ngram in enumerate(_ngrams(words)):
        if ngram in source_ngrams:
            quoted.update(range(start, start + _WORDS_IN_A_QUOTE))
    return [word for index, word in enumerate(words) if index not in quoted]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.replace("\\n", " ").lower())


def _ngrams(words: list[str]) -> Iterator[tuple[str, ...]]:
    for start in range(len(words) - _WORDS_IN_A_QUOTE + 1):
        yield tuple(words[start : start + _WORDS_IN_A_QUOTE])
