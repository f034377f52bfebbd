"""A question is one row of a task, worded for a model. A hash of its text decides its split."""

import json
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from sio.answers.references import NO_ITEMS, ShownItems
from sio.prompts.logged import LoggedPrompt
from sio.support.seeds import digest, seed_of

# Changing these, or their order, would move stored runs' test questions into training.
_SPLIT_PERCENTAGES = {"demonstration": 20, "validation": 10, "test": 20, "train": 50}


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Question:
    """What a model is asked for one row, with its right answer and the list that may be reordered."""

    text: str
    """The user's message, with any list in the order given."""
    target: str | None = None
    """The right answer, in its answer kind's canonical form."""
    solution: str | None = None
    """The gold response, in the format that training rewards."""
    place: str = field(default="a question", compare=False)
    """Where it was read, for messages: "train.csv, line 7"."""
    options: tuple[str, ...] = ()
    """The options of a multiple-choice question. `text` ends with their list."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The cells that it was read from, for users' reward functions."""
    items: tuple[str, ...] = ()
    """The list to reorder, in the order given. An object is its JSON, and a tool is its name."""
    arrange: Callable[[Sequence[int]], str] | None = field(default=None, compare=False, repr=False)
    """Renders `text` for an order of the items, with `items[order[0]]` first."""
    arrange_gold: Callable[[Sequence[int]], tuple[str, str]] | None = field(
        default=None, compare=False, repr=False
    )
    """Returns `target` and `solution` for an order of the items, if they rank or cite the items."""
    values: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    """The items as the file has them."""
    write: Callable[[Sequence[Any]], str] | None = field(default=None, compare=False, repr=False)
    """Renders `text` with other values as its list. It is None if the wording or answer needs this list."""
    origin: str | None = None
    """The key of the row's original question, once it has been given another list."""
    positions: tuple[str, ...] = ()
    """The label of each position, if an answer names one. `target` is for the order given."""
    tools: tuple[Mapping[str, Any], ...] = field(default=(), compare=False, repr=False)
    """The items' definitions, if they are tools. They are no part of `text`."""
    right_item: int | None = None
    """The index of the item that is, or holds, the answer."""
    accepted: tuple[str, ...] = ()
    """Other canonical answers that are right too."""
    cluster: str | None = None
    """A key shared by questions that are not independent. They fall in one split."""
    system: str | None = None
    """The row's system text."""
    history: tuple[Message, ...] = field(default=(), hash=False)
    """The turns of the conversation before `text`."""
    inputs: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    """The cells that reach the prompt. They identify the row under another wording."""
    written: tuple[Mapping[str, Any], ...] = field(default=(), compare=False, repr=False)
    """Its user and assistant messages, if it is a demonstration in a prompt file."""
    request: LoggedPrompt | None = field(default=None, compare=False, repr=False)
    """The whole prompt, if it comes from a log. `text` is then only what it asks, for people to read."""

    @cached_property
    def key(self) -> str:
        """A digest that identifies the question, whatever order its items come in."""
        if self.origin is not None:
            return self.origin
        if self.request is not None:
            return self.request.key
        text = self.text
        if self.items and self.arrange:
            sorted_order = sorted(range(len(self.items)), key=lambda index: key_of(self.items[index]))
            text = self.arrange(sorted_order)
        context = sorted(json.dumps(tool, sort_keys=True, default=str) for tool in self.tools)
        if self.system:
            context.append(self.system)
        context += [turn["content"] for turn in self.history]
        return digest(key_of(text), *map(key_of, context)) if context else key_of(text)

    def as_shown(self, order: Sequence[int], answer: str | None = None) -> ShownItems:
        """Returns what the answer kind `answer` needs to map a reply's references back to their items."""
        if not self.items:
            return NO_ITEMS
        shown = ShownItems(order, self.items, self.positions)
        return shown if self.request is None else self.request.name_positions(shown, answer)


def format_options(options: Sequence[str]) -> str:
    """Formats multiple-choice options as they follow a question."""
    return "".join(f"\n- {option}" for option in options)


def key_of(text: str) -> str:
    """Returns a digest that is the same for texts that differ only in case, spacing or Unicode form."""
    return digest("".join(unicodedata.normalize("NFKC", text).casefold().split()))


def split_of(question: Question) -> str:
    """Names the question's split. Only its text or cluster counts, so it holds when the file grows."""
    percentile = int(question.cluster or question.key, 16) % 100
    for name, percentage in _SPLIT_PERCENTAGES.items():
        if percentile < percentage:
            return name
        percentile -= percentage
    raise AssertionError("the percentages sum to 100")


def sample(questions: Iterable[Question], limit: int | None, *seed: object) -> list[Question]:
    """Draws a seeded sample that ignores row order. A larger limit keeps a smaller one's questions."""
    return sorted(questions, key=lambda question: sample_rank(question.key, *seed))[:limit]


def sample_rank(key: str, *seed: object) -> int:
    """Returns the random number by which `sample` sorts the question with this key."""
    return seed_of("sample", seed, key)
