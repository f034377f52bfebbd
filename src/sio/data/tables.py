"""Rows of text. No cell is ever guessed to be a number or missing."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sio.support.errors import UserError

SYSTEM_TURN, HISTORY_TURNS = "system_turn", "history_turns"
"""The columns that a conversation's system text and earlier turns go to."""
INPUTS = {"input", "text", "question", "sentence", "problem", "prompt", "query", "message", "review"}
INPUTS |= {"content", "question_stem"}
TARGETS = {"target", "label", "answer", "answerkey", "output", "category", "class", "intent", "completion"}
TARGETS |= {"response"}


class Records(NamedTuple):
    rows: list[tuple[str, Any]]
    """Where each is in its file, and its value, or the `InvalidRow` that says why it has none."""
    notes: Sequence[str] = ()


class Row(NamedTuple):
    place: str  # for messages: "train.csv, line 7"
    cells: dict[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    label_names: Mapping[str, Sequence[str]]
    """The names that a hub data set gives to a column's integers."""
    odd: Sequence[str] = ()
    """Why each row that is not in `rows` could not be read."""
    notes: Sequence[str] = ()
    """What was decided in reading it, for the user to check."""

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row.cells))

    def find(self, name: str) -> str | None:
        """The column with this name, in any case."""
        columns = self.columns
        return name if name in columns else next((c for c in columns if fold(c) == fold(name)), None)

    def column(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise UserError(f"{self.name} has no column '{name}'. Its columns: {', '.join(self.columns)}.")
        return found

    def texts(self, column: str) -> list[str]:
        return [cell_text(row.cells.get(column)) for row in self.rows]


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    if value is None or value != value:  # NaN is how pandas writes an empty cell
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return str(value)


def unpacked(value: Any) -> Any:
    """The list or object that a spreadsheet's cell spells out, as JSON or as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # Python would join the texts of NumPy's ['a' 'b'] into one.
        if not re.search(r"""['"]\s+['"]""", value):
            unreadable = suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
            with unreadable, warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def numbered(records: Iterable[Any]) -> Records:
    return Records([(f"row {number}", record) for number, record in enumerate(records, 1)])


def fold(name: str) -> str:
    return name.strip().casefold()
