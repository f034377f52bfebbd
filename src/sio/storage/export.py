"""The tasks that an export brings along, each with its demonstrations."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel

from sio.data.task import IN_PROMPT, Task
from sio.prompts.question import Question
from sio.storage import StoredFile
from sio.support.functions import is_function

TASKS = "sio.json"
HELD = "<held>"
"""`Task.demos`, where they are fixed and no file has them."""


class Demonstration(BaseModel, from_attributes=True):
    """The fields of a `Question` that reach the prompt. Its own items stay in the order given."""

    text: str
    target: str | None
    solution: str | None
    options: tuple[str, ...] = ()
    system: str | None = None
    history: tuple[dict[str, str], ...] = ()
    written: tuple[dict[str, Any], ...] = ()


class ExportedTask(BaseModel):
    task: Task
    """It names no file and no code."""
    demonstrations: list[Demonstration]
    needs_rule: bool = False
    """Whether its answers were read by the user's own function."""
    used_labels: bool = False

    @classmethod
    def of(cls, task: Task, shown: Sequence[Question], used_labels: bool) -> Self:
        files = dict.fromkeys(("data", "test_data", "encoding", "sheet", "cluster", "class_mix"))
        files["demos"] = IN_PROMPT if task.demos == IN_PROMPT else HELD if shown else None
        own = without_code(task).replace(**files, prompt=task.prompt and {"content": task.prompt.content})
        return cls(
            task=own, demonstrations=shown, needs_rule=is_function(task.answer), used_labels=used_labels
        )

    def questions(self) -> list[Question]:
        return [Question(**dict(own)) for own in self.demonstrations]


class ExportedTasks(StoredFile):
    """sio.json"""

    tasks: list[ExportedTask]


def without_code(task: Task) -> Task:
    noise = [name for name in task.noise if not is_function(name)] or ["items" if task.reorder else "order"]
    return task.replace(noise=noise, answer="text" if is_function(task.answer) else task.answer)
