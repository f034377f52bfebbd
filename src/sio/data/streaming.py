"""Every row of a file, one at a time and with its own cells. None is left out for being empty or odd."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from sio.data.delimited import find_header, is_row, stream_cells
from sio.data.formats import FENCE, ReadOptions, open_sheet, parse_line, reader_for, sheet_rows
from sio.data.in_memory import is_in_memory, read_in_memory
from sio.data.shapes import make_table
from sio.data.sources import read_source
from sio.data.tables import Records, Table, cell_text, numbered
from sio.support.errors import InvalidRow, UserError
from sio.support.files import read_lines


class StreamedRow(NamedTuple):
    where: str
    cells: dict[str, Any]
    """To write back."""
    record: Any
    """To read a question from, or the `InvalidRow` that says why none can be."""


class RowStream:
    """`notes`, `label_names` and `types` are known once it has been read."""

    def __init__(self, source: str, reading: ReadOptions) -> None:
        self.source, self.reading, self.name = (
            source,
            reading,
            "data" if is_in_memory(source) else Path(source).name,
        )
        self.notes: list[str] = []
        self.label_names: dict[str, Sequence[str]] = {}
        self.types: dict[str, Any] = {}
        """Of a Parquet file's columns."""

    def __iter__(self) -> Iterator[StreamedRow]:
        return map(self._checked, self._rows())

    def table(self, rows: Iterable[StreamedRow]) -> Table:
        records = Records([(row.where, dict(row.record)) for row in rows], self.notes)
        return make_table(self.name, records, self.reading.as_written, self.label_names)

    def _checked(self, row: StreamedRow) -> StreamedRow:
        if isinstance(row.record, InvalidRow):
            return row
        try:
            if not isinstance(row.record, dict):
                raise InvalidRow(f"{self.name}, {row.where} is not an object with named fields.")
            if not any(cell_text(cell) for cell in row.record.values() if not isinstance(cell, bytes)):
                raise InvalidRow(f"{self.name}, {row.where} is empty.")
            self.table([row])
        except UserError as problem:
            return row._replace(record=InvalidRow(str(problem)))
        return row

    def _rows(self) -> Iterator[StreamedRow]:
        path = Path(self.source)
        if is_in_memory(self.source):
            return self._from_python()
        if not path.is_file():
            return self._tables()
        read, suffix = reader_for(path, self.reading), Path(path.name.lower().removesuffix(".gz")).suffix
        lines = partial(read_lines, path, self.reading.encoding)
        if suffix in (".csv", ".tsv"):
            return self._grid("line", ((n, own, own) for n, own in stream_cells(lines, self.name)))
        if suffix == ".xlsx":
            return self._sheet(path)
        if suffix == ".parquet":
            return self._parquet(path)
        if suffix != ".txt":
            texts = ((n, text) for n, text in enumerate(lines(), 1) if text.strip() and not FENCE.match(text))
            head = list(islice(texts, 2))
            if len(head) > 1 and isinstance(parse_line(path, *head[0]), dict):
                return (
                    _given(f"line {n}", parse_line(path, n, text), text) for n, text in chain(head, texts)
                )
        return (_given(where, record) for where, record in read(path, self.reading).rows)  # one JSON value

    def _from_python(self) -> Iterator[StreamedRow]:
        splits = read_in_memory(self.source).values()
        self.label_names |= {column: names for own in splits for column, names in own.label_names.items()}
        return (_given(*row) for row in numbered(row for own in splits for row in own.rows).rows)

    def _tables(self) -> Iterator[StreamedRow]:
        """A folder or a hub id is read whole."""
        source = read_source(self.source, self.reading)
        for table in (*source.main, *source.test, *source.spare):
            self.label_names |= table.label_names
            self.notes += [*table.notes, *(f"{problem} It is not written." for problem in table.odd)]
            yield from (_given(*row) for row in table.rows)

    def _grid(
        self, unit: str, lines: Iterator[tuple[int, list[str], Sequence[Any]]]
    ) -> Iterator[StreamedRow]:
        head = list(islice(lines, 400))
        header = find_header(self.name, unit, [line[:2] for line in head], self.reading.named)
        self.notes += header.notes
        empty: list[StreamedRow] = []
        for number, texts, values in chain(head, lines):
            joined = "".join(texts).strip()
            ruler = joined and not is_row(texts) and (number == header.body or len(texts) == 1)
            if number < header.body or not texts or ruler or (header.width > 1 and header.is_repeated(texts)):
                continue
            names = chain(header.names[: header.width], (None for _ in values))
            filled = chain(values, [None] * (header.width - len(values)))
            cells = {
                name or _unnamed(index): value
                for index, (name, value) in enumerate(zip(names, filled, strict=False))
                if name is not None or cell_text(value)
            }
            row = StreamedRow(
                f"{unit} {number}", cells, header.record(f"{self.name}, {unit} {number}", texts)
            )
            if joined or (unit == "line" and header.width == 1):
                yield from (*empty, row)
                empty.clear()
            else:  # a spreadsheet may end in any number of these
                empty.append(row)

    def _sheet(self, path: Path) -> Iterator[StreamedRow]:
        def lines(
            rows: Iterable[tuple[int, Sequence[Any]]],
        ) -> Iterator[tuple[int, list[str], Sequence[Any]]]:
            last = 0
            for number, values in rows:
                yield from ((blank, [""], [None]) for blank in range(last + 1, number) if last)
                yield (last := number), list(map(cell_text, values)), values

        with open_sheet(path, self.reading.sheet) as (sheet, notes):
            self.notes += notes
            yield from self._grid("row", lines(sheet_rows(sheet)))

    def _parquet(self, path: Path) -> Iterator[StreamedRow]:
        from pyarrow import ArrowException, parquet

        try:
            with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                self.types = {field.name: field.type for field in file.schema_arrow}
                batches = (batch.to_pylist() for batch in file.iter_batches(1024, use_threads=False))
                yield from (_given(f"row {n}", row) for n, row in enumerate(chain.from_iterable(batches), 1))
        except (ArrowException, OSError, ValueError, OverflowError) as error:
            raise UserError(f"{path} is not a Parquet file ({error}).") from None


def _given(where: str, record: Any, text: str | None = None) -> StreamedRow:
    if isinstance(record, Mapping):
        return StreamedRow(where, dict(record), record)
    return StreamedRow(
        where, {_unnamed(0): text or (None if isinstance(record, InvalidRow) else record)}, record
    )


def _unnamed(index: int) -> str:
    return f"Unnamed: {index}"  # as pandas has it
