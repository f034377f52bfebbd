"""A question, and the split that its text puts it in."""

import json
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    items: tuple[str, ...] = ()
    """The list to reorder, in the order given: an object as JSON, a tool as its name."""
    arrange: Callable[[Sequence[int]], str] | None = field(default=None, compare=False, repr=False)
    """`text`, with `items[order[0]]` first and so on."""
    values: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    """The items as the file has them."""
    write: Callable[[Sequence[Any]], str] | None = field(default=None, compare=False, repr=False)
    """`text`, with any such values as its list. None where the answer or the wording is tied to this list."""
    origin: str | None = None
    """The key of the row's own question, once it has been given another list."""
    positions: tuple[str, ...] = ()
    """The label of each position, where an answer names one. `target` is for the order given."""
    tools: tuple[Mapping[str, Any], ...] = field(default=(), compare=False, repr=False)
    """The items' definitions, if they are tools. They are no part of `text`."""
    right_item: int | None = None
    """Which of the items is, or holds, the answer."""
    accepted: tuple[str, ...] = ()
    """Further canonical answers that are right."""
    cluster: str | None = None
    """Shared by questions that are not independent. They fall in one split."""
    system: str | None = None
    history: tuple[Message, ...] = field(default=(), hash=False)
    """The turns before `text`."""
    inputs: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    """The cells that reach the prompt, by which a row is known under another wording."""
    written: tuple[Mapping[str, Any], ...] = field(default=(), compare=False, repr=False)
    """Its two messages, if it is a prompt file's demonstration."""

    @cached_property
    def key(self) -> str:
        """The same for the same question, in whatever order its items come."""
        if self.origin is not None:
            return self.origin
        if not (self.items or self.tools or self.system or self.history):
            return key_of(self.text)
        order = sorted(range(len(self.items)), key=lambda index: key_of(self.items[index]))
        key = key_of(self.arrange(order) if self.arrange else self.text)
        tools = sorted(json.dumps(tool, sort_keys=True, default=str) for tool in self.tools)
        context = [*tools, *filter(None, [self.system]), *(turn["content"] for turn in self.history)]
        return digest(key, *map(key_of, context)) if context else key


def listing(options: Sequence[str]) -> str:
    return "".join(f"\n- {option}" for option in options)


def key_of(text: str) -> str:
    """Texts that differ only in case, spacing or Unicode form are one question."""
    return digest("".join(unicodedata.normalize("NFKC", text).casefold().split()))


def split_of(question: Question) -> str:
    """From the text or the cluster alone, so it holds when the file grows and whatever the settings are."""
    point = int(question.cluster or question.key, 16) % 100
    for name, share in _SHARES.items():
        if point < share:
            return name
        point -= share
    raise AssertionError("the shares sum to 100")


def sample(questions: Iterable[Question], limit: int | None, *seed: object) -> list[Question]:
    """A seeded random sample that ignores row order. A larger limit keeps a smaller one's questions."""
    return sorted(questions, key=lambda question: seed_of("sample", seed, question.key))[:limit]
