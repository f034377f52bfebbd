"""This module finds the header of a grid of cells, as in a CSV file or a worksheet, and names the cells.

People put titles and remarks above a header, paste files together, or leave the header out. None of that may
cause a row of data to be dropped.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from string import ascii_uppercase
from typing import Any, NamedTuple

from sio.data.tables import INPUT_NAMES, TARGET_NAMES, StreamedRow, cell_text, fold_name, unnamed_column
from sio.support.errors import InvalidRow, UserError

HEADER_CANDIDATES = 10
"""The header is looked for among this many rows."""
_ONE_COLUMN_CANDIDATES = 4
_SAMPLE_ROWS = 200
_MAX_NAMES_SHOWN = 200  # characters
_COMMON_NAMES = INPUT_NAMES | TARGET_NAMES | {"id", "instruction", "solution", "context", "passage"}
# A blank line, the fence around a table that was copied from a chat, or Excel's hint at the delimiter.
_NO_CONTENT = re.compile(r"(```\w*)?|sep=.?")
_MARKDOWN_RULE = re.compile(r":?-{3,}:?")
_NUMBER_OR_DATE = re.compile(r"[-+$]?\d[\d.,:/ T-]*%?")

Grid = Sequence[list[str]]


class GridLine(NamedTuple):
    number: int
    texts: list[str]
    values: Sequence[Any]
    """The same cells with their types, which only a worksheet has."""


@dataclass(frozen=True)
class Header:
    file_name: str
    unit: str
    """What the file's lines are called in a message: "line" in a text file, and "row" in a worksheet."""
    names: list[str]
    """The name of each column up to the last one that has a name. Those in between may be empty."""
    first_data_line: int
    notes: list[str]

    def data_rows(self, lines: Iterable[GridLine]) -> Iterator[StreamedRow]:
        """Yields the lines that hold data."""
        for line in lines:
            if line.number >= self.first_data_line and has_content(line.texts) and not self._repeats(line):
                yield self._row(line)

    def all_rows(self, lines: Iterable[GridLine]) -> Iterator[StreamedRow]:
        """Also yields empty rows and those that may be only markup, so that an output lines up with its
        input.
        """
        # With one column, a CSV writer spells an empty row as "", so it is meant even at the end.
        is_text_file = self.unit == "line"
        keeps_trailing_rows = is_text_file and len(self.names) == 1
        empty_rows: list[StreamedRow] = []
        for line in lines:
            if self._is_surely_layout(line):
                continue
            if keeps_trailing_rows or "".join(line.texts).strip():
                yield from empty_rows
                empty_rows.clear()
                yield self._row(line)
            else:  # held back, since a spreadsheet may end in any number of them
                empty_rows.append(self._row(line))

    def _is_surely_layout(self, line: GridLine) -> bool:
        if line.number < self.first_data_line or not line.texts:
            return True
        if len(self.names) > 1 and self._repeats(line):
            return True
        # Markdown's rule comes straight after the header, and a code fence is a single cell.
        may_be_markup = line.number == self.first_data_line or len(line.texts) == 1
        return may_be_markup and bool("".join(line.texts).strip()) and not has_content(line.texts)

    def _repeats(self, line: GridLine) -> bool:
        """Whether the line is the header again, as in files that were pasted together."""
        texts = [text.strip(" \ufeff") for text in line.texts[: len(self.names)]]
        return texts == self.names and _width(line.texts) <= len(self.names)

    def _row(self, line: GridLine) -> StreamedRow:
        """Returns the line's typed cells, to write back, beside its texts, to make a question from."""
        where = f"{self.unit} {line.number}"
        cells = {}
        for index, (name, value) in enumerate(zip_longest(self.names, line.values)):
            is_under_header = name is not None
            if is_under_header or cell_text(value):
                cells[name or unnamed_column(index)] = value
        if _width(line.texts) <= len(self.names):
            record = {name: text for name, text in zip(self.names, line.texts, strict=False) if name}
            return StreamedRow(where, cells, record)
        names = ", ".join(filter(None, self.names))[:_MAX_NAMES_SHOWN]
        error = InvalidRow(
            f"{self.file_name}, {where} has more cells than the header ({names}). "
            "Put quotes around text that holds the delimiter."
        )
        return StreamedRow(where, cells, error)


def find_header(
    file_name: str, unit: str, lines: Iterator[GridLine], named: Collection[str]
) -> tuple[Header, Iterator[GridLine]]:
    """Returns the header, and all of `lines` again. `named` are columns that the task asks for by name."""
    consumed = []
    sample = []
    for line in lines:
        consumed.append(line)
        if has_content(line.texts):
            sample.append(line)
        if len(sample) == _SAMPLE_ROWS:
            break
    if not sample:
        raise UserError(f"{file_name} has no rows.")
    return _header_of(file_name, unit, sample, named), chain(consumed, lines)


def has_content(cells: list[str]) -> bool:
    """Whether a line is a title, a header or data, as opposed to a blank line or Markdown's markup."""
    is_rule = len(cells) > 1 and all(_MARKDOWN_RULE.fullmatch(cell.strip() or "---") for cell in cells)
    return not is_rule and not _NO_CONTENT.fullmatch("".join(cells).strip())


def is_common_name(cell: str) -> bool:
    return fold_name(cell) in _COMMON_NAMES


def _header_of(file_name: str, unit: str, sample: Sequence[GridLine], named: Collection[str]) -> Header:
    grid = [list(map(str.strip, line.texts)) for line in sample]
    # A cell that holds `A` is no sign of a header, even if a column has that name: it may be an answer.
    expected_names = {fold_name(column) for column in named if len(column) > 1}
    index = _header_index(grid, expected_names)
    names = grid[index]
    first_data_line = sample[index].number + 1
    notes = []
    if index > 0:
        notes.append(f"{file_name} is read from {unit} {sample[index].number} on.")
    if expected_names.isdisjoint(map(fold_name, names)) and _looks_like_data(names, grid[index + 1 :]):
        names = _default_names(grid[index:])
        first_data_line -= 1
        notes.append(f"{file_name} has no header, so its columns are called {', '.join(names)}.")
    counts = Counter(fold_name(name) for name in names if name)
    repeated = sorted(name for name, count in counts.items() if count > 1)
    if repeated:
        raise UserError(f"{file_name} has more than one column named '{repeated[0]}'.")
    return Header(file_name, unit, names[: _width(names)], first_data_line, notes)


def _header_index(grid: Grid, expected_names: set[str]) -> int:
    """The header is the first row with several cells, unless that is a title above a likelier row."""

    def count_known_names(cells: list[str]) -> int:
        return sum(is_common_name(cell) or fold_name(cell) in expected_names for cell in cells if cell)

    candidates = grid[:HEADER_CANDIDATES]
    known_names = [count_known_names(cells) for cells in candidates]
    wide_rows = [index for index, cells in enumerate(candidates) if sum(map(bool, cells)) > 1]
    if not wide_rows:
        return next((index for index, count in enumerate(known_names[:_ONE_COLUMN_CANDIDATES]) if count), 0)
    for index in wide_rows:
        if known_names[index] > 1:
            return index
    first = wide_rows[0]
    if known_names[first]:
        return first

    # No name is familiar. A title is narrower than the table, or holds a date or the like. So the first row
    # that is neither is the header if it looks like names. If it does not, nothing above it was a title.
    table_width = _commonest_width(grid)
    for index in wide_rows:
        filled = [cell for cell in grid[index] if cell]
        if _width(grid[index]) >= table_width and not any(map(_belongs_in_a_title, filled)):
            is_header = all(map(_looks_like_name, filled))
            return index if is_header and not _looks_like_data(grid[index], grid[index + 1 :]) else first
    return first


def _looks_like_data(row: list[str], below: Grid) -> bool:
    """Whether some cell of `row` resembles the cells under it, and none stands out as a column's name."""
    if row == [str(index) for index in range(len(row))]:  # how pandas names columns that have no names
        return False
    other_rows = [cells for cells in below if cells != row]
    verdicts = []
    for index, cell in enumerate(row):
        column = Counter(cells[index] for cells in other_rows if index < len(cells) and cells[index])
        verdicts.append(_resembles_column(cell, column))
    return True in verdicts and False not in verdicts


def _resembles_column(cell: str, column: Counter[str]) -> bool | None:
    """Returns whether `cell` is like the column's values, or None if they give no hint."""
    if cell in column:
        return True
    if is_common_name(cell):
        return False
    if not cell or not column:
        return None
    if all(map(_NUMBER_OR_DATE.fullmatch, column)):
        return bool(_NUMBER_OR_DATE.fullmatch(cell))
    if min(column.values()) > 1:  # all values repeat, so they are labels, and the cell is none
        return False
    is_mostly_prose = 2 * sum(map(_looks_like_name, column)) < len(column)
    return not _looks_like_name(cell) if is_mostly_prose else None


def _default_names(grid: Grid) -> list[str]:
    width = _commonest_width(grid)
    # MMLU is published without a header: a question, its options, and the right option's letter.
    letters = list(ascii_uppercase[: max(0, width - 2)])
    if len(letters) > 1 and all(cells[_width(cells) - 1] in letters for cells in grid):
        return ["question", *letters, "answer"]
    return [f"column{index + 1}" for index in range(max(width, _width(grid[0])))]


def _belongs_in_a_title(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell)) or cell.startswith("#") or cell.endswith(":")


def _looks_like_name(cell: str) -> bool:
    is_sentence = len(cell.split()) > 2 or cell.endswith((".", "?", "!"))
    return not is_sentence and not _NUMBER_OR_DATE.fullmatch(cell)


def _commonest_width(grid: Grid) -> int:
    ((width, _),) = Counter(map(_width, grid)).most_common(1)
    return width


def _width(cells: list[str]) -> int:
    """Counts the cells up to the last one that is not blank."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
