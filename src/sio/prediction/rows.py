"""The rows to answer, kept on disk, and the question that each of them asks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sio.data.dataset import TaskData
from sio.data.questions.reading import QuestionReader
from sio.data.questions.targets import MAX_LABELS
from sio.data.streaming import RowStream, StreamedRow
from sio.data.tables import Table, cell_text, fold
from sio.data.writers import check_fits
from sio.prompts.question import Question
from sio.support.errors import InvalidRow, UserError
from sio.support.seeds import rng_of
from sio.support.spools import Spool, batches

ADDED = ("answer", "confidence", "agreement", "review")

_SAMPLE, _OF_EACH_VALUE, _BLOCK = 2000, 25, 1000


class Input:
    def __init__(self, stream: RowStream, out: Path | None, limit: int | None, seed: int) -> None:
        """Reads all of them, so that a fault in the last is found before any is paid for."""
        self.stream = stream
        self.columns: dict[str, None] = {}
        self._sample: list[StreamedRow] = []
        self._values: dict[str, Counter[int]] = defaultdict(Counter)
        # Beside the output, since the folder for temporary files may be in memory.
        self.folder = next((own for own in out.parents if own.is_dir()), None) if out else None
        self.given = Spool(self._read(), self.folder)
        if not self._sample:
            raise UserError(next((str(row.record) for row in self.given), f"{stream.name} has no rows."))
        if limit is not None and limit < len(self.given):
            kept = set(rng_of("rows", seed).sample(range(len(self.given)), limit))
            self.given = Spool((row for number, row in enumerate(self.given) if number in kept), self.folder)
        for number, row in enumerate(self.given if out else (), 1):
            check_fits(out or Path(), number, row.cells, f"{stream.name}, {row.where}")
        self.sample = self._table(self._sample)
        """Enough of them to infer a task from: the first, and those with a value that is rare so far."""

    def questions(self, data: TaskData, unread: list[str]) -> Iterator[Question | str]:
        """For each row, its question or why it has none. `unread` gets the first faults in the targets."""
        reader = QuestionReader(data.task, data.answer_kind, [self.sample])
        columns = reader.columns(self.sample)
        for block in batches(self.given, _BLOCK):
            usable = [row for row in block if not isinstance(row.record, InvalidRow)]
            # How targets name options is told from their whole column, and a last block may be short.
            table = self._table([*usable, *self._sample[:100]])
            targets: list[tuple[str, str | None]] = [("", None)] * len(table.rows)
            with suppress(UserError):
                targets = reader.gold.targets(table)
            pairs = zip(table.rows, targets, strict=True)
            for given in block:
                if isinstance(given.record, InvalidRow):
                    yield str(given.record)
                    continue
                row, target = next(pairs)
                try:
                    question = reader.question(row, columns)
                except UserError as problem:
                    yield str(problem)
                    continue
                try:
                    question = reader.gold.answered(question, *target)
                except UserError as problem:
                    unread += [str(problem)] * (len(unread) < 3)
                for notes in (reader.gold.unreadable, reader.gold.respelled):
                    notes.clear()
                yield replace(question, row={}, inputs=())

    def _read(self) -> Iterator[StreamedRow]:
        for row in self.stream:
            self.columns |= dict.fromkeys(row.cells)
            if not isinstance(row.record, InvalidRow) and (self._is_rare(row) or len(self._sample) < _SAMPLE):
                self._sample.append(row)
            yield row

    def _is_rare(self, row: StreamedRow) -> bool:
        """So that the sample has every label, even from a file that is sorted by them."""
        rare = False
        for column, cell in row.record.items():
            if len(counts := self._values[column]) <= MAX_LABELS:
                counts[value := hash(cell_text(cell))] += 1
                rare |= counts[value] <= _OF_EACH_VALUE
        return rare

    def _table(self, rows: list[StreamedRow]) -> Table:
        """An earlier prediction's columns are neither input nor target."""
        if set(ADDED) <= set(map(fold, map(str, self.columns))):
            rows = [
                row._replace(record={k: v for k, v in row.record.items() if k not in ADDED}) for row in rows
            ]
        return self.stream.table(rows)
