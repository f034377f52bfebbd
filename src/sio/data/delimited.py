"""Grids of cells, as CSV files and spreadsheets hold them: where cells end, and which line names them."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from string import ascii_uppercase

from sio.data.tables import INPUTS, TARGETS, Records, fold
from sio.support.errors import InvalidRow, UserError

Line = tuple[int, list[str]]

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_USUAL_NAMES = INPUTS | TARGETS | {"id", "instruction", "solution", "context", "passage"}
_NO_ROW = re.compile(r"(```\w*)?|sep=.?")  # a table copied from a chat keeps its fence
_RULER = re.compile(r":?-{3,}:?")
_NUMBER = re.compile(r"[-+$]?\d[\d.,:/ T-]*%?")


def split_cells(text: str, name: str) -> list[Line]:
    delimiter, physical = _delimiter_of(text, name), text.split("\n")
    try:
        return list(_unmerged(list(_parsed(physical, delimiter, name)), physical, delimiter))
    except csv.Error:
        return [(number, line.split(delimiter)) for number, line in enumerate(physical, 1)]


def stream_cells(read: Callable[[], Iterator[str]], name: str) -> Iterator[Line]:
    """The same, from a file that is never whole in memory. `read` starts its lines afresh."""
    delimiter = _delimiter_of("\n".join(islice(read(), 2000)), name)
    try:
        deque(_parsed(read(), delimiter, name), maxlen=0)
    except csv.Error:
        yield from ((number, line.split(delimiter)) for number, line in enumerate(read(), 1))
        return
    lines, physical, before = _parsed(read(), delimiter, name), read(), 0
    while block := [(number - before, cells) for number, cells in islice(lines, 2000)]:
        own = list(islice(physical, block[-1][0] + "".join(block[-1][1]).count("\n")))
        yield from ((before + number, cells) for number, cells in _unmerged(block, own, delimiter))
        before += len(own)


def _parsed(physical: Iterable[str], delimiter: str, name: str) -> Iterator[Line]:
    """Raises `csv.Error` where a quote may be just a character, as GLUE writes it."""
    ended = (f"{line}\n" for line in physical)
    reader = csv.reader(ended, delimiter=delimiter, strict=True, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error:
        if delimiter in ("\t", _NO_DELIMITER):
            raise
        raise UserError(
            f'{name}, line {start} has a stray or unclosed quote. Inside quotes, write a quote as "".'
        ) from None


def _delimiter_of(text: str, name: str) -> str:
    csv.field_size_limit(2**31 - 1)
    delimiter = _delimiter(text[: 2**18])
    return "\t" if delimiter == _NO_DELIMITER and ".tsv" in name.lower() else delimiter


def _delimiter(head: str) -> str:
    """Prose has commas too, but only the delimiter cuts most rows alike, and frees the header's names."""

    def fit(mark: str) -> tuple[bool, float, bool]:
        fits = []
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            parsed = csv.reader(io.StringIO(head), delimiter=mark, quoting=quoting, skipinitialspace=True)
            rows = list(islice((cells for cells in parsed if is_row(cells)), 50)) or [[]]
            widths = Counter(len(cells) for cells in rows if len(cells) > 1)
            usual = [sum(map(is_usual, cells)) for cells in rows[:10] if len(cells) > 1] or [0]
            named = max(usual) > 1 or (len(rows[0]) > 1 and usual[0] > 0)
            fits.append((named, max(widths.values(), default=0) / len(rows), len(rows[0]) > 1))
        return max(fits) if mark == "\t" else fits[0]

    (named, share, first), mark = max(((fit(mark), mark) for mark in _DELIMITERS), key=lambda pair: pair[0])
    one_name = is_usual(head.strip().split("\n")[0].strip('"'))
    return mark if named or (not one_name and (first or share > 0.5)) else _NO_DELIMITER


def _unmerged(lines: list[Line], physical: list[str], delimiter: str) -> Iterator[Line]:
    """Two stray quotes make one cell of all the rows between them."""
    counts = Counter((index, cell) for _, cells in lines for index, cell in enumerate(cells) if cell)
    has_labels = max(counts.values(), default=0) > 1
    for number, cells in lines:
        rows = [line.split(delimiter) for line in physical[number - 1 : number + "".join(cells).count("\n")]]
        if len(rows) > 1 and len(cells) > 1 and all(len(row) == len(cells) for row in rows):
            # A cell of several lines may hold the delimiter, but hardly with a label after it each time.
            familiar = max(sum((n, row[n]) in counts for row in rows) for n in range(len(cells)))
            if familiar > 0.7 * len(rows) or (delimiter == "\t" and (len(rows) > 4 or not has_labels)):
                yield from enumerate(rows, number)
                continue
        yield number, cells


def under_header(name: str, unit: str, lines: list[Line], named: Collection[str]) -> Records:
    """Names the cells by the header. `named` are columns that the task asks for, and so no data."""
    lines = [(number, cells) for number, cells in lines if is_row(cells)]
    if not lines:
        return Records([])
    header = find_header(name, unit, lines, named)
    body = (line for line in lines if line[0] >= header.body and not header.is_repeated(line[1]))
    return Records(
        [(f"{unit} {n}", header.record(f"{name}, {unit} {n}", own)) for n, own in body], header.notes
    )


@dataclass(frozen=True)
class Header:
    names: list[str]
    width: int
    body: int
    """The number of the first line that may be a row."""
    notes: list[str]

    def is_repeated(self, cells: list[str]) -> bool:
        """Pasted files repeat it."""
        same = [cell.strip(" \ufeff") for cell in cells[: self.width]] == self.names[: self.width]
        return same and _width(cells) <= self.width

    def record(self, place: str, cells: list[str]) -> dict[str, str] | InvalidRow:
        if _width(cells) <= self.width:
            return {name: cell for name, cell in zip(self.names, cells, strict=False) if name}
        return InvalidRow(
            f"{place} has more cells than the header ({', '.join(filter(None, self.names))[:200]}). "
            "Put quotes around text that holds the delimiter."
        )


def find_header(name: str, unit: str, lines: Iterable[Line], named: Collection[str]) -> Header:
    head = list(islice((line for line in lines if is_row(line[1])), 200))
    if not head:
        raise UserError(f"{name} has no rows.")
    grid = [[cell.strip() for cell in cells] for _, cells in head]
    asked = {fold(column) for column in named if len(column) > 1}  # a letter may well be a target
    start = _header_index(grid, asked)
    header, body = grid[start], head[start][0] + 1
    notes = [f"{name} is read from {unit} {head[start][0]} on."] if start else []
    if not asked & set(map(fold, header)) and _is_data(header, grid[start + 1 :]):
        header, body = _names_for(grid[start:]), body - 1
        notes.append(f"{name} has no header, so its columns are called {', '.join(header)}.")
    counts = Counter(fold(column) for column in header if column)
    if repeated := sorted(column for column, count in counts.items() if count > 1):
        raise UserError(f"{name} has more than one column named '{repeated[0]}'.")
    return Header(header, _width(header), body, notes)


def _header_index(grid: list[list[str]], asked: set[str]) -> int:
    """The first line with several cells, unless it is a title above a likelier one."""
    wide = [index for index, cells in enumerate(grid[:10]) if sum(map(bool, cells)) > 1]
    known = [sum(is_usual(cell) or fold(cell) in asked for cell in cells if cell) for cells in grid[:10]]
    if not wide:
        return next((index for index, count in enumerate(known[:4]) if count), 0)
    if known[wide[0]] > 1:
        return wide[0]
    if surely := [index for index in wide if known[index] > 1]:
        return surely[0]
    width = Counter(map(_width, grid)).most_common(1)[0][0]
    for index in wide:
        cells = [cell for cell in grid[index] if cell]
        remark = any(_NUMBER.fullmatch(cell) or cell.startswith("#") or cell.endswith(":") for cell in cells)
        if _width(grid[index]) >= width and not remark:
            likelier = all(map(_is_name, cells)) and not _is_data(grid[index], grid[index + 1 :])
            return index if likelier and not known[wide[0]] else wide[0]
    return wide[0]


def _is_data(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a line is like those below it: some cell says so, and none stands out as a name."""
    like, unlike = False, False
    rest = [cells for cells in rest if cells != first]
    for index, cell in enumerate(first):
        values = Counter(cells[index] for cells in rest if index < len(cells) and cells[index])
        if not cell or not values:
            unlike = unlike or is_usual(cell)
        elif cell in values:
            like = True
        elif is_usual(cell):
            unlike = True
        elif all(map(_NUMBER.fullmatch, values)):
            like, unlike = (True, unlike) if _NUMBER.fullmatch(cell) else (like, True)
        elif min(values.values()) > 1:
            unlike = True
        elif 2 * sum(map(_is_name, values)) < len(values):
            like, unlike = (like, True) if _is_name(cell) else (True, unlike)
    return like and not unlike and first != list(map(str, range(len(first))))  # pandas numbers its columns


def _names_for(grid: Sequence[list[str]]) -> list[str]:
    width = Counter(map(_width, grid)).most_common(1)[0][0]
    letters = list(ascii_uppercase[: max(0, width - 2)])
    if len(letters) > 1 and all(
        cells[_width(cells) - 1] in letters for cells in grid
    ):  # as MMLU is published
        return ["question", *letters, "answer"]
    return [f"column{number + 1}" for number in range(max(width, _width(grid[0])))]


def is_row(cells: list[str]) -> bool:
    ruler = len(cells) > 1 and all(_RULER.fullmatch(cell.strip() or "---") for cell in cells)
    return not ruler and not _NO_ROW.fullmatch("".join(cells).strip())


def is_usual(cell: str) -> bool:
    return fold(cell) in _USUAL_NAMES


def _is_name(cell: str) -> bool:
    return len(cell.split()) <= 2 and not cell.endswith((".", "?", "!")) and not _NUMBER.fullmatch(cell)


def _width(cells: list[str]) -> int:
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index].strip()), 0)
