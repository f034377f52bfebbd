"""What an evaluation runs on: the task, which a run folder may bring along, and its test questions."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sio.data import in_memory
from sio.data.dataset import TaskData, load_task, load_tasks
from sio.data.task import IN_PROMPT, Task, build_task
from sio.evaluation.leaks import TrainedRows, demonstrated, row_of
from sio.inference.models import without_long_demonstrations as without_long_demonstrations
from sio.prompts.question import Question, sample
from sio.storage.run import Run, StoredRecipe
from sio.support.errors import UserError
from sio.support.files import MAX_BYTES, file_digest
from sio.support.functions import is_function, was_passed
from sio.support.progress import log
from sio.support.seeds import digest

_FILES = ("data", "test_data", "demos")


class TrainingProvenance:
    """What a run was trained on. Its folder may come from anyone, so what it names is checked first."""

    def __init__(self, run: Run, trusted: bool) -> None:
        self.manifest, self.tasks, self.trusted = run.manifest, run.recipe.tasks, trusted
        in_memory.look_in(run.folder)

    @cached_property
    def rows(self) -> list[TrainedRows]:
        """For each task. An earlier run stored only its prompts' keys, so its data is read again."""
        keys, stored = set(self.manifest.trained_on), self.manifest.rows
        found = (
            ([row_of(q) for q in _everything(data) if q.key in keys] for data in self._loaded)
            if stored is None
            else stored
        )
        return list(map(TrainedRows, found))

    def is_own(self, data: TaskData) -> bool:
        """Whether these are the very questions of one of its tasks, in the same words."""
        recipe = self.manifest.recipe
        with suppress(UserError):
            used = for_training(data, recipe)
            return used.fingerprint() in self.manifest.data_fingerprints
        return False

    def check(self, task: Task, flags: Task) -> Task:
        """Refuses the run's task if it calls code unasked, or names a file that the run did not read."""
        for name in task.functions:
            if not (self.trusted or name in flags.functions or was_passed(name)):
                raise UserError(f"The run's task calls {name}. Pass --trust-remote-code to run that code.")
        for field in _FILES:
            name = getattr(task, field)
            if (
                name
                and name != IN_PROMPT
                and field not in flags.model_fields_set
                and not self._has_read(name, field)
            ):
                raise UserError(
                    f"The run names {name} as its {field}, and that is not what it held during training. "
                    f"To use it as it is now, name it yourself: --{field.replace('_', '-')} FILE."
                )
        if task.prompt and "prompt" not in flags.model_fields_set:
            for warning in task.prompt.changed():
                log.warning(warning)
        return task

    def _has_read(self, name: str, field: str) -> bool:
        if not Path(name).exists() or (self.manifest.files or {}).get(name) == _digest(Path(name)):
            return True
        if self._runs_code and any(
            self.is_own(data) for data in self._loaded if getattr(data.task, field) == name
        ):
            return True
        # Data grows and is corrected. It is still the run's while it holds most of the run's rows.
        for data, rows in zip(self._loaded, self.rows, strict=False):
            if field == "data" and data.task.data == name:
                known = (
                    len(rows.rows) if self.manifest.rows else len(self.manifest.trained_on) / len(self.tasks)
                )
                return _found(rows, data) > known / 2
        return False

    @cached_property
    def _runs_code(self) -> bool:
        return self.trusted or all(was_passed(name) for task in self.tasks for name in task.functions)

    @cached_property
    def _loaded(self) -> list[TaskData]:
        """The run's tasks as their files are today, or none. An error might quote a file."""
        tasks = self.tasks if self._runs_code else list(map(_without_code, self.tasks))
        with suppress(UserError):
            return load_tasks(tasks)
        return []


class Selection(NamedTuple):
    questions: list[Question]
    left_out: list[str]
    """The keys of those that the model has seen."""
    warnings: list[str]


def named_files(tasks: Iterable[Task]) -> dict[str, str]:
    names = (getattr(task, field) for task in tasks for field in _FILES)
    return {name: _digest(Path(name)) for name in names if name and Path(name).exists()}


def choose_task(past: TrainingProvenance | None, task: str | Path | Task | None, flags: Task) -> TaskData:
    own = {entry.name: entry for entry in past.tasks} if past else {}
    if past and isinstance(task, str) and task in own:
        return load_task(past.check(build_task(own[task], flags), flags))
    if task is not None or past is None:
        return load_task(build_task(task, flags))
    matching = [entry for entry in own.values() if flags.data in (None, entry.data)]
    if len(matching) > 1:
        raise UserError(f"The run has several tasks. Pick one with --task: {', '.join(map(str, own))}.")
    if matching:
        return load_task(past.check(build_task(matching[0], flags), flags))
    # Other data is the same task only if the run's columns and every one of its labels are there.
    first = next(iter(own.values()))
    if first.prompt:  # the prompt is the task, whatever the rows call their columns
        asked = past.check(build_task(first.replace(name=None), flags), flags)
        with suppress(UserError):
            return load_task(asked)
        return load_task(build_task(first.replace(name=None, input=None, template=None, target=None), flags))
    if flags.labels in (None, first.labels):
        asked = past.check(build_task(first.replace(name=None), flags), flags)
        with suppress(UserError):
            data = load_task(asked)
            if {question.target for question in (*data.train, *data.test)} >= set(first.labels or ()):
                return data
    return load_task(build_task(Task(chat=first.chat, layout=first.layout, shots=first.shots), flags))


def choose_questions(
    data: TaskData, past: TrainingProvenance | None, limit: int | None, seed: int
) -> Selection:
    if limit is not None and limit < 1:
        raise UserError("--limit must be at least 1.")
    drawn, warnings = sample(data.test, limit, seed), []
    seen = {"are among the demonstrations, with their options in another order": demonstrated(data, drawn)}
    if past is not None:
        keys, reworded = (
            set(past.manifest.trained_on),
            not past.is_own(data),
        )
        seen["the run was trained on"] = [
            q for q in drawn if q.key in keys or any(r.like(q, reworded) for r in past.rows)
        ]
        warnings += _untraced(past, data) if reworded else []
    left_out = {question.key for own in seen.values() for question in own}
    warnings += [f"Left out {len(own)} questions that {cause}." for cause, own in seen.items() if own]
    questions = [question for question in drawn if question.key not in left_out]
    if not questions:
        cause = (
            " ".join(["All would leak.", *warnings])
            if drawn
            else "A fifth of the rows are held out, and that is none."
        )
        raise UserError(f"There are no test questions. {cause} Add rows, or give --test-data FILE.")
    return Selection(questions, sorted(left_out), warnings)


def for_training(data: TaskData, recipe: StoredRecipe) -> TaskData:
    """The questions that a run uses. Without labels they lose their targets here, so none can leak."""
    limit, seed, most_validated = recipe.limit, recipe.seed, recipe.validation.questions
    labelled = sum(question.target is not None for question in (*data.train, *data.validation))
    few = recipe.few_labels and 0 < 2 * labelled < len(data.train) + len(data.validation)

    def usable(questions: list[Question]) -> list[Question]:
        if recipe.use_labels:
            return [question for question in questions if question.target is not None]
        if few:
            return questions
        return [
            replace(q, target=None, solution=None, accepted=(), right_item=None, row={}) for q in questions
        ]

    def chosen(questions: list[Question], most: int | None) -> list[Question]:
        return sorted(sample(questions, None, seed), key=lambda question: question.target is None)[:most]

    train, spare = usable(data.train), usable(data.validation)
    held_out = min(most_validated, max(8, limit or most_validated))
    if few:  # a tenth of a few would check nothing
        wanted = min(labelled // 3, held_out) - sum(question.target is not None for question in spare)
        lent = chosen(train, max(0, wanted))
        train, spare = [question for question in train if question not in lent], [*spare, *lent]
    train, validation = chosen(train, limit), chosen(spare, held_out)
    if not train or not validation:
        advice = (
            "Add rows." if usable(data.train) == data.train else "Add rows with targets, or pass --no-labels."
        )
        raise UserError(
            f"{data.task.name} leaves {len(train)} questions to train on "
            f"and {len(validation)} to validate on. {advice}"
        )
    return replace(data, train=train, validation=validation)


def _untraced(past: TrainingProvenance, data: TaskData) -> list[str]:
    """The warning, if some of the run's rows may be here in a form that cannot be recognised."""
    found, total = max(((_found(rows, data), len(rows.rows)) for rows in past.rows), default=(0, 0))
    if past.manifest.rows is None and sum(len(rows.rows) for rows in past.rows) < len(
        past.manifest.trained_on
    ):
        total = len(past.manifest.trained_on)
    return [
        f"{total - found} of the {total} rows that the run was trained on are not in this data as they "
        "were. If they were edited, sio cannot tell them from new rows, and they may leak into the test."
    ] * (found < total)


def _found(rows: TrainedRows, data: TaskData) -> int:
    return len({row for question in _everything(data) for row in rows.like(question, reworded=True)})


def _everything(data: TaskData) -> list[Question]:
    return [*data.demonstration, *data.train, *data.validation, *data.test]


def _without_code(task: Task) -> Task:
    return task.replace(noise="order", answer="text" if is_function(task.answer) else task.answer)


def _digest(path: Path) -> str:
    files = sorted([*path.glob("*"), *path.glob("data/*")]) if path.is_dir() else [path]
    return digest(
        [file_digest(file) for file in files if file.is_file() and file.stat().st_size <= MAX_BYTES]
    )
