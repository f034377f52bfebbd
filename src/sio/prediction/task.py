"""Fits the chosen task to the rows that are to be answered. They all get one set of demonstrations."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from sio.data.dataset import load_prompt, load_task
from sio.data.questions.reading import QuestionReader
from sio.data.tables import Row, Table
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.data.task_files import build_task
from sio.evaluation.provenance import TrainingProvenance
from sio.evaluation.task import TaskChoice
from sio.prediction.rows import InputRows
from sio.prompts.drawing import draw_demonstrations
from sio.prompts.question import Question
from sio.storage.export import HELD
from sio.support.errors import UserError

_FILE_FIELDS = {"data", "test_data", "encoding", "sheet"}
_ROW_FIELDS = _FILE_FIELDS | {"input", "target", "choices", "reorder", "right_item", "class_mix"}
"""These flags describe the rows to answer. They do not apply to a run's demonstrations."""


class PredictionTask(NamedTuple):
    task: Task
    data: TaskData | None = None
    """The task with its demonstrations, unless it is still to be inferred from the rows."""


def for_prediction(choice: TaskChoice) -> PredictionTask:
    """Returns as much of the chosen task as is known before the rows are read."""
    origin, flags = choice.origin, choice.flags
    if problem := choice.missing_prompt():
        raise UserError(problem)
    if origin is None or not choice.candidates:
        return PredictionTask(build_task(choice.requested, flags))

    stored = choice.stored_task()
    given = flags.model_fields_set
    for_rows = stored.replace(cluster=None, class_mix=None)
    if given & {"data", "test_data"}:
        for_rows = for_rows.replace(**dict.fromkeys(_FILE_FIELDS))
    if given & {"prompt", "demos"}:
        task = build_task(for_rows.replace(demos=None, target=None), flags)
        return PredictionTask(origin.check(task, flags))

    data = _load_stored_prompt(origin, stored, flags)
    row_fields = for_rows.model_dump(include={*_FILE_FIELDS, "cluster"}) | {"class_mix": None}
    task = build_task(data.task.replace(**row_fields), _only(flags, given & _ROW_FIELDS))
    origin.check(task.replace(demos=None, prompt=None), flags)
    return PredictionTask(task, replace(data, task=task, warnings=[], notes=()))


def _load_stored_prompt(origin: TrainingProvenance, stored: Task, flags: Task) -> TaskData:
    given = flags.model_fields_set
    if "shots" in given and flags.shots != stored.shots and not (stored.data and stored.demos is None):
        raise UserError(
            f"{origin.folder} has {stored.shots} demonstrations. For others, give --demos or --prompt."
        )
    wording = given - _ROW_FIELDS
    # By naming the run's data again, the user vouches for that file.
    vouched = (wording | {"data"}) if flags.data and flags.data == stored.data else wording
    return origin.load_prompt(build_task(stored, _only(flags, wording)), _only(flags, vouched))


def complete_from_rows(prediction_task: PredictionTask, sample: Table) -> TaskData:
    """Infers from a sample of the rows whatever the task leaves out, and reads its demonstrations."""
    task, data = prediction_task
    if data is not None:
        return data
    try:
        if task.demos or not task.shots:
            return load_prompt(task, [sample])
        data = load_task(task, [sample])
    except UserError as problem:
        answers_are_known = task.labels or task.answer or task.choices or task.reorder
        if task.shots or task.target or not answers_are_known:
            raise
        try:
            return _load_without_target(task, sample)
        except UserError:
            raise problem from None
    # A row that cannot be a demonstration is still answered.
    return replace(data, warnings=[warning for warning in data.warnings if "were left out" not in warning])


def _load_without_target(task: Task, sample: Table) -> TaskData:
    """Adds an empty target column, so that none of the user's columns is taken for one."""
    rows = [Row(row.place, row.cells | {"target": ""}) for row in sample.rows]
    data = load_prompt(task.replace(target="target"), [replace(sample, rows=rows)])
    return replace(data, task=data.task.replace(target=None))


def with_one_draw(data: TaskData, seed: int) -> TaskData:
    """Gives every row the same demonstrations, as in production."""
    task = data.task
    shown = data.demonstration
    if not task.demos:
        shown = draw_demonstrations(data.strata, task.shots, ("prediction", seed))
        task = task.replace(demos=HELD if shown else None)
    return replace(data, task=task, demonstration=shown, train=[], validation=[], test=[])


def trained_keys(provenance: TrainingProvenance | None, rows: InputRows, data: TaskData) -> set[str] | None:
    """Returns the keys of the rows whose targets the model was trained on, or None if that is not known."""
    if provenance is None or data.task.target is None:
        return set()
    seen = provenance.seen_with_targets
    if seen is None:
        return None
    shown_columns = QuestionReader(data.task, data.answer_kind, [rows.sample]).columns(rows.sample).shown
    keys = set()
    for row, question in zip(rows, rows.questions(data, []), strict=True):
        if isinstance(question, Question) and question.target is not None:
            inputs = tuple(row.record.get(column) for column in shown_columns)
            if seen.includes(replace(question, row=row.record, inputs=inputs), reworded=True):
                keys.add(question.key)
    return keys


def _only(flags: Task, names: Collection[str]) -> Task:
    return Task.parse(flags.model_dump(include=set(names)))
