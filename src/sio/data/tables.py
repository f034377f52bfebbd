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

SYSTEM_TURN = "system_turn"
"""The column that a `messages` row's system text goes to."""


class Row(NamedTuple):
    place: str  # for messages: "train.csv, line 7"
    cells: dict[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    label_names: Mapping[str, Sequence[str]]
    """The names that a hub data set gives to a column's integers."""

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
    if value is None or value != value:  # NaN is how pandas writes an empty cell
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).replace("\r\n", "\n").strip()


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


def make_table(
    name: str, records: Iterable[tuple[str, Any]], label_names: Mapping[str, Sequence[str]] | None = None
) -> Table:
    rows = []
    for where, record in records:
        place = f"{name}, {where}"
        if not isinstance(record, dict):
            raise UserError(f"{place} is not an object with named fields.")
        cells = _flatten_conversation(place, record)
        if any(map(cell_text, cells.values())):
            rows.append(Row(place, cells))
    if not rows:
        raise UserError(f"{name} has no rows.")
    return Table(name, rows, label_names or {})


def numbered(records: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(f"row {number}", record) for number, record in enumerate(records, 1)]


def _flatten_conversation(place: str, record: dict[str, Any]) -> dict[str, Any]:
    """A chat `messages` row becomes the columns `input` and `output`."""
    messages = record.get("messages")
    if not isinstance(messages, list):
        return record
    roles = [m.get("role") if isinstance(m, dict) else None for m in messages]
    if [role for role in roles if role != "system"] not in (["user"], ["user", "assistant"]):
        raise UserError(f"{place}: `messages` must hold one user turn, then at most one assistant turn.")
    names = {"system": SYSTEM_TURN, "user": "input", "assistant": "output"}
    others = {column: value for column, value in record.items() if column != "messages"}
    return others | {names[m["role"]]: m.get("content") for m in messages}


def fold(name: str) -> str:
    return name.strip().casefold()
