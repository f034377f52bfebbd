"""This module defines a table of rows, and how a cell is read as text or as a nested value.

No cell is ever guessed to be a number or to be missing: `007` and `NA` stay as they are.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from sio.data.cells import parse_nested
from sio.support.errors import UserError

SYSTEM_TURN = "system_turn"
"""The column that takes a conversation's system text."""
HISTORY_TURNS = "history_turns"
"""The column that takes the turns before a conversation's last question."""
INPUT_NAMES = {
    "content",
    "input",
    "message",
    "problem",
    "prompt",
    "query",
    "question",
    "question_stem",
    "review",
    "sentence",
    "text",
}
"""Common names for the column that holds the input."""
TARGET_NAMES = {
    "answer",
    "answerkey",
    "category",
    "class",
    "completion",
    "intent",
    "label",
    "output",
    "response",
    "target",
}
"""Common names for the column that holds the target."""


class Records(NamedTuple):
    """What a table is built from."""

    rows: Iterable[tuple[str, Any]]
    """For each row, where it is in its file, and its value or the `InvalidRow` that says why it has none."""
    notes: Sequence[str] = ()


class StreamedRow(NamedTuple):
    """A row as a reader yields it, before any reshaping."""

    where: str
    """Its place in its file: "line 7"."""
    cells: dict[str, Any]
    """Everything in the row, with its types, to write back beside an answer."""
    record: Any
    """What a question is read from, or the `InvalidRow` that says why none can be."""

    @classmethod
    def from_record(cls, where: str, record: Any, line: str | None = None) -> Self:
        """A record without named fields is written back as one cell, which holds its `line` if it has one."""
        if isinstance(record, Mapping):
            return cls(where, dict(record), record)
        return cls(where, {unnamed_column(0): line or record}, record)


class Row(NamedTuple):
    place: str
    """Where the row is, as a message names it: "train.csv, line 7"."""
    cells: dict[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    label_names: Mapping[str, Sequence[str]]
    """For each column of class numbers, the names that a hub data set gives them."""
    invalid_rows: Sequence[str] = ()
    """A sentence for each row that could not be read, and so is not in `rows`."""
    notes: Sequence[str] = ()
    """What was decided in reading the table, for the user to check."""

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row.cells))

    def find(self, name: str) -> str | None:
        """Returns the column with this name in any letter case, or None. An exact match wins."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if fold_name(column) == fold_name(name)), None)

    def column(self, name: str) -> str:
        """Like `find`, but a missing column is an error."""
        column = self.find(name)
        if column is None:
            raise UserError(f"{self.name} has no column '{name}'. Its columns: {', '.join(self.columns)}.")
        return column

    def texts(self, column: str) -> list[str]:
        return [cell_text(row.cells.get(column)) for row in self.rows]


def cell_text(value: Any) -> str:
    """Returns a cell as a prompt shows it. An empty cell is "", and a list or an object is JSON."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    if value is None or value != value:  # NaN is how pandas writes an empty cell
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return str(value)


def parse_cell(value: Any) -> Any:
    """Returns the list or object that a text cell spells out as JSON, Python's repr or NumPy's repr.

    Any other cell is returned as it is. For example, `"['a' 'b']"` gives `["a", "b"]`.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return parse_nested(value)
    return value


def without_null_fields(value: Any) -> Any:
    """Drops the null fields of every object within `value`. A null in a list keeps its place."""
    if isinstance(value, dict):
        return {key: without_null_fields(field) for key, field in value.items() if field is not None}
    if isinstance(value, list):
        return [without_null_fields(item) for item in value]
    return value


def without_arrow_padding(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row of a Parquet file or a `datasets.Dataset` as it was before Arrow stored it.

    Arrow gives all the objects in a column the same fields, and fills those that one lacks with null. So each
    tool would otherwise have every other tool's parameters.
    """
    return {column: without_null_fields(cell) for column, cell in row.items()}


def numbered(records: Iterable[Any]) -> Records:
    return Records((f"row {number}", record) for number, record in enumerate(records, 1))


def unnamed_column(index: int) -> str:
    """Returns the name that pandas gives a column which has none."""
    return f"Unnamed: {index}"


def fold_name(name: str) -> str:
    """Returns the form in which column names are compared."""
    return name.strip().casefold()
