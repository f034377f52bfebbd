"""A task: where its data is, how a row becomes a prompt, and how an answer is read."""

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sio.answers.kinds import ANSWER_KINDS, make_answer_kind
from sio.data import in_memory
from sio.data.class_proportions import parse_proportions, proportions_by_label
from sio.data.prompt import PromptFile
from sio.data.prompt.placeholders import as_jinja
from sio.prompts.drawing import KINDS
from sio.prompts.variant import PromptFormat
from sio.support.functions import beside, is_function, name_of
from sio.support.settings import Settings, find_toml, read_toml

MAX_SHOTS = 1024
IN_PROMPT = "<prompt>"
"""`Task.demos`, where the prompt file holds them."""

_BUILT_IN = Path(__file__).parent / "builtin"
_SOURCES = ("data", "test_data", "demos")
_NOISES = tuple(name for kind in KINDS for name in kind.names)
_WITH_ITEMS = {"shots": 0, "noise": ("items",)}
_WITHOUT_EXAMPLES = {"json": "Answer with JSON.", "text": "Give only the answer."}


class Task(Settings):
    """What is left as None is inferred from the data."""

    name: str | None = None
    data: str | None = None
    """A file, a folder or a hub id (`owner/name`, or `owner/name:subset`). From Python, also the rows
    themselves: a list of dicts, a pandas DataFrame or a `datasets.Dataset`."""
    test_data: str | None = None
    demos: str | None = None
    """A file of demonstrations for every question. Its own order is the first variant."""
    prompt: PromptFile | None = None
    """A JSON file with a messages array or a request body, or that JSON itself. It is the first variant."""
    encoding: str | None = None
    """Of text files, if it is not UTF-8."""
    sheet: str | None = None
    """Of workbooks that have several."""
    input: tuple[str, ...] | None = None
    """The column that holds the question, or several."""
    template: str | None = None
    """Jinja over a row's columns, in place of `input`."""
    choices: tuple[str, ...] | None = None
    """The column that lists each row's own options, or a column for each option."""
    reorder: tuple[str, ...] | None = Field(None, min_length=1)
    """The column that lists the items to reorder, or several columns whose values trade places."""
    positions: tuple[str, ...] | None = None
    """What an answer calls the first item, the second, and so on."""
    right_item: str | None = None
    """The column with the index, from 0, of the item that holds the answer."""
    cluster: str | None = None
    """Rows with one value in this column share a split, and count as one in intervals."""
    target: str | None = None
    labels: tuple[str, ...] | None = None
    label_numbers: tuple[int, ...] | None = None
    """The integer target that each label names. Labels written as `1=billing` set it."""
    class_mix: dict[str, float] | None = Field(None, exclude_if=lambda mix: mix is None)
    """Each label's share of the rows, for calibration and for training without labels."""
    kind: Literal["choice", "generation"] | None = None
    answer: str | None = None
    """label, verdict, math, text, span, json, tool, or a function from a response to its answer."""
    system: str | None = None
    instruction: str | None = None
    layout: Literal["turns", "block"] = "turns"
    """Demonstrations as chat turns, or all in one user message."""
    chat: bool = True
    """Use the model's chat template, if it has one."""
    thinking: bool = False
    shots: int = Field(8, ge=0, le=MAX_SHOTS)
    """By default 8, or 0 with `reorder`."""
    noise: tuple[str, ...] = Field(("order",), min_length=1)
    """Any of order, items, options, case, space, and functions from a text and a `random.Random` to a text.
    By default order, or items with `reorder`."""

    def model_post_init(self, context: Any) -> None:
        # These stay unset, so that as flags they override nothing.
        usual: dict[str, Any] = dict(_WITH_ITEMS) if self.reorder else {}
        count = len(self.prompt.script.pairs) if self.prompt else 0
        if self.prompt:
            request = self.prompt.request
            usual |= {"shots": count, "thinking": request.template_arguments.get("enable_thinking") is True}
            if request.template and self.template is None:
                vars(self)["template"] = as_jinja(request.template, self.input or ())
        if self.demos in (None, IN_PROMPT):
            vars(self)["demos"] = IN_PROMPT if count else None
        vars(self).update({k: v for k, v in usual.items() if k not in self.model_fields_set})

    def replace(self, **changes: Any) -> Self:
        return self.parse(self.model_dump(exclude_unset=True) | changes)

    @property
    def default_instruction(self) -> str:
        if self.prompt:
            return ""
        if self.choices:
            return "Answer with one of the options."
        answer = self.answer if self.answer in ANSWER_KINDS else "text"
        instruction = make_answer_kind(answer, self.labels or ()).instruction()
        if not self.reorder or answer == "tool":
            return instruction
        if answer == "label":
            instruction = f"Answer with one of: {', '.join(self.labels or ())}."
        elif not self.shots:
            instruction = _WITHOUT_EXAMPLES.get(answer, instruction)
        if self.positions:
            return f"Choose the best of the answers given. {instruction}"
        return instruction if self.template else f"Use the numbered items. {instruction}"

    @property
    def shares(self) -> list[float] | None:
        """`class_mix`, label by label."""
        return None if self.class_mix is None else proportions_by_label(self.class_mix, self.labels or ())

    @property
    def frame(self) -> PromptFormat:
        labels, script = self.labels or (), self.prompt.script if self.prompt else None
        return PromptFormat(
            self.system, self.instruction, self.layout, self.chat, self.thinking, labels, script
        )

    @property
    def sampling(self) -> dict[str, Any]:
        """The `temperature` and `max_new_tokens` that its prompt file sets. Flags override them."""
        return self.prompt.request.sampling if self.prompt else {}

    @property
    def columns(self) -> list[str]:
        """Those that it names, outside its template."""
        several = (*(self.input or ()), *(self.choices or ()), *(self.reorder or ()))
        return [*several, *filter(None, (self.target, self.right_item, self.cluster))]

    @property
    def sources(self) -> list[str]:
        return list(filter(None, (self.data, self.test_data, self.demos)))

    @property
    def functions(self) -> list[str]:
        return [name for name in (self.answer or "", *self.noise) if is_function(name)]

    @model_validator(mode="before")
    @classmethod
    def _numbered_labels(cls, values: Any) -> Any:
        labels = cls._split_commas(values.get("labels")) if isinstance(values, dict) else None
        if not isinstance(labels, list | tuple) or not labels:
            return values
        matches = [match for label in labels if (match := re.fullmatch(r"(-?\d{1,9}) ?= ?(.+)", str(label)))]
        if len(matches) < len(labels):
            return values
        return values | {"labels": [m[2] for m in matches], "label_numbers": [int(m[1]) for m in matches]}

    @model_validator(mode="before")
    @classmethod
    def _raw(cls, values: Any) -> Any:
        """The flag's name for `chat = false`."""
        if not isinstance(values, dict) or "raw" not in values:
            return values
        raw = values["raw"]
        if not isinstance(raw, bool) or values.get("chat") is raw:
            raise ValueError("`raw` is true or false, and the opposite of `chat`")
        return {key: value for key, value in values.items() if key != "raw"} | {"chat": not raw}

    @field_validator("label_numbers")
    @classmethod
    def _one_for_each(cls, numbers: tuple[int, ...] | None, info: ValidationInfo) -> tuple[int, ...] | None:
        if numbers is not None and not len(numbers) == len(set(numbers)) == len(
            info.data.get("labels") or ()
        ):
            raise ValueError("give each label a number of its own")
        return numbers

    @field_validator("class_mix", mode="before")
    @classmethod
    def _read_mix(cls, value: Any) -> Any:
        return parse_proportions(value)

    @field_validator("answer", mode="before")
    @classmethod
    def _known_rule(cls, value: Any) -> Any:
        return None if value is None else _known(value, tuple(ANSWER_KINDS))

    @field_validator("noise", mode="before")
    @classmethod
    def _known_noises(cls, value: Any) -> Any:
        kinds = cls._split_commas(value)
        return [_known(kind, _NOISES) for kind in (kinds if isinstance(kinds, list | tuple) else [kinds])]

    @field_validator("input", "choices", "reorder", "positions", "labels", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @field_validator(*_SOURCES, mode="before")
    @classmethod
    def _absolute(cls, value: Any) -> Any:
        """So that a run folder finds its data from anywhere."""
        if isinstance(value, str | Path):
            try:
                path = Path(value).expanduser()
                return str(path.resolve() if path.exists() else value)
            except (OSError, RuntimeError) as error:
                raise ValueError(f"cannot open it: {getattr(error, 'strerror', error)}") from None
        return None if value is None else in_memory.name_of(value)

    @field_validator("prompt", mode="before")
    @classmethod
    def _read_prompt(cls, value: Any) -> PromptFile | None:
        prompt = None if value is None else PromptFile.given(value)
        if prompt and len(prompt.script.pairs) > MAX_SHOTS:
            raise ValueError(f"{prompt.name} is over the limit of {MAX_SHOTS} demonstrations")
        return prompt

    @field_validator("positions", "labels")
    @classmethod
    def _distinct(cls, labels: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        least = 1 if info.data.get("positions") else 2  # `tie`, beside the positions
        if labels is not None and (
            len(set(map(str.casefold, labels))) < max(least, len(labels)) or "" in labels
        ):
            raise ValueError("give two or more labels, all different and none empty")
        return labels

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or None)
        except LookupError:
            raise ValueError(f"{name!r} is no text encoding, as utf-16 and cp1252 are") from None
        return name


_Names = str | Sequence[str] | None
_Rows = str | Path | Iterable[Any] | None


class TaskKeywords(TypedDict, total=False):
    """A task's fields, as `evaluate` and `train` take them. None leaves one as it is."""

    name: str | None
    data: _Rows
    test_data: _Rows
    demos: _Rows
    prompt: str | Path | Sequence[Mapping[str, Any]] | Mapping[str, Any] | PromptFile | None
    encoding: str | None
    sheet: str | None
    input: _Names
    template: str | None
    choices: _Names
    reorder: _Names
    positions: _Names
    right_item: str | None
    cluster: str | None
    target: str | None
    labels: _Names
    class_mix: str | Mapping[str, float] | None
    kind: str | None
    answer: str | Callable[[str], str | None] | None
    system: str | None
    instruction: str | None
    layout: str | None
    chat: bool | None
    raw: bool | None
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
    paths = {key: folder / fields[key] for key in (*_SOURCES, "prompt") if isinstance(fields.get(key), str)}
    functions = {key: beside(fields[key], folder) for key in ("answer", "noise") if key in fields}
    return {**fields, **functions, **{key: path for key, path in paths.items() if path.exists()}}


def build_task(task: str | Path | Task | None, flags: Task) -> Task:
    """A task, or none, with the fields that were set in `flags` laid over it."""
    fields = {}
    if task is not None:
        fields = task.model_dump(exclude_unset=True) if isinstance(task, Task) else task_fields(task)
    asked = flags.model_fields_set
    if "data" in asked:
        fields.pop("test_data", None)
    if "prompt" in asked:  # it words the whole prompt
        replaced = ["system", "instruction", "layout", "shots"]
        replaced += ["input", "template"] if flags.template or fields.get("prompt") else []
        replaced += [key for key in ("demos", "thinking") if getattr(flags, key)]
        fields = {key: value for key, value in fields.items() if key not in replaced}
    lists_labels = isinstance(task, Task) and task.labels and task.instruction == task.default_instruction
    if lists_labels and asked & {"labels", "positions"}:
        fields.pop("instruction", None)
    if "positions" in asked and (old := fields.get("positions")) and isinstance(task, Task):
        fields["labels"] = [*(flags.positions or ()), *(x for x in task.labels or () if x not in old)] or None
    if "labels" in asked:
        fields.pop("label_numbers", None)
    if "input" in asked:
        fields.pop("template", None)
    if flags.kind == "choice":
        fields.pop("answer", None)
    return Task.parse(fields | flags.model_dump(exclude_unset=True))
