"""This module reads a list or an object that was written into a text cell.

A CSV file or a workbook has no nested values, so each library spells them out in its own way: as JSON, as
Python's repr (`DataFrame.to_csv`), or as NumPy's repr, which has no commas (`Dataset.to_csv`).
"""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

_TOKEN = re.compile(
    r"""\s*+(?:
      (?P<array_type>,\s*+(?:dtype=(?:\w++|'[^']*+')|shape=\([\d,\s]*+\)))
    | (?P<open>[\[{(]|(?:array|np\.\w++)\()
    | (?P<close>[\]})])
    | (?P<separator>[,:])
    | (?P<scalar>u?'(?:[^'\\]++|\\.)*+'|u?"(?:[^"\\]++|\\.)*+"|[-+.\w]++)
    )""",
    re.VERBOSE,
)
_NUMPY_CONSTANTS = {"nan": "None", "np.True_": "True", "np.False_": "False"}


def parse_nested(text: str) -> Any:
    """Returns the list or object that `text` spells out, with only JSON's types in it.

    Raises ValueError if it spells none. That includes a list whose middle NumPy has replaced by `...`.
    """
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes, as in '\d'
            value = ast.literal_eval(_as_python_literal(text.strip()))
        return json.loads(json.dumps(value))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a list or an object") from error


@dataclass
class _OpenBracket:
    symbol: str
    separator: str | None = None
    """What has stood between its values so far: a comma, or only space."""

    def separate_by(self, separator: str) -> None:
        # No library mixes the two, so `[1 000, 2 000]` is somebody's text.
        if self.separator not in (None, separator) or (separator == " " and self.symbol != "["):
            raise ValueError("values are separated in two ways")
        self.separator = separator


def _as_python_literal(text: str) -> str:
    """Adds the commas that NumPy leaves out, and unwraps its `array(..., dtype=...)`."""
    pieces: list[str] = []
    brackets = [_OpenBracket("")]
    follows_value = False
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None or match.lastgroup is None:
            raise ValueError("not a literal")
        kind = match.lastgroup
        token = match[kind]
        follows_space = match.start(kind) > position
        position = match.end()
        if kind == "array_type":
            continue

        if kind in ("open", "scalar") and follows_value:
            if not follows_space:
                raise ValueError("two values touch")
            brackets[-1].separate_by(" ")
            pieces.append(",")
        if kind == "open":
            token = token[-1]
            brackets.append(_OpenBracket(token))
        elif kind == "close" and len(brackets) > 1:
            brackets.pop()
        elif token == ",":
            brackets[-1].separate_by(",")
        pieces.append(_NUMPY_CONSTANTS.get(token, token))
        follows_value = kind in ("close", "scalar")
    return "".join(pieces)
