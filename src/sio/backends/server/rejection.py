"""What a server's error is about: a busy moment, this prompt, a field, or something the user must fix."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sio.backends import Refusal

_REFUSALS: dict[Refusal, str] = {
    "filter": r"content (filter|polic|management|moderation|safety|exists risk)|responsibleai|invalid prompt"
    r" .*polic|usage polic|flagged|moderation|guardrail|(prohibited|inappropriate|sensitive|unsafe) content"
    r"|data inspection failed|safety (system|filter|setting|reason|polic)",
    "context": r"context (length|size|window|limit)|exceed\w* context|max\w* model len|reduce the length"
    r"|(prompt|input|message|request)s? (\w+ )?too (long|large)|too many (input )?tokens|string above max"
    r"|input (token count|length) .*exceed|inputs tokens max new tokens must",
}
_ABOUT_THE_REQUEST = (200, 400, 403, 413, 422, 451)
_TELLING = ("message", "msg", "detail", "error", "code", "type", "param", "loc")
_POINTER = re.compile(r"""["'](?:param|loc)["']: ?(["']\w+|[\[(][^\])]*)""")
_ECHOED_FIELD = re.compile(r"""["']\w+\\?["']: ?(?=[-\d{\[]|\\?["']|[Tt]rue|[Ff]alse)""")
_LONGEST = 20_000


class Rejection(Exception):
    """Errors often quote the request, so their words count only where they are the server's own."""

    def __init__(self, status: int, text: str, request: Mapping[str, Any]) -> None:
        try:
            told = list(_strings(json.loads(text), _TELLING))
        except (ValueError, RecursionError):
            told = []
        self.status, self.message = status, " ".join(dict.fromkeys(told)) or text
        prompt = _strings([request.get(name) for name in ("messages", "prompt", "tools")])
        self.words = _own_words(_ECHOED_FIELD.sub(" ", self.message[:_LONGEST]), list(prompt))
        pointed = _words(" ".join(_POINTER.findall(text)))
        self._pointed = [name for name in pointed if name in request and name != "model"]

    @property
    def refusal(self) -> Refusal | None:
        """Why this prompt was turned down, where others may not be."""
        said = " ".join(self.words).replace("_", " ")
        if self.status in (*_ABOUT_THE_REQUEST, 500):
            for refusal, pattern in _REFUSALS.items():
                if re.search(pattern, said):
                    return refusal
        return "context" if self.status == 413 else None

    @property
    def passing(self) -> bool:
        busy = self.status in (408, 409, 429) or self.status >= 500
        return busy and not self.refusal and "insufficient_quota" not in self.words

    @property
    def names(self) -> list[str]:
        """Words that may name the field at fault: those the error points at, or else all of its own."""
        return (self._pointed or self.words) if self.status in _ABOUT_THE_REQUEST and not self.refusal else []


def _strings(value: Any, keys: tuple[str, ...] | None = None) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, keys)
    elif isinstance(value, Mapping):
        yield from _strings([value.get(key) for key in keys or value], keys)


def _own_words(message: str, texts: list[str]) -> list[str]:
    """Less any three in a row that are also in one of the texts."""
    words = _words(message)
    quotable = {run for text in texts for run in _runs(_words(text))}
    quoted = {start + step for start, run in enumerate(_runs(words)) if run in quotable for step in range(3)}
    return [word for index, word in enumerate(words) if index not in quoted]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.replace("\\n", " ").lower())


def _runs(words: list[str]) -> Iterator[tuple[str, str, str]]:
    return zip(words, words[1:], words[2:], strict=False)
