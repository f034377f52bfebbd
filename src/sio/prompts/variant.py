"""A variant is one arrangement of a prompt. It is kept in its parts until a model is given it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, cast

from sio.prompts.logged import plain_messages, transcript
from sio.prompts.message_template import MESSAGE_BREAK, Json, MessageTemplate, text_of, with_text
from sio.prompts.question import Message, Question, format_options

INPUT_CUE = "Input:"
OUTPUT_CUE = "Output:"
SEPARATOR = "\n\n"
"""It stands between demonstrations, so in plain text a blank line ends a response."""
SYSTEM_ROLES = ("system", "developer")


class PromptFormat(NamedTuple):
    """The parts that all of a task's prompts share. `sio.Task` describes each field.

    The fields and their order enter the digest under which a server's replies are stored.
    """

    system: str | None
    instruction: str | None
    layout: Literal["turns", "block"]
    chat: bool
    thinking: bool
    labels: tuple[str, ...]
    script: MessageTemplate | None = None
    """The messages of the user's prompt file, if there is one."""


@dataclass(frozen=True)
class ShownQuestion:
    """A question or a demonstration, as one variant shows it."""

    source: Question
    stem: str
    """Its text, without any multiple-choice options."""
    item_order: tuple[int, ...]
    """For each position, the index of the item or option that stands there."""
    response: str

    @classmethod
    def of(cls, question: Question) -> Self:
        """Shows the question as its row gives it."""
        stem = question.text.removesuffix(format_options(question.options))
        count = len(question.items or question.options)
        return cls(question, stem, tuple(range(count)), question.solution or "")

    @property
    def text(self) -> str:
        options = self.source.options
        if options and not self.source.items:  # beside a list of items, options keep their order
            options = tuple(options[index] for index in self.item_order)
        return self.stem + format_options(options)

    def turns(self) -> list[Json]:
        """Returns its messages, as a demonstration in a prompt file."""
        blank_messages = ({"role": "user", "content": ""}, {"role": "assistant", "content": ""})
        user, assistant = self.source.written or blank_messages
        return [*self.source.history, with_text(user, self.text), with_text(assistant, self.response)]

    def arranged(self, order: Sequence[int]) -> Self:
        """Puts the items in this order. A response that names positions follows their items."""
        source = self.source
        shown = replace(self, item_order=tuple(order))
        if source.arrange_gold:
            _, response = source.arrange_gold(order)
            shown = replace(shown, response=response)
        elif source.target in source.positions:
            prefix = shown.response.removesuffix(source.target)
            shown = replace(shown, response=prefix + shown.to_shown(source.target))
        if source.arrange:
            shown = replace(shown, stem=source.arrange(order).removesuffix(format_options(source.options)))
        return shown

    def to_shown(self, answer: str) -> str:
        """Maps a position's label in the given order to the label of the same item in this variant."""
        positions = self.source.positions
        if answer not in positions:
            return answer
        return positions[self.item_order.index(positions.index(answer))]

    def to_given(self, raw_answer: str | None) -> str | None:
        """Maps a position's label in this variant to the label of the same item in the given order.

        Items with the same text are one answer, which is the target if that is among them.
        """
        source = self.source
        if raw_answer not in source.positions:
            return raw_answer
        chosen = source.items[self.item_order[source.positions.index(raw_answer)]]
        labels = [label for label, item in zip(source.positions, source.items, strict=True) if item == chosen]
        return source.target if source.target in labels else labels[0]


@dataclass(frozen=True)
class Variant:
    """A whole prompt: its format, its demonstrations in one order, and its question."""

    frame: PromptFormat
    demonstrations: tuple[ShownQuestion, ...]
    question: ShownQuestion
    order: tuple[int, ...]
    """For each demonstration, where it stands in the first variant."""

    @classmethod
    def of(cls, frame: PromptFormat, demonstrations: Sequence[Question], question: Question) -> Self:
        """Builds the first variant, in which everything has the order that it was given in."""
        shown = tuple(map(ShownQuestion.of, demonstrations))
        return cls(frame, shown, ShownQuestion.of(question), tuple(range(len(shown))))

    def each(self, change: Callable[[ShownQuestion], ShownQuestion]) -> Self:
        """Applies a change to every demonstration and then to the question."""
        changed = tuple(map(change, self.demonstrations))
        return replace(self, demonstrations=changed, question=change(self.question))

    def with_wrong_answers(self) -> Self | None:
        """Gives each demonstration a wrong answer: the next label, or else its neighbour's response.

        Returns None if that changes nothing.
        """
        neighbours = self.demonstrations[1:] + self.demonstrations[:1]
        wrong = []
        for shown, neighbour in zip(self.demonstrations, neighbours, strict=True):
            labels = shown.source.options or shown.source.positions or self.frame.labels
            if shown.response in labels:
                response = labels[(labels.index(shown.response) + 1) % len(labels)]
            else:
                response = neighbour.response
            wrong.append(replace(shown, response=response))
        if tuple(wrong) == self.demonstrations:
            return None
        return replace(self, demonstrations=tuple(wrong))

    def logged_body(self) -> Json | None:
        """Returns the request with its list in this variant's order, if the question is from a log."""
        request = self.question.source.request
        return None if request is None else request.arranged(self.question.item_order)

    def tools(self) -> list[Mapping[str, Any]]:
        """Returns the question's tools in this variant's order, or else those of the prompt file."""
        if body := self.logged_body():
            return body["tools"] if isinstance(body.get("tools"), list) else []
        if tools := self.question.source.tools:
            return [tools[index] for index in self.question.item_order]
        return list(self.frame.script.tools) if self.frame.script else []

    def text(self) -> str:
        """Renders the prompt as plain text, for a model without a chat template."""
        if self.question.source.request:
            return f"{transcript(self.messages())}{SEPARATOR}assistant:"
        variant = self._with_messages_filled()
        script = variant.frame.script
        fixed_texts = map(text_of, script.fixed) if script else ()
        return _join(*fixed_texts, variant._system, variant._block())

    def messages(self) -> list[Message]:
        """Renders the prompt as chat messages whose content is plain text."""
        if body := self.logged_body():
            return cast(list[Message], self._with_system_text(plain_messages(body)))
        if self.frame.script:
            return [Message(role=message["role"], content=text_of(message)) for message in self.as_written()]
        if self.frame.layout == "block":
            turns = [("system", self._system), ("user", self._block())]
        else:
            turns = [("system", _join(self._system, self.frame.instruction)), *self._turns()]
        return [Message(role=role, content=content) for role, content in turns if content]

    def as_written(self) -> Sequence[Json]:
        """Renders the messages for a server. Those of a prompt file keep their parts and other fields."""
        variant = self._with_messages_filled()
        script = variant.frame.script
        if script is None:
            return self.messages()
        question = with_text(script.messages[script.question], variant.question.text)
        demonstrations = [shown.turns() for shown in variant.demonstrations]
        messages = script.assemble(demonstrations, [*self.question.source.history, question])
        return self._with_system_text(messages)

    def _with_system_text(self, messages: Sequence[Json]) -> Sequence[Json]:
        if not self._system:
            return messages
        first, *rest = messages
        if first["role"] not in SYSTEM_ROLES:
            return [{"role": "system", "content": self._system}, *messages]
        return [with_text(first, _join(text_of(first), self._system)), *rest]

    def _with_messages_filled(self) -> Self:
        """Moves the texts that a row fills in for the prompt file's other messages into those messages."""
        script = self.frame.script
        if script is None or not script.templated:
            return self
        *texts, stem = self.question.stem.split(MESSAGE_BREAK)
        variant = self
        if len(texts) == len(script.templated):
            frame = self.frame._replace(script=script.with_texts(texts))
            variant = replace(self, frame=frame, question=replace(self.question, stem=stem))
        # A demonstration has only its user message to hold such texts.
        return variant.each(lambda shown: replace(shown, stem=shown.stem.replace(MESSAGE_BREAK, SEPARATOR)))

    @property
    def _system(self) -> str:
        return _join(self.frame.system, self.question.source.system)

    def _turns(self) -> list[tuple[str, str]]:
        """Lists the role and text of every turn, up to and including the question."""
        all_turns = []
        for shown in (*self.demonstrations, self.question):
            turns = [(turn["role"], turn["content"]) for turn in shown.source.history]
            turns.append(("user", shown.text))
            if shown.source.system != self.question.source.system:  # a prompt has only one system turn
                role, text = turns[0]
                turns[0] = (role, _join(shown.source.system, text))
            all_turns += [*turns, ("assistant", shown.response)]
        return all_turns[:-1]

    def _block(self) -> str:
        lines = []
        for role, text in self._turns():
            lines.append(f"{INPUT_CUE} {text}\n" if role == "user" else f"{OUTPUT_CUE} {text}{SEPARATOR}")
        # No space follows the last cue, since it belongs to the response's first token.
        return _join(self.frame.instruction, "".join(lines) + OUTPUT_CUE)


class Prompt(NamedTuple):
    """A variant, rendered for one model."""

    variant: Variant
    text: str
    ids: tuple[int, ...] = ()


RandomStreams = Callable[[Question], random.Random]
"""Gives one variant's random stream for each question that it shows. The kinds draw from it in turn."""


class VariantKind(ABC):
    """A way for variants to differ. One is made for each question, and `drawing.KINDS` lists them."""

    names: ClassVar[tuple[str, ...]] = ()
    """The values of `--noise` that ask for it."""
    may_run_out: ClassVar[bool] = False
    """Whether a question may have fewer variants of this kind than were asked for."""
    stage: ClassVar[int] = 0
    """Lower stages act first. Kinds share random streams, so changing one changes stored runs' prompts."""

    def __init__(self, noise: Sequence[str], seed: object) -> None:
        self.requested = list(filter(self.handles, noise))
        self.seed = seed

    def handles(self, name: str) -> bool:
        """Whether this value of `--noise` asks for this kind."""
        return name in self.names

    @abstractmethod
    def vary(self, variant: Variant, streams: RandomStreams) -> Variant:
        """Returns the variant, changed. It is called once for each variant after the first."""


def fold_system(messages: list[Message]) -> list[Message]:
    """Joins each system message to the user turn beside it, for chat templates that have no system role."""
    folded: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] in SYSTEM_ROLES:
            message = Message(role="user", content=message["content"])
        this_and_previous = messages[index - 1 : index + 1]
        touches_system = any(original["role"] in SYSTEM_ROLES for original in this_and_previous)
        if touches_system and folded and folded[-1]["role"] == message["role"] == "user":
            message = Message(role="user", content=_join(folded.pop()["content"], message["content"]))
        folded.append(message)
    return folded


def _join(*parts: str | None) -> str:
    return SEPARATOR.join(filter(None, parts))
