"""Reads the list in a row: passages, facts, options, responses to judge, or tools."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from sio.data.questions.hidden_fields import are_documents, hidden_fields, without_hidden_fields
from sio.data.tables import Row, Table, cell_text, fold_name, parse_cell
from sio.support.errors import InvalidRow, UserError

MAX_ITEMS = 1000


@dataclass(frozen=True)
class Items:
    """One row's items, with the shape that they have in the file."""

    columns: tuple[str, ...]
    cell: Any
    """A list, an object of parallel lists, or an object with one item for each key or column."""
    values: list[Any]
    keys: list[str]
    """What the data calls each item, if anything: ARC's labels, or the columns' names."""

    @cached_property
    def texts(self) -> list[str]:
        """Each item as text. An object is the JSON of its visible fields."""
        return list(map(cell_text, self._visible_values))

    @cached_property
    def one_line_texts(self) -> list[str]:
        """Each item on one line, as an option is shown and as a target names it."""
        have_keys = len(self.keys) == len(self.values)
        texts = map(_format_item, self._visible_values) if have_keys else self.texts
        return [" ".join(text.split()) for text in texts]

    @property
    def hidden_fields(self) -> set[str]:
        return {name for value in self.values for name in hidden_fields(value, self._are_documents)}

    @property
    def are_parallel_lists(self) -> bool:
        """Whether the cell has a list for each field, as in `{"title": [...], "text": [...]}`."""
        are_objects = all(isinstance(value, dict) for value in self.values)
        return isinstance(self.cell, dict) and are_objects and _holds_parallel_lists(self.cell)

    def with_values(self, values: Sequence[Any]) -> Self:
        """Replaces the items by any number of others. Only lists keep their shape for a template."""
        cell = self.cell
        if len(self.columns) == 1 and self.are_parallel_lists:
            cell = {name: [value.get(name) for value in values] for name in self.cell}
        return replace(self, cell=cell, values=list(values), keys=[])

    def format_list(self, order: Sequence[int], positions: Sequence[str]) -> str:
        """Formats the items in this order, each after its position's label or else its number."""
        texts = [_format_item(self._visible_values[index]) for index in order]
        markers = [f"{label}." for label in positions] or [f"[{n}]" for n in range(1, len(order) + 1)]
        separator = "\n\n" if any("\n" in text for text in texts) else "\n"
        return separator.join(f"{mark} {text}".rstrip() for mark, text in zip(markers, texts, strict=True))

    def cells(self, order: Sequence[int], requested_fields: Collection[str]) -> dict[str, Any]:
        """Returns the reordered cells for a template, in the file's shape. Keys and labels stay in place."""
        values = [without_hidden_fields(self.values[i], self._are_documents, requested_fields) for i in order]
        if isinstance(self.cell, list):
            return {self.columns[0]: values}
        if len(self.columns) == 1 and _holds_parallel_lists(self.cell):
            hidden = self.hidden_fields.difference(requested_fields)
            lists = {}
            for name, entries in self.cell.items():
                if name not in hidden:
                    lists[name] = (
                        entries if fold_name(name) == "label" else [entries[index] for index in order]
                    )
            return {self.columns[0]: lists}
        by_key = self.cell | dict(zip(self.cell, values, strict=False))
        return by_key if len(self.columns) > 1 else {self.columns[0]: by_key}

    @cached_property
    def _are_documents(self) -> bool:
        return are_documents(self.values)

    @cached_property
    def _visible_values(self) -> list[Any]:
        return [without_hidden_fields(value, self._are_documents) for value in self.values]


def read_items(row: Row, columns: Sequence[str]) -> Items:
    """Reads the list in one column of a row, or one item from each of several columns."""
    cell: Any
    if len(columns) > 1:
        cell = {column: row.cells.get(column) for column in columns}
    elif cell_text(row.cells.get(columns[0])):
        cell = parse_cell(row.cells[columns[0]])
    else:
        cell = []

    if isinstance(cell, list):
        values = cell
        keys = [value["label"] for value in cell if isinstance(value, dict) and "label" in value]
    elif not isinstance(cell, dict):
        raise InvalidRow(
            f'{row.place}: {columns[0]} must hold a list, such as ["a", "b"], not {cell_text(cell)[:40]!r}. '
            "Or name a column for each item."
        )
    elif len(columns) == 1 and _holds_parallel_lists(cell):
        keys, values = _read_parallel_lists(cell)
    else:
        keys = list(cell)
        values = _without_trailing_blanks(list(cell.values()))
    if len(values) > MAX_ITEMS:
        raise UserError(f"{row.place} has {len(values)} items, over the limit of {MAX_ITEMS}.")
    keys = keys[: len(values)] if len(keys) >= len(values) else []
    return Items(tuple(columns), cell, values, list(map(cell_text, keys)))


def lists_in(table: Table, names: Sequence[str]) -> list[Items | None]:
    """Returns each row's items, or None for a row that has no list."""
    columns = [table.column(name) for name in names]
    lists: list[Items | None] = []
    for row in table.rows:
        try:
            lists.append(read_items(row, columns))
        except InvalidRow:
            lists.append(None)
    return lists


def _holds_parallel_lists(cell: dict[str, Any]) -> bool:
    lists = cell.values()
    return all(isinstance(entries, list) for entries in lists) and len(set(map(len, lists))) == 1


def _read_parallel_lists(cell: dict[str, list[Any]]) -> tuple[list[Any], list[Any]]:
    """Returns the keys and the items. ARC's `{"text": [...], "label": [...]}` has texts, and no objects."""
    fields = {fold_name(name): entries for name, entries in cell.items()}
    if fields.keys() - {"label"} == {"text"}:
        return fields.get("label", []), fields["text"]
    return [], [dict(zip(cell, entries, strict=True)) for entries in zip(*cell.values(), strict=True)]


def _without_trailing_blanks(values: list[Any]) -> list[Any]:
    """A row may have fewer items than there are columns. Of a pair, a blank one is still an item."""
    while len(values) > 2 and not cell_text(values[-1]):
        values.pop()
    return values if any(map(cell_text, values)) else []


def _format_item(value: Any) -> str:
    """An object has a line for each field that is not blank. A lone field needs no name."""
    if not isinstance(value, dict):
        return cell_text(value)
    lines = []
    for name, field in value.items():
        if text := cell_text(field):
            lines.append(f"{name}: {text}" if len(value) > 1 else text)
    return "\n".join(lines)
