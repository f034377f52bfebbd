"""Users' own functions: passed from Python, or named as `file.py:function`.

Settings hold only the name, so they stay plain text that can be stored and compared.
"""

import inspect
import runpy
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from sio.support.errors import UserError
from sio.support.seeds import digest

_passed: dict[str, Callable[..., Any]] = {}
files_run: set[str] = set()


def is_function(value: object) -> bool:
    return callable(value) or (isinstance(value, str) and ":" in value)


def name_of(value: object) -> str:
    if not is_function(value):
        raise ValueError(f"give a function, or name one as file.py:function, not {value!r}")
    if callable(value):
        code = getattr(value, "__code__", None)
        name = stem = f"{code.co_filename if code else ''}:{getattr(value, '__name__', type(value).__name__)}"
        copies = 1
        while _passed.setdefault(name, value) != value:  # two lambdas, or two closures of one function
            copies += 1
            name = f"{stem}#{copies}"
        return name
    return str(value) if value in _passed else _absolute(str(value), Path.cwd())


Function = Annotated[str, BeforeValidator(name_of)]


def beside(value: Any, folder: Path) -> Any:
    """Makes any function's name in `value` absolute, taking its file as relative to `folder`."""
    if isinstance(value, list):
        return [beside(item, folder) for item in value]
    if not isinstance(value, str) or not is_function(value):
        return value
    if "," in value:
        return beside([part.strip() for part in value.split(",")], folder)
    return _absolute(value, folder)


def was_passed(name: str) -> bool:
    return name in _passed


def load(name: str) -> Callable[..., Any]:
    if name in _passed:
        return _passed[name]
    file, _, attribute = name.rpartition(":")
    if not Path(file).is_file():
        raise UserError(f"Cannot load the function {name}: there is no such file.")
    function = _run_file(file, Path(file).stat().st_mtime_ns).get(attribute)
    if not callable(function):
        raise UserError(f"{file} defines no function '{attribute}'.")
    return function


def fingerprint(names: Iterable[str]) -> list[str]:
    """Changes when a function's own source does, so an edited one does not resume an old folder."""
    sources = []
    for function in map(load, names):
        with suppress(OSError, TypeError):  # typed at a prompt, or not written in Python
            sources.append(digest(inspect.getsource(function)))
    return sources


def _absolute(name: str, folder: Path) -> str:
    file, _, attribute = name.rpartition(":")
    return f"{(folder / Path(file).expanduser()).resolve()}:{attribute}"


@cache
def _run_file(file: str, modified: int) -> dict[str, Any]:
    files_run.add(file)
    try:
        return runpy.run_path(file)
    except (SyntaxError, UnicodeError) as error:
        raise UserError(f"{file} is not valid Python: {error}.") from None


def call(name: str, *args: object, **kwargs: object) -> Any:
    """A function that does not take these arguments is named, since no line of its own has run."""
    function = load(name)
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise UserError(f"{name} does not take the arguments that sio gives it: {error}.") from None
