"""This module reads a data file of any supported format.

`FileReader` has the one reader for each format, and yields a row at a time. `read_table` collects those rows
into a table, and `sio.data.streaming` passes them on one by one.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sio.data.delimited import read_delimited
from sio.data.headers import GridLine, find_header
from sio.data.shapes import make_table, rows_within
from sio.data.tables import Records, StreamedRow, Table, numbered, without_arrow_padding
from sio.data.workbooks import open_sheet, read_sheet
from sio.support.errors import InvalidRow, UserError
from sio.support.files import MAX_LINE, LineTooLong, check_size, parse_json, read_lines, read_text

_TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_BINARY_SUFFIXES = (".parquet", ".xlsx")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # rows that were copied from a chat keep theirs
_PARQUET_BATCH_ROWS = 1024
_PARQUET_BUFFER_BYTES = 2**20

NumberedLine = tuple[int, str]


@dataclass(frozen=True)
class ReadOptions:
    """What a task says about how to read its files."""

    encoding: str | None = None
    sheet: str | None = None
    named: frozenset[str] = frozenset()
    """The columns that the task asks for, which help to find the header."""
    as_written: frozenset[str] = frozenset()
    """Those of them that must keep their shape, as a template's do."""
    alternating_lines: bool = False
    """Whether a .txt file is read, as questions and answers in turn."""
    allow_invalid_rows: bool = False
    """Whether a table lists its unreadable rows for the caller to report. Otherwise one is an error."""

    @property
    def suffixes(self) -> list[str]:
        """The endings of the files that can be read."""
        text_suffixes = (*_TEXT_SUFFIXES, ".txt") if self.alternating_lines else _TEXT_SUFFIXES
        return [*text_suffixes, *_BINARY_SUFFIXES, *(f"{suffix}.gz" for suffix in text_suffixes)]

    def can_read(self, path: Path) -> bool:
        return path.name.lower().endswith(tuple(self.suffixes))


def read_table(path: Path, options: ReadOptions | None = None) -> Table:
    """Reads a whole file into memory."""
    options = options or ReadOptions()
    reader = FileReader(path, options)
    check_size(path)
    records = Records(((row.where, row.record) for row in reader), reader.notes)
    table = make_table(path.name, records, options.as_written)
    if table.invalid_rows and not options.allow_invalid_rows:
        raise UserError(table.invalid_rows[0])
    return table


class FileReader:
    """Iterates over the rows of a file. `notes` and `arrow_types` are filled in along the way.

    With `keep_empty_rows`, the empty rows of a CSV file or a worksheet are yielded too.
    """

    def __init__(self, path: Path, options: ReadOptions, keep_empty_rows: bool = False) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
        if not options.can_read(path):
            suffixes = ", ".join(options.suffixes)
            raise UserError(f"Cannot tell what kind of file {path} is. sio reads {suffixes}.")
        self.path = path
        self.options = options
        self.keep_empty_rows = keep_empty_rows
        self.notes: list[str] = []
        """What was decided in reading the file, for the user to check."""
        self.arrow_types: dict[str, Any] = {}
        """The type of each column of a Parquet file."""

    def __iter__(self) -> Iterator[StreamedRow]:
        match self.path.name.lower().removesuffix(".gz").rpartition(".")[2]:
            case "csv" | "tsv":
                return self._read_grid("line", read_delimited(self.path, self.options.encoding))
            case "xlsx":
                return self._read_workbook()
            case "parquet":
                return self._read_parquet()
            case "txt":
                return self._read_alternating_lines()
            case _:
                return self._read_json()

    def _read_grid(self, unit: str, lines: Iterator[GridLine]) -> Iterator[StreamedRow]:
        header, lines = find_header(self.path.name, unit, lines, self.options.named)
        self.notes.extend(header.notes)
        return header.all_rows(lines) if self.keep_empty_rows else header.data_rows(lines)

    def _read_workbook(self) -> Iterator[StreamedRow]:
        with open_sheet(self.path, self.options.sheet) as (sheet, notes):
            self.notes.extend(notes)
            yield from self._read_grid("row", read_sheet(sheet, keep_gaps=self.keep_empty_rows))

    def _read_parquet(self) -> Iterator[StreamedRow]:
        from pyarrow import ArrowException, parquet

        try:
            with parquet.ParquetFile(self.path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
                self.arrow_types.update((field.name, field.type) for field in file.schema_arrow)
                for where, row in numbered(self._parquet_rows(file)).rows:
                    yield StreamedRow(where, row, without_arrow_padding(row))
        except UserError:
            raise
        except (ArrowException, OSError, ValueError, OverflowError) as error:
            raise UserError(f"{self.path} is not a Parquet file ({error}).") from None

    def _parquet_rows(self, file: Any) -> Iterator[dict[str, Any]]:
        """A small file may unpack to a huge row, which is refused before Python makes a copy of it."""
        too_large = UserError(f"{self.path} has a row over the limit of {MAX_LINE:,} bytes.")
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if group.total_byte_size > MAX_LINE * max(1, group.num_rows):
                raise too_large
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
            row_sizes = (batch.slice(index, 1).nbytes for index in range(len(batch)))
            if batch.nbytes > MAX_LINE and max(row_sizes) > MAX_LINE:
                raise too_large
            yield from batch.to_pylist()

    def _read_alternating_lines(self) -> Iterator[StreamedRow]:
        """DeepMind's mathematics data set has a question on one line, and its answer on the next."""
        lines = self._filled_lines()
        for number, question in lines:
            _, answer = next(lines, (None, None))
            if answer is None:
                raise UserError(
                    f"{self.path} has an odd number of lines, so they cannot all be questions with answers."
                )
            yield StreamedRow.from_record(f"line {number}", {"question": question, "answer": answer})

    def _read_json(self) -> Iterator[StreamedRow]:
        """Reads a row a line, or one value that holds all the rows. Either is found under either suffix."""
        lines = self._json_lines()
        try:
            first_lines = list(islice(lines, 2))
        except LineTooLong as error:
            if not _may_hold_many_rows(error.start):
                raise
            first_lines = []
        if len(first_lines) == 2 and self._is_object(first_lines[0]):
            return self._parse_lines(chain(first_lines, lines))

        rows = self._rows_of_single_value(first_lines)
        if rows is None:
            return self._parse_lines(self._json_lines())
        return (StreamedRow.from_record(where, record) for where, record in numbered(rows).rows)

    def _rows_of_single_value(self, first_lines: Sequence[NumberedLine]) -> list[Any] | None:
        """Returns None if the file turns out to have a row a line after all."""
        check_size(self.path)
        text = read_text(self.path, self.options.encoding)
        if "```" in text:  # far quicker than the pattern on a large file
            text = _CODE_FENCE.sub("", text)
        content = text.strip()
        if not content:
            return []
        try:
            value = parse_json(text, self.path.name)
        except UserError:
            if content.startswith("[") or not any(map(self._is_object, first_lines)):
                raise
            return None
        return rows_within(self.path.name, value, several_lines="\n" in content)

    def _filled_lines(self) -> Iterator[NumberedLine]:
        lines = enumerate(read_lines(self.path, self.options.encoding), 1)
        return ((number, line) for number, line in lines if line.strip())

    def _json_lines(self) -> Iterator[NumberedLine]:
        return ((number, line) for number, line in self._filled_lines() if not _CODE_FENCE.match(line))

    def _parse_lines(self, lines: Iterable[NumberedLine]) -> Iterator[StreamedRow]:
        for number, line in lines:
            yield StreamedRow.from_record(f"line {number}", self._parse_line(number, line), line)

    def _parse_line(self, number: int, line: str) -> Any:
        """Returns the line's value, or the `InvalidRow` that says why it has none."""
        try:
            return parse_json(line.strip("\ufeff ,"), self.path.name, number)
        except UserError as error:
            return InvalidRow(error)

    def _is_object(self, line: NumberedLine) -> bool:
        return isinstance(self._parse_line(*line), dict)


def _may_hold_many_rows(start_of_line: str) -> bool:
    """`json.dump` puts a whole file on one line. But a string that runs this long is one huge cell."""
    second_half = len(start_of_line) // 2
    return start_of_line.count('"', second_half) > start_of_line.count('\\"', second_half - 1)
