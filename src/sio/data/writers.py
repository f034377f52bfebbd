"""Rows to a file of the kind that its suffix names, one at a time. No cell runs in a spreadsheet."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sio.support.errors import UserError
from sio.support.files import replacing

SHEET_ROWS, SHEET_COLUMNS, SHEET_CELL = 2**20 - 1, 2**14, 2**15 - 1
"""Excel's limits: rows under a header, columns, and characters in a cell."""

_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_HARMLESS = re.compile(r" *[-+]((\d+([.,]\d+)*\.?|\.\d+)([eE][-+]?\d+)?%?)? *")
_NOT_XML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class OutputTable(NamedTuple):
    columns: Sequence[str]
    read: Callable[[], Iterable[Mapping[str, Any]]]
    """Starts them afresh."""
    types: Mapping[str, Any]
    """The Arrow type of a column, or its name, where that is known."""


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"Cannot tell what kind of file {path} should be. sio writes {', '.join(_WRITERS)}.")


def check_fits(path: Path, number: int, cells: Mapping[str, Any], place: str) -> None:
    """A workbook would lose what is past its limits. `number` counts the rows from 1."""
    if path.suffix.lower() != ".xlsx":
        return
    long = any(len(_for_xml(_text(cell))) > SHEET_CELL for cell in cells.values())
    if long or number > SHEET_ROWS or len(cells) > SHEET_COLUMNS - 5:
        raise UserError(
            f"{place} does not fit a workbook, which holds {SHEET_ROWS:,} rows, {SHEET_COLUMNS:,} columns "
            f"and {SHEET_CELL:,} characters a cell. End --out in .csv, .jsonl or .parquet."
        )


def write_rows(path: Path, rows: OutputTable) -> None:
    with replacing(path) as file:
        _WRITERS[path.suffix.lower()](file, rows)


def _write_delimited(delimiter: str, file: BinaryIO, rows: OutputTable) -> None:
    def inert(value: Any) -> str:
        text = _text(value)
        return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text

    stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    csv.writer(stream, delimiter=delimiter).writerows(map(inert, line) for line in _lines(rows))
    stream.detach()


def _write_jsonl(file: BinaryIO, rows: OutputTable) -> None:
    for row in rows.read():
        file.write(f"{_json(row)}\n".encode(errors="backslashreplace"))


def _write_xlsx(file: BinaryIO, rows: OutputTable) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Answers")

    def cell(value: Any) -> Any:
        is_number = isinstance(value, int | float) and abs(value) < 1e15  # it keeps 15 digits
        is_time = isinstance(value, date | time | timedelta) and getattr(value, "tzinfo", None) is None
        if is_number or (is_time and value == value):
            return value
        made = WriteOnlyCell(sheet, _for_xml(text := _text(value)))
        made.data_type = "s"
        if _FORMULA.match(text):
            made.quotePrefix = True  # so that it stays text when someone edits it
        return made if text else None

    for line in _lines(rows):
        sheet.append(list(map(cell, line)))
    book.save(file)


def _write_parquet(file: BinaryIO, rows: OutputTable) -> None:
    import pyarrow
    from pyarrow import parquet

    unfit = (pyarrow.ArrowException, OverflowError, UnicodeError, TypeError)

    def blocks() -> Iterator[dict[str, list[Any]]]:
        source = iter(rows.read())
        while block := list(islice(source, 4096)):
            yield {name: [row.get(name) for row in block] for name in rows.columns}

    def as_text(values: list[Any]) -> list[str | None]:
        return [None if v is None else _text(v).encode(errors="backslashreplace").decode() for v in values]

    # A column that no one type holds is written as text.
    types, mixed = {name: rows.types.get(name, pyarrow.null()) for name in rows.columns}, set()
    for name, values in (pair for block in blocks() for pair in block.items()):
        try:
            if name in rows.types:
                pyarrow.array(values, types[name])
            else:
                both = [pyarrow.schema([(name, own)]) for own in (types[name], pyarrow.array(values).type)]
                types[name] = pyarrow.unify_schemas(both, promote_options="permissive")[0].type
        except unfit:
            mixed.add(name)
    for block in blocks():
        for name in block.keys() - mixed - rows.types.keys():
            mixed.add(name)
            with suppress(*unfit):  # Parquet has no empty object, and a float no long integer
                parquet.write_table(
                    pyarrow.table({name: pyarrow.array(block[name], types[name])}), io.BytesIO()
                )
                mixed.remove(name)
    schema = pyarrow.schema([(name, "string" if name in mixed else own) for name, own in types.items()])
    with parquet.ParquetWriter(file, schema) as writer:
        for block in blocks():
            writer.write_table(pyarrow.table(block | {name: as_text(block[name]) for name in mixed}, schema))


def _lines(rows: OutputTable) -> Iterator[Iterable[Any]]:
    return chain([rows.columns], (map(row.get, rows.columns) for row in rows.read()))


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return _json(value) if isinstance(value, dict | list | bool) else str(value)


def _json(value: Any) -> str:
    """JSON has no NaN."""

    def finite(own: Any) -> Any:
        if isinstance(own, Mapping):
            return {str(key): finite(inner) for key, inner in own.items()}
        if isinstance(own, list | tuple):
            return list(map(finite, own))
        return None if isinstance(own, float) and not math.isfinite(own) else own

    return json.dumps(finite(value), ensure_ascii=False, default=str)


def _for_xml(text: str) -> str:
    return _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)  # Excel's own spelling


_WRITERS: dict[str, Callable[[BinaryIO, OutputTable], None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".jsonl": _write_jsonl,
    ".ndjson": _write_jsonl,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
}
