"""Recognises a question that a model has seen, whatever its wording.

A row is known by the cells that reach its prompt, each as a digest of its words. So the template, the order
of its options, case, spacing and punctuation may all change.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, combinations, islice
from typing import NamedTuple

from sio.data.tables import cell_text
from sio.data.task_data import TaskData
from sio.prompts.question import Question, format_options, key_of
from sio.support.seeds import digest

Cells = frozenset[str]

_WORD = re.compile(r"\d+(?:[.,]\d+)*|\w+|[^\w\s.,;:!?'\"`()\[\]*_\u2018-\u201f]|(?<=\d) ?\*")
_CELL_DIGITS = 12
_HASH_DIGITS = 8
"""Few enough that a search through billions of guesses finds mostly false matches."""
_MAX_COLUMN_SETS = 128


def row_of(question: Question) -> str:
    """Returns the digests of the cells that reach the question's prompt, as a run stores them."""
    return " ".join(sorted(_shown_cells(question)))


def salted_hash(salt: str, *parts: object) -> str:
    return digest(salt, *parts)[:_HASH_DIGITS]


class TrainedRows:
    """The rows that a run was trained on, each as `row_of` gives it."""

    def __init__(self, rows: Iterable[str]) -> None:
        self._rows = {frozenset(row.split()) for row in rows if row}
        self._rows_with_cell: dict[str, list[Cells]] = defaultdict(list)
        for row in self._rows:
            for cell in row:
                self._rows_with_cell[cell].append(row)
        self._by_rarest_cell: dict[str, list[Cells]] = defaultdict(list)
        for row in filter(self._is_distinctive, self._rows):
            self._by_rarest_cell[self._rarest_cell(row)].append(row)

    def __len__(self) -> int:
        return len(self._rows)

    def matching(self, question: Question, reworded: bool) -> set[Cells]:
        """Returns the rows that are this question. Reworded, a prompt may show more of a row, or less."""
        shown = _shown_cells(question)
        if not reworded or not shown:
            return {shown} & self._rows
        whole = shown | _cells(question.row)
        smaller = {row for cell in whole for row in self._by_rarest_cell.get(cell, ()) if row <= whole}
        larger = {row for row in self._rows_with_cell.get(self._rarest_cell(shown), ()) if shown <= row}
        return smaller | larger

    def hashes(self, salt: str) -> list[str]:
        """Returns what `HashedRows` reads."""
        return sorted(_row_hash(salt, row, self._is_distinctive(row)) for row in self._rows)

    def _is_distinctive(self, row: Cells) -> bool:
        """A lone cell that other rows share, such as an instruction, does not identify a longer row."""
        return len(row) > 1 or len(self._rows_with_cell[self._rarest_cell(row)]) == 1

    def _rarest_cell(self, cells: Cells) -> str:
        return min(cells, key=lambda cell: (len(self._rows_with_cell.get(cell, ())), cell))


class HashedRows:
    """The rows that an export was trained on.

    These hashes get published. Each covers a whole row, so a short cell such as a name cannot be guessed by
    itself. To find a row under another wording, sets of the question's columns are tried in turn.
    """

    def __init__(self, salt: str, hashes: Iterable[str]) -> None:
        self._salt = salt
        self._hashes = set(hashes)

    def __len__(self) -> int:
        return len(self._hashes)

    def matching(self, question: Question, reworded: bool) -> set[str]:
        shown = _shown_cells(question)
        candidates = {_row_hash(self._salt, shown, distinctive) for distinctive in (True, False)}
        if reworded:
            candidates.update(_row_hash(self._salt, cells, True) for cells in _column_sets(question))
        return candidates & self._hashes


class HashedKeys:
    """The keys of the questions that an export was trained on."""

    def __init__(self, salt: str, hashes: Iterable[str]) -> None:
        self._salt = salt
        self._hashes = set(hashes)

    def __contains__(self, key: object) -> bool:
        return salted_hash(self._salt, key) in self._hashes


class SeenQuestions(NamedTuple):
    """Questions that a model has seen, known both by their keys and by their rows."""

    keys: Container[str]
    rows: Sequence[TrainedRows | HashedRows]
    """One for each task."""

    def includes(self, question: Question, reworded: bool) -> bool:
        return question.key in self.keys or any(rows.matching(question, reworded) for rows in self.rows)


def all_questions(data: TaskData) -> list[Question]:
    return [*data.demonstration, *data.train, *data.validation, *data.test]


def count_present(rows: TrainedRows | HashedRows, data: TaskData) -> int:
    """Returns how many of the rows are anywhere in the data."""
    return len({row for question in all_questions(data) for row in rows.matching(question, reworded=True)})


def reordered_demonstrations(data: TaskData, questions: Sequence[Question]) -> list[Question]:
    """Returns the questions that are a demonstration with its options in another order."""
    if not data.task.shots:
        return []
    shown = {_unordered_key(question) for question in data.demonstration if question.options}
    return [question for question in questions if question.options and _unordered_key(question) in shown]


def _unordered_key(question: Question) -> tuple[str, ...]:
    stem = question.text.removesuffix(format_options(question.options))
    return key_of(stem), *sorted(map(key_of, question.options))


def _row_hash(salt: str, row: Cells, distinctive: bool) -> str:
    return salted_hash(salt, sorted(row), distinctive)


def _column_sets(question: Question) -> Iterator[Cells]:
    """Yields the cells of each set of the row's columns, the smallest sets first, up to a limit."""
    columns = [cells for cells in map(_cells, question.row.values()) if cells]
    sets = chain.from_iterable(combinations(columns, size) for size in range(1, len(columns) + 1))
    for column_set in islice(sets, _MAX_COLUMN_SETS):
        yield frozenset().union(*column_set)


def _shown_cells(question: Question) -> Cells:
    return _cells(question.inputs or [question.text])


def _cells(value: object) -> Cells:
    digests = set()
    for text in _texts(value):
        words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
        if words:
            digests.add(digest([word.strip() for word in words])[:_CELL_DIGITS])
    return frozenset(digests)


def _texts(value: object) -> Iterator[str]:
    # Only JSON is unpacked. Stored runs hold the digest of a list in Python's notation as that of one text.
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for element in value:
            yield from _texts(element)
    else:
        yield cell_text(value)
