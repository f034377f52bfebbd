"""This module splits a CSV or TSV file into cells, without holding the file in memory.

It works out the delimiter from the text, since a `.csv` file may use any, and it keeps stray quotes from
swallowing rows.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sio.data.headers import HEADER_CANDIDATES, GridLine, has_content, is_common_name
from sio.support.errors import UserError
from sio.support.files import MAX_LINE, read_lines
from sio.support.spools import batches

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"  # for a file with one column: a character that no text holds
_SAMPLE_CHARACTERS = 2**18
_SAMPLE_ROWS = 50
_BLOCK_ROWS = 2000
_MIN_FAMILIAR_SHARE = 0.7
_MAX_TABBED_LINES_IN_CELL = 4


class _ParsedRow(NamedTuple):
    number: int
    """The line that it starts on."""
    cells: list[str]
    lines: list[str]
    """The lines that it was read from. There are several if a quoted cell holds a line break."""


class _DelimiterFit(NamedTuple):
    """How well a delimiter explains a file. Fits compare field by field, so the first field matters most."""

    finds_common_names: bool
    share_of_equal_rows: float
    splits_first_row: bool


def read_delimited(path: Path, encoding: str | None) -> Iterator[GridLine]:
    csv.field_size_limit(MAX_LINE)
    delimiter = _detect_delimiter(_read_sample(path, encoding))
    if delimiter == _NO_DELIMITER and ".tsv" in path.name.lower():
        delimiter = "\t"

    # Such files are often written with no quoting at all, as GLUE's are. A quote is then just a character.
    may_be_unquoted = delimiter in ("\t", _NO_DELIMITER)
    if may_be_unquoted and not _has_valid_quotes(path, encoding, delimiter):
        yield from _split_unquoted(read_lines(path, encoding), delimiter, 1)
    else:
        yield from _restore_swallowed_rows(
            _parse(path.name, read_lines(path, encoding), delimiter), delimiter
        )


def _read_sample(path: Path, encoding: str | None) -> str:
    sample = io.StringIO()
    for line in read_lines(path, encoding):
        sample.write(f"{line}\n"[: _SAMPLE_CHARACTERS - sample.tell()])
        if sample.tell() == _SAMPLE_CHARACTERS:
            break
    return sample.getvalue()


def _detect_delimiter(sample: str) -> str:
    """Prose has commas too, but only the delimiter cuts most rows alike and separates the header's names."""
    fits = {delimiter: _fit(sample, delimiter, quoted=True) for delimiter in _DELIMITERS}
    fits["\t"] = max(fits["\t"], _fit(sample, "\t", quoted=False))
    best = max(fits, key=lambda delimiter: fits[delimiter])
    fit = fits[best]
    if fit.finds_common_names:
        return best
    first_line = sample.strip().split("\n")[0]
    if is_common_name(first_line.strip('"')):
        return _NO_DELIMITER
    return best if fit.splits_first_row or fit.share_of_equal_rows > 0.5 else _NO_DELIMITER


def _fit(sample: str, delimiter: str, quoted: bool) -> _DelimiterFit:
    reader = csv.reader(
        io.StringIO(sample),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
    )
    rows = list(islice(filter(has_content, reader), _SAMPLE_ROWS)) or [[]]
    splits_first_row = len(rows[0]) > 1
    name_counts = [sum(map(is_common_name, cells)) for cells in rows[:HEADER_CANDIDATES] if len(cells) > 1]
    finds_common_names = max(name_counts, default=0) > 1 or (splits_first_row and name_counts[0] > 0)
    rows_by_width = Counter(len(cells) for cells in rows if len(cells) > 1)
    share_of_equal_rows = max(rows_by_width.values(), default=0) / len(rows)
    return _DelimiterFit(finds_common_names, share_of_equal_rows, splits_first_row)


def _csv_reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    with_breaks = (f"{line}\n" for line in lines)
    return csv.reader(with_breaks, delimiter=delimiter, strict=True, skipinitialspace=True)


def _has_valid_quotes(path: Path, encoding: str | None, delimiter: str) -> bool:
    try:
        for _ in _csv_reader(read_lines(path, encoding), delimiter):
            pass
    except csv.Error:
        return False
    return True


def _parse(file_name: str, lines: Iterable[str], delimiter: str) -> Iterator[_ParsedRow]:
    lines_of_row: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            lines_of_row.append(line)
            yield line

    number = 1
    try:
        for cells in _csv_reader(recorded_lines(), delimiter):
            yield _ParsedRow(number, cells, lines_of_row.copy())
            number += len(lines_of_row)
            lines_of_row.clear()
    except csv.Error:
        raise UserError(
            f'{file_name}, line {number} has a stray or unclosed quote. Inside quotes, write a quote as "".'
        ) from None


def _split_unquoted(lines: Iterable[str], delimiter: str, first_number: int) -> Iterator[GridLine]:
    for number, line in enumerate(lines, first_number):
        cells = line.split(delimiter)
        yield GridLine(number, cells, cells)


def _restore_swallowed_rows(rows: Iterable[_ParsedRow], delimiter: str) -> Iterator[GridLine]:
    """Two stray quotes make one cell of all the rows between them. This splits such a cell up again."""
    previous_block: list[_ParsedRow] = []
    for block in batches(rows, _BLOCK_ROWS):
        suspects = [row for row in block if _each_line_could_be_a_row(row, delimiter)]
        swallowing = set()
        if suspects:  # the last block may be short, so the one before it is looked at too
            swallowing = _find_swallowing_rows(suspects, [*previous_block, *block], delimiter)
        for row in block:
            if row.number in swallowing:
                yield from _split_unquoted(row.lines, delimiter, row.number)
            else:
                yield GridLine(row.number, row.cells, row.cells)
        previous_block = block


def _each_line_could_be_a_row(row: _ParsedRow, delimiter: str) -> bool:
    if len(row.lines) == 1 or len(row.cells) == 1:
        return False
    return all(line.count(delimiter) + 1 == len(row.cells) for line in row.lines)


def _find_swallowing_rows(
    suspects: Sequence[_ParsedRow], neighbours: Sequence[_ParsedRow], delimiter: str
) -> set[int]:
    """Returns the numbers of the suspects that are really several rows.

    A cell of several lines may hold the delimiter on each, but hardly with a known label beside it each time.
    """
    cell_counts: Counter[tuple[int, str]] = Counter()
    for row in neighbours:
        cell_counts.update((column, cell) for column, cell in enumerate(row.cells) if cell)
    has_labels = max(cell_counts.values(), default=0) > 1

    numbers = set()
    for row in suspects:
        familiar_by_column: Counter[int] = Counter()
        for line in row.lines:
            cells = enumerate(line.split(delimiter))
            familiar_by_column.update(column for column, cell in cells if (column, cell) in cell_counts)
        shows_labels = max(familiar_by_column.values(), default=0) > _MIN_FAMILIAR_SHARE * len(row.lines)
        # Text seldom holds tabs, so there the tabs are enough, unless a few lines lack the file's labels.
        tabs_suffice = delimiter == "\t" and (len(row.lines) > _MAX_TABBED_LINES_IN_CELL or not has_labels)
        if shows_labels or tabs_suffice:
            numbers.add(row.number)
    return numbers
