"""One arrangement of a prompt, kept in its parts until a model is given it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self

from sio.prompts.question import Message, Question, listing

INPUT_CUE, OUTPUT_CUE = "Input:", "Output:"
SEPARATOR = "\n\n"
"""Between demonstrations; so in plain text, a blank line ends a response."""


class Frame(NamedTuple):
    """What all of a task's prompts share. `sio.Task` describes each field."""

    system: str | None
    instruction: str | None
    layout: Literal["turns", "block"]
    chat: bool
    thinking: bool
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Shown:
    """A question or a demonstration, as one variant shows it."""

    source: Question
    stem: str
    """Its text, less any options."""
    item_order: tuple[int, ...]
    response: str

    @classmethod
    def of(cls, question: Question) -> Self:
        stem = question.text.removesuffix(listing(question.options))
        return cls(question, stem, tuple(range(len(question.options))), question.solution or "")

    @property
    def text(self) -> str:
        return self.stem + listing([self.source.options[index] for index in self.item_order])


@dataclass(frozen=True)
class Variant:
    frame: Frame
    demonstrations: tuple[Shown, ...]
    question: Shown
    order: tuple[int, ...]
    """Where each demonstration stands in the first variant."""

    @classmethod
    def of(cls, frame: Frame, demonstrations: Sequence[Question], question: Question) -> Self:
        shown = tuple(map(Shown.of, demonstrations))
        return cls(frame, shown, Shown.of(question), tuple(range(len(shown))))

    def each(self, change: Callable[[Shown], Shown]) -> Self:
        """With the change made to the question and to every demonstration."""
        changed = tuple(map(change, self.demonstrations))
        return replace(self, demonstrations=changed, question=change(self.question))

    def mislabelled(self) -> Self | None:
        """With wrong demonstrations: each takes the next label, or else its neighbour's response."""
        wrong = []
        for shown, neighbour in zip(
            self.demonstrations, self.demonstrations[1:] + self.demonstrations[:1], strict=True
        ):
            labels, response = shown.source.options or self.frame.labels, neighbour.response
            if shown.response in labels:
                response = labels[(labels.index(shown.response) + 1) % len(labels)]
            wrong.append(replace(shown, response=response))
        return None if tuple(wrong) == self.demonstrations else replace(self, demonstrations=tuple(wrong))

    def text(self) -> str:
        return _join(self.frame.system, self._block())

    def messages(self) -> list[Message]:
        if self.frame.layout == "block":
            turns = [("system", _join(self.frame.system)), ("user", self._block())]
        else:
            turns = [("system", _join(self.frame.system, self.frame.instruction))]
            for shown in self.demonstrations:
                turns += [("user", shown.text), ("assistant", shown.response)]
            turns.append(("user", self.question.text))
        return [Message(role=role, content=content) for role, content in turns if content]

    def _block(self) -> str:
        # No space after the last cue: it belongs to the response's first token.
        shown = [f"{INPUT_CUE} {own.text}\n{OUTPUT_CUE} {own.response}" for own in self.demonstrations]
        return _join(self.frame.instruction, *shown, f"{INPUT_CUE} {self.question.text}\n{OUTPUT_CUE}")


class Prompt(NamedTuple):
    """A variant, as one model gets it."""

    variant: Variant
    text: str
    ids: tuple[int, ...] = ()


Randomness = Callable[[Question], random.Random]
"""One variant's stream for each question that it shows. The kinds draw from it in turn."""


class VariantKind(ABC):
    """A way for variants to differ. One is made for each question, and `drawing.KINDS` lists them."""

    names: ClassVar[tuple[str, ...]] = ()
    """What `--noise` calls it."""
    stage: ClassVar[int] = 0
    """Lower stages act first. Kinds share random streams, so changing one changes stored runs' prompts."""

    def __init__(self, noise: Sequence[str], seed: object) -> None:
        self.asked, self.seed = list(filter(self.answers_to, noise)), seed

    def answers_to(self, name: str) -> bool:
        return name in self.names

    @abstractmethod
    def vary(self, variant: Variant, rng: Randomness) -> Variant:
        """Called once for each variant after the first."""


def fold_system(messages: list[Message]) -> list[Message]:
    """For chat templates with no system role: the text opens the first user turn."""
    if messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [Message(role="user", content=_join(system["content"], first["content"])), *rest]


def _join(*parts: str | None) -> str:
    return SEPARATOR.join(filter(None, parts))
