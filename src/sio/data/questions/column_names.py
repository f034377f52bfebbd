"""What a column's name says about its role, and which columns a task's prompt reads."""

import re
from typing import Any

from sio.data.prompt.placeholders import as_jinja, placeholders_in
from sio.data.questions.templates import names_in
from sio.data.shapes import holds_turns
from sio.data.tables import HISTORY_TURNS, INPUT_NAMES, SYSTEM_TURN, TARGET_NAMES, Table, parse_cell
from sio.data.task import Task
from sio.prompts.message_template import text_of
from sio.support.errors import UserError

_OTHER_TARGETS = {"answers", "targets", "ideal", "winner", "verdict", "preference"}
_OTHER_TARGETS |= {"call", "tool_call", "tool_calls"}
_ANSWER_WORD = r"(answer|output|response|label|completion|call)s?"
_GROUND_TRUTH = re.compile(
    rf"(ground[_ ]?truths?|gt|expected)([_ ]?{_ANSWER_WORD})?"
    rf"|(gold|golden|reference|ref|correct|true|ideal)[_ ]?{_ANSWER_WORD}",  # `gold` alone is an index
    re.IGNORECASE,
)
_MODEL_OUTPUT = re.compile(
    rf"(model|system|llm|generated|predicted|pred|actual|old|baseline)[_ ]?{_ANSWER_WORD}|predictions?",
    re.IGNORECASE,
)
_ALIASES = re.compile(
    r"((answer|target)[_ ]?)?aliases|(accepted|acceptable|alternative|alternate|possible)[_ ]?answers",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(r"(.*[_ ])?(id|idx|index)|system_turn|history_turns|unnamed: \d+", re.IGNORECASE)
_BATCH_FILE_COLUMNS = {"custom_id", "method", "url", "body"}


def is_named_as_target(column: str) -> bool:
    return column.casefold() in TARGET_NAMES | _OTHER_TARGETS or is_named_as_ground_truth(column)


def is_named_as_ground_truth(column: str) -> bool:
    """Whether the name, like `gt_answer`, sets the right answer apart from some model's."""
    return _GROUND_TRUTH.fullmatch(column) is not None


def is_named_as_model_output(column: str) -> bool:
    """Whether the name, like `predicted_answer`, says that a model wrote the column."""
    return _MODEL_OUTPUT.fullmatch(column) is not None


def is_bookkeeping(table: Table, column: str) -> bool:
    """Whether the column, like an id, can be neither an input nor a target."""
    if column in ("method", "url") and _BATCH_FILE_COLUMNS.issubset(table.columns):
        return True
    return _BOOKKEEPING.fullmatch(column) is not None


def counterpart(table: Table, name: str) -> str | None:
    """Finds the column called `name`, or the one with the same role in a file that names it otherwise."""
    if column := table.find(name):
        return column
    for synonyms in (INPUT_NAMES, TARGET_NAMES | {"solution", "answers"}):
        if name.casefold() in synonyms:
            candidates = [column for column in table.columns if column.casefold() in synonyms]
            candidates = [column for column in candidates if column.casefold() != "answers"] or candidates
            return candidates[0] if len(candidates) == 1 else None
    return None


def alias_columns(task: Task, table: Table) -> list[str]:
    """Returns the columns that list other accepted answers beside the target."""
    if task.target is None:
        return []
    named = set(map(str.casefold, task.columns))
    shown = template_columns(task, table).values()
    aliases = [column for column in table.columns if _ALIASES.fullmatch(column)]
    return [column for column in aliases if column.casefold() not in named and column not in shown]


def context_columns(task: Task, table: Table) -> tuple[str | None, str | None]:
    """Returns the column with each row's system text, and the one with its earlier turns."""
    if task.prompt:  # a prompt file is the whole conversation
        return None, None
    taken = {name.casefold() for name in (*task.columns, *names_in(task.template or ""))}

    def first_free(*names: str) -> str | None:
        return next(filter(None, (table.find(name) for name in names if name not in taken)), None)

    system = first_free(SYSTEM_TURN, "system_prompt", "system")
    if system and system.casefold() == "system" and not table.find("instruction"):
        is_sentence = [len(text.split()) > 2 or text.endswith(".") for text in table.texts(system) if text]
        if 2 * sum(is_sentence) <= len(is_sentence):  # it holds the name of some system
            system = None
    history = first_free(HISTORY_TURNS, "history")
    if history and not any(_is_history(row.cells.get(history)) for row in table.rows):
        history = None
    return system, history


def _is_history(cell: Any) -> bool:
    turns = parse_cell(cell)
    is_list_of_pairs = isinstance(turns, list) and bool(turns) and isinstance(turns[0], list)
    return is_list_of_pairs or holds_turns(cell)


def templated_messages(task: Task) -> list[str]:
    """Returns the text of each message of the prompt file that has placeholders, apart from the question."""
    if task.prompt is None:
        return []
    script = task.prompt.script
    return [text_of(script.messages[index]) for index in script.templated]


def names_in_message(text: str) -> frozenset[str]:
    try:
        return names_in(as_jinja(text))
    except UserError:  # it is not valid Jinja, which matters only if a row has to fill it in
        return frozenset(placeholders_in(text))


def names_a_column(message: str, table: Table) -> bool:
    """Whether rows fill this message in. If it names no column, its braces are text."""
    return any(map(table.find, names_in_message(message)))


def template_columns(task: Task, table: Table) -> dict[str, str]:
    """Maps each name that the task's template or prompt file reads to the column with it, in any case."""
    names = names_in(task.template or "").union(*map(names_in_message, templated_messages(task)))
    return {name: column for name in sorted(names) if (column := table.find(name))}
