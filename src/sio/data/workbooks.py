"""This module picks the sheet of an Excel workbook that holds the table, and reads it a row at a time."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from sio.data.headers import GridLine, is_common_name
from sio.data.tables import cell_text, fold_name
from sio.support.errors import UserError
from sio.support.files import check_unpacked_size

MAX_SHEET_ROWS = 2**20
"""Excel's own limit."""

_PREVIEW_ROWS = 4
# Excel stores a control character as its code, such as _x000D_, and openpyxl does not decode that.
_CONTROL_CHARACTER_CODE = re.compile(r"_x(00[01][0-9A-F])_")


@contextmanager
def open_sheet(path: Path, name: str | None) -> Iterator[tuple[Any, list[str]]]:
    """Yields the sheet called `name`, or else the one with a table, and a note if that was a choice."""
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            check_unpacked_size(path, sum(entry.file_size for entry in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions, which are not read
            closing(load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheets = book.worksheets
            sheet = _sheet_with_table(path, sheets) if name is None else _sheet_called(path, sheets, name)
            notes = []
            if name is None and len(sheets) > 1:
                notes.append(f"Only the sheet '{sheet.title}' of {path.name} is read.")
            yield sheet, notes
    except UserError:
        raise
    except Exception as error:  # zip, zlib, XML and openpyxl each raise their own kinds
        raise UserError(f"{path} is not an Excel workbook ({error}).") from None


def read_sheet(sheet: Any, keep_gaps: bool = False) -> Iterator[GridLine]:
    """Yields the rows that are not empty, and with `keep_gaps` the empty ones between them too."""
    sheet.reset_dimensions()  # one formatted cell far away would widen every row
    last_filled = None
    for number, row in enumerate(islice(sheet.iter_rows(values_only=True), MAX_SHEET_ROWS), 1):
        if row.count(None) == len(row):
            continue
        if keep_gaps and last_filled is not None:
            for empty_number in range(last_filled + 1, number):
                yield GridLine(empty_number, [""], [None])
        last_filled = number
        values = [_decode_control_characters(value) for value in row]
        yield GridLine(number, [cell_text(value) for value in values], values)


def _decode_control_characters(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return _CONTROL_CHARACTER_CODE.sub(lambda code: chr(int(code[1], 16)), value)


def _sheet_called(path: Path, sheets: list[Any], name: str) -> Any:
    for sheet in sheets:
        if fold_name(sheet.title) == fold_name(name):
            return sheet
    raise UserError(f"{path} has no sheet '{name}'. Its sheets: {_titles(sheets)}.")


def _sheet_with_table(path: Path, sheets: list[Any]) -> Any:
    with_rows = []
    with_header = []
    with_columns = []
    for sheet in sheets:
        preview = [line.texts for line in islice(read_sheet(sheet), _PREVIEW_ROWS)]
        if len(preview) < 2:
            continue
        with_rows.append(sheet)
        if any(any(map(is_common_name, cells)) for cells in preview):
            with_header.append(sheet)
        if any(sum(map(bool, cells)) > 1 for cells in preview):
            with_columns.append(sheet)
    if len(with_header) == 1 and set(with_columns) <= set(with_header):  # the other sheets hold remarks
        return with_header[0]
    if len(with_rows) > 1:
        raise UserError(f"{path} has several sheets with rows ({_titles(with_rows)}). Pick one with --sheet.")
    return with_rows[0] if with_rows else sheets[0]


def _titles(sheets: list[Any]) -> str:
    return ", ".join(sheet.title for sheet in sheets)
