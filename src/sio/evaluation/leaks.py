"""Keeping what a model has seen out of its test, whatever the wording.

A row is known by the cells that reach its prompt, each as a digest of its words. So the template, the order
of its options, case, spacing and punctuation may all change.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from sio.data.dataset import TaskData
from sio.data.tables import cell_text
from sio.prompts.question import Question, key_of, listing
from sio.support.seeds import digest

_WORD = re.compile(r"\d+(?:[.,]\d+)*|\w+|[^\w\s.,;:!?'\"`()\[\]*_\u2018-\u201f]|(?<=\d) ?\*")


def row_of(question: Question) -> str:
    """As a run stores it."""
    return " ".join(sorted(_cells(question.inputs or [question.text])))


class TrainedRows:
    def __init__(self, rows: Iterable[str]) -> None:
        self.rows = {frozenset(row.split()) for row in rows if row}
        self._holding: dict[str, list[frozenset[str]]] = defaultdict(list)
        for row in self.rows:
            for cell in row:
                self._holding[cell].append(row)
        self._by_rarest: dict[str, list[frozenset[str]]] = defaultdict(list)
        for row in self.rows:
            # A lone cell that other rows share, such as an instruction, tells nothing of a longer row.
            if len(self._holding[cell := self._rarest(row)]) == 1 or len(row) > 1:
                self._by_rarest[cell].append(row)

    def like(self, question: Question, reworded: bool) -> set[frozenset[str]]:
        """Those that are this question. Under another wording, a prompt may show more of a row, or less."""
        shown = frozenset(row_of(question).split())
        if not reworded or not shown:
            return {shown} & self.rows
        whole = shown | _cells(question.row)
        within = {row for cell in whole for row in self._by_rarest.get(cell, ()) if row <= whole}
        return within | {row for row in self._holding.get(self._rarest(shown), ()) if shown <= row}

    def _rarest(self, cells: frozenset[str]) -> str:
        return min(cells, key=lambda cell: (len(self._holding.get(cell, ())), cell))


def demonstrated(data: TaskData, questions: Sequence[Question]) -> list[Question]:
    """Those that are a demonstration with its options in another order."""
    shown = {_unordered(question) for question in data.demonstration if question.options and data.task.shots}
    return [question for question in questions if question.options and _unordered(question) in shown]


def _unordered(question: Question) -> tuple[str, ...]:
    return key_of(question.text.removesuffix(listing(question.options))), *sorted(
        map(key_of, question.options)
    )


def _cells(value: object) -> frozenset[str]:
    words = (_WORD.findall(unicodedata.normalize("NFKC", text).casefold()) for text in _texts(value))
    return frozenset(digest([word.strip() for word in own])[:12] for own in words if own)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):  # a list in a spreadsheet's cell
            value = json.loads(value)
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(inner)
    else:
        yield cell_text(value)
