"""One arrangement of a prompt, kept in its parts until a model is given it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from sio.prompts.message_template import Json, MessageTemplate, saying, text_of
from sio.prompts.question import Message, Question, listing

INPUT_CUE, OUTPUT_CUE = "Input:", "Output:"
SEPARATOR = "\n\n"
"""Between demonstrations; so in plain text, a blank line ends a response."""
SYSTEM_ROLES = ("system", "developer")


class PromptFormat(NamedTuple):
    """What all of a task's prompts share. `sio.Task` describes each field."""

    system: str | None
    instruction: str | None
    layout: Literal["turns", "block"]
    chat: bool
    thinking: bool
    labels: tuple[str, ...]
    script: MessageTemplate | None = None


@dataclass(frozen=True)
class ShownQuestion:
    """A question or a demonstration, as one variant shows it."""

    source: Question
    stem: str
    """Its text, less any options."""
    item_order: tuple[int, ...]
    """Which of its items, or options, stands at each position."""
    response: str

    @classmethod
    def of(cls, question: Question) -> Self:
        stem, listed = (
            question.text.removesuffix(listing(question.options)),
            question.items or question.options,
        )
        return cls(question, stem, tuple(range(len(listed))), question.solution or "")

    @property
    def text(self) -> str:
        options = self.source.options
        moved = options and not self.source.items  # beside items, options stay as they are
        return self.stem + listing([options[index] for index in self.item_order] if moved else options)

    def turns(self) -> list[Json]:
        """As a demonstration in a script."""
        asked, said = self.source.written or ({"role": role, "content": ""} for role in ("user", "assistant"))
        return [saying(asked, self.text), saying(said, self.response)]

    def arranged(self, order: Sequence[int]) -> Self:
        """With its items in this order, and a response that still names the same one."""
        source, shown = self.source, replace(self, item_order=tuple(order))
        if source.target in source.positions:
            lead = shown.response.removesuffix(source.target)
            shown = replace(shown, response=lead + shown.to_shown(source.target))
        return (
            replace(shown, stem=source.arrange(order).removesuffix(listing(source.options)))
            if source.arrange
            else shown
        )

    def to_shown(self, answer: str) -> str:
        """What the model must say here to mean `answer`. An item's name is the position it was given in."""
        positions = self.source.positions
        return positions[self.item_order.index(positions.index(answer))] if answer in positions else answer

    def to_given(self, said: str | None) -> str | None:
        """The reverse. Items that are the same text are one answer: the target, if that is among them."""
        source = self.source
        if said not in source.positions:
            return said
        item = source.items[self.item_order[source.positions.index(said)]]
        names = [name for name, own in zip(source.positions, source.items, strict=True) if own == item]
        return source.target if source.target in names else names[0]


@dataclass(frozen=True)
class Variant:
    frame: PromptFormat
    demonstrations: tuple[ShownQuestion, ...]
    question: ShownQuestion
    order: tuple[int, ...]
    """Where each demonstration stands in the first variant."""

    @classmethod
    def of(cls, frame: PromptFormat, demonstrations: Sequence[Question], question: Question) -> Self:
        shown = tuple(map(ShownQuestion.of, demonstrations))
        return cls(frame, shown, ShownQuestion.of(question), tuple(range(len(shown))))

    def each(self, change: Callable[[ShownQuestion], ShownQuestion]) -> Self:
        """With the change made to the question and to every demonstration."""
        changed = tuple(map(change, self.demonstrations))
        return replace(self, demonstrations=changed, question=change(self.question))

    def mislabelled(self) -> Self | None:
        """With wrong demonstrations: each takes the next label, or else its neighbour's response."""
        wrong = []
        for shown, neighbour in zip(
            self.demonstrations, self.demonstrations[1:] + self.demonstrations[:1], strict=True
        ):
            source, response = shown.source, neighbour.response
            if shown.response in (labels := source.options or source.positions or self.frame.labels):
                response = labels[(labels.index(shown.response) + 1) % len(labels)]
            wrong.append(replace(shown, response=response))
        return None if tuple(wrong) == self.demonstrations else replace(self, demonstrations=tuple(wrong))

    def tools(self) -> list[Mapping[str, Any]]:
        if tools := self.question.source.tools:
            return [tools[index] for index in self.question.item_order]
        return list(self.frame.script.tools) if self.frame.script else []

    def text(self) -> str:
        fixed = map(text_of, self.frame.script.fixed) if self.frame.script else ()
        return _join(*fixed, self._system, self._block())

    def as_written(self) -> Sequence[Json]:
        """The messages for a server. A script's keep their parts, and any other fields."""
        if (script := self.frame.script) is None:
            return self.messages()
        question = saying(script.messages[script.question], self.question.text)
        messages = script.filled([shown.turns() for shown in self.demonstrations], question)
        if not self.frame.system:
            return messages
        if messages[0]["role"] not in SYSTEM_ROLES:
            return [{"role": "system", "content": self.frame.system}, *messages]
        return [saying(messages[0], _join(text_of(messages[0]), self.frame.system)), *messages[1:]]

    def messages(self) -> list[Message]:
        if self.frame.script:
            return [Message(role=own["role"], content=text_of(own)) for own in self.as_written()]
        if self.frame.layout == "block":
            turns = [("system", self._system), ("user", self._block())]
        else:
            turns = [("system", _join(self._system, self.frame.instruction)), *self._turns()]
        return [Message(role=role, content=content) for role, content in turns if content]

    @property
    def _system(self) -> str:
        return _join(self.frame.system, self.question.source.system)

    def _turns(self) -> list[tuple[str, str]]:
        turns = []
        for shown in (*self.demonstrations, self.question):
            own = [*((turn["role"], turn["content"]) for turn in shown.source.history), ("user", shown.text)]
            if shown.source.system != self.question.source.system:  # there is room for one system turn only
                own[0] = own[0][0], _join(shown.source.system, own[0][1])
            turns += [*own, ("assistant", shown.response)]
        return turns[:-1]

    def _block(self) -> str:
        lines = (
            f"{INPUT_CUE} {t}\n" if role == "user" else f"{OUTPUT_CUE} {t}{SEPARATOR}"
            for role, t in self._turns()
        )
        # No space after the last cue: it belongs to the response's first token.
        return _join(self.frame.instruction, "".join(lines) + OUTPUT_CUE)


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
    may_run_out: ClassVar[bool] = False
    """Whether it is no mistake for a question to have fewer variants of this kind than were asked for."""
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
    """For chat templates with no system role: the text joins the user turn beside it."""
    folded: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] in SYSTEM_ROLES:
            message = Message(role="user", content=message["content"])
        beside = any(own["role"] in SYSTEM_ROLES for own in messages[index - 1 : index + 1])
        if beside and folded and folded[-1]["role"] == message["role"] == "user":
            message = Message(role="user", content=_join(folded.pop()["content"], message["content"]))
        folded.append(message)
    return folded


def _join(*parts: str | None) -> str:
    return SEPARATOR.join(filter(None, parts))
