"""Reads a row's target into its question's right answers, and finds the item that holds them."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sio.answers.calls import called_tools
from sio.answers.citations import cite_as_shown, read_citations
from sio.answers.kinds import AnswerKind, RankingKind
from sio.answers.labels import as_integer, label_key, loose_key, name_values
from sio.data.invalid_rows import first_few, leave_out
from sio.data.questions.column_names import alias_columns, counterpart
from sio.data.questions.items import lists_in
from sio.data.questions.options import option_texts, picked_items
from sio.data.questions.target_column import answers_with_a_position, target_cells
from sio.data.questions.targets import listed_answers
from sio.data.tables import Table, cell_text
from sio.data.task import Task
from sio.prompts.question import Question
from sio.support.errors import InvalidRow, UserError

_FREE_TEXT_KINDS = ("span", "text", "meaning")
"""Under these kinds, a target may list several accepted answers."""
_MAX_UNREADABLE_SHOWN = 3


class Gold(NamedTuple):
    answer: str
    response: str
    """The response that earns the full reward for this answer."""


class GoldReader:
    """Gives questions their targets, and collects warnings about the targets that it has read."""

    def __init__(self, task: Task, answer_kind: AnswerKind, tables: Sequence[Table]) -> None:
        self.task = task
        self.answer_kind = answer_kind
        self.unreadable: list[str] = []
        """A sentence for each target in which the answer kind finds no answer."""
        self.respelled: list[str] = []
        """The targets that were read as a label with another spelling."""
        self._row_count = sum(len(table.rows) for table in tables)
        self._labels_by_cell = _labels_by_cell(task, tables)
        self._alias_columns: list[str] = []
        if task.answer in _FREE_TEXT_KINDS:
            aliases = (column for table in tables for column in alias_columns(task, table))
            self._alias_columns = list(dict.fromkeys(aliases))

    def columns(self, table: Table) -> list[str]:
        """Returns the columns of this table that hold right answers."""
        target = counterpart(table, self.task.target) if self.task.target else None
        return [column for column in table.columns if column == target or column in self._alias_columns]

    def targets(self, table: Table) -> list[tuple[str, str | None]]:
        """Returns each row's target cell, with the option or position label that it names, if any."""
        cells = target_cells(self.task, table)
        if self.task.choices:
            return list(zip(cells, self._named_options(table, cells), strict=True))
        if answers_with_a_position(self.task):
            return list(zip(cells, self._named_positions(table, cells), strict=True))
        return [(cell, None) for cell in self.answer_kind.read_targets(cells, self.task.target or "")]

    def _named_options(self, table: Table, cells: list[str]) -> list[str | None]:
        lists = lists_in(table, self.task.choices or ())
        named: list[str | None] = []
        for items, index in zip(lists, picked_items(table, lists, cells), strict=True):
            options = option_texts(items) if items else []
            named.append(options[index] if index is not None and index < len(options) else None)
        return named

    def _named_positions(self, table: Table, cells: list[str]) -> list[str | None]:
        """A cell names a position, or else a label such as `tie`."""
        positions = self.task.positions or ()
        other_labels = []
        position_cells = []
        for cell in cells:
            label = self._labels_by_cell.get(cell)
            is_other_label = label is not None and label not in positions
            other_labels.append(label if is_other_label else None)
            position_cells.append("" if is_other_label else label or cell)
        indices = picked_items(table, lists_in(table, self.task.reorder or ()), position_cells, positions)
        named = []
        for index, other_label in zip(indices, other_labels, strict=True):
            named.append(positions[index] if index is not None and index < len(positions) else other_label)
        return named

    def answered(self, question: Question, cell: str, named: str | None) -> Question:
        """Returns the question with its right answers, given its entry in `targets`."""
        right_item = self._stated_right_item(question)
        if question.positions and answers_with_a_position(self.task):
            if cell and named is None:
                raise UserError(
                    f"{question.place}: {cell[:60]!r} names none of the row's positions "
                    f"({', '.join(question.positions)}). If it is a label such as tie, add it to --labels."
                )
            if named is None and right_item is not None:
                named = question.positions[right_item]
            right_item = question.positions.index(named) if named in question.positions else None
        elif question.options and cell and named is None:
            raise InvalidRow(f"{question.place}: {cell[:60]!r} is none of the row's options.")

        golds = [self._gold_of_label(named)] if named else self._golds_of_cell(question, cell)
        if not golds:
            return replace(question, right_item=right_item)
        answers = tuple(dict.fromkeys(gold.answer for gold in golds))
        if question.tools and self.task.answer == "tool":
            called = _called_tool_indices(question, answers[0])
            right_item = called[0] if len(called) == 1 else right_item
        elif right_item is None and self.task.answer in _FREE_TEXT_KINDS:
            right_item = self._only_item_with_answer(question.items, answers)
        target, solution = golds[0]
        if question.items and isinstance(self.answer_kind, RankingKind):
            arrange_gold = partial(_arrange_ranking, self.answer_kind, target, question)
            _, solution = arrange_gold(range(len(question.items)))
            question = replace(question, arrange_gold=arrange_gold)
        elif self.task.answer in _FREE_TEXT_KINDS and _cites_positions(question, solution):
            arrange_gold = partial(_arrange_citations, self.answer_kind, solution, question)
            question = replace(question, arrange_gold=arrange_gold)
        return replace(
            question, target=target, solution=solution, accepted=answers[1:], right_item=right_item
        )

    def warnings(self) -> list[str]:
        unreadable = self.unreadable[:_MAX_UNREADABLE_SHOWN]
        warnings = [f"{problem} It is used without a target." for problem in unreadable]
        if self.respelled:
            warnings.append(f"Stray spellings were read as their labels: {first_few(self.respelled)}.")
        labels = self.task.labels
        if not labels or self.task.positions or self.task.answer == "score":
            return warnings
        used_labels = set(self._labels_by_cell.values())
        if used_labels and (unused := [label for label in labels if label not in used_labels]):
            warnings.append(f"No row has these labels: {', '.join(unused)}.")
        if all(as_integer(label) is not None for label in labels):
            warnings.append(
                "The labels are bare integers. Name them with --labels, so the model can read them."
            )
        return warnings

    def _gold_of_label(self, label: str) -> Gold:
        gold = self.answer_kind.gold(label) if self.task.answer == "verdict" else None
        return Gold(*gold) if gold else Gold(label, label)

    def _golds_of_cell(self, question: Question, cell: str) -> list[Gold]:
        if not cell:
            return []
        if self.task.answer in ("label", "verdict"):
            label = self._read_label(question.place, cell)
            return [self._gold_of_label(label)] if label else []
        texts = self._accepted_texts(question, cell)
        if not self.task.chat:  # in plain text, a blank line ends a response
            texts = [re.sub(r"\n\s*\n", "\n", text) for text in texts]
        golds = [Gold(*gold) for gold in map(self.answer_kind.gold, texts) if gold]
        if texts and not golds:
            # A stray one is a flaw in the data (MATH has empty boxes). More mean the wrong kind or column.
            self.unreadable.append(
                f"{question.place}: read as {self.task.answer}, there is no answer in {cell[-60:]!r}."
            )
            leave_out(self.unreadable, self._row_count)
        return golds

    def _read_label(self, place: str, cell: str) -> str | None:
        """Returns None for a label that the data set withholds."""
        if cell not in self._labels_by_cell:
            labels = first_few(self.answer_kind.labels, ", ", 20)
            raise InvalidRow(
                f"{place}: {cell[:60]!r} is not among the labels ({labels}). Add it to --labels."
            )
        label = self._labels_by_cell[cell]
        if label and as_integer(cell) is None and label_key(cell) != label_key(label):
            self.respelled.append(f"{cell!r} at {place}")
        return label

    def _accepted_texts(self, question: Question, target_cell: str) -> list[str]:
        if question.positions and self.task.answer == "ranking" and not target_cell.startswith("{"):
            given = question.as_shown(range(len(question.items)))
            by_number = self.answer_kind.grade(target_cell, None, shown=given).answer
            return [by_number or target_cell]  # it may rank the positions' labels, as in `B > A`
        if self.task.answer not in _FREE_TEXT_KINDS:
            return [target_cell]
        alias_cells = [cell_text(question.row.get(column)) for column in self._alias_columns]
        texts = []
        for cell in filter(None, [target_cell, *alias_cells]):
            listed = listed_answers(cell)
            texts += [cell] if listed is None else listed
        return texts

    def _stated_right_item(self, question: Question) -> int | None:
        column = self.task.right_item
        cell = cell_text(question.row.get(column)) if column else ""
        if cell in ("", "-1"):
            return None
        index = as_integer(cell)
        if index not in range(len(question.items)):
            raise UserError(
                f"{question.place}: {column} is {cell[:60]!r}, and --right-item counts the row's "
                f"{len(question.items)} items from 0."
            )
        return index

    def _only_item_with_answer(self, items: Sequence[str], answers: Sequence[str]) -> int | None:
        """Returns the index of the item that contains an answer as whole words, if just one item does."""

        def padded_words(text: str) -> str:
            words = re.findall(r"\w+", self.answer_kind.extract(text) or "")
            return f" {' '.join(words)} "

        if not items:
            return None
        phrases = [phrase for phrase in map(padded_words, answers) if phrase.strip()]
        holders = []
        for index, item in enumerate(map(padded_words, items)):
            if any(phrase in item for phrase in phrases):
                holders.append(index)
        return holders[0] if len(holders) == 1 else None


def _cites_positions(question: Question, response: str) -> bool:
    """An id moves with its item, so a citation of one is right in every order."""
    if question.request and question.request.ids:
        return False
    return bool(read_citations(response, question.as_shown(range(len(question.items)))).items)


def _arrange_ranking(kind: RankingKind, target: str, question: Question, order: Sequence[int]) -> Gold:
    """Returns a ranking's target and gold response as they would be if the row had its items in `order`."""
    shown = question.as_shown(order, "ranking")
    response = kind.write(target, shown)
    if not target.startswith("{"):
        return Gold(kind.write(target, replace(shown, positions=())), response)
    grades = dict(enumerate(json.loads(target)["relevance"]))
    return Gold(json.dumps({"relevance": [grades.get(item, 0) for item in order]}), response)


def _arrange_citations(kind: AnswerKind, solution: str, question: Question, order: Sequence[int]) -> Gold:
    """Returns a free text's target and gold response, citing the same items once they are in `order`."""
    response = cite_as_shown(solution, question.as_shown(order, "text"))
    return Gold(kind.extract(response) or "", response)


def _called_tool_indices(question: Question, target: str) -> list[int]:
    names = set(called_tools(target))
    if missing := names - set(question.items):
        raise InvalidRow(f"{question.place}: the target calls {min(missing)}, which is none of its tools.")
    return [question.items.index(name) for name in names]


def _labels_by_cell(task: Task, tables: Sequence[Table]) -> dict[str, str | None]:
    """Maps each distinct target cell to its label. None marks a label that the data set withholds."""
    if not task.labels:
        return {}
    values = {value for table in tables for value in target_cells(task, table) if value}
    numbers: Sequence[int] | None = task.label_numbers
    if task.positions and not numbers:
        # A number is an item's index, unless there is one for every label, such as 0, 1, 2 for tie, A, B.
        has_a_value_for_each_label = len(values) == len(task.labels) > len(task.positions)
        if not has_a_value_for_each_label:
            labels = {loose_key(label): label for label in task.labels}
            return {value: labels[loose_key(value)] for value in values if loose_key(value) in labels}
    class_names = tables[0].label_names.get(task.target or "", ())
    are_integers = all(as_integer(value) is not None for value in values)
    if not numbers and are_integers and len(class_names) == len(task.labels):
        numbers = None if values <= set(class_names) else range(len(class_names))
    return name_values(values, task.labels, numbers)
