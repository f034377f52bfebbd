"""The files that people keep their examples in."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from sio.data.delimited import Line, is_usual, split_cells, under_header
from sio.data.shapes import make_table, rows_within
from sio.data.tables import Records, Table, cell_text, fold, numbered, without_arrow_padding
from sio.support.errors import InvalidRow, UserError
from sio.support.files import MAX_BYTES, parse_json, read_text

FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # rows copied from a chat keep it
_SHEET_ROWS = 2**20  # Excel's own limit


@dataclass(frozen=True)
class ReadOptions:
    """What a task says about how to read its files."""

    encoding: str | None = None
    sheet: str | None = None
    named: frozenset[str] = frozenset()
    """The columns that it asks for."""
    as_written: frozenset[str] = frozenset()
    """Those of them that must keep their shape, as a template's do."""
    alternating_lines: bool = False
    """Whether a .txt file holds questions and answers in turn."""
    keeps_odd_rows: bool = False
    """In `Table.odd`, for the caller to report. Otherwise one is an error."""

    @property
    def readers(self) -> Mapping[str, Callable[[Path, "ReadOptions"], Records]]:
        text = dict.fromkeys((".csv", ".tsv"), _read_delimited)
        text |= dict.fromkeys((".json", ".jsonl", ".ndjson"), _read_json)
        text |= {".txt": _read_alternating_lines} if self.alternating_lines else {}
        packed = {f"{suffix}.gz": read for suffix, read in text.items()}
        return text | {".parquet": _read_parquet, ".xlsx": _read_xlsx} | packed

    def reader_of(self, path: Path) -> Callable[[Path, "ReadOptions"], Records] | None:
        return next((read for end, read in self.readers.items() if path.name.lower().endswith(end)), None)


def read_table(path: Path, reading: ReadOptions | None = None) -> Table:
    reading = reading or ReadOptions()
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    read = reader_for(path, reading)
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Use a sample of its rows.")
    table = make_table(path.name, read(path, reading), reading.as_written)
    if table.odd and not reading.keeps_odd_rows:
        raise UserError(table.odd[0])
    return table


def reader_for(path: Path, reading: ReadOptions) -> Callable[[Path, ReadOptions], Records]:
    if (read := reading.reader_of(path)) is None:
        raise UserError(f"Cannot tell what kind of file {path} is. sio reads {', '.join(reading.readers)}.")
    return read


def _read_json(path: Path, reading: ReadOptions) -> Records:
    """One value, or a row a line. People and libraries write either under either suffix."""
    text = FENCE.sub("", read_text(path, reading.encoding))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    try:
        value = parse_json(text if text.strip() else "[]", path.name)
    except UserError:
        is_a_list = text.lstrip().startswith("[")
        if is_a_list or not any(isinstance(parse_line(path, *line), dict) for line in lines[:2]):
            raise
    else:
        if (rows := rows_within(path.name, value, several_lines=len(lines) > 1)) is not None:
            return numbered(rows)
    return Records([(f"line {number}", parse_line(path, number, line)) for number, line in lines])


def parse_line(path: Path, number: int, line: str) -> Any:
    try:
        return parse_json(line.strip("\ufeff ,"), path.name, number)
    except UserError as problem:
        return InvalidRow(problem)


def _read_delimited(path: Path, reading: ReadOptions) -> Records:
    lines = split_cells(read_text(path, reading.encoding), path.name)
    return under_header(path.name, "line", lines, reading.named)


def _read_xlsx(path: Path, reading: ReadOptions) -> Records:
    with open_sheet(path, reading.sheet) as (sheet, chosen):
        lines = _filled_rows(sheet)
    rows, notes = under_header(path.name, "row", lines, reading.named)
    return Records(rows, [*chosen, *notes])


@contextmanager
def open_sheet(path: Path, name: str | None) -> Iterator[tuple[Any, list[str]]]:
    """And a note, if it was picked from several."""
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} unpacks to over the limit of {MAX_BYTES >> 20} MiB. Use a sample.")
        quietly = warnings.catch_warnings(action="ignore")  # of styles and extensions, which are not read
        with quietly, closing(load_workbook(path, read_only=True, data_only=True)) as book:
            sheet = _chosen_sheet(path, book.worksheets, name)
            unasked = len(book.worksheets) > 1 and name is None
            yield sheet, [f"Only the sheet '{sheet.title}' of {path.name} is read."] * unasked
    except UserError:
        raise
    except Exception as error:  # zip, zlib, XML and openpyxl each raise their own kinds
        raise UserError(f"{path} is not an Excel workbook ({error}).") from None


def _chosen_sheet(path: Path, sheets: list[Any], name: str | None) -> Any:
    if name is not None:
        if named := [sheet for sheet in sheets if fold(sheet.title) == fold(name)]:
            return named[0]
        raise UserError(f"{path} has no sheet '{name}'. Its sheets: {', '.join(s.title for s in sheets)}.")
    heads = {sheet: _filled_rows(sheet, 4) for sheet in sheets}
    filled = [sheet for sheet in sheets if len(heads[sheet]) > 1]
    headed = [sheet for sheet in filled if any(any(map(is_usual, cells)) for _, cells in heads[sheet])]
    tabular = [sheet for sheet in filled if any(sum(map(bool, cells)) > 1 for _, cells in heads[sheet])]
    filled = headed if len(headed) == 1 and set(tabular) <= set(headed) else filled  # the rest are remarks
    if len(filled) > 1:
        names = ", ".join(sheet.title for sheet in filled)
        raise UserError(f"{path} has several sheets with rows ({names}). Pick one with --sheet.")
    return (filled or sheets)[0]


def _filled_rows(sheet: Any, most: int | None = None) -> list[Line]:
    return [(number, list(map(cell_text, row))) for number, row in islice(sheet_rows(sheet), most)]


def sheet_rows(sheet: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    sheet.reset_dimensions()  # one formatted cell far away would widen every row
    rows = enumerate(islice(sheet.iter_rows(values_only=True), _SHEET_ROWS), 1)
    return ((number, row) for number, row in rows if row.count(None) < len(row))


def _read_parquet(path: Path, reading: ReadOptions) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        return numbered(map(without_arrow_padding, parquet.read_table(path).to_pylist()))
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not a Parquet file ({error}).") from None


def _read_alternating_lines(path: Path, reading: ReadOptions) -> Records:
    """As DeepMind's mathematics data set is published: a question on one line, its answer on the next."""
    text = read_text(path, reading.encoding)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) % 2:
        raise UserError(
            f"{path} has an odd number of lines, so they cannot be questions and answers in turn."
        )
    pairs = zip(lines[::2], lines[1::2], strict=True)
    return Records([(f"line {n}", {"question": asked, "answer": said}) for (n, asked), (_, said) in pairs])
