"""Sorts the keywords that several commands share into the model's settings and the task's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sio.data.dataset import read_options_for
from sio.data.prompt.envelopes import holds_a_request
from sio.data.streaming import RowStream
from sio.data.task import Task
from sio.data.task_files import build_task
from sio.evaluation.task import TaskChoice
from sio.inference.models import ModelConfig

TASK_FLAGS = (
    *("data", "test_data", "demos", "prompt", "input", "target", "labels", "class_mix", "choices", "reorder"),
    *("positions", "right_item", "cluster", "encoding", "sheet", "kind", "answer", "shots", "noise"),
    *("requests", "list"),
)
"""The fields of `Task` that the command line takes. The rest go in a task file."""


def split_options(model: Any, options: Mapping[str, Any]) -> tuple[ModelConfig, Task]:
    """Returns the model's settings and the task's. A keyword that is None keeps its default."""
    model_options = {name: value for name, value in options.items() if name in ModelConfig.model_fields}
    task_options = {name: value for name, value in options.items() if name not in model_options}
    return ModelConfig.of(model=model, **model_options), Task.of(**task_options)


def log_task(choice: TaskChoice) -> Task | None:
    """Returns the chosen task if its questions come from a log, and otherwise None."""
    if choice.origin is None or not choice.candidates:
        task = _with_log_as_requests(build_task(choice.requested, choice.flags))
        return task if task.requests else None
    task = build_task(choice.candidates[0], choice.flags)
    if not task.requests:
        return None
    return choice.origin.check(build_task(choice.stored_task(), choice.flags), choice.flags)


def _with_log_as_requests(task: Task) -> Task:
    """Takes test data for a log if its rows are whole requests, and no flag says what else to reorder."""
    lacks_demonstrations = task.shots and not (task.data or task.demos or task.prompt or task.requests)
    if not (lacks_demonstrations and task.test_data and Path(task.test_data).is_file()):
        return task
    first_row = next(iter(RowStream(task.test_data, read_options_for(task))), None)
    if first_row is None or not holds_a_request(first_row.record):
        return task
    return task.replace(requests=task.test_data, test_data=None)
