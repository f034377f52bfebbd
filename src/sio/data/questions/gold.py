"""From a row's target to its question's right answers, and the item that holds them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from sio.answers.calls import called_tools
from sio.answers.kinds import AnswerKind
from sio.answers.labels import as_integer, label_key, loose_key, name_values
from sio.data.invalid_rows import first_few, leave_out
from sio.data.questions.inference import target_cells
from sio.data.questions.items import lists_in
from sio.data.questions.options import option_texts, picked
from sio.data.questions.targets import listed_answers
from sio.data.tables import Table, cell_text
from sio.data.task import Task
from sio.prompts.question import Question
from sio.support.errors import InvalidRow, UserError

Gold = tuple[str, str]
"""An answer, and the response that earns the full reward for it."""


class GoldReader:
    def __init__(self, task: Task, rule: AnswerKind, tables: Sequence[Table]) -> None:
        self.task, self.answer_kind = task, rule
        self.rows = sum(len(table.rows) for table in tables)
        self.unreadable: list[str] = []
        self.respelled: list[str] = []
        self.shortened: list[str] = []
        self.names = _label_names(task, tables)

    def targets(self, table: Table) -> list[tuple[str, str | None]]:
        """Each row's cell, and the option or position that it names, if any."""
        task, cells = self.task, target_cells(self.task, table)
        if task.choices:
            lists = lists_in(table, task.choices)
            texts = [dict(enumerate(option_texts(own))) if own else {} for own in lists]
            picks = zip(cells, texts, picked(table, lists, cells), strict=True)
            return [(cell, None if pick is None else own.get(pick)) for cell, own, pick in picks]
        if not task.positions:
            return [(cell, None) for cell in cells]
        labels = [self.names.get(cell) for cell in cells]
        shared = [None if label in task.positions else label for label in labels]
        naming = [
            "" if own else label or cell for cell, label, own in zip(cells, labels, shared, strict=True)
        ]
        positions = dict(enumerate(task.positions))
        found = zip(
            cells,
            shared,
            picked(table, lists_in(table, task.reorder or ()), naming, task.positions),
            strict=True,
        )
        return [(cell, own if pick is None else positions.get(pick)) for cell, own, pick in found]

    def answered(self, question: Question, cell: str, named: str | None) -> Question:
        right = self._right_item(question)
        if question.positions:
            if cell and named is None:
                raise UserError(
                    f"{question.place}: {cell[:60]!r} names none of the row's positions "
                    f"({', '.join(question.positions)}). If it is a label such as tie, add it to --labels."
                )
            named = named or (None if right is None else question.positions[right])
            right = question.positions.index(named) if named in question.positions else None
        elif question.options and cell and named is None:
            raise InvalidRow(f"{question.place}: {cell[:60]!r} is none of the row's options.")
        golds = [self._label(named)] if named else self._golds(question.place, cell) if cell else []
        answers = tuple(dict.fromkeys(answer for answer, _ in golds))
        if answers and question.tools and self.task.answer == "tool":
            called = set(called_tools(answers[0]))
            if missing := called - set(question.items):
                raise InvalidRow(
                    f"{question.place}: the target calls {min(missing)}, which is none of its tools."
                )
            right = question.items.index(called.pop()) if len(called) == 1 else right
        elif right is None and question.items and self.task.answer in ("span", "text"):
            right = self._only_holder(question.items, answers)
        target, solution = golds[0] if golds else (None, None)
        return replace(question, target=target, solution=solution, accepted=answers[1:], right_item=right)

    def warnings(self) -> list[str]:
        warnings = [f"{problem} It is used without a target." for problem in self.unreadable[:3]]
        if self.respelled:
            warnings.append(f"Stray spellings were read as their labels: {first_few(self.respelled)}.")
        if self.shortened:
            warnings.append(
                f"The gold response leaves out the sums on the answer's line: {first_few(self.shortened)}. "
                "To keep them, start a new line before the answer."
            )
        labels = () if self.task.positions else self.task.labels or ()
        if self.names and (unused := [label for label in labels if label not in self.names.values()]):
            warnings.append(f"No row has these labels: {', '.join(unused)}.")
        if labels and all(as_integer(label) is not None for label in labels):
            warnings.append(
                "The labels are bare integers. Name them with --labels, so the model can read them."
            )
        return warnings

    def _label(self, label: str) -> Gold:
        return (self.answer_kind.gold(label) if self.task.answer == "verdict" else None) or (label, label)

    def _golds(self, place: str, cell: str) -> list[Gold]:
        if self.task.answer in ("label", "verdict"):
            if cell not in self.names:
                labels = first_few(self.answer_kind.labels, ", ", 20)
                raise InvalidRow(
                    f"{place}: {cell[:60]!r} is not among the labels ({labels}). Add it to --labels."
                )
            label = self.names[cell]
            if label and as_integer(cell) is None and label_key(cell) != label_key(label):
                self.respelled.append(f"{cell!r} at {place}")
            return [self._label(label)] if label else []
        listed = listed_answers(cell) if self.task.answer in ("span", "text") else None
        texts = [cell] if listed is None else listed
        if not self.task.chat:  # in plain text, a blank line ends a response
            texts = [re.sub(r"\n\s*\n", "\n", text) for text in texts]
        golds = [gold for text in texts if (gold := self.answer_kind.gold(text))]
        if (
            self.task.answer == "math"
            and golds
            and "=" in cell
            and "=" not in golds[0][1]
            and "<<" not in cell
        ):
            self.shortened.append(place)
        if texts and not golds:
            # A stray one is a flaw in the data (MATH has empty boxes). More mean the wrong rule or column.
            self.unreadable.append(
                f"{place}: the '{self.task.answer}' rule finds no answer in {cell[-60:]!r}."
            )
            leave_out(self.unreadable, self.rows)
        return golds

    def _right_item(self, question: Question) -> int | None:
        column = self.task.right_item
        cell = cell_text(question.row.get(column)) if column else ""
        if cell in ("", "-1"):
            return None
        if (index := as_integer(cell)) not in range(len(question.items)):
            raise UserError(
                f"{question.place}: {column} is {cell[:60]!r}, and --right-item counts the row's "
                f"{len(question.items)} items from 0."
            )
        return index

    def _only_holder(self, items: Sequence[str], answers: Sequence[str]) -> int | None:
        def words(text: str) -> str:
            return " ".join(["", *re.findall(r"\w+", self.answer_kind.extract(text) or ""), ""])

        wanted = [spaced for answer in answers if (spaced := words(answer)).strip()]
        holders = [n for n, item in enumerate(map(words, items)) if any(answer in item for answer in wanted)]
        return holders[0] if len(holders) == 1 else None


def _label_names(task: Task, tables: Sequence[Table]) -> dict[str, str | None]:
    values = {value for table in tables for value in target_cells(task, table) if value}
    if not task.labels:
        return {}
    numbers: Sequence[int] | None = task.label_numbers
    if task.positions and not numbers and not len(values) == len(task.labels) > len(task.positions):
        spelled = {loose_key(label): label for label in task.labels}  # a number is an item's index
        return {value: spelled[loose_key(value)] for value in values if loose_key(value) in spelled}
    on_the_hub = tables[0].label_names.get(task.target or "", ())
    if not numbers and len(on_the_hub) == len(task.labels) and all(as_integer(v) is not None for v in values):
        numbers = None if values <= set(on_the_hub) else range(len(on_the_hub))
    return name_values(values, task.labels, numbers)
