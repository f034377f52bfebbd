"""This module reads a task from its TOML file, and lays the user's flags over it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sio.data.task import SOURCE_FIELDS, Task
from sio.support.functions import resolve_function_paths
from sio.support.settings import find_toml, read_toml

_BUILT_IN_TASKS = Path(__file__).parent / "builtin"
_ROW_FIELDS = (*SOURCE_FIELDS, "input", "template", "prompt")
"""A task that has any of these is one for rows, and says nothing of how a log is read."""


def read_task_file(name: str | Path) -> dict[str, Any]:
    """Reads the settings of a task file, or of the built-in task of this name."""
    path = find_toml(name, _BUILT_IN_TASKS, "task")
    return {"name": path.stem, **resolve_task_paths(read_toml(path), path.parent)}


def resolve_task_paths(fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Resolves the paths among a task's fields against the folder of the file that they were written in."""
    resolved = dict(fields)
    for key in ("answer", "noise"):
        if key in fields:
            resolved[key] = resolve_function_paths(fields[key], folder)
    for key in (*SOURCE_FIELDS, "prompt", "requests"):
        if isinstance(fields.get(key), str) and (folder / fields[key]).exists():
            resolved[key] = folder / fields[key]
    return resolved


def build_task(task: str | Path | Task | None, flags: Task) -> Task:
    """Lays the fields that were set in `flags` over a task, a task file or a built-in task."""
    if task is None:
        fields = {}
    elif isinstance(task, Task):
        fields = task.model_dump(exclude_unset=True)
    else:
        fields = read_task_file(task)
    for name in _superseded_fields(fields, flags):
        fields.pop(name, None)
    if isinstance(task, Task):
        _update_inferred_labels(fields, task, flags)
    return Task.parse(fields | flags.model_dump(exclude_unset=True))


def _superseded_fields(fields: Mapping[str, Any], flags: Task) -> list[str]:
    """Names the fields of a task that no longer apply once these flags are given."""
    given = flags.model_fields_set
    from_rows_to_log = flags.requests and any(map(fields.get, _ROW_FIELDS))
    from_log_to_rows = (flags.data or flags.test_data) and fields.get("requests")
    if from_rows_to_log or from_log_to_rows:
        return [name for name in fields if name != "thinking"]
    superseded = []
    if "requests" in given and fields.get("requests") not in (None, flags.requests):
        superseded.append("name")
    if (
        "list" in given
        and fields.get("reorder") not in (None, (flags.list,))
        and fields.get("list") != flags.list
    ):
        superseded += ["reorder", "positions", "labels", "label_numbers", "answer", "kind"]
    if "data" in given:
        superseded.append("test_data")
    if "prompt" in given:  # a prompt file words the whole prompt
        superseded += ["system", "instruction", "layout", "shots"]
        if flags.template or fields.get("prompt"):
            superseded += ["input", "template"]
        superseded += [name for name in ("demos", "thinking") if getattr(flags, name)]
    if "labels" in given:
        superseded.append("label_numbers")
    if "input" in given:
        superseded.append("template")
    if flags.kind == "choice":
        superseded.append("answer")
    return superseded


def _update_inferred_labels(fields: dict[str, Any], task: Task, flags: Task) -> None:
    """A stored task repeats its labels in its instruction and its positions in its labels. Both follow."""
    given = flags.model_fields_set
    if task.labels and task.instruction == task.default_instruction and given & {"labels", "positions"}:
        fields.pop("instruction", None)
    if "positions" in given and task.positions:
        other_labels = [label for label in task.labels or () if label not in task.positions]
        fields["labels"] = [*(flags.positions or ()), *other_labels] or None
