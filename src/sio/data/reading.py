"""From rows to questions: the text that the model sees, and the gold answer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sio.answers.calls import called_tools
from sio.answers.labels import as_integer, label_key, name_values
from sio.answers.rules import Rule
from sio.data import templates
from sio.data.columns import counterpart
from sio.data.inference import has_tools, target_cells
from sio.data.items import Items, is_tool, lists_in, read_items
from sio.data.odd import OddRow, first_few, leave_out
from sio.data.options import option_texts, picked
from sio.data.tables import SYSTEM_TURN, Row, Table, cell_text
from sio.data.targets import listed_answers
from sio.data.task import Task
from sio.prompts.question import Question, key_of, listing
from sio.support.errors import UserError

_HALF_A_CHARACTER = re.compile("[\\ud800-\\udfff]")


@dataclass(frozen=True)
class Wording:
    """A row's text, for any order of its items."""

    row: Row
    template: str | None
    inputs: dict[str, str]
    """The column of each input, by the task's name for it."""
    items: Items | None
    positions: tuple[str, ...]
    options: tuple[str, ...]

    def __call__(self, order: Sequence[int]) -> str:
        if self.template is not None:
            moved = self.items.cells(order, self.template) if self.items else {}
            stem = templates.render(self.template, self.row.cells | moved, self.row.place)
        else:
            texts = {name: cell_text(self.row.cells.get(column)) for name, column in self.inputs.items()}
            stem = "\n".join(f"{k}: {text}" if len(texts) > 1 else text for k, text in texts.items() if text)
            if self.items and (stem or not texts):
                listed = self.items.listing(order, self.positions)
                stem = "\n\n".join(filter(None, (stem, listed) if self.positions else (listed, stem)))
        return stem and stem + listing(self.options)


class QuestionReader:
    """Turns rows into questions. A text that was read before is not read again, so splits stay disjoint."""

    def __init__(self, task: Task, rule: Rule, tables: Sequence[Table]) -> None:
        self.task, self.rule, self.has_tools = task, rule, has_tools(task, tables)
        self.rows = sum(len(table.rows) for table in tables)
        self.seen: dict[str, str | None] = {}
        self.left_out: dict[str, list[str]] = defaultdict(list)
        """The places of rows that say nothing new, by the reason. There may be any number of them."""
        self.odd: list[str] = []
        self.unreadable: list[str] = []
        self.hidden: set[str] = set()
        values = {value for table in tables for value in target_cells(task, table) if value}
        labelled = task.answer in ("label", "verdict") or task.positions
        self.names = name_values(values, task.labels) if labelled and task.labels else None
        if task.positions and not len(values) == len(task.labels or ()) > len(task.positions):
            self.names = {v: x for v in values for x in task.labels or () if label_key(v) == label_key(x)}

    def questions(self, tables: Sequence[Table]) -> list[Question]:
        questions = []
        for question in (question for table in tables for question in self._read(table)):
            meant = question.target
            if meant in question.positions:
                meant = key_of(question.items[question.positions.index(meant)])
            if not question.text:
                self.left_out["with no input"].append(question.place)
            elif question.key not in self.seen:
                self.seen[question.key] = meant
                questions.append(question)
            elif None not in (meant, earlier := self.seen[question.key]) and meant != earlier:
                self.left_out["that repeat a question with another target"].append(question.place)
        return questions

    def warnings(self) -> list[str]:
        warnings = [f"{problem} It is used without a target." for problem in self.unreadable[:3]]
        warnings += leave_out(self.odd, self.rows)
        for reason, places in self.left_out.items():
            warnings.append(f"Rows {reason} were left out: {len(places)}, at {first_few(places)}.")
        if not self.seen:
            raise UserError(f"No row can be used. {' '.join(warnings)}")
        if self.hidden:
            names = ", ".join(sorted(self.hidden))
            warnings.append(f"These fields of the items give the answer away, and are not shown: {names}.")
        labels = () if self.task.positions else self.task.labels or ()
        if self.names and (unused := [label for label in labels if label not in self.names.values()]):
            warnings.append(f"No row has these labels: {', '.join(unused)}.")
        if labels and all(as_integer(label) is not None for label in labels):
            warnings.append(
                "The labels are bare integers. Name them with --labels, so the model can read them."
            )
        return warnings

    def _read(self, table: Table) -> Iterator[Question]:
        task, cells = self.task, target_cells(self.task, table)
        picks: Sequence[int | None] = [None] * len(cells)
        if task.choices:
            picks = picked(table, lists_in(table, task.choices), cells)
        elif task.positions and task.reorder:
            cells = [(self.names or {}).get(cell) or cell for cell in cells]
            naming = ["" if self._is_shared(cell) else cell for cell in cells]
            picks = picked(table, lists_in(table, task.reorder), naming, task.positions)
        inputs = {name: counterpart(table, name) or table.column(name) for name in task.input or ()}
        shown = self._shown(table, list(inputs.values()))
        for row, cell, pick in zip(table.rows, cells, picks, strict=True):
            try:
                if question := self._question(table, row, inputs):
                    question = replace(question, inputs=tuple(map(row.cells.get, shown)))
                    yield _whole(self._answered(table, question, cell, pick))
            except OddRow as problem:
                self.odd.append(str(problem))

    def _shown(self, table: Table, inputs: list[str]) -> list[str]:
        """The columns that reach the prompt."""
        task = self.task
        lists = [table.column(name) for name in (*(task.choices or ()), *(task.reorder or ()))]
        if task.template is not None:
            inputs = [column for column in table.columns if column in templates.names_in(task.template)]
            for name in () if self.has_tools else task.reorder or ():
                if table.column(name) not in inputs:
                    raise UserError(f"The template does not use '{name}', so reordering it changes nothing.")
        return list(dict.fromkeys([*inputs, *lists]))

    def _question(self, table: Table, row: Row, inputs: dict[str, str]) -> Question | None:
        task = self.task
        fields: dict[str, Any] = {}
        items = read_items(row, list(map(table.column, task.reorder))) if task.reorder else None
        if items and not items.values:
            self.left_out["with an empty list"].append(row.place)
            return None
        count = len(items.values) if items else 0
        if task.positions and count > len(task.positions):
            raise UserError(f"{row.place} has {count} items, and --positions names {len(task.positions)}.")
        if items and self.has_tools:
            if not all(map(is_tool, items.values)):
                raise OddRow(f"{row.place} has a tool with no name.")
            tools, items = items.tools, None
            fields = {"tools": tuple(tools), "items": tuple(tool["function"]["name"] for tool in tools)}
        elif items:
            self.hidden.update(key for key in items.hidden if key not in (task.template or ""))
            fields = {"items": tuple(items.texts), "positions": (task.positions or ())[:count]}
        options = tuple(dict.fromkeys(self._options(table, row)))
        wording = Wording(row, task.template, inputs, items, fields.get("positions", ()), options)
        cluster = self._cluster(table, row)
        return Question(
            wording(range(count)),
            place=row.place,
            options=options,
            row=row.cells,
            arrange=wording if count else None,
            cluster=key_of(cluster) if cluster else None,
            system=cell_text(row.cells.get(SYSTEM_TURN)) or None if task.system is None else None,
            **fields,
        )

    def _cluster(self, table: Table, row: Row) -> str:
        if self.task.cluster is None or (self.task.demos or "").endswith(table.name):
            return ""
        return cell_text(row.cells.get(table.column(self.task.cluster)))

    def _options(self, table: Table, row: Row) -> list[str]:
        if not self.task.choices:
            return []
        texts = option_texts(read_items(row, list(map(table.column, self.task.choices))))
        if len(set(texts)) < 2 or "" in texts:
            raise OddRow(
                f"{row.place}: {', '.join(self.task.choices)} must hold two or more options, none blank: a "
                'JSON list, an object such as {"text": [...], "label": [...]}, or a column for each.'
            )
        return texts

    def _answered(self, table: Table, question: Question, cell: str, pick: int | None) -> Question:
        row, right = Row(question.place, dict(question.row)), self._right_item(table, question)
        golds: list[tuple[str, str]] = []
        if question.options and cell:
            texts = self._options(table, row)
            if pick is None or pick >= len(texts):
                raise OddRow(f"{row.place}: {cell[:60]!r} is none of the row's options.")
            golds = [(texts[pick], texts[pick])]
        elif question.positions and self._is_shared(cell):
            golds, right = [self._label(cell)], None
        elif question.positions:
            if cell and pick is None:
                raise UserError(
                    f"{row.place}: {cell[:60]!r} names none of the row's positions "
                    f"({', '.join(question.positions)}). If it is a label such as tie, add it to --labels."
                )
            right = pick if cell else right
            golds = [] if right is None else [self._label(question.positions[right])]
        elif cell:
            golds = self._golds(row, cell)
        answers = tuple(dict.fromkeys(answer for answer, _ in golds))
        if answers and self.task.answer == "tool" and (called := called_tools(answers[0])) and question.tools:
            if missing := [name for name in called if name not in question.items]:
                raise OddRow(f"{row.place}: the target calls {missing[0]}, which is none of the row's tools.")
            right = question.items.index(called[0]) if len(set(called)) == 1 else right
        elif right is None and self.task.answer in ("span", "text"):
            right = self._only_holder(question.items, answers)
        target, solution = golds[0] if golds else (None, None)
        return replace(question, target=target, solution=solution, accepted=answers[1:], right_item=right)

    def _is_shared(self, cell: str) -> bool:
        return cell in (self.task.labels or ()) and cell not in (self.task.positions or ())

    def _label(self, label: str) -> tuple[str, str]:
        return (self.rule.gold(label) if self.task.answer == "verdict" else None) or (label, label)

    def _right_item(self, table: Table, question: Question) -> int | None:
        column = table.find(self.task.right_item) if self.task.right_item else None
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
            return " ".join(["", *re.findall(r"\w+", self.rule.extract(text) or ""), ""])

        wanted = [spaced for answer in answers if (spaced := words(answer)).strip()]
        holders = [n for n, item in enumerate(map(words, items)) if any(answer in item for answer in wanted)]
        return holders[0] if len(holders) == 1 else None

    def _golds(self, row: Row, cell: str) -> list[tuple[str, str]]:
        """Each right answer, with the response that earns the full reward for it."""
        if self.names is not None:
            if cell not in self.names:
                labels = first_few(self.rule.labels, ", ", 20)
                raise OddRow(f"{row.place}: {cell[:60]!r} is not among the labels ({labels}).")
            return [self._label(label)] if (label := self.names[cell]) else []
        listed = listed_answers(cell) if self.task.answer in ("span", "text") else None
        cells = [cell] if listed is None else listed
        golds = [gold for text in cells if (gold := self.rule.gold(text))]
        if cells and not golds:
            # A stray one is a flaw in the data (MATH has empty boxes). More mean the wrong rule or column.
            self.unreadable.append(
                f"{row.place}: the '{self.task.answer}' rule finds no answer in {cell[-60:]!r}."
            )
            leave_out(self.unreadable, self.rows)
        return golds


def _whole(question: Question) -> Question:
    if _HALF_A_CHARACTER.search(question.text + (question.solution or "") + (question.system or "")):
        raise OddRow(f"{question.place} holds half a character, such as a cut emoji.")
    return question
