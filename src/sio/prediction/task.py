"""The task that rows are answered under. A run or an export brings its own, and one set of demonstrations."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sio.answers.kinds import make_answer_kind
from sio.data.dataset import TaskData, load_prompt, load_task
from sio.data.prompt.reading import demonstrations
from sio.data.tables import Row, Table
from sio.data.task import IN_PROMPT, Task, build_task
from sio.evaluation.selection import TrainingProvenance
from sio.prompts.drawing import draw_demonstrations
from sio.storage.export import HELD, TASKS, ExportedTasks
from sio.storage.run import Run
from sio.support.errors import UserError

_OF_THE_FILES = {"data", "test_data", "encoding", "sheet"}
_OF_THE_ROWS = _OF_THE_FILES | {"input", "target", "choices", "reorder", "right_item", "class_mix"}


class Choice(NamedTuple):
    task: Task
    data: TaskData | None = None
    """Unless it is still to be inferred from the rows."""
    learnt: Collection[str] | None = ()
    """The keys of the questions whose targets the model was trained on. None if they are not known."""


def is_trained(folder: object) -> bool:
    return isinstance(folder, str | Path) and (Run(folder).exists() or (Path(folder) / TASKS).is_file())


def choose_task(home: Path | None, task: str | Path | Task | None, flags: Task, trusted: bool) -> Choice:
    """`home` is a run or an export. `task` may name one of its tasks."""
    if home is None:
        return Choice(build_task(task, flags))
    run = Run(home)
    exported = [] if run.exists() else ExportedTasks.read(home / TASKS).tasks
    entries = list(run.recipe.tasks) if run.exists() else [own.task for own in exported]
    learnt: Collection[str] | None = None if any(own.used_labels for own in exported) else ()
    if run.exists():
        learnt = set(run.manifest.trained_on if run.recipe.use_labels else run.manifest.labelled)
    asked = flags.model_fields_set
    named = [entry for entry in entries if task in (None, entry.name)]
    if not named and (task is not None or asked & {"prompt", "demos"}):
        return Choice(build_task(task, flags), learnt=learnt)
    if not named:
        raise UserError(f"{home} holds no prompt. Give --prompt FILE.json or --demos FILE.")
    if len(named) > 1:
        names = ", ".join(str(entry.name) for entry in entries)
        raise UserError(f"{home} has several tasks. Pick one with --task: {names}.")
    (entry,) = named
    past = TrainingProvenance(run, trusted) if run.exists() else None
    own = exported[entries.index(entry)] if exported else None
    if own and own.needs_rule and "answer" not in asked:
        raise UserError(
            f"{home} was trained with an answer rule of your own. Give it: --answer file.py:function."
        )
    if own and (entry.functions or entry.data or entry.test_data or (entry.prompt and entry.prompt.file)):
        raise UserError(f"{home / TASKS} names code to run or a file to read, which no export does.")

    for_rows = entry.replace(cluster=None, class_mix=None)
    if asked & {"data", "test_data"}:
        for_rows = for_rows.replace(data=None, test_data=None, encoding=None, sheet=None)
    if asked & {"prompt", "demos"}:
        anew = build_task(for_rows.replace(demos=None, target=None), flags)
        return Choice(past.check(anew, flags) if past else anew, learnt=learnt)
    wording = _only(flags, asked - _OF_THE_ROWS)
    if "shots" in asked and flags.shots != entry.shots and (own or entry.demos):
        raise UserError(f"{home} has {entry.shots} demonstrations. For others, give --demos or --prompt.")
    if past:
        named_too = {"data"} if flags.data and flags.data == entry.data else set()
        data = demonstrated(past, build_task(entry, wording), _only(flags, asked - _OF_THE_ROWS | named_too))
    else:
        data = without_rows(build_task(entry, wording))
        data = replace(data, demonstration=own.questions() if own else [])
    columns = for_rows.model_dump(include={*_OF_THE_FILES, "cluster"}) | {"class_mix": None}
    settled = build_task(data.task.replace(**columns), _only(flags, asked & _OF_THE_ROWS))
    if past:
        past.check(settled.replace(demos=None, prompt=None), flags)
    return Choice(settled, replace(data, task=settled, warnings=[], notes=()), learnt)


def demonstrated(past: TrainingProvenance, task: Task, flags: Task) -> TaskData:
    """A run's task with its demonstrations. Its data is read only if they are drawn from that."""
    past.check(task.replace(data=None, test_data=None, demos=None), flags)
    if task.demos == IN_PROMPT or not task.shots:
        data = without_rows(task)
        return replace(data, demonstration=demonstrations(task, data.answer_kind))
    try:
        if task.demos:
            past.check(task.replace(data=None, test_data=None), flags)
            return load_prompt(task.replace(right_item=None), ())
        return load_task(past.check(task.replace(test_data=None), flags))
    except UserError:
        raise UserError(
            f"The run's demonstrations come from {task.demos or task.data}, which is gone, has changed, or "
            "does not fit these flags. Restore it, or give --demos FILE or --prompt FILE.json."
        ) from None


def settle(choice: Choice, sample: Table) -> TaskData:
    if choice.data is not None:
        return choice.data
    task = choice.task
    try:
        if task.demos or not task.shots:
            return load_prompt(task, [sample])
        data = load_task(task, [sample])  # what it leaves out of the draw is still answered
        return replace(data, warnings=[own for own in data.warnings if "were left out" not in own])
    except UserError as problem:
        if task.shots or task.target or not (task.labels or task.answer or task.choices or task.reorder):
            raise
        # No target is needed, so none of the other columns has to be one.
        blank = replace(sample, rows=[Row(row.place, row.cells | {"target": ""}) for row in sample.rows])
        try:
            data = load_prompt(task.replace(target="target"), [blank])
        except UserError:
            raise problem from None
        return replace(data, task=data.task.replace(target=None))


def with_one_draw(data: TaskData, seed: int) -> TaskData:
    """Every row gets the same demonstrations, as in production."""
    task, shown = data.task, data.demonstration
    if not task.demos:
        shown = draw_demonstrations(data.strata, task.shots, ("prediction", seed))
        task = task.replace(demos=HELD if shown else None)
    return replace(data, task=task, demonstration=shown, train=[], validation=[], test=[])


def without_rows(task: Task) -> TaskData:
    return TaskData(task, make_answer_kind(task.answer or "text", task.labels or ()), [], [], [], [], [])


def _only(flags: Task, names: Collection[str]) -> Task:
    return Task.parse(flags.model_dump(include=set(names)))
