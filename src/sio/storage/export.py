"""The files that sio adds to an exported model, and `ExportFolder`, which finds them.

The folder is meant to be published, so the user's text goes in a prompt file beside it unless they ask.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from sio.data.task import IN_PROMPT, Task
from sio.prompts.question import Question
from sio.storage import StoredFile
from sio.support.errors import UserError
from sio.support.functions import is_function

EXPORT_MANIFEST = "sio.json"
PROMPT_FILE = "prompt_format.json"
HELD = "<held>"
"""The value of `Task.demos` when the demonstrations are fixed and no file of rows has them."""

_LOCAL_FIELDS = ("data", "test_data", "requests", "encoding", "sheet", "class_mix")


class Demonstration(BaseModel, from_attributes=True):
    """The fields of a `Question` that reach the prompt. Its items stay in the order given."""

    text: str
    target: str | None
    solution: str | None
    options: tuple[str, ...] = ()
    system: str | None = None
    history: tuple[dict[str, str], ...] = ()
    written: tuple[dict[str, Any], ...] = ()


class ExportedTask(BaseModel):
    """A run's task with its demonstrations. It names no file and no code."""

    task: Task
    demonstrations: list[Demonstration]
    drawn: bool = False
    """Whether training drew its demonstrations from the data, so that these are only one draw."""
    needs_rule: bool = False
    """Whether its answers were read by the user's function."""

    @classmethod
    def of(cls, task: Task, demonstrations: Sequence[Question]) -> Self:
        changes: dict[str, Any] = dict.fromkeys(_LOCAL_FIELDS)
        if task.demos != IN_PROMPT:
            changes["demos"] = HELD if demonstrations else None
        if task.prompt:
            changes["prompt"] = {"content": task.prompt.content}
        return cls(
            task=without_code(task).replace(**changes),
            demonstrations=demonstrations,
            drawn=task.demos is None,
            needs_rule=is_function(task.answer),
        )

    def questions(self) -> list[Question]:
        return [Question(**dict(demonstration)) for demonstration in self.demonstrations]


class QuestionHashes(BaseModel):
    """Salted hashes of some questions. `evaluation.leaks` makes and reads them."""

    keys: list[str] = []
    rows: list[list[str]] = []
    """A list for each task."""


class ExportManifest(StoredFile):
    """sio.json, which is always in the folder."""

    salt: str
    """It salts the hashes, and ties the folder to its prompt file."""
    trained_on: QuestionHashes | None
    """None if they were not recorded."""
    used_labels: bool
    """Whether the model was trained on the targets of all those questions."""
    labelled: QuestionHashes = QuestionHashes()
    """Otherwise, the few questions whose targets were read."""
    tasks: list[ExportedTask] | None
    """None if they are in the prompt file beside the folder."""


class ExportedPrompts(StoredFile):
    """The prompt file."""

    salt: str
    tasks: list[dict[str, Any]]
    """Each task's prompt, as the export's scripts read it."""
    sio_tasks: list[ExportedTask] | None = None
    """The tasks as sio reads them, if the file is beside the folder."""
    base_model: str | None = None
    """The path of an adapter's base model, if that is local and the file is beside the folder."""


class ExportFolder:
    """An export's folder, opened for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self) -> bool:
        return (self.path / EXPORT_MANIFEST).is_file()

    @property
    def prompt_file_beside(self) -> Path:
        """For the folder `model`, this is `model.prompt_format.json`."""
        folder = self.path.resolve()
        return folder.parent / f"{folder.name}.{PROMPT_FILE}"

    @cached_property
    def manifest(self) -> ExportManifest:
        return ExportManifest.read(self.path / EXPORT_MANIFEST)

    @cached_property
    def tasks(self) -> list[ExportedTask]:
        """There are none if the folder came without its prompt file."""
        tasks = self._tasks_beside() if self.manifest.tasks is None else self.manifest.tasks
        for task in (exported.task for exported in tasks):
            names_demos = task.demos not in (None, IN_PROMPT, HELD)
            names_prompt = task.prompt and task.prompt.file
            names_rows = task.data or task.test_data or task.requests
            if task.functions or names_rows or names_demos or names_prompt:
                raise UserError(f"{self.path} names code to run or a file to read, which no export does.")
        return tasks

    def _tasks_beside(self) -> list[ExportedTask]:
        file = self.prompt_file_beside
        if not file.is_file():
            return []
        prompts = ExportedPrompts.read(file)
        if prompts.salt != self.manifest.salt:
            raise UserError(f"{file} is the prompt of another export than {self.path}. Move it away.")
        return prompts.sio_tasks or []


def without_code(task: Task) -> Task:
    """Returns the task with built-in behaviour in place of the user's functions."""
    default_noise = "items" if task.reorder else "order"
    noise = [name for name in task.noise if not is_function(name)] or [default_noise]
    return task.replace(noise=noise, answer="text" if is_function(task.answer) else task.answer)
