"""What one evaluation asks, whatever kind of model it asks it of."""

import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sio.data.dataset import TaskData
from sio.evaluation.plan import Plan
from sio.evaluation.protocol import CHECKED, Protocol
from sio.folders.records import Record
from sio.prompts.question import Question


@dataclass(frozen=True)
class Audit:
    data: TaskData
    questions: Sequence[Question]
    protocol: Protocol
    seed: int
    controls: bool

    @property
    def checked(self) -> Sequence[Question]:
        return self.questions[:CHECKED] if self.controls else ()

    def draw(self, question: Question) -> tuple[object, ...]:
        """Seeds a question's variants. Fixed demonstrations come in the same orders for all."""
        return "evaluation", self.seed, None if self.data.task.demos else question.key


class Subject(typing.Protocol):
    """A model under audit. Making one renders every prompt, and neither loads weights nor sends a request."""

    settings: dict[str, Any]
    warnings: list[str]

    def plan(self, settings: Mapping[str, Any]) -> Plan: ...

    def measure(self, start: int) -> Iterator[list[Record]]:
        """The records of the questions from `start` on, batch by batch."""
