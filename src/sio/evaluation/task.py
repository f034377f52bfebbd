"""Chooses the task of an audit or a prediction. A run or an export brings its own, and flags override it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sio.data.dataset import load_task
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.data.task_files import build_task
from sio.evaluation.provenance import TrainingProvenance, open_provenance
from sio.inference.models import ModelConfig
from sio.storage.export import ExportFolder
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log


class TaskChoice(NamedTuple):
    """Where a command's task comes from."""

    requested: str | Path | Task | None
    """The task that the user named, unless that was a run or an export."""
    flags: Task
    origin: TrainingProvenance | None
    """The run or export that brings the task."""
    candidates: Sequence[Task]
    """Those of its tasks that fit what the user asked for."""
    provenance: TrainingProvenance | None
    """What the model was trained on. For a served model, that is told by the origin."""

    def stored_task(self) -> Task:
        """Returns the one candidate."""
        assert self.origin is not None
        if len(self.candidates) > 1:
            names = ", ".join(str(task.name) for task in self.origin.tasks)
            raise UserError(f"{self.origin.folder} has several tasks. Pick one with --task: {names}.")
        return self.candidates[0]

    def missing_prompt(self) -> str | None:
        """Says so if an export came without its prompt, and the user gave none in its place."""
        gave_prompt = self.requested is not None or self.flags.prompt or self.flags.demos
        if self.origin is None or gave_prompt or self.origin.tasks:
            return None
        file = ExportFolder(self.origin.folder).prompt_file_beside
        return (
            f"{self.origin.folder} holds no prompt. Put the one that it was exported with at "
            f"{file}, or give --prompt FILE.json or --demos FILE."
        )


def choose_task(model: ModelConfig, task: str | Path | Task | None, flags: Task) -> TaskChoice:
    """`task` may be a task, the name of one of the model's tasks, or a run or an export that brings one."""
    provenance = open_provenance(model.folder, model.trust_remote_code)
    task_folder = user_path(task) if isinstance(task, str | Path) else None
    origin = open_provenance(task_folder, model.trust_remote_code)
    if origin is None:
        origin = provenance
    else:
        task = None
    candidates = _candidates(origin, task, flags) if origin else []
    return TaskChoice(task, flags, origin, candidates, provenance or origin)


def load_for_audit(choice: TaskChoice) -> TaskData:
    """Loads the chosen task with all of its questions."""
    origin, flags = choice.origin, choice.flags
    if origin is None or not choice.candidates:
        if warning := choice.missing_prompt():
            log.warning(f"The default prompt is audited, which may not be the trained one. {warning}")
        return load_task(build_task(choice.requested, flags))
    first = choice.candidates[0]
    if choice.requested is None and flags.data and not origin.is_data_of(first, flags.data):
        return _load_on_other_data(origin, first, flags)
    return origin.load(origin.check(build_task(choice.stored_task(), flags), flags), flags)


def _candidates(origin: TrainingProvenance, task: str | Path | Task | None, flags: Task) -> Sequence[Task]:
    if task is not None:
        return [stored for stored in origin.tasks if stored.name == task]
    of_this_data = [stored for stored in origin.tasks if flags.data and origin.is_data_of(stored, flags.data)]
    return of_this_data or origin.tasks


def _load_on_other_data(origin: TrainingProvenance, stored: Task, flags: Task) -> TaskData:
    """Other data is the same task if it has the task's columns, and all of its labels or no targets."""
    stored = stored.replace(name=None)
    if stored.prompt or flags.labels in (None, stored.labels):
        task = origin.check(build_task(stored, flags), flags)
        with suppress(UserError):
            data = origin.load(task, flags)
            targets = {question.target for question in (*data.train, *data.test)}
            if stored.prompt or targets == {None} or targets >= set(stored.labels or ()):
                return data
    if stored.prompt:  # the prompt is the task, whatever the rows call their columns
        return origin.load(build_task(stored.replace(input=None, template=None, target=None), flags), flags)
    return load_task(build_task(Task(chat=stored.chat, layout=stored.layout, shots=stored.shots), flags))
