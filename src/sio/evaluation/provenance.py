"""What a trained model has seen: its tasks, their demonstrations, and the questions that it was trained on.

A run and an export each record this in their own way. Either may come from anyone, so the files and the
code that it names are checked before they are used.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sio.answers.kinds import make_answer_kind
from sio.data import in_memory
from sio.data.dataset import load_prompt, load_task, load_tasks
from sio.data.prompt.reading import demonstrations
from sio.data.task import IN_PROMPT, Task
from sio.data.task_data import TaskData
from sio.evaluation.leaks import (
    HashedKeys,
    HashedRows,
    SeenQuestions,
    TrainedRows,
    all_questions,
    count_present,
    row_of,
    salted_hash,
)
from sio.evaluation.training_data import for_training, source_digest
from sio.storage.export import HELD, ExportedTask, ExportFolder, ExportManifest, QuestionHashes
from sio.storage.run import Run
from sio.support.errors import UserError
from sio.support.functions import is_function, was_passed
from sio.support.progress import log
from sio.support.seeds import digest

UNKNOWN_ROWS = (
    "This export does not record its training rows. If any are among these, its figures are too good. "
    "Export the run again to record them."
)


class TrainingProvenance(ABC):
    """What `eval` and `predict` need to know of a run or an export. `flags` are the user's task flags."""

    folder: Path

    @property
    @abstractmethod
    def tasks(self) -> Sequence[Task]: ...

    @property
    @abstractmethod
    def seen(self) -> SeenQuestions | None:
        """The questions that it was trained on, or None if they were not recorded."""

    @property
    @abstractmethod
    def seen_with_targets(self) -> SeenQuestions | None:
        """Those of them whose targets it was trained on."""

    @abstractmethod
    def is_data_of(self, task: Task, source: str) -> bool:
        """Whether `source` is the data of this one of its tasks."""

    @abstractmethod
    def has_same_wording(self, data: TaskData) -> bool:
        """Whether these are known to be the very questions of one of its tasks, in the same words."""

    @abstractmethod
    def check(self, task: Task, flags: Task) -> Task:
        """Returns a task that was made from one of its own, or refuses it."""

    @abstractmethod
    def load(self, task: Task, flags: Task) -> TaskData:
        """Loads a checked task with all of its questions."""

    @abstractmethod
    def load_prompt(self, task: Task, flags: Task) -> TaskData:
        """Loads one of its tasks with its demonstrations, and reads no more than that takes."""

    def count_untraced(self, data: TaskData) -> tuple[int, int]:
        """Returns how many training rows the data lacks, and of how many, for the best matching task."""
        by_task = self.seen.rows if self.seen else ()
        present, total = max(((count_present(rows, data), len(rows)) for rows in by_task), default=(0, 0))
        return total - present, total


class RunProvenance(TrainingProvenance):
    def __init__(self, run: Run, trusted: bool) -> None:
        self.folder = run.folder
        self._manifest = run.manifest
        self._trusted = trusted
        in_memory.register_run(run.folder)

    @property
    def tasks(self) -> Sequence[Task]:
        return self._manifest.recipe.tasks

    @cached_property
    def seen(self) -> SeenQuestions:
        return SeenQuestions(set(self._manifest.trained_on), self._rows)

    @cached_property
    def seen_with_targets(self) -> SeenQuestions:
        if self._manifest.recipe.use_labels:
            return self.seen
        return SeenQuestions(set(self._manifest.labelled), self._labelled_rows)

    def is_data_of(self, task: Task, source: str) -> bool:
        return task.data == source

    def has_same_wording(self, data: TaskData) -> bool:
        with suppress(UserError):
            return for_training(data, self._manifest.recipe).fingerprint() in self._manifest.data_fingerprints
        return False

    def check(self, task: Task, flags: Task) -> Task:
        """Refuses a task that calls code unasked, or that names a file which the run did not read."""
        for name in task.functions:
            if not (self._trusted or name in flags.functions or was_passed(name)):
                raise UserError(f"The run's task calls {name}. Pass --trust-remote-code to run that code.")
        for field in ("data", "test_data", "demos", "requests"):
            name = getattr(task, field)
            is_named_by_run = name and name != IN_PROMPT and field not in flags.model_fields_set
            if is_named_by_run and not self._has_read(name, field):
                raise UserError(
                    f"The run names {name} as its {field}, and that is not what it held during training. "
                    f"To use it as it is now, name it yourself: --{field.replace('_', '-')} FILE."
                )
        if task.prompt and "prompt" not in flags.model_fields_set:
            for warning in task.prompt.changed():
                log.warning(warning)
        return task

    def load(self, task: Task, flags: Task) -> TaskData:
        return load_task(task)

    def load_prompt(self, task: Task, flags: Task) -> TaskData:
        self.check(task.replace(data=None, test_data=None, demos=None), flags)
        if task.demos == IN_PROMPT or not task.shots:
            data = without_questions(task)
            return replace(data, demonstration=demonstrations(task, data.answer_kind))
        try:
            if task.demos:
                self.check(task.replace(data=None, test_data=None), flags)
                return load_prompt(task.replace(right_item=None), ())
            return load_task(self.check(task.replace(test_data=None), flags))
        except UserError:
            raise UserError(
                f"The run's demonstrations come from {task.demos or task.data}, which is gone, has changed, "
                "or does not fit these flags. Restore it, or give --demos FILE or --prompt FILE.json."
            ) from None

    def count_untraced(self, data: TaskData) -> tuple[int, int]:
        untraced, total = super().count_untraced(data)
        trained = len(self._manifest.trained_on)
        if self._manifest.rows is None and sum(map(len, self._rows)) < trained:
            return untraced + trained - total, trained
        return untraced, total

    def export_manifest(self, tasks: list[ExportedTask] | None) -> ExportManifest:
        """Returns what an export of the run records, with its questions as salted hashes."""
        manifest = self._manifest
        # It cannot be guessed without all of the rows, and is the same in each export of the run.
        salt = digest(
            manifest.trained_on, manifest.data_fingerprints, manifest.recipe.model_dump(mode="json")
        )

        def hashed(keys: Collection[str], by_task: Sequence[TrainedRows]) -> QuestionHashes:
            key_hashes = sorted(salted_hash(salt, key) for key in keys)
            return QuestionHashes(keys=key_hashes, rows=[rows.hashes(salt) for rows in by_task])

        return ExportManifest(
            salt=salt,
            trained_on=hashed(manifest.trained_on, self._rows),
            used_labels=manifest.recipe.use_labels,
            labelled=hashed(manifest.labelled, self._labelled_rows),
            tasks=tasks,
        )

    @cached_property
    def _rows(self) -> list[TrainedRows]:
        if self._manifest.rows is None:
            return self._read_rows(set(self._manifest.trained_on))
        return list(map(TrainedRows, self._manifest.rows))

    @cached_property
    def _labelled_rows(self) -> list[TrainedRows]:
        return self._read_rows(set(self._manifest.labelled)) if self._manifest.labelled else []

    def _read_rows(self, keys: Collection[str]) -> list[TrainedRows]:
        """Finds the rows of the questions with these keys in each task's data."""
        return [
            TrainedRows(row_of(question) for question in all_questions(data) if question.key in keys)
            for data in self._loaded_tasks
        ]

    def _has_read(self, name: str, field: str) -> bool:
        path = Path(name)
        if not path.exists() or (self._manifest.files or {}).get(name) == source_digest(path):
            return True
        readers = [data for data in self._loaded_tasks if getattr(data.task, field) == name]
        if self._may_run_code and any(map(self.has_same_wording, readers)):
            return True
        # Data grows and is corrected. It is still the run's while it holds most of the run's rows.
        mean_rows_per_task = len(self._manifest.trained_on) / len(self.tasks)
        for data, rows in zip(self._loaded_tasks, self._rows, strict=False):
            if field in ("data", "requests") and getattr(data.task, field) == name:
                trained = len(rows) if self._manifest.rows else mean_rows_per_task
                return count_present(rows, data) > trained / 2
        return False

    @cached_property
    def _may_run_code(self) -> bool:
        return self._trusted or all(was_passed(name) for task in self.tasks for name in task.functions)

    @cached_property
    def _loaded_tasks(self) -> list[TaskData]:
        """The tasks as their files are today. An error is not shown, since it might quote a private file."""
        tasks = self.tasks
        if not self._may_run_code:
            tasks = [
                task.replace(noise="order", answer="text" if is_function(task.answer) else task.answer)
                for task in tasks
            ]
        with suppress(UserError):
            return load_tasks(tasks)
        return []


class ExportProvenance(TrainingProvenance):
    def __init__(self, export: ExportFolder) -> None:
        self.folder = export.path
        self._export = export

    @property
    def tasks(self) -> Sequence[Task]:
        return [exported.task for exported in self._export.tasks]

    @cached_property
    def seen(self) -> SeenQuestions | None:
        hashes = self._export.manifest.trained_on
        return None if hashes is None else self._questions(hashes)

    @cached_property
    def seen_with_targets(self) -> SeenQuestions | None:
        manifest = self._export.manifest
        return self.seen if manifest.used_labels else self._questions(manifest.labelled)

    def is_data_of(self, task: Task, source: str) -> bool:
        """An export names no file, but a task is by default named after its own."""
        return task.name == Path(source).stem

    def has_same_wording(self, data: TaskData) -> bool:
        return False

    def check(self, task: Task, flags: Task) -> Task:
        if self._exported(task).needs_rule and "answer" not in flags.model_fields_set:
            raise UserError(
                f"{self.folder} was trained with an answer rule of your own. "
                "Give it: --answer file.py:function."
            )
        return task

    def load(self, task: Task, flags: Task) -> TaskData:
        """Demonstrations that training drew from its data are drawn from this data, as they are for a run."""
        if task.demos != HELD:
            return load_task(task)
        exported = self._exported(task)
        if task.shots != exported.task.shots or (exported.drawn and task.data):
            return load_task(task.replace(demos=None))
        zero_shot = task.replace(demos=None, shots=0)
        try:
            data = load_task(zero_shot)
        except UserError:
            if flags.target:
                raise
            data = load_task(zero_shot.replace(target=None))  # only the demonstrations may have had targets
        shown = exported.questions()
        shown_keys = {question.key for question in shown}
        return replace(
            data,
            task=data.task.replace(demos=HELD, shots=task.shots),
            demonstration=shown,
            train=[*data.demonstration, *data.train],
            test=[question for question in data.test if question.key not in shown_keys],
        )

    def load_prompt(self, task: Task, flags: Task) -> TaskData:
        self.check(task, flags)
        return replace(without_questions(task), demonstration=self._exported(task).questions())

    def _exported(self, task: Task) -> ExportedTask:
        """A task that has lost its name is the first one, put to other data."""
        tasks = self._export.tasks
        return next((exported for exported in tasks if exported.task.name == task.name), tasks[0])

    def _questions(self, hashes: QuestionHashes) -> SeenQuestions:
        salt = self._export.manifest.salt
        return SeenQuestions(HashedKeys(salt, hashes.keys), [HashedRows(salt, rows) for rows in hashes.rows])


def open_provenance(folder: Path | None, trusted: bool) -> TrainingProvenance | None:
    """Opens a run or an export, and returns None for anything else. A `trusted` run may run its code."""
    if folder is None:
        return None
    if Run(folder).exists():
        return RunProvenance(Run(folder), trusted)
    export = ExportFolder(folder)
    return ExportProvenance(export) if export.exists() else None


def without_questions(task: Task) -> TaskData:
    answer_kind = make_answer_kind(task.answer or "text", task.labels or ())
    return TaskData(task, answer_kind, demonstration=[], train=[], validation=[], test=[], warnings=[])
