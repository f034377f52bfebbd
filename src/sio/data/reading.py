"""From rows to questions: the text that the model sees, and the gold answer."""

import re
from collections.abc import Callable, Iterator, Sequence

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sio.answers.labels import as_integer, name_values
from sio.answers.rules import Rule
from sio.data.inference import counterpart
from sio.data.options import chosen_options, read_options
from sio.data.tables import SYSTEM_TURN, Row, Table, cell_text
from sio.data.task import Task
from sio.prompts.question import Question, listing
from sio.support.errors import UserError

_HALF_A_CHARACTER = re.compile("[\\ud800-\\udfff]")
_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=cell_text)


class QuestionReader:
    """Turns rows into questions. A text that was read before is not read again, so splits stay disjoint."""

    def __init__(self, task: Task, rule: Rule, tables: Sequence[Table]) -> None:
        self.task, self.rule = task, rule
        self.seen: dict[str, str | None] = {}
        self.conflicts: list[str] = []
        self.blank: list[str] = []
        self.unreadable: list[str] = []
        self.tolerated = sum(len(table.rows) for table in tables) // 1000
        values = {value for table in tables for value in self._targets(table) if value}
        self.names = name_values(values, task.labels) if task.answer == "label" and task.labels else None

    def questions(self, tables: Sequence[Table]) -> list[Question]:
        questions = []
        for question in (question for table in tables for question in self._read(table)):
            if _HALF_A_CHARACTER.search(question.text + (question.solution or "")):
                raise UserError(f"{question.place} holds half a character, such as a cut emoji.")
            if not question.text:
                self.blank.append(question.place)
            elif question.key not in self.seen:
                self.seen[question.key] = question.target
                questions.append(question)
            elif (
                None not in (question.target, earlier := self.seen[question.key])
                and question.target != earlier
            ):
                self.conflicts.append(question.place)
        return questions

    def warnings(self) -> list[str]:
        warnings = [f"{problem} It is used without a target." for problem in self.unreadable[:3]]
        if self.blank:
            warnings.append(
                f"Rows with no input were left out: {len(self.blank)}, the first at {self.blank[0]}."
            )
        if self.conflicts:
            warnings.append(
                f"Rows that repeat a question with another target were left out: {len(self.conflicts)}, "
                f"the first at {self.conflicts[0]}."
            )
        labels = self.task.labels or ()
        if self.names and (unused := [label for label in labels if label not in self.names.values()]):
            warnings.append(f"No row has these labels: {', '.join(unused)}.")
        if labels and all(as_integer(label) is not None for label in labels):
            warnings.append(
                "The labels are bare integers. Name them with --labels, so the model can read them."
            )
        return warnings

    def _read(self, table: Table) -> Iterator[Question]:
        render, cells = self._renderer(table), self._targets(table)
        if not self.task.choices:
            for row, cell in zip(table.rows, cells, strict=True):
                yield Question(render(row), *self._gold(row, cell), row.place, row=row.cells)
            return
        options = read_options(table, self.task.choices)
        for row, own, gold in zip(table.rows, options, chosen_options(table, options, cells), strict=True):
            texts, stem = tuple(dict.fromkeys(own.texts)), render(row)
            yield Question(
                stem and stem + listing(texts), gold or None, gold or None, row.place, texts, row.cells
            )

    def _targets(self, table: Table) -> list[str]:
        column = counterpart(table, self.task.target) if self.task.target else None
        return table.texts(column) if column else [""] * len(table.rows)

    def _gold(self, row: Row, cell: str) -> tuple[str | None, str | None]:
        if not cell:
            return None, None
        if self.names is None:
            if (gold := self.rule.gold(cell)) is not None:
                return gold
            # A stray one is a flaw in the data (MATH has empty boxes). More mean the wrong rule or column.
            self.unreadable.append(
                f"{row.place}: the '{self.task.answer}' rule finds no answer in {cell[-60:]!r}."
            )
            if len(self.unreadable) > self.tolerated:
                raise UserError(self.unreadable[0])
            return None, None
        if cell not in self.names:
            raise UserError(
                f"{row.place}: {cell[:60]!r} is not among the labels ({', '.join(self.rule.labels)})."
            )
        return self.names[cell], self.names[cell]

    def _renderer(self, table: Table) -> Callable[[Row], str]:
        if self.task.template is not None:
            return _template_renderer(self.task.template)
        columns = {name: counterpart(table, name) or table.column(name) for name in self.task.input or ()}

        def render(row: Row) -> str:
            texts = {
                name: text for name, column in columns.items() if (text := cell_text(row.cells.get(column)))
            }
            return "\n".join(f"{name}: {text}" if len(columns) > 1 else text for name, text in texts.items())

        return render


def _template_renderer(source: str) -> Callable[[Row], str]:
    try:
        template = _JINJA.from_string(source)
    except TemplateError as error:
        raise UserError(f"The task's template is not valid Jinja: {error}.") from None

    def render(row: Row) -> str:
        try:
            return template.render({"row": row.cells} | row.cells).strip()
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise UserError(
                f"The task's template failed on {row.place}: {error}. Its columns: {', '.join(row.cells)}."
            ) from None

    return render


def shared_system_text(table: Table) -> str | None:
    texts = set(table.texts(column)) if (column := table.find(SYSTEM_TURN)) else {""}
    if len(texts) > 1:
        raise UserError(
            f"The rows of {table.name} have different system texts, and a task has one. Set `system` in a "
            "task file, and put what varies in its template."
        )
    return texts.pop() or None
