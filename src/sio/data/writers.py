"""This module writes rows, one at a time, to a file of the format that its suffix names.

No cell that it writes runs as a formula in a spreadsheet. Where a format cannot hold a cell as it is, the
writer returns a warning that counts such cells.
"""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sio.data.invalid_rows import first_few
from sio.data.workbooks import MAX_SHEET_ROWS
from sio.support.errors import UserError
from sio.support.files import replacing
from sio.support.spools import batches

# Excel's limits.
_MAX_DATA_ROWS = MAX_SHEET_ROWS - 1
_MAX_SHEET_COLUMNS = 2**14
_MAX_SHEET_CELL = 2**15 - 1
_MAX_EXACT_NUMBER = 1e15  # it keeps 15 digits
_FIRST_SHEET_DATE = date(1900, 3, 1)  # it has no earlier year, and takes 1900 for a leap year

_MAX_ADDED_COLUMNS = 5
_PARQUET_BLOCK_ROWS = 4096

_FORMULA_START = re.compile(r"[\t\r]|[\s\0\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_SIGNED_NUMBER = re.compile(r" *[-+]((\d+([.,]\d+)*\.?|\.\d+)([eE][-+]?\d+)?%?)? *")
_LOST_IN_XML = re.compile(r"[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_INSIDE_CHARACTER_CODE = re.compile(r"(?<=_)(?=x[0-9A-Fa-f]{4})")
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


class OutputTable(NamedTuple):
    columns: Sequence[str]
    read: Callable[[], Iterable[Mapping[str, Any]]]
    """Returns the rows from the first one on. A writer may call it several times."""
    types: Mapping[str, Any]
    """The Arrow type, or its name, of each column for which that is known."""


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"Cannot tell what kind of file {path} should be. sio writes {', '.join(_WRITERS)}.")


def check_fits(path: Path, number: int, cells: Mapping[str, Any], place: str) -> None:
    """Refuses an input row that a workbook at `path` could not hold. `number` counts the rows from 1."""
    if path.suffix.lower() != ".xlsx":
        return
    has_long_cell = any(len(_escape_for_xml(_to_text(cell))) > _MAX_SHEET_CELL for cell in cells.values())
    if has_long_cell or number > _MAX_DATA_ROWS or len(cells) + _MAX_ADDED_COLUMNS > _MAX_SHEET_COLUMNS:
        raise UserError(
            f"{place} does not fit a workbook, which holds {_MAX_DATA_ROWS:,} rows, {_MAX_SHEET_COLUMNS:,} "
            f"columns and {_MAX_SHEET_CELL:,} characters a cell. End --out in .csv, .jsonl or .parquet."
        )


def write_rows(path: Path, rows: OutputTable) -> list[str]:
    """Writes the file, which appears only once it is whole.

    Returns a warning for each way in which cells had to be changed. It names a format that keeps them.
    """
    with replacing(path) as file:
        changes = _WRITERS[path.suffix.lower()](file, rows)
    return [
        f"{change.cells:,} {'cell' if change.cells == 1 else 'cells'} in {path.name} had to be changed: "
        f"{change.how}. To keep such cells as they are, end --out in {change.kept_by}."
        for change in changes
        if change.cells
    ]


class _CellChange(NamedTuple):
    cells: int
    how: str
    kept_by: str
    """The suffixes of the formats that need no such change."""


def _write_delimited(delimiter: str, file: BinaryIO, rows: OutputTable) -> list[_CellChange]:
    formulas = 0
    surrogates = 0
    stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(stream, delimiter=delimiter)
    for values in _header_and_values(rows):
        texts = []
        for text in map(_to_text, values):
            if _FORMULA_START.match(text) and not _SIGNED_NUMBER.fullmatch(text):
                text = f"'{text}"
                formulas += 1
            if _LONE_SURROGATE.search(text):
                surrogates += 1
            texts.append(text)
        writer.writerow(texts)
    stream.detach()  # flushes, and leaves the file open
    return [
        _CellChange(
            formulas,
            "a ' was put before text that a spreadsheet would run as a formula",
            ".xlsx, .jsonl or .parquet",
        ),
        _CellChange(surrogates, "half a character, such as a cut emoji, was written as its code", ".jsonl"),
    ]


def _write_jsonl(file: BinaryIO, rows: OutputTable) -> list[_CellChange]:
    for row in rows.read():
        file.write(f"{_to_json(row)}\n".encode(errors="backslashreplace"))
    return []


def _write_workbook(file: BinaryIO, rows: OutputTable) -> list[_CellChange]:
    from openpyxl import Workbook

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    cut_cells = 0
    for values in _header_and_values(rows):
        cells = []
        for value in values:
            if _sheet_keeps_type(value):
                cells.append(value)
                continue
            text = _to_text(value)
            if len(_escape_for_xml(text)) > _MAX_SHEET_CELL:  # an answer: `check_fits` has seen the inputs
                cut_cells += 1
            cells.append(_text_cell(sheet, text[:_MAX_SHEET_CELL]) if text else None)
        sheet.append(cells)
    book.save(file)
    return [_CellChange(cut_cells, f"text was cut at {_MAX_SHEET_CELL:,} characters", ".jsonl or .parquet")]


def _sheet_keeps_type(value: Any) -> bool:
    """Whether a worksheet holds this number, date or time exactly. Anything else is written as text."""
    if isinstance(value, int | float):
        return abs(value) < _MAX_EXACT_NUMBER
    if value != value:  # pandas' missing time
        return False
    if isinstance(value, timedelta):
        return value >= timedelta(0) and _is_whole_milliseconds(value.microseconds)
    if isinstance(value, datetime):
        return _sheet_keeps_type(value.date()) and _sheet_keeps_type(value.timetz())
    if isinstance(value, time):
        return value.tzinfo is None and _is_whole_milliseconds(value.microsecond)
    return isinstance(value, date) and value >= _FIRST_SHEET_DATE


def _is_whole_milliseconds(microseconds: int) -> bool:
    return microseconds % 1000 == 0


def _text_cell(sheet: Any, text: str) -> Any:
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.rich_text import CellRichText

    # Excel would read the text _x0041_ as the code of an A. Its own escape for that is one that openpyxl
    # and pandas do not undo here, but every reader joins runs of text, so the code is split over two.
    runs = [_escape_for_xml(run) for run in _INSIDE_CHARACTER_CODE.split(text)]
    cell = WriteOnlyCell(sheet, CellRichText(runs) if len(runs) > 1 else runs[0])
    cell.data_type = "s"  # and never a formula or an error value
    if _FORMULA_START.match(text):
        cell.quotePrefix = True  # so that it stays text when someone edits it
    return cell


def _escape_for_xml(text: str) -> str:
    """Spells control characters as Excel does, such as _x000D_ for a carriage return."""
    return _LOST_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _write_parquet(file: BinaryIO, rows: OutputTable) -> list[_CellChange]:
    import pyarrow
    from pyarrow import parquet

    types = _parquet_types(rows)
    text_columns = [name for name in rows.columns if name not in types]
    schema = pyarrow.schema([(name, types.get(name, "string")) for name in rows.columns])
    changed_cells = 0
    with parquet.ParquetWriter(file, schema) as writer:
        for block in _column_blocks(rows):
            for name in text_columns:
                texts = [None if value is None else _to_valid_text(value) for value in block[name]]
                changed_cells += sum(text != value for text, value in zip(texts, block[name], strict=True))
                block[name] = texts
            writer.write_table(pyarrow.table(block, schema))
    how = f"no one type holds all of {first_few(text_columns, ', ')}, so they were written as text"
    return [_CellChange(changed_cells, how, ".jsonl")]


def _parquet_types(rows: OutputTable) -> dict[str, Any]:
    """Returns the Arrow type of each column whose values all fit one type."""
    import pyarrow
    from pyarrow import parquet

    type_errors = (pyarrow.ArrowException, OverflowError, UnicodeError, TypeError)
    types = {name: rows.types.get(name, pyarrow.null()) for name in rows.columns}

    # Widen each unknown type until it covers every block, as from integers to floats.
    for block in _column_blocks(rows):
        for name in types.keys() - rows.types.keys():
            try:
                schemas = [pyarrow.schema([(name, types[name])]), pyarrow.table({name: block[name]}).schema]
                types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive")[0].type
            except type_errors:
                del types[name]

    # Then try the types out, since Parquet has no empty object, and a float holds no long integer.
    for block in _column_blocks(rows):
        for name in list(types):
            try:
                column = pyarrow.array(block[name], types[name])
                if name not in rows.types:
                    parquet.write_table(pyarrow.table({name: column}), io.BytesIO())
            except type_errors:
                del types[name]
    return types


def _column_blocks(rows: OutputTable) -> Iterator[dict[str, list[Any]]]:
    for block in batches(rows.read(), _PARQUET_BLOCK_ROWS):
        yield {name: [row.get(name) for row in block] for name in rows.columns}


def _header_and_values(rows: OutputTable) -> Iterator[Sequence[Any]]:
    yield rows.columns
    for row in rows.read():
        yield [row.get(name) for name in rows.columns]


def _to_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return _to_json(value) if isinstance(value, dict | list | bool) else str(value)


def _to_valid_text(value: Any) -> str:
    """Like `_to_text`, with half a character spelled as its code, since UTF-8 has no bytes for one."""
    return _to_text(value).encode(errors="backslashreplace").decode()


def _to_json(value: Any) -> str:
    return json.dumps(_without_nan(value), ensure_ascii=False, default=str)


def _without_nan(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {str(key): _without_nan(field) for key, field in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


_WRITERS: dict[str, Callable[[BinaryIO, OutputTable], list[_CellChange]]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".jsonl": _write_jsonl,
    ".ndjson": _write_jsonl,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
