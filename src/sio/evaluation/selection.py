"""What an evaluation runs on: the task, which a run folder may bring along, and its test questions."""

from collections.abc import Iterable
from pathlib import Path

from sio.data.dataset import TaskData, load_task
from sio.data.task import Task, build_task
from sio.folders.run import Run
from sio.prompts.question import Question, sample
from sio.support.errors import UserError
from sio.support.functions import was_passed


def choose_task(run: Run | None, task: str | Path | Task | None, flags: Task, trusted: bool) -> TaskData:
    own = {entry.name: entry for entry in run.recipe.tasks} if run else {}
    if not trusted and (task is None or (isinstance(task, str) and task in own)):
        _refuse_code(own.values(), flags)
    if isinstance(task, str) and task in own:
        task = own[task]
    if task is not None or not own:
        return load_task(build_task(task, flags))
    matching = [entry for entry in own.values() if flags.data in (None, entry.data)]
    if len(matching) > 1:
        raise UserError(f"The run has several tasks. Pick one with --task: {', '.join(map(str, own))}.")
    if matching:
        return load_task(build_task(matching[0], flags))
    # Other data is the same task only if the run's columns and every one of its labels are there.
    first = next(iter(own.values()))
    if flags.labels in (None, first.labels):
        try:
            data = load_task(build_task(first.replace(name=None), flags))
            if {question.target for question in (*data.train, *data.test)} >= set(first.labels or ()):
                return data
        except UserError:
            pass
    return load_task(build_task(Task(chat=first.chat, layout=first.layout, shots=first.shots), flags))


def _refuse_code(tasks: Iterable[Task], flags: Task) -> None:
    """A run folder may come from anyone, so the functions that it names run only when asked for."""
    for name in (name for task in tasks for name in build_task(task, flags).functions):
        if name not in flags.functions and not was_passed(name):
            raise UserError(f"The run's task calls {name}. Pass --trust-remote-code to run that code.")


def choose_questions(
    data: TaskData, run: Run | None, limit: int | None, seed: int
) -> tuple[list[Question], list[str]]:
    """The test questions, and the keys of those left out because the run was trained on them."""
    if limit is not None and limit < 1:
        raise UserError("--limit must be at least 1.")
    drawn = sample(data.test, limit, seed)
    trained = frozenset(run.manifest.trained_on) if run is not None else frozenset()
    questions = [question for question in drawn if question.key not in trained]
    if not questions:
        cause = (
            "the run was trained on all of them"
            if drawn
            else "a fifth of the rows are held out, and that is none"
        )
        raise UserError(f"There are no test questions: {cause}. Add rows, or give --test-data FILE.")
    return questions, [question.key for question in drawn if question.key in trained]
