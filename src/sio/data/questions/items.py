"""The list in a row: passages, facts, options, responses to judge, or tools."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sio.data.tables import Row, Table, cell_text, fold, unpacked
from sio.support.errors import InvalidRow, UserError

MAX_ITEMS = 1000

_GIVES_AWAY = re.compile(
    r"(?P<surely>(is|has|contains)[_ ]?)?"
    r"(gold(en)?|answer|correct|right|relevant|relevance|selected|supporting|positive|best|winner|label)",
    re.IGNORECASE,
)
_MARK = re.compile(r"true|false|yes|no|-?\d?|[a-z]", re.IGNORECASE)


@dataclass(frozen=True)
class Items:
    columns: tuple[str, ...]
    cell: Any
    """A list; an object of lists that run in step; or an object, or several columns, of an item each."""
    values: list[Any]
    keys: list[str]
    """What the data calls each: ARC's own labels, or the columns' names."""

    @cached_property
    def texts(self) -> list[str]:
        return [cell_text(_visible(value)) for value in self.values]

    @cached_property
    def plain(self) -> list[str]:
        """On one line, as an option is shown and a target names it."""
        lettered = len(self.keys) == len(self.values)
        texts = [_shown(_visible(value)) for value in self.values] if lettered else self.texts
        return [" ".join(text.split()) for text in texts]

    @property
    def hidden(self) -> list[str]:
        """The fields that would give the answer away."""
        objects = [value for value in self.values if isinstance(value, dict)]
        return [key for value in objects for key in value if _gives_away(key, value[key])]

    @property
    def tools(self) -> list[dict[str, Any]]:
        return list(map(as_tool, self.values))

    def holding(self, values: Sequence[Any]) -> "Items":
        """With other values, of any number. Only a list, or lists in step, keeps its shape for a template."""
        if len(self.columns) == 1 and self.in_step:
            cell = {name: [value.get(name) for value in values] for name in self.cell}
            return replace(self, cell=cell, values=list(values), keys=[])
        return replace(self, values=list(values), keys=[])

    @property
    def in_step(self) -> bool:
        objects = all(isinstance(value, dict) for value in self.values)
        return isinstance(self.cell, dict) and objects and _in_step(self.cell)

    def listing(self, order: Sequence[int], positions: Sequence[str]) -> str:
        shown = [_shown(_visible(self.values[index])) for index in order]
        marks = [f"{label}." for label in positions] or [f"[{n + 1}]" for n in range(len(order))]
        gap = "\n\n" if any("\n" in text for text in shown) else "\n"
        return gap.join(f"{mark} {text}".rstrip() for mark, text in zip(marks, shown, strict=True))

    def cells(self, order: Sequence[int], template: str) -> dict[str, Any]:
        """As a template gets them: in the shape that they have in the file. Keys stay where they are."""
        moved = [_visible(self.values[index], template) for index in order]
        if isinstance(self.cell, list):
            return {self.columns[0]: moved}
        if len(self.columns) == 1 and _in_step(self.cell):
            lists = {k: v if fold(k) == "label" else [v[i] for i in order] for k, v in self.cell.items()}
            return {self.columns[0]: lists}
        named = self.cell | dict(zip(self.cell, moved, strict=False))
        return named if len(self.columns) > 1 else {self.columns[0]: named}


def read_items(row: Row, columns: Sequence[str]) -> Items:
    keys: list[Any] = []
    cell: Any
    if len(columns) > 1:
        cell = {column: row.cells.get(column) for column in columns}
    else:
        cell = unpacked(row.cells.get(columns[0])) if cell_text(row.cells.get(columns[0])) else []
    if isinstance(cell, list):
        values = cell
        keys = [value.get("label") for value in cell if isinstance(value, dict) and "label" in value]
    elif not isinstance(cell, dict):
        raise InvalidRow(
            f'{row.place}: {columns[0]} must hold a list, such as ["a", "b"], not {cell_text(cell)[:40]!r}. '
            "Or name a column for each item."
        )
    elif len(columns) == 1 and _in_step(cell):
        values = [dict(zip(cell, own, strict=True)) for own in zip(*cell.values(), strict=True)]
        fields = {fold(name): inner for name, inner in cell.items()}
        if fields.keys() - {"label"} == {"text"}:
            keys, values = fields.get("label", []), fields["text"]
    else:
        keys, values = list(cell), list(cell.values())
        while len(values) > 2 and not cell_text(values[-1]):  # a row with fewer items than there are columns
            values.pop()
        values = values if any(map(cell_text, values)) else []
    keys = keys if len(keys) >= len(values) else []
    if len(values) > MAX_ITEMS:
        raise UserError(f"{row.place} has {len(values)} items, over the limit of {MAX_ITEMS}.")
    return Items(tuple(columns), cell, values, list(map(cell_text, keys[: len(values)])))


def lists_in(table: Table, names: Sequence[str]) -> list[Items | None]:
    """Each row's items, or None for a row that has no list."""
    columns = [table.column(name) for name in names]

    def read(row: Row) -> Items | None:
        try:
            return read_items(row, columns)
        except InvalidRow:
            return None

    return list(map(read, table.rows))


def are_tools(lists: Sequence[Items | None]) -> bool:
    """A tool may have no parameters, but a list of names and descriptions alone may be anything."""
    values = [value for items in lists if items for value in items.values]
    defined = [value for value in values if is_tool(value)]
    marks = {"function", "parameters", "input_schema", "inputSchema"}
    return 2 * len(defined) > len(values) and any(value.keys() & marks for value in defined)


def is_tool(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def as_tool(value: dict[str, Any]) -> dict[str, Any]:
    return value if "function" in value else {"type": "function", "function": _function(value)}


def _function(bare: dict[str, Any]) -> dict[str, Any]:
    renamed = {"input_schema": "parameters", "inputSchema": "parameters"}
    return {renamed.get(key, key): value for key, value in _visible(bare).items() if key != "type"}


def _in_step(cell: dict[str, Any]) -> bool:
    lists = cell.values()
    return all(isinstance(inner, list) for inner in lists) and len(set(map(len, lists))) == 1


def _gives_away(key: str, value: Any) -> bool:
    match = _GIVES_AWAY.fullmatch(key)
    return match is not None and bool(match["surely"] or _MARK.fullmatch(cell_text(value)))


def _visible(value: Any, template: str = "") -> Any:
    if not isinstance(value, dict):
        return value
    return {key: inner for key, inner in value.items() if key in template or not _gives_away(key, inner)}


def _shown(value: Any) -> str:
    if not isinstance(value, dict):
        return cell_text(value)
    fields = {key: text for key, inner in value.items() if (text := cell_text(inner))}
    return "\n".join(f"{key}: {text}" if len(value) > 1 else text for key, text in fields.items())
