"""The files that people keep their examples in."""

import csv
import io
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from sio.data.tables import Table, cell_text, fold, make_table, numbered
from sio.support.errors import UserError
from sio.support.files import read_jsonl, read_text

MAX_BYTES = 512 * 2**20
_NO_ROW = re.compile(r"(```\w*)?")  # a table copied from a chat keeps its fence

Readers = Mapping[str, Callable[[Path], list[tuple[str, Any]]]]
"""By suffix, what reads a file into its records and their places."""


def read_table(path: Path, readers: Readers | None = None) -> Table:
    readers = readers or READERS
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if path.suffix.lower() not in readers:
        raise UserError(f"Cannot tell what kind of file {path} is. sio reads {', '.join(readers)}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Use a sample of its rows.")
    return make_table(path.name, readers[path.suffix.lower()](path))


def _read_jsonl(path: Path) -> list[tuple[str, Any]]:
    return [(f"line {number}", value) for number, value in read_jsonl(path)]


def _read_json(path: Path) -> list[tuple[str, Any]]:
    """A list of rows, or a row a line. People and libraries write either under either suffix."""
    text = read_text(path)
    try:
        value = json.loads(text or "[]")
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _read_jsonl(path)
        raise UserError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    if isinstance(value, dict) and "\n" not in text.strip():  # JSON Lines, with one line
        return _read_jsonl(path)
    if not isinstance(value, list):
        raise UserError(f"{path} must hold a list of rows, each an object with named fields.")
    return numbered(value)


def _read_delimited(path: Path) -> list[tuple[str, Any]]:
    text = read_text(path)
    csv.field_size_limit(MAX_BYTES)

    def parse(delimiter: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
        lines: list[tuple[int, list[str]]] = []
        start = 1
        try:
            for cells in reader:
                lines.append((start, cells))
                start = reader.line_num + 1
        except csv.Error:
            if delimiter == "\t":  # TSV as GLUE writes it: a quote is just a character
                return [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1)]
            raise UserError(
                f'{path}, line {start} has a stray or unclosed quote. Inside quotes, write a quote as "".'
            ) from None
        return lines

    # Prose has commas too, but only the delimiter is on every line, the header included.
    head = [line for line in text[:65536].split("\n") if line.strip()][:50]
    delimiter = max("\t,;|", key=lambda mark: (sum(mark in line for line in head), mark in "".join(head[:1])))
    if not head or not any(delimiter in line for line in head[:4]):
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    return _under_header(path, "line", parse(delimiter))


def _read_xlsx(path: Path) -> list[tuple[str, Any]]:
    from openpyxl import load_workbook

    try:
        book = load_workbook(path, data_only=True)
    except (BadZipFile, KeyError) as error:
        raise UserError(f"{path} is not an Excel workbook ({error}).") from None
    sheets = [sheet for sheet in book.worksheets if sheet.max_row > 1]
    if len(sheets) > 1:
        names = ", ".join(sheet.title for sheet in sheets)
        raise UserError(f"{path} has several sheets with rows ({names}). Save the one you mean by itself.")
    rows = [
        [cell_text(cell) for cell in row] for sheet in sheets for row in sheet.iter_rows(values_only=True)
    ]
    return _under_header(path, "row", list(enumerate(rows, 1)))


def _read_parquet(path: Path) -> list[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        return numbered(parquet.read_table(path).to_pylist())
    except (ArrowException, OSError) as error:
        raise UserError(f"{path} is not a Parquet file ({error}).") from None


def read_alternating_lines(path: Path) -> list[tuple[str, Any]]:
    """As DeepMind's mathematics data set is published: a question on one line, its answer on the next."""
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if len(lines) % 2:
        raise UserError(
            f"{path} has an odd number of lines, so they cannot be questions and answers in turn."
        )
    pairs = zip(lines[::2], lines[1::2], strict=True)
    return [
        (f"line {number}", {"question": question, "answer": answer})
        for (number, question), (_, answer) in pairs
    ]


def _under_header(path: Path, unit: str, lines: list[tuple[int, list[str]]]) -> list[tuple[str, Any]]:
    """Names the cells by the header: the first line with several cells, so titles above it are skipped."""
    lines = [(number, cells) for number, cells in lines if not _NO_ROW.fullmatch("".join(cells).strip())]
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in lines[:10]]
    start = next((index for index, count in enumerate(filled) if count > 1), 0)
    header = [name.strip() for name in lines[start][1]] if lines else []
    names = [fold(name) for name in header if name]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise UserError(f"{path} has more than one column named '{repeated[0]}'.")
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    records = []
    for number, cells in lines[start + 1 :]:
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{path}, {unit} {number} has more cells than the header on {unit} {lines[start][0]} "
                f"({', '.join(filter(None, header))}). Put quotes around text that holds the delimiter."
            )
        if [cell.strip() for cell in cells] != header:  # files pasted together repeat it
            records.append((f"{unit} {number}", {k: v for k, v in zip(header, cells, strict=False) if k}))
    return records


READERS: Readers = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".xlsx": _read_xlsx,
}
