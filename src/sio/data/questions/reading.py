"""From rows to questions: the text that the model sees."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sio.answers.kinds import AnswerKind
from sio.data.invalid_rows import first_few, leave_out
from sio.data.questions import templates
from sio.data.questions.columns import context_columns, counterpart
from sio.data.questions.gold import GoldReader
from sio.data.questions.inference import has_tools
from sio.data.questions.items import Items, is_tool, read_items
from sio.data.questions.options import option_texts
from sio.data.shapes import read_turns
from sio.data.tables import Row, Table, cell_text
from sio.data.task import Task
from sio.prompts.question import Question, key_of, listing
from sio.support.errors import InvalidRow, UserError

_HALF_A_CHARACTER = re.compile("[\\ud800-\\udfff]")


@dataclass(frozen=True)
class Columns:
    """A task's columns, as one table spells them."""

    inputs: dict[str, str]
    """By the task's name for each."""
    choices: list[str]
    reorder: list[str]
    shown: list[str]
    """Those three, or a template's."""
    system: str | None
    history: str | None
    cluster: str | None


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
    exact: bool = False
    """Whether the template's text keeps the space at its ends."""

    def __call__(self, order: Sequence[int]) -> str:
        if self.template is not None:
            moved = self.items.cells(order, self.template) if self.items else {}
            stem = templates.render(self.template, self.row.cells | moved, self.row.place)
            stem = stem if self.exact and stem.strip() else stem.strip()
        else:
            texts = {name: cell_text(self.row.cells.get(column)) for name, column in self.inputs.items()}
            stem = "\n".join(f"{k}: {text}" if len(texts) > 1 else text for k, text in texts.items() if text)
            if self.items and (stem or not texts):
                listed = self.items.listing(order, self.positions)
                stem = "\n\n".join(filter(None, (stem, listed) if self.positions else (listed, stem)))
        return stem and stem + listing(self.options)

    def write(self, values: Sequence[Any]) -> str:
        assert self.items is not None
        return replace(self, items=self.items.holding(values))(range(len(values)))

    @property
    def accepts_any_list(self) -> bool:
        if self.items is None or self.positions or self.options:
            return False
        return self.template is None or isinstance(self.items.cell, list) or self.items.in_step


class QuestionReader:
    """Turns rows into questions. A text that was read before is not read again, so splits stay disjoint."""

    def __init__(self, task: Task, rule: AnswerKind, tables: Sequence[Table]) -> None:
        self.task, self.has_tools = task, has_tools(task, tables)
        self.gold = GoldReader(task, rule, tables)
        self.seen: dict[str, str | None] = {}
        self.repeats = 0
        self.left_out: dict[str, list[str]] = defaultdict(list)
        """The places of rows that say nothing new, by the reason. There may be any number of them."""
        self.odd: list[str] = []
        self.hidden: set[str] = set()
        self.used: set[str | None] = {task.right_item}

    def questions(self, tables: Sequence[Table], fixed: bool = False) -> list[Question]:
        """`fixed` demonstrations are someone's prompt, so none may be left out as odd."""
        questions = []
        for question in (question for table in tables for question in self._read(table, fixed)):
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
            else:
                self.repeats += 1
        return questions

    def warnings(self) -> list[str]:
        warnings = list(self.odd)
        for reason, places in self.left_out.items():
            warnings.append(f"Rows {reason} were left out: {len(places)}, the first at {first_few(places)}.")
        if not self.seen:
            raise UserError(f"No row can be used. {' '.join(warnings)}")
        if self.hidden:
            names = ", ".join(sorted(self.hidden))
            warnings.append(f"These fields of the items give the answer away, and are not shown: {names}.")
        return warnings + self.gold.warnings()

    def question(self, row: Row, columns: Columns) -> Question:
        """One row's, without its target, whatever was read before. Nothing is kept of it."""
        question = self._question(row, columns)
        self.left_out.clear()
        if not (question and question.text and any(map(cell_text, question.inputs or [question.text]))):
            raise InvalidRow(f"{row.place} has {'an empty list or ' * bool(columns.reorder)}no input.")
        return _whole(question)

    def _read(self, table: Table, fixed: bool) -> Iterator[Question]:
        columns, odd = self.columns(table, fixed), list(table.odd)
        for row, (cell, named) in zip(table.rows, self.gold.targets(table), strict=True):
            try:
                if question := self._question(row, columns):
                    yield _whole(self.gold.answered(question, cell, named))
            except InvalidRow as problem:
                odd.append(str(problem))
        if fixed and odd:
            raise UserError(odd[0])
        self.odd += leave_out(odd, len(table.rows) + len(table.odd))

    def columns(self, table: Table, fixed: bool = False) -> Columns:
        task = self.task
        choices, reorder = (list(map(table.column, names or ())) for names in (task.choices, task.reorder))
        inputs = {name: counterpart(table, name) or table.column(name) for name in task.input or ()}
        shown = list(inputs.values())
        if task.template is not None:
            shown = [column for column in table.columns if column in templates.names_in(task.template)]
            if not self.has_tools and (idle := [column for column in reorder if column not in shown]):
                raise UserError(f"The template does not use '{idle[0]}', so reordering it changes nothing.")
        shown = list(dict.fromkeys([*shown, *choices, *reorder]))
        system, history = context_columns(task, table)
        if task.system is not None and system and set(table.texts(system)) != {task.system}:
            system = None
        cluster = table.column(task.cluster) if task.cluster and not fixed else None
        self.used |= {*shown, system, history, cluster, task.target and counterpart(table, task.target)}
        return Columns(inputs, choices, reorder, shown, system, history, cluster)

    def _question(self, row: Row, columns: Columns) -> Question | None:
        def text(column: str | None) -> str:
            return cell_text(row.cells.get(column)) if column else ""

        task = self.task
        fields: dict[str, Any] = {}
        items = read_items(row, columns.reorder) if columns.reorder else None
        if items and not items.values:
            self.left_out["with an empty list"].append(row.place)
            return None
        if task.prompt and columns.shown and not any(map(text, columns.shown)):
            self.left_out["with no input"].append(row.place)
            return None
        count = len(items.values) if items else 0
        if task.positions and count > len(task.positions):
            raise UserError(f"{row.place} has {count} items, and --positions names {len(task.positions)}.")
        if items and self.has_tools:
            if not all(map(is_tool, items.values)):
                raise InvalidRow(f"{row.place} has a tool with no name.")
            tools, items = items.tools, None
            fields = {"tools": tuple(tools), "items": tuple(tool["function"]["name"] for tool in tools)}
        elif items:
            self.hidden.update(key for key in items.hidden if key not in (task.template or ""))
            fields = {"items": tuple(items.texts), "positions": (task.positions or ())[:count]}
        if columns.history and text(columns.history):
            fields["history"] = tuple(read_turns(row.place, row.cells[columns.history]))
        options = _options(row, columns.choices) if columns.choices else ()
        positions, exact = fields.get("positions", ()), bool(task.prompt and task.prompt.request.template)
        wording = Wording(row, task.template, columns.inputs, items, positions, options, exact)
        return Question(
            wording(range(count)),
            place=row.place,
            options=options,
            row=row.cells,
            arrange=wording if count else None,
            values=tuple(items.values) if items else (),
            write=wording.write if wording.accepts_any_list else None,
            cluster=key_of(text(columns.cluster)) if text(columns.cluster) else None,
            system=text(columns.system) or None if task.system is None else None,
            inputs=tuple(map(row.cells.get, columns.shown)),
            **fields,
        )


def _options(row: Row, columns: Sequence[str]) -> tuple[str, ...]:
    texts = tuple(dict.fromkeys(option_texts(read_items(row, columns))))
    if len(texts) < 2 or "" in texts:
        raise InvalidRow(
            f"{row.place}: {', '.join(columns)} must hold two or more options, none blank: a JSON list, "
            'an object such as {"text": [...], "label": [...]}, or a column for each.'
        )
    return texts


def _whole(question: Question) -> Question:
    shown = (question.text, question.solution, question.system, *question.history, *question.tools)
    if _HALF_A_CHARACTER.search("".join(map(cell_text, shown))):
        raise InvalidRow(f"{question.place} holds half a character, such as a cut emoji.")
    return question
