"""The messages of a user's prompt file. Its demonstrations move, and the other messages keep their places."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

Json = Mapping[str, Any]

MESSAGE_BREAK = "\n\N{INVISIBLE SEPARATOR}\n"
"""Where a row fills in several messages, its question's text is all of them, with this between them.

So a list in a system message is reordered, keyed and trained on like any other. No model sees the break.
"""

PART_SEPARATOR = "\n"  # as vLLM and llama.cpp join a message's text parts


@dataclass(frozen=True, eq=False)
class MessageTemplate:
    """A chat request with a place for each demonstration and one for the question."""

    messages: Sequence[Json]
    """The request's messages, including one for the question."""
    pairs: Sequence[int]
    """The index of each demonstration's user message. Its answer is the next message."""
    question: int
    """The index of the question's message."""
    tools: Sequence[Json] = ()
    fields: Json = field(default_factory=dict)
    """The rest of the request, which only a server gets."""
    templated: Sequence[int] = ()
    """The indices of the other messages that have placeholders, such as a system message."""

    @property
    def fixed(self) -> list[Json]:
        """The messages that are neither the question nor part of a demonstration."""
        return [self.messages[index] for index in self.fixed_indices]

    @property
    def fixed_indices(self) -> list[int]:
        excluded = {self.question, *self._demonstration_indices}
        return [index for index in range(len(self.messages)) if index not in excluded]

    @property
    def _demonstration_indices(self) -> set[int]:
        return {*self.pairs, *(index + 1 for index in self.pairs)}

    def with_texts(self, texts: Sequence[str]) -> Self:
        """Gives each templated message its text for one row."""
        messages = list(self.messages)
        for index, text in zip(self.templated, texts, strict=True):
            messages[index] = with_text(messages[index], text)
        return replace(self, messages=messages, templated=())

    def assemble(self, demonstrations: Sequence[Sequence[Json]], question: Sequence[Json]) -> list[Json]:
        """Puts these turns in their places. Demonstrations that have no place go just before the question."""
        placed = dict(zip(self.pairs, demonstrations, strict=False))
        replaced = self._demonstration_indices
        messages: list[Json] = []
        for index, message in enumerate(self.messages):
            if index == self.question:
                for turns in demonstrations[len(placed) :]:
                    messages += turns
                messages += question
            elif index in replaced:
                messages += placed.get(index, ())
            else:
                messages.append(message)
        return messages


def text_of(message: Json) -> str:
    """Returns a message's content as one text, even if it comes in parts."""
    content = message["content"]
    return content if isinstance(content, str) else PART_SEPARATOR.join(part["text"] for part in content)


def with_text(message: Json, text: str) -> Json:
    """Returns the message with another text. Unchanged parts at either end of it stay separate parts."""
    if isinstance(message["content"], str):
        return {**message, "content": text}
    parts = list(message["content"])
    leading: list[Json] = []
    while len(parts) > 1 and text.startswith(parts[0]["text"] + PART_SEPARATOR):
        text = text.removeprefix(parts[0]["text"] + PART_SEPARATOR)
        leading.append(parts.pop(0))
    trailing: list[Json] = []
    while len(parts) > 1 and text.endswith(PART_SEPARATOR + parts[-1]["text"]):
        text = text.removesuffix(PART_SEPARATOR + parts[-1]["text"])
        trailing.insert(0, parts.pop())
    return {**message, "content": [*leading, {**parts[0], "text": text}, *trailing]}
