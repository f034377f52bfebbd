"""This module finds and calls users' functions, which are passed from Python or named as `file.py:function`.

Settings hold only a function's name, so they stay plain text that can be stored and compared.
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

_passed_functions: dict[str, Callable[..., Any]] = {}
files_run: set[str] = set()
"""The users' files that were executed, so that an error can be traced to one of them."""


def is_function(value: object) -> bool:
    """Whether `value` is a function, or text that names one."""
    return callable(value) or (isinstance(value, str) and ":" in value)


def function_name(value: object) -> str:
    """Returns the name under which `load` finds a function, with an absolute path in it."""
    if callable(value):
        return _register(value)
    if not isinstance(value, str) or not is_function(value):
        raise ValueError(f"give a function, or name one as file.py:function, not {value!r}")
    return value if was_passed(value) else _absolute_name(value, Path.cwd())


Function = Annotated[str, BeforeValidator(function_name)]
"""The type of a setting that takes a function or its name, and holds the name."""


def resolve_function_paths(value: Any, folder: Path) -> Any:
    """Makes any function's name in `value` absolute, taking its file as relative to `folder`."""
    if isinstance(value, list):
        return [resolve_function_paths(item, folder) for item in value]
    if not isinstance(value, str) or not is_function(value):
        return value
    if "," in value:
        return resolve_function_paths([part.strip() for part in value.split(",")], folder)
    return _absolute_name(value, folder)


def was_passed(name: str) -> bool:
    """Whether this process was given the function itself, so that calling it needs no further trust."""
    return name in _passed_functions


def load(name: str) -> Callable[..., Any]:
    if was_passed(name):
        return _passed_functions[name]
    file, _, attribute = name.rpartition(":")
    if not Path(file).is_file():
        raise UserError(f"Cannot load the function {name}: there is no such file.")
    function = _run_file(file, Path(file).stat().st_mtime_ns).get(attribute)
    if not callable(function):
        raise UserError(f"{file} defines no function '{attribute}'.")
    return function


def call(name: str, *args: object, **kwargs: object) -> Any:
    """Calls the named function. If it does not take these arguments, the error names it."""
    function = load(name)
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        raised_inside_function = error.__traceback__ and error.__traceback__.tb_next
        if raised_inside_function:
            raise
        raise UserError(f"{name} does not take the arguments that sio gives it: {error}.") from None


def fingerprint(names: Iterable[str]) -> list[str]:
    """Returns a digest of each function's source, so that an edited one does not resume an old folder."""
    digests = []
    for function in map(load, names):
        with suppress(OSError, TypeError):  # it was typed at a prompt, or is not written in Python
            digests.append(digest(inspect.getsource(function)))
    return digests


def _register(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    file = code.co_filename if code else ""
    base_name = f"{file}:{getattr(function, '__name__', type(function).__name__)}"
    # Two lambdas, or two closures of one function, have the same name, so the later one gets a number.
    name = base_name
    number = 1
    while _passed_functions.setdefault(name, function) != function:
        number += 1
        name = f"{base_name}#{number}"
    return name


def _absolute_name(name: str, folder: Path) -> str:
    file, _, attribute = name.rpartition(":")
    return f"{(folder / Path(file).expanduser()).resolve()}:{attribute}"


@cache
def _run_file(file: str, modified: int) -> dict[str, Any]:
    """Returns the file's globals. `modified` is part of the cache's key, so an edited file is run again."""
    files_run.add(file)
    try:
        return runpy.run_path(file)
    except (SyntaxError, UnicodeError) as error:
        raise UserError(f"{file} is not valid Python: {error}.") from None
