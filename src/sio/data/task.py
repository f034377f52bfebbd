"""A task says where its data is, how a row becomes a prompt, and how an answer is read.

It comes from flags, from keywords in Python, or from a TOML file, which `task_files` reads.
"""

import builtins
import io
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sio.answers.kinds import ANSWER_KINDS, make_answer_kind
from sio.data import in_memory
from sio.data.class_proportions import parse_proportions, proportions_by_label
from sio.data.prompt import PromptFile
from sio.data.prompt.placeholders import as_jinja
from sio.prompts.drawing import KINDS
from sio.prompts.noise import SpellingNoise
from sio.prompts.variant import PromptFormat
from sio.support.functions import function_name, is_function
from sio.support.settings import Settings

MAX_SHOTS = 1024
IN_PROMPT = "<prompt>"
"""The value of `Task.demos` when the demonstrations are those of the prompt file."""
SOURCE_FIELDS = ("data", "test_data", "demos")

_NOISE_NAMES = tuple(name for kind in KINDS for name in kind.names)
_NUMBERED_LABEL = re.compile(r"(?P<number>-?\d{1,9}) ?= ?(?P<label>.+)")
_ZERO_SHOT_INSTRUCTIONS = {"json": "Answer with JSON.", "text": "Give only the answer."}


class Task(Settings):
    """What to ask a model: the data, the prompt, the list to reorder, and how answers are read.

    Each field is also a flag of the commands and a key of a task file. A field that is left as None is
    inferred from the data. A field that holds several names takes a list, or one text with commas.

    Example:
        Audit a judge that picks the better of two responses:

            task = sio.Task(
                test_data="pairs.jsonl",
                input="instruction",
                reorder=["response_a", "response_b"],
                positions=["A", "B"],
                target="winner",
            )
            result = sio.evaluate("HuggingFaceTB/SmolLM2-360M-Instruct", task=task)
    """

    name: str | None = None
    """Call the task this in results. The default is the name of its data."""
    data: str | None = None
    """Read the rows from this file, folder or hub id (owner/name, or owner/name:subset)."""
    test_data: str | None = None
    """Take the test questions from this file. Without it, a fifth of the data is held out."""
    demos: str | None = None
    """Show the demonstrations in this file with every question. The file's order is the first variant."""
    prompt: PromptFile | None = None
    """Use your own prompt: a JSON file with a messages array or a request body. It is the first variant."""
    requests: str | None = Field(None, exclude_if=lambda log: log is None)
    """Read a log of chat requests in place of rows. Each is sent as logged, and with its list reordered."""
    list: str | None = Field(None, min_length=1, exclude_if=lambda name: name is None)
    """Reorder this list in the logged requests: documents, tools, responses, options, demonstrations, or a
    regular expression for one item. The default is the commonest."""
    encoding: str | None = None
    """Read text files in this encoding. The default is UTF-8."""
    sheet: str | None = None
    """Read this sheet of a workbook that has several."""
    input: tuple[str, ...] | None = None
    """Take the question from this column, or from several."""
    template: str | None = None
    """Word the question with this Jinja template over the row's columns, in place of an input column."""
    choices: tuple[str, ...] | None = None
    """Take each row's multiple-choice options from this column, or from one column for each option."""
    reorder: tuple[str, ...] | None = Field(None, min_length=1)
    """Reorder the list in this column, or let the values of several columns trade places."""
    positions: tuple[str, ...] | None = None
    """An answer picks an item by its position, and these are the positions' labels, such as A,B."""
    right_item: str | None = None
    """This column has the index, from 0, of the item that holds the answer."""
    cluster: str | None = None
    """Rows with the same value in this column are not independent: they share a split, and count as one."""
    target: str | None = None
    """Take the right answer from this column."""
    labels: tuple[str, ...] | None = None
    """These are the labels. They name integer targets in rising order, or by number, as in 1=billing."""
    label_numbers: tuple[int, ...] | None = None
    """These are the integer targets that the labels name. Labels written as 1=billing set them."""
    class_mix: dict[str, float] | None = Field(None, exclude_if=lambda proportions: proportions is None)
    """Give the class proportions if you know them, as in spam=12%,ham=88%, or even. Calibration uses them."""
    kind: Literal["choice", "generation"] | None = None
    """A choice task scores each label. A generation task samples responses and reads an answer from each."""
    answer: str | None = None
    """Read answers as label, verdict, math, text, span, meaning, ranking, score, json or tool, or with your
    own file.py:function."""
    system: str | None = None
    """Open every prompt with this system text."""
    instruction: str | None = None
    """Put this text before the demonstrations. The default lists the labels or names the answer's format."""
    layout: Literal["turns", "block"] = "turns"
    """Show the demonstrations as chat turns, or as one block in the user's message."""
    chat: bool = True
    """Use the model's chat template, if it has one. Without it, prompts are plain text."""
    thinking: bool = False
    """Turn the chat template's thinking mode on. Only what follows the thought is graded."""
    shots: int = Field(8, ge=0, le=MAX_SHOTS)
    """Show this many demonstrations in a prompt. The default is 8, or 0 when a list is reordered."""
    noise: tuple[str, ...] = Field(("order",), min_length=1)
    """Make variants differ in these ways: order, items, options, case, space or file.py:function. The default
    is order, or items when a list is reordered."""

    def model_post_init(self, context: Any) -> None:
        """Fills in the defaults that depend on other fields.

        They are written past pydantic and so stay unset: laid over another task, they override nothing.
        """
        values = vars(self)
        defaults: dict[str, Any] = {}
        if self.reorder or self.requests:
            defaults = {"shots": 0, "noise": ("items",)}
        if self.prompt:
            request = self.prompt.request
            defaults["shots"] = len(self.prompt.script.pairs)
            defaults["thinking"] = request.asks_for_thinking
            if request.template and self.template is None:
                values["template"] = as_jinja(request.template, self.input or ())
        if self.demos in (None, IN_PROMPT):
            values["demos"] = IN_PROMPT if self.prompt and self.prompt.script.pairs else None
        for name, default in defaults.items():
            if name not in self.model_fields_set:
                values[name] = default

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed, as in `task.replace(shots=4)`."""
        return self.parse(self.model_dump(exclude_unset=True) | changes)

    @property
    def default_instruction(self) -> str:
        """The instruction for a task that states none."""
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
            instruction = _ZERO_SHOT_INSTRUCTIONS.get(answer, instruction)
        if self.positions and answer not in ("ranking", "score"):
            return f"Choose the best of the answers given. {instruction}"
        if self.template or self.positions:
            return instruction
        return f"Use the numbered items. {instruction}"

    @property
    def shares(self) -> builtins.list[float] | None:
        """The class proportions of `class_mix`, in the order of the labels."""
        if self.class_mix is None:
            return None
        return proportions_by_label(self.class_mix, self.labels or ())

    @property
    def frame(self) -> PromptFormat:
        """The parts that all of the task's prompts share."""
        return PromptFormat(
            system=self.system,
            instruction=self.instruction,
            layout=self.layout,
            chat=self.chat,
            thinking=self.thinking,
            labels=self.labels or (),
            script=self.prompt.script if self.prompt else None,
        )

    @property
    def sampling(self) -> dict[str, Any]:
        """The `temperature` and `max_new_tokens` that the prompt file sets. Flags override them."""
        return self.prompt.request.sampling if self.prompt else {}

    @property
    def reorders_logged_demonstrations(self) -> bool:
        return self.requests is not None and self.reorder == ("demonstrations",)

    @property
    def columns(self) -> builtins.list[str]:
        """The columns that the task names, apart from those in its template."""
        shown = (*(self.input or ()), *(self.choices or ()), *(self.reorder or ()))
        return [*shown, *filter(None, (self.target, self.right_item, self.cluster))]

    @property
    def sources(self) -> builtins.list[str]:
        """The files, folders and hub ids that the task reads."""
        return list(filter(None, (self.data, self.test_data, self.demos, self.requests)))

    @property
    def functions(self) -> builtins.list[str]:
        """The user's functions that the task calls, each as `file.py:function`."""
        return [name for name in (self.answer or "", *self.noise) if is_function(name)]

    @property
    def has_spelling_noise(self) -> bool:
        """Whether the variants differ in the case or the spacing of their words."""
        return any(name in SpellingNoise.names for name in self.noise)

    @model_validator(mode="before")
    @classmethod
    def _split_numbered_labels(cls, values: Any) -> Any:
        """Turns labels such as `1=billing` into `labels` and `label_numbers`."""
        labels = cls._split_commas(values.get("labels")) if isinstance(values, dict) else None
        if not isinstance(labels, list | tuple) or not labels:
            return values
        names, numbers = [], []
        for label in labels:
            match = _NUMBERED_LABEL.fullmatch(str(label))
            if match is None:
                return values
            names.append(match["label"])
            numbers.append(int(match["number"]))
        return values | {"labels": names, "label_numbers": numbers}

    @model_validator(mode="before")
    @classmethod
    def _translate_raw(cls, values: Any) -> Any:
        """Accepts `raw = true`, which is the flag's name for `chat = false`."""
        if not isinstance(values, dict) or "raw" not in values:
            return values
        values = dict(values)
        raw = values.pop("raw")
        if not isinstance(raw, bool) or values.get("chat") is raw:
            raise ValueError("`raw` is true or false, and the opposite of `chat`")
        return values | {"chat": not raw}

    @field_validator("label_numbers")
    @classmethod
    def _check_numbers(cls, numbers: tuple[int, ...] | None, info: ValidationInfo) -> tuple[int, ...] | None:
        labels = info.data.get("labels") or ()
        if numbers is not None and not len(numbers) == len(set(numbers)) == len(labels):
            raise ValueError("give each label a number of its own")
        return numbers

    @field_validator("class_mix", mode="before")
    @classmethod
    def _parse_class_mix(cls, value: Any) -> Any:
        return parse_proportions(value)

    @field_validator("answer", mode="before")
    @classmethod
    def _check_answer_kind(cls, value: Any) -> Any:
        return None if value is None else _name_or_function(value, tuple(ANSWER_KINDS))

    @field_validator("noise", mode="before")
    @classmethod
    def _check_noise(cls, value: Any) -> Any:
        kinds = cls._split_commas(value)
        if not isinstance(kinds, list | tuple):
            kinds = [kinds]
        return [_name_or_function(kind, _NOISE_NAMES) for kind in kinds]

    @field_validator("input", "choices", "reorder", "positions", "labels", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @field_validator(*SOURCE_FIELDS, mode="before")
    @classmethod
    def _locate_source(cls, value: Any) -> Any:
        """Makes a path absolute, so that a run finds its data from anywhere. Rows in memory get a name."""
        if value is None:
            return None
        if not isinstance(value, str | Path):
            return in_memory.register_rows(value)
        try:
            path = Path(value).expanduser()
            return str(path.resolve() if path.exists() else value)
        except (OSError, RuntimeError) as error:
            raise ValueError(f"cannot open it: {getattr(error, 'strerror', error)}") from None

    @field_validator("requests", mode="before")
    @classmethod
    def _locate_log(cls, value: Any) -> Any:
        if not isinstance(value, str | Path | None):
            raise ValueError("give the path of a log file")
        return cls._locate_source(value)

    @field_validator("prompt", mode="before")
    @classmethod
    def _read_prompt(cls, value: Any) -> PromptFile | None:
        if value is None:
            return None
        prompt = PromptFile.load(value)
        if len(prompt.script.pairs) > MAX_SHOTS:
            raise ValueError(f"{prompt.name} is over the limit of {MAX_SHOTS} demonstrations")
        return prompt

    @field_validator("positions", "labels")
    @classmethod
    def _check_distinct(cls, labels: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        if labels is None:
            return None
        minimum = 1 if info.data.get("positions") else 2  # beside positions, `tie` alone is enough
        distinct = set(map(str.casefold, labels))
        if len(distinct) < max(minimum, len(labels)) or "" in labels:
            raise ValueError("give two or more labels, all different and none empty")
        return labels

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or None)
        except LookupError:
            raise ValueError(f"{name!r} is no text encoding, as utf-16 and cp1252 are") from None
        return name


def _name_or_function(value: object, names: tuple[str, ...]) -> str:
    if value in names:
        return str(value)
    if not is_function(value):
        raise ValueError(f"{value!r} is not {', '.join(names)} or file.py:function")
    return function_name(value)
