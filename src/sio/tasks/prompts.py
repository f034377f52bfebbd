"""A few-shot prompt, as chat messages or as plain text."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from sio.tasks.questions import Question
from sio.tasks.spec import Task

INPUT_CUE, OUTPUT_CUE = "Input:", "Output:"
SEPARATOR = "\n\n"
"""Between demonstrations; so in plain text, a blank line ends a response."""


class Message(TypedDict):
    role: str
    content: str


class Prompt(NamedTuple):
    task: Task
    demonstrations: Sequence[tuple[str, str]]
    question: str
    sources: Sequence[Question] = ()
    """The demonstrations as the data has them."""

    def text(self) -> str:
        return _join(self.task.system, self._block())

    def messages(self) -> list[Message]:
        if self.task.layout == "block":
            turns = [("system", _join(self.task.system)), ("user", self._block())]
        else:
            turns = [("system", _join(self.task.system, self.task.instruction))]
            for question, response in self.demonstrations:
                turns += [("user", question), ("assistant", response)]
            turns.append(("user", self.question))
        return [Message(role=role, content=content) for role, content in turns if content]

    def _block(self) -> str:
        # No space after the last cue: it belongs to the response's first token.
        shown = [
            f"{INPUT_CUE} {question}\n{OUTPUT_CUE} {response}" for question, response in self.demonstrations
        ]
        return _join(self.task.instruction, *shown, f"{INPUT_CUE} {self.question}\n{OUTPUT_CUE}")


def fold_system(messages: list[Message]) -> list[Message]:
    """For chat templates with no system role: the text opens the first user turn."""
    if messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [Message(role="user", content=_join(system["content"], first["content"])), *rest]


def _join(*parts: str | None) -> str:
    return SEPARATOR.join(filter(None, parts))
