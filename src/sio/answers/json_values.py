"""Reads JSON from a response, and writes it in one canonical form."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from sio.answers.labels import MANY_MARKS

_FENCE = re.compile(r"```(?:json)?\s*", re.IGNORECASE)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def _number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


DECODER = json.JSONDecoder(parse_float=_number)
"""Reads `2.0` as `2`, so that equal numbers have one spelling."""


def canonical_json(response: str) -> str | None:
    """Returns the response's one value, bare or in its first code fence. A string in it may hold a fence."""
    with suppress(ValueError, RecursionError):
        return dump(DECODER.decode(response))
    if fence := _FENCE.search(response):
        with suppress(ValueError, RecursionError):
            value, end = DECODER.raw_decode(response, fence.end())
            return dump(value) if response[end:].lstrip().startswith("```") else None
    return None


def dump(value: Any) -> str:
    # An escape for half a character would make the answer impossible to store.
    return json.dumps(value, sort_keys=True, ensure_ascii=False).encode(errors="replace").decode()


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def load_value(text: str) -> Any:
    """Reads a value that is written as JSON or as a Python literal. Raises ValueError if it is neither."""
    with suppress(ValueError, RecursionError):
        return DECODER.decode(text)
    match parse_python(text):
        case [ast.Expr(expression)]:
            return literal_value(expression)
    raise ValueError("The text is not one value.")


def parse_python(text: str) -> list[ast.stmt]:
    """Parses Python without running it. Raises ValueError if the text is not Python."""
    if MANY_MARKS.search(text):  # Python would normalise them as part of a name
        raise ValueError("The text has too many accents in a row.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip()).body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError("The text is not Python.") from error


def literal_value(node: ast.expr) -> Any:
    """Returns a Python literal as the JSON value that it stands for. Raises ValueError if there is none."""
    if isinstance(node, ast.Name) and node.id in _JSON_CONSTANTS:
        return _JSON_CONSTANTS[node.id]
    try:
        return DECODER.decode(json.dumps(ast.literal_eval(node)))
    except (TypeError, RecursionError, OverflowError) as error:
        raise ValueError("The literal has no JSON form.") from error
