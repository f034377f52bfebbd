"""The user's own messages. Only their demonstrations move, and the rest stay as they were written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = Mapping[str, Any]

_BETWEEN_PARTS = "\n"  # as vLLM and llama.cpp join them


@dataclass(frozen=True, eq=False)
class MessageTemplate:
    messages: Sequence[Json]
    """As a chat request holds them, with one for the question."""
    pairs: Sequence[int]
    """Where each demonstration's user message stands. Its answer is the next."""
    question: int
    tools: Sequence[Json] = ()
    fields: Json = field(default_factory=dict)
    """The rest of the request, for a server."""

    @property
    def fixed(self) -> list[Json]:
        moving = {self.question, *self.pairs, *(index + 1 for index in self.pairs)}
        return [message for index, message in enumerate(self.messages) if index not in moving]

    def filled(self, demonstrations: Sequence[Sequence[Json]], question: Json) -> list[Json]:
        """Any demonstrations that it has no place for go just before the question."""
        places = dict(zip(self.pairs, demonstrations, strict=False))
        taken = {*self.pairs, *(index + 1 for index in self.pairs)}
        messages: list[Json] = []
        for index, message in enumerate(self.messages):
            if index == self.question:
                messages += [own for pair in demonstrations[len(places) :] for own in pair]
                messages.append(question)
            else:
                messages += places.get(index, ()) if index in taken else [message]
        return messages


def text_of(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else _BETWEEN_PARTS.join(part["text"] for part in content)


def saying(message: Json, text: str) -> Json:
    """The message with another text. The parts at either end that still fit it stay parts of their own."""
    if isinstance(message["content"], str):
        return {**message, "content": text}
    parts, before, after = list(message["content"]), [], list[Json]()
    while len(parts) > 1 and text.startswith(edge := parts[0]["text"] + _BETWEEN_PARTS):
        text = text.removeprefix(edge)
        before.append(parts.pop(0))
    while len(parts) > 1 and text.endswith(edge := _BETWEEN_PARTS + parts[-1]["text"]):
        text = text.removesuffix(edge)
        after.insert(0, parts.pop())
    return {**message, "content": [*before, {**parts[0], "text": text}, *after]}
