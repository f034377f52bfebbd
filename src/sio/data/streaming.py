"""This module yields every row of a data source in turn, so that each can be written back with its answer.

Unlike a table, a stream leaves out no row for being empty or unreadable. Such a row says why it is.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from sio.data.formats import FileReader, ReadOptions
from sio.data.in_memory import is_in_memory, read_in_memory
from sio.data.shapes import make_table
from sio.data.sources import read_source
from sio.data.tables import Records, StreamedRow, Table, cell_text, numbered
from sio.support.errors import InvalidRow, UserError


class RowStream:
    """Iterates over the rows of a file, a folder, a hub data set, or rows that were given from Python.

    `notes`, `label_names` and `types` are complete once it has been read.
    """

    def __init__(self, source: str, options: ReadOptions) -> None:
        self.source = source
        self.options = options
        self.name = "data" if is_in_memory(source) else Path(source).name
        self.notes: list[str] = []
        self.label_names: dict[str, Sequence[str]] = {}
        self.types: dict[str, Any] = {}
        """The Arrow type of each column of a Parquet file."""

    def __iter__(self) -> Iterator[StreamedRow]:
        if is_in_memory(self.source):
            rows = self._rows_from_python()
        elif Path(self.source).is_file():
            rows = self._rows_of_file()
        else:
            rows = self._rows_of_folder_or_hub()
        return map(self.mark_if_invalid, rows)

    def table(self, rows: Iterable[StreamedRow]) -> Table:
        """Builds a table from some of the stream's valid rows."""
        records = Records([(row.where, dict(row.record)) for row in rows], self.notes)
        return make_table(self.name, records, self.options.as_written, self.label_names)

    def mark_if_invalid(self, row: StreamedRow) -> StreamedRow:
        """Returns the row, with an `InvalidRow` as its record if no question can be read from it."""
        if isinstance(row.record, InvalidRow):
            return row
        try:
            if not isinstance(row.record, dict):
                raise InvalidRow(f"{self.name}, {row.where} is not an object with named fields.")
            if not any(cell_text(cell) for cell in row.record.values() if not isinstance(cell, bytes)):
                raise InvalidRow(f"{self.name}, {row.where} is empty.")
            self.table([row])  # checks its shape and its size
        except UserError as error:
            return row._replace(record=InvalidRow(str(error)))
        return row

    def _rows_of_file(self) -> Iterator[StreamedRow]:
        reader = FileReader(Path(self.source), self.options, keep_empty_rows=True)
        self.notes = reader.notes
        self.types = reader.arrow_types
        return iter(reader)

    def _rows_from_python(self) -> Iterator[StreamedRow]:
        splits = read_in_memory(self.source).values()
        for split in splits:
            self.label_names.update(split.label_names)
        for where, record in numbered(chain.from_iterable(split.rows for split in splits)).rows:
            yield StreamedRow.from_record(where, record)

    def _rows_of_folder_or_hub(self) -> Iterator[StreamedRow]:
        """These are read whole, as tables."""
        source = read_source(self.source, self.options)
        for table in (*source.main, *source.test, *source.spare):
            self.label_names.update(table.label_names)
            self.notes.extend(table.notes)
            self.notes.extend(f"{error} It is not written." for error in table.invalid_rows)
            for row in table.rows:
                yield StreamedRow.from_record(row.place, row.cells)
