"""The rows to answer, which are kept on disk, and the question that each of them asks."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sio.data.questions.reading import QuestionReader
from sio.data.questions.targets import MAX_LABELS
from sio.data.streaming import RowStream, StreamedRow
from sio.data.tables import Row, Table, cell_text, fold_name
from sio.data.task_data import TaskData
from sio.data.writers import check_fits
from sio.prompts.question import Question
from sio.support.errors import InvalidRow, UserError
from sio.support.seeds import rng_of
from sio.support.spools import Spool, batches

ADDED_COLUMNS = ("answer", "confidence", "agreement", "review")

_SAMPLE_ROWS = 2000
_SAMPLE_ROWS_PER_VALUE = 25
BLOCK_ROWS = 1000
CONTEXT_ROWS = 100
MAX_TARGET_ERRORS = 3


class Rows(ABC):
    """Reads all the rows at once, so that a fault in the last is found before any is paid for."""

    def __init__(self, name: str, out: Path | None) -> None:
        self.name = name
        self.columns: dict[str, None] = {}
        self.types: dict[str, Any] = {}
        """The Arrow type of each column that has one."""
        # Rows wait beside the output, since the folder for temporary files may be in memory.
        self.spool_folder = next((parent for parent in out.parents if parent.is_dir()), None) if out else None

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[StreamedRow]:
        return iter(self._rows)

    @abstractmethod
    def questions(self, data: TaskData, target_errors: list[str]) -> Iterator[Question | UserError]:
        """Yields each row's question, or why it has none.

        The first unreadable targets go in `target_errors`.
        """

    def _keep(self, rows: Iterable[StreamedRow], limit: int | None, seed: int) -> None:
        """Writes the rows to disk, or a seeded random sample of `limit` of them."""
        self._rows = Spool(rows, self.spool_folder)
        if limit is not None and limit < len(self):
            kept = set(rng_of("rows", seed).sample(range(len(self)), limit))
            self._rows = Spool(
                (row for index, row in enumerate(self._rows) if index in kept), self.spool_folder
            )


class InputRows(Rows):
    """The rows of a data source."""

    def __init__(self, stream: RowStream, out: Path | None, limit: int | None, seed: int) -> None:
        super().__init__(stream.name, out)
        self.stream = stream
        self._sample_rows: list[StreamedRow] = []
        self._value_counts: dict[str, Counter[int]] = defaultdict(Counter)

        self._keep(self._read(), limit, seed)
        self.types = stream.types
        if not self._sample_rows:
            raise UserError(next((str(row.record) for row in self), f"{stream.name} has no rows."))
        if out is not None:
            for number, row in enumerate(self, 1):
                check_fits(out, number, row.cells, f"{stream.name}, {row.where}")
        self.sample = self._table(self._sample_rows)
        """Enough rows to infer a task from: the first, and any with a value that is rare so far."""

    def questions(self, data: TaskData, target_errors: list[str]) -> Iterator[Question | UserError]:
        reader = QuestionReader(data.task, data.answer_kind, [self.sample])
        columns = reader.columns(self.sample)
        for block in batches(self, BLOCK_ROWS):
            rows_with_targets = self._with_targets(block, reader)
            for streamed in block:
                if isinstance(streamed.record, InvalidRow):
                    yield streamed.record
                    continue
                row, target = next(rows_with_targets)
                try:
                    question = reader.question(row, columns)
                except UserError as error:
                    yield error
                    continue
                try:
                    question = reader.gold.answered(question, *target)
                except UserError as error:
                    if len(target_errors) < MAX_TARGET_ERRORS:
                        target_errors.append(str(error))
                # These notes are for an audit's warnings, and here they would grow with the file.
                reader.gold.unreadable.clear()
                reader.gold.respelled.clear()
                yield replace(question, row={}, inputs=())

    def row_reader(self, data: TaskData) -> Callable[[dict[str, Any]], Question]:
        """Returns a function that reads a further row as these are read, without its target."""
        reader = QuestionReader(data.task, data.answer_kind, [self.sample])
        columns = reader.columns(self.sample)

        def read(cells: dict[str, Any]) -> Question:
            row = self.stream.mark_if_invalid(StreamedRow.from_record("the row", cells))
            if isinstance(row.record, InvalidRow):
                raise row.record
            table = self.stream.table([row])
            for column in columns.shown:
                if column not in table.columns:
                    raise UserError(f"The row has no '{column}'. Its columns: {', '.join(table.columns)}.")
            return reader.question(table.rows[0], columns)

        return read

    def _with_targets(
        self, block: Sequence[StreamedRow], reader: QuestionReader
    ) -> Iterator[tuple[Row, tuple[str, str | None]]]:
        valid = [row for row in block if not isinstance(row.record, InvalidRow)]
        # How targets name options is told from their whole column, and a last block may be short.
        table = self._table([*valid, *self._sample_rows[:CONTEXT_ROWS]])
        try:
            targets = reader.gold.targets(table)
        except UserError:
            targets = [("", None)] * len(table.rows)
        return zip(table.rows, targets, strict=True)

    def _read(self) -> Iterator[StreamedRow]:
        for row in self.stream:
            self.columns.update(dict.fromkeys(row.cells))
            is_valid = not isinstance(row.record, InvalidRow)
            if is_valid and (self._count_values(row) or len(self._sample_rows) < _SAMPLE_ROWS):
                self._sample_rows.append(row)
            yield row

    def _count_values(self, row: StreamedRow) -> bool:
        """Returns whether the row has a rare value, so that the sample gets every label even from a sorted
        file.
        """
        has_rare_value = False
        for column, cell in row.record.items():
            counts = self._value_counts[column]
            if len(counts) <= MAX_LABELS:
                value = hash(cell_text(cell))
                counts[value] += 1
                has_rare_value |= counts[value] <= _SAMPLE_ROWS_PER_VALUE
        return has_rare_value

    def _table(self, rows: list[StreamedRow]) -> Table:
        """Returns the rows as a table, less an earlier prediction's columns: those are neither input nor
        target.
        """
        if set(ADDED_COLUMNS) <= {fold_name(str(column)) for column in self.columns}:
            rows = [row._replace(record=_without_added_columns(row.record)) for row in rows]
        return self.stream.table(rows)


def _without_added_columns(cells: dict[str, object]) -> dict[str, object]:
    return {name: cell for name, cell in cells.items() if name not in ADDED_COLUMNS}
