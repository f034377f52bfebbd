"""A task: where its data is, how a row becomes a prompt, and how an answer is read."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic import Field, field_validator

from sio.answers.rules import RULES, LabelRule
from sio.prompts.drawing import KINDS
from sio.prompts.variant import Frame
from sio.support.functions import beside, is_function, name_of
from sio.support.settings import Settings, find_toml, read_toml

_BUILT_IN = Path(__file__).parent / "builtin"
_SOURCES = ("data", "test_data", "demos")
_NOISES = tuple(name for kind in KINDS for name in kind.names)


class Task(Settings):
    """What is left as None is inferred from the data."""

    name: str | None = None
    data: str | None = None
    """A file, a folder or a hub id (`owner/name`, or `owner/name:subset`)."""
    test_data: str | None = None
    demos: str | None = None
    """A file of demonstrations for every question. Its own order is the first variant."""
    input: tuple[str, ...] | None = None
    """The column that holds the question, or several."""
    template: str | None = None
    """Jinja over a row's columns, in place of `input`."""
    choices: tuple[str, ...] | None = None
    """The column that lists each row's own options, or a column for each option."""
    target: str | None = None
    labels: tuple[str, ...] | None = None
    kind: Literal["choice", "generation"] | None = None
    answer: str | None = None
    """label, math, text, json, or a function from a response to its answer."""
    system: str | None = None
    instruction: str | None = None
    layout: Literal["turns", "block"] = "turns"
    """Demonstrations as chat turns, or all in one user message."""
    chat: bool = True
    """Use the model's chat template, if it has one."""
    thinking: bool = False
    shots: int = Field(8, ge=0, le=1024)
    noise: tuple[str, ...] = Field(("order",), min_length=1)
    """Any of order, options, case, space, and functions from a text and a `random.Random` to a text."""

    @property
    def frame(self) -> Frame:
        return Frame(self.system, self.instruction, self.layout, self.chat, self.thinking, self.labels or ())

    @property
    def functions(self) -> list[str]:
        return [name for name in (self.answer or "", *self.noise) if is_function(name)]

    @field_validator("answer", mode="before")
    @classmethod
    def _known_rule(cls, value: Any) -> Any:
        return None if value is None else _known(value, tuple(RULES))

    @field_validator("noise", mode="before")
    @classmethod
    def _known_noises(cls, value: Any) -> Any:
        kinds = cls._split_commas(value)
        return [_known(kind, _NOISES) for kind in (kinds if isinstance(kinds, list | tuple) else [kinds])]

    @field_validator("input", "choices", "labels", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @field_validator(*_SOURCES, mode="before")
    @classmethod
    def _absolute(cls, value: Any) -> Any:
        """So that a run folder finds its data from anywhere."""
        if isinstance(value, str | Path):
            path = Path(value).expanduser()
            return str(path.resolve() if path.exists() else value)
        return value

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if labels is not None and (len({x.casefold() for x in labels}) < max(2, len(labels)) or "" in labels):
            raise ValueError("give two or more labels, all different and none empty")
        return labels


_Names = str | Sequence[str] | None


class TaskKeywords(TypedDict, total=False):
    """A task's fields, as `evaluate` and `train` take them. None leaves one as it is."""

    name: str | None
    data: str | Path | None
    test_data: str | Path | None
    demos: str | Path | None
    input: _Names
    template: str | None
    choices: _Names
    target: str | None
    labels: _Names
    kind: str | None
    answer: str | Callable[[str], str | None] | None
    system: str | None
    instruction: str | None
    layout: str | None
    chat: bool | None
    thinking: bool | None
    shots: int | None
    noise: str | Callable[..., str] | Sequence[str | Callable[..., str]] | None


def _known(value: object, names: tuple[str, ...]) -> str:
    if value not in names and not is_function(value):
        raise ValueError(f"{value!r} is not {', '.join(names)} or file.py:function")
    return str(value) if value in names else name_of(value)


def task_fields(name: str | Path) -> dict[str, Any]:
    """The settings in a task file, or of a built-in task."""
    path = find_toml(name, _BUILT_IN, "task")
    return {"name": path.stem, **anchored(read_toml(path), path.parent)}


def anchored(fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Paths in a file are relative to that file."""
    paths = {key: folder / fields[key] for key in _SOURCES if isinstance(fields.get(key), str)}
    functions = {key: beside(fields[key], folder) for key in ("answer", "noise") if key in fields}
    return {**fields, **functions, **{key: path for key, path in paths.items() if path.exists()}}


def build_task(task: str | Path | Task | None, flags: Task) -> Task:
    """A task, or none, with the fields that were set in `flags` laid over it."""
    fields = {}
    if task is not None:
        fields = task.model_dump() if isinstance(task, Task) else task_fields(task)
    asked = flags.model_fields_set
    if "data" in asked:
        fields.pop("test_data", None)
    if (
        "labels" in asked
        and isinstance(task, Task)
        and task.instruction == LabelRule(task.labels or ()).instruction()
    ):
        fields.pop("instruction")  # it lists the old labels
    if "input" in asked:
        fields.pop("template", None)
    if flags.kind == "choice":
        fields.pop("answer", None)
    return Task.parse(fields | flags.model_dump(exclude_unset=True))
