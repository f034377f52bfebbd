"""Makes a command's flags from its Python function, so that each is declared once.

A flag's type and default come from the function's signature, and its help from the docstring. The flags
that several commands share come from the fields of `Task` and `ModelConfig` in the same way.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import docstring_parser
from pydantic import BaseModel
from typer import Argument, Option

from sio.support.settings import read_assignments

REQUIRED = inspect.Parameter.empty

_SPELLED_DIFFERENTLY = {"settings": "--set"}
_METAVARS = {
    "NAME": ("model", "judge", "encoder", "encoding", "sheet"),
    "PATH": ("out",),
    "DIR": ("base", "data_dir", "responses_from"),
    "FILE": ("test_data", "demos", "prompt", "requests"),
    "NAME|REGEX": ("list",),
    "NAME|FILE": ("task", "remedy"),
    "SOURCE": ("data",),
    "COLUMN": ("input", "target", "choices", "reorder", "right_item", "cluster", "response", "question"),
    "A,B,...": ("labels", "positions", "noise", "log_with"),
    "SHARES": ("class_mix",),
    "KIND": ("answer",),
    "GATE": ("require",),
    "KEY=VALUE": ("settings", "vllm"),
    "URL": ("base_url",),
    "COMMIT": ("revision",),
}
_METAVAR_BY_NAME = {name: metavar for metavar, names in _METAVARS.items() for name in names}


class Flag(NamedTuple):
    name: str
    annotation: Any
    default: Any
    help: str
    panel: str | None = None
    """The heading that it stands under in --help."""

    @property
    def is_assignments(self) -> bool:
        """Whether it is repeated as KEY=VALUE, and reaches Python as a dict."""
        return _METAVAR_BY_NAME.get(self.name) == "KEY=VALUE"

    def as_parameter(self, positional: bool) -> inspect.Parameter:
        """Returns the parameter from which Typer makes this flag. It is None unless the user gives it."""
        value_type = self._value_type()
        if positional:
            info = Argument(help=self.help, show_default=False)
        else:
            info = Option(
                self._spelling(value_type),
                help=self.help,
                metavar=_METAVAR_BY_NAME.get(self.name),
                rich_help_panel=self.panel,
                show_default=str(self.default) if self._shows_default(value_type) else False,
            )
        default = REQUIRED if self.default is REQUIRED else None
        annotation = Annotated[value_type | None, info]  # type: ignore[valid-type]
        return inspect.Parameter(
            self.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
        )

    def to_python(self, value: Any) -> Any:
        return read_assignments(value) if self.is_assignments else value

    def _value_type(self) -> Any:
        is_union = get_origin(self.annotation) in (Union, UnionType)
        members = get_args(self.annotation) if is_union else (self.annotation,)
        if self.is_assignments or any(get_origin(member) is Iterable for member in members):
            return list[str]
        first = members[0]
        return first if first in (bool, int, float) or get_origin(first) is Literal else str

    def _shows_default(self, value_type: Any) -> bool:
        return value_type is not bool and isinstance(self.default, str | int | float)

    def _spelling(self, value_type: Any) -> str:
        dashed = self.name.replace("_", "-")
        if value_type is bool and self.default:
            return f"--{dashed}/--no-{dashed}"
        return _SPELLED_DIFFERENTLY.get(self.name, f"--{dashed}")


def function_flags(function: Callable[..., Any]) -> Iterator[Flag]:
    """Yields a flag for each named parameter of a function whose docstring has an `Args` section."""
    docstring = docstring_parser.parse(function.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)
    help_by_name = {parameter.arg_name.lstrip("*"): parameter.description for parameter in docstring.params}
    for name, parameter in inspect.signature(function).parameters.items():
        text = _one_line(help_by_name.get(name))
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield Flag(name, Iterable[str], None, text)
        elif parameter.kind is not parameter.VAR_KEYWORD:
            yield Flag(name, parameter.annotation, parameter.default, text)


def field_flags(settings: type[BaseModel], names: Collection[str], panel: str) -> Iterator[Flag]:
    """Yields a flag for each of these fields, with the first paragraph of its docstring as the help."""
    for name in names:
        field = settings.model_fields[name]
        default = None if field.default_factory else field.default
        yield Flag(
            name, field.annotation, default, _one_line((field.description or "").split("\n\n")[0]), panel
        )


def given_values(flags: Iterable[Flag], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that the user gave, as the Python function takes them."""
    return {flag.name: flag.to_python(values[flag.name]) for flag in flags if values[flag.name] is not None}


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())
