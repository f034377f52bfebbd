"""Turns the rows of tables into questions, and keeps track of the rows that were left out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sio.answers.kinds import AnswerKind
from sio.data.invalid_rows import first_few, leave_out
from sio.data.prompt.placeholders import as_jinja, as_literal
from sio.data.questions import templates
from sio.data.questions.column_names import (
    context_columns,
    counterpart,
    names_a_column,
    template_columns,
    templated_messages,
)
from sio.data.questions.conversations import Conversation, holds_request, read_conversation
from sio.data.questions.gold import GoldReader
from sio.data.questions.inference import has_tools
from sio.data.questions.items import Items, read_items
from sio.data.questions.options import option_texts
from sio.data.questions.tools import as_tool, is_tool
from sio.data.questions.wording import RowFormat, Wording
from sio.data.shapes import read_turns
from sio.data.tables import INPUT_NAMES, Row, Table, cell_text
from sio.data.task import Task
from sio.prompts.message_template import MESSAGE_BREAK
from sio.prompts.question import Message, Question, key_of
from sio.support.errors import InvalidRow, UserError

_LONE_SURROGATE = re.compile("[\\ud800-\\udfff]")


@dataclass(frozen=True)
class TaskColumns:
    """A task's columns, as one table spells them."""

    row_format: RowFormat
    choices: list[str]
    reorder: list[str]
    shown: list[str]
    """Every column that reaches the prompt as an input, an option or an item."""
    conversations: list[str]
    """The inputs in which a cell of chat turns is sent as messages."""
    system: str | None
    history: str | None
    cluster: str | None


class _EmptyRow(InvalidRow):
    """A row has nothing to ask. Unlike other invalid rows, a file may have any number of them."""

    def __init__(self, place: str, reason: str) -> None:
        super().__init__(f"{place} has {reason}.")
        self.reason = reason


class QuestionReader:
    """Reads a task's questions. It skips any that it has read before, so the splits stay disjoint."""

    def __init__(self, task: Task, answer_kind: AnswerKind, tables: Sequence[Table]) -> None:
        self.task = task
        self.has_tools = has_tools(task, tables)
        self.gold = GoldReader(task, answer_kind, tables)
        self.seen: dict[str, str | None] = {}
        """The right answer of every question so far, by the question's key."""
        self.repeats = 0
        self.left_out: dict[str, list[str]] = defaultdict(list)
        """The places of the rows that were valid but not used, by the reason."""
        self.used: set[str | None] = {task.right_item}
        """The columns that have been read."""
        self._invalid_row_warnings: list[str] = []
        self._hidden_fields: set[str] = set()
        self._request_columns: set[str] = set()

    def questions(self, tables: Sequence[Table], fixed: bool = False) -> list[Question]:
        """Reads the new questions. `fixed` demonstrations are someone's prompt, so none may be invalid."""
        questions = []
        for table in tables:
            for question in self._read_table(table, fixed):
                answer = _answer_in_any_order(question)
                if question.key not in self.seen:
                    self.seen[question.key] = answer
                    questions.append(question)
                elif answer is not None and self.seen[question.key] not in (None, answer):
                    self.left_out["that repeat a question with another target"].append(question.place)
                else:
                    self.repeats += 1
        return questions

    def question(self, row: Row, columns: TaskColumns) -> Question:
        """Reads one row without its target, whether or not the same question was read before."""
        question = self._read_row(row, columns)
        if not any(map(cell_text, question.inputs or [question.text])):
            raise _EmptyRow(row.place, "no input")
        _check_characters(question)
        return question

    def warnings(self) -> list[str]:
        """Returns what the user should know of the rows read so far. It is an error if none was usable."""
        warnings = list(self._invalid_row_warnings)
        for reason, places in self.left_out.items():
            warnings.append(f"Rows {reason} were left out: {len(places)}, the first at {first_few(places)}.")
        if not self.seen:
            raise UserError(f"No row can be used. {' '.join(warnings)}")
        if self._hidden_fields:
            warnings.append(
                "These fields of the items would give away the answer or the original order, and are not "
                f"shown: {', '.join(sorted(self._hidden_fields))}. A template that names a field shows it."
            )
        for column in sorted(self._request_columns):
            warnings.append(f"Of the requests in {column}, only the messages are used.")
        return warnings + self.gold.warnings()

    def columns(self, table: Table, fixed: bool = False) -> TaskColumns:
        """Finds the task's columns in one table. `fixed` demonstrations need no cluster."""
        task = self.task
        choices = [table.column(name) for name in task.choices or ()]
        reorder = [table.column(name) for name in task.reorder or ()]
        row_format = self._row_format(table)
        shown = [column for column in table.columns if column in row_format.template_columns.values()]
        if task.template is None:
            shown = [*row_format.inputs.values(), *shown]
        elif not self.has_tools and (unused := [column for column in reorder if column not in shown]):
            raise UserError(f"The template does not use '{unused[0]}', so reordering it changes nothing.")
        shown = list(dict.fromkeys([*shown, *choices, *reorder]))

        system, history = context_columns(task, table)
        if task.system is not None and system and set(table.texts(system)) != {task.system}:
            system = None  # the task's system text replaces the rows'
        cluster = table.column(task.cluster) if task.cluster and not fixed else None
        self.used |= {*shown, system, history, cluster, *self.gold.columns(table)}
        conversations = self._conversation_columns(table, row_format)
        return TaskColumns(row_format, choices, reorder, shown, conversations, system, history, cluster)

    def _row_format(self, table: Table) -> RowFormat:
        task = self.task
        messages = templated_messages(task)
        other_messages = []
        if any(names_a_column(message, table) for message in messages):
            other_messages = [as_jinja(m) if names_a_column(m, table) else as_literal(m) for m in messages]
        return RowFormat(
            template=task.template,
            inputs={name: counterpart(table, name) or table.column(name) for name in task.input or ()},
            other_messages=tuple(other_messages),
            template_columns=template_columns(task, table),
            keeps_outer_space=bool(task.prompt and task.prompt.request.template),
        )

    def _conversation_columns(self, table: Table, row_format: RowFormat) -> list[str]:
        """Under a name such as `dialogue`, or in a template's loop, turns are what a question is about."""
        if row_format.template is None:
            columns = list(row_format.inputs.values())
        else:
            printed = templates.names_only_printed(row_format.template)
            columns = [column for name, column in row_format.template_columns.items() if name in printed]
        requests = [c for c in columns if any(holds_request(row.cells.get(c)) for row in table.rows[:1])]
        self._request_columns.update(requests)
        return [c for c in columns if self.has_tools or c in requests or c.casefold() in INPUT_NAMES]

    def _read_table(self, table: Table, fixed: bool) -> Iterator[Question]:
        columns = self.columns(table, fixed)
        errors = list(table.invalid_rows)
        for row, target in zip(table.rows, self.gold.targets(table), strict=True):
            try:
                question = self.gold.answered(self._read_row(row, columns), *target)
                _check_characters(question)
            except _EmptyRow as empty:
                self.left_out[f"with {empty.reason}"].append(row.place)
            except InvalidRow as error:
                errors.append(str(error))
            else:
                yield question
        if fixed and errors:
            raise UserError(errors[0])
        self._invalid_row_warnings += leave_out(errors, len(table.rows) + len(table.invalid_rows))

    def _read_row(self, row: Row, columns: TaskColumns) -> Question:
        task = self.task
        items = self._read_items(row, columns) if columns.reorder else None
        if task.prompt and columns.shown and not any(_text(row, column) for column in columns.shown):
            raise _EmptyRow(row.place, "no input")
        item_count = len(items.values) if items else 0
        positions = (task.positions or ())[:item_count]
        item_texts = items.texts if items else []
        tools = []
        if items and self.has_tools:  # they are sent beside the text, and not in it
            tools = list(map(as_tool, items.values))
            item_texts = [tool["function"]["name"] for tool in tools]
            items = None
        options = _read_options(row, columns.choices) if columns.choices else ()
        worded_row, context = _split_off_context(row, columns)
        wording = Wording(columns.row_format, worded_row, items, positions, options)
        text = wording(range(item_count))
        if not text:
            raise _EmptyRow(row.place, "no input")
        if task.prompt and text.count(MESSAGE_BREAK) > len(columns.row_format.other_messages):
            raise InvalidRow(f"{row.place} has a line that holds only the invisible character U+2063.")
        cluster = _text(row, columns.cluster)
        return Question(
            text,
            place=row.place,
            options=options,
            row=row.cells,
            items=tuple(item_texts),
            arrange=wording if item_count else None,
            values=tuple(items.values) if items else (),
            write=wording.with_list if wording.accepts_any_list else None,
            positions=positions,
            tools=tuple(tools),
            cluster=key_of(cluster) if cluster else None,
            system=context.system if context.system and task.system is None else None,
            history=context.history,
            inputs=tuple(map(row.cells.get, columns.shown)),
        )

    def _read_items(self, row: Row, columns: TaskColumns) -> Items:
        items = read_items(row, columns.reorder)
        count = len(items.values)
        positions = self.task.positions
        if not count:
            raise _EmptyRow(row.place, "an empty list")
        if positions and count > len(positions):
            raise UserError(f"{row.place} has {count} items, and --positions names {len(positions)}.")
        if not self.has_tools:
            self._hidden_fields |= items.hidden_fields - columns.row_format.requested_fields
        elif not all(map(is_tool, items.values)):
            raise InvalidRow(f"{row.place} has a tool with no name.")
        return items


def _text(row: Row, column: str | None) -> str:
    return cell_text(row.cells.get(column)) if column else ""


def _split_off_context(row: Row, columns: TaskColumns) -> tuple[Row, Conversation]:
    """Returns the row's system text and earlier turns. An input cell of turns is left with its last one."""
    system = _text(row, columns.system)
    history: tuple[Message, ...] = ()
    if columns.history and _text(row, columns.history):
        history = tuple(read_turns(row.place, row.cells[columns.history]))
    for column in columns.conversations:
        if conversation := read_conversation(row.place, row.cells.get(column)):
            worded_row = row._replace(cells=row.cells | {column: conversation.question})
            system = "\n\n".join(filter(None, (system, conversation.system)))
            return worded_row, conversation._replace(system=system, history=history + conversation.history)
    return row, Conversation(system, history, question="")


def _read_options(row: Row, columns: Sequence[str]) -> tuple[str, ...]:
    texts = tuple(dict.fromkeys(option_texts(read_items(row, columns))))
    if len(texts) < 2 or "" in texts:
        raise InvalidRow(
            f"{row.place}: {', '.join(columns)} must hold two or more options, none blank: a JSON list, "
            'an object such as {"text": [...], "label": [...]}, or a column for each.'
        )
    return texts


def _answer_in_any_order(question: Question) -> str | None:
    """A target that names a position is compared by the item that stands there."""
    if question.target in question.positions:
        return key_of(question.items[question.positions.index(question.target)])
    return question.target


def _check_characters(question: Question) -> None:
    shown = (question.text, question.solution, question.system, *question.history, *question.tools)
    if _LONE_SURROGATE.search("".join(map(cell_text, shown))):
        raise InvalidRow(f"{question.place} holds half a character, such as a cut emoji.")
