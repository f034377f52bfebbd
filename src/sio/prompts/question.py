"""A question, and the split that its text puts it in."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from sio.support.seeds import digest, seed_of

# Changing these would move stored runs' test questions into training.
_SHARES = {"demonstration": 20, "validation": 10, "test": 20, "train": 50}


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Question:
    text: str
    target: str | None = None
    """The canonical answer."""
    solution: str | None = None
    """The gold response, in the rewarded format."""
    place: str = field(default="a question", compare=False)
    options: tuple[str, ...] = ()
    """The answers to choose from, where each question has its own. `text` ends with their list."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The cells it was read from, for users' rewards."""

    @cached_property
    def key(self) -> str:
        return key_of(self.text)


def listing(options: Sequence[str]) -> str:
    return "".join(f"\n- {option}" for option in options)


def key_of(text: str) -> str:
    """Texts that differ only in case, spacing or Unicode form are one question."""
    return digest("".join(unicodedata.normalize("NFKC", text).casefold().split()))


def split_of(question: Question) -> str:
    """From the text alone, so it holds when the file grows and whatever the settings are."""
    point = int(question.key, 16) % 100
    for name, share in _SHARES.items():
        if point < share:
            return name
        point -= share
    raise AssertionError("the shares sum to 100")


def sample(questions: Iterable[Question], limit: int | None, *seed: object) -> list[Question]:
    """A seeded random sample that ignores row order. A larger limit keeps a smaller one's questions."""
    return sorted(questions, key=lambda question: seed_of("sample", seed, question.key))[:limit]
