"""This module turns the shapes that the field keeps its data in into plain columns.

A JSON file may wrap its rows in several ways, a row may be a whole conversation, and BIG-bench gives each
answer a score in place of a target.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sio.data.tables import (
    HISTORY_TURNS,
    INPUT_NAMES,
    SYSTEM_TURN,
    Records,
    Row,
    Table,
    cell_text,
    parse_cell,
    without_null_fields,
)
from sio.prompts.question import Message
from sio.support.errors import InvalidRow, UserError

MAX_CELL = 4_000_000
"""The most characters in a cell, which is about a million tokens."""

_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("prompt", "input")
_COMPLETION_COLUMNS = ("completion", "output", "response")
_SCORES_COLUMN = "target_scores"
_WRAPPER_KEYS = ("data", "examples", "rows", "records")
_TOOL_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_ROLES = ("system", "user", "assistant")
_ROLE_SYNONYMS = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "developer": "system",
}


def rows_within(name: str, value: Any, several_lines: bool) -> list[Any] | None:
    """Returns the rows in a file that holds one JSON value, or None if its only line is itself a row."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        raise UserError(f"{name} must hold a list of rows, each an object with named fields.")
    is_row = value.keys() & _CONVERSATION_COLUMNS or _has_text_input(value)
    if not is_row:
        rows = _rows_under_one_key(name, value, several_lines) or _rows_from_columns(value)
        if rows is not None:
            return rows
    return [value] if several_lines else None


def _rows_under_one_key(name: str, value: dict[str, Any], several_lines: bool) -> list[Any] | None:
    keys = [key for key, inner in value.items() if _is_list_of(inner, dict) and not holds_turns(inner)]
    if ".jsonl" in name.lower() and not several_lines:  # more likely one row that has a list in it
        keys = [key for key in keys if key in _WRAPPER_KEYS]
    if len(keys) > 1:
        raise UserError(f"{name} has rows under several keys ({', '.join(keys)}). Save each by itself.")
    return list(value[keys[0]]) if keys else None


def _rows_from_columns(value: dict[str, Any]) -> list[Any] | None:
    """Reads the layouts of `DataFrame.to_json` and `to_dict`. Each comment names the `orient`."""
    fields = list(value.values())
    if _is_list_of(value.get("columns"), str) and _is_list_of(value.get("data"), list):  # "split"
        return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    if _is_list_of(fields, dict) and all(index.isdigit() for index in fields[0]):  # "columns"
        return [{column: cells.get(index) for column, cells in value.items()} for index in fields[0]]
    if _is_list_of(fields, dict) and len(fields) > 1:  # "index"
        return fields
    if _is_list_of(fields, list) and len(set(map(len, fields))) == 1 and value.keys() & INPUT_NAMES:  # "list"
        return [dict(zip(value, row, strict=True)) for row in zip(*fields, strict=True)]
    return None


def make_table(
    name: str,
    records: Records,
    as_written: Collection[str] = (),
    label_names: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    """Builds a table of plain columns. Empty rows are dropped, and unreadable ones are listed apart.

    The columns in `as_written` keep their shape, even if they hold a conversation.
    """
    rows = []
    errors = []
    for where, record in records.rows:
        place = f"{name}, {where}"
        try:
            cells = _flatten(place, record, as_written)
        except InvalidRow as error:
            errors.append(str(error))
            continue
        cells = _without_inherited_padding(cells)
        lengths = [len(cell_text(cell)) for cell in cells.values() if not isinstance(cell, bytes)]
        if max(lengths, default=0) > MAX_CELL:
            raise UserError(f"{place} has a cell over the limit of {MAX_CELL:,} characters.")
        if any(lengths):
            rows.append(Row(place, cells))
    if not rows:
        raise UserError(errors[0] if errors else f"{name} has no rows.")
    if _SCORES_COLUMN not in as_written:
        label_names = _replace_scores_by_targets(rows) or label_names
    return Table(name, rows, label_names or {}, errors, records.notes)


def reshaped_columns(records: Iterable[dict[str, Any]], as_written: Collection[str]) -> set[str]:
    """Returns the columns that `make_table` makes others from, as it makes `input` from `messages`."""
    columns = {_SCORES_COLUMN}
    for record in records:
        with suppress(InvalidRow):
            cells = _flatten("", record, as_written)
            columns.update(column for column, cell in record.items() if cells.get(column) is not cell)
    return columns


def holds_turns(cell: Any) -> bool:
    turns = parse_cell(cell)
    return _is_list_of(turns, dict) and bool(turns[0].keys() & {"role", "from"})


def read_turns(place: str, cell: Any) -> list[Message]:
    """Reads chat messages, ShareGPT's turns, or Alpaca's pairs of a question and a reply."""
    turns = parse_cell(cell)
    if not isinstance(turns, list):
        raise InvalidRow(f"{place} has earlier turns that are not a list.")
    messages = []
    for turn in turns:
        if isinstance(turn, list) and len(turn) == 2:
            question, reply = turn
            messages.append(Message(role="user", content=cell_text(question)))
            messages.append(Message(role="assistant", content=cell_text(reply)))
        else:
            messages.append(_read_turn(place, turn))
    return messages


def _read_turn(place: str, turn: Any) -> Message:
    role = cell_text(turn.get("role") or turn.get("from")).lower() if isinstance(turn, dict) else ""
    role = _ROLE_SYNONYMS.get(role, role)
    if role not in _ROLES:
        raise InvalidRow(f"{place} has a turn whose role is {role!r}, not system, user or assistant.")
    # `content` is the default too, so that a reply of 0 or false is not lost.
    content = turn.get("content") or turn.get("value") or turn.get("parts") or turn.get("content")
    return Message(role=role, content=cell_text(turn.get("tool_calls") or _join_parts(place, content)))


def _join_parts(place: str, content: Any) -> Any:
    """Joins content that comes as a list of text parts. Other content is returned as it is."""
    in_parts = _is_list_of(content, dict) and all(part.keys() & {"type", "text"} for part in content)
    if not in_parts:
        return content
    for part in content:
        if not isinstance(part.get("text"), str):
            raise InvalidRow(f"{place} has a part of type {part.get('type')!r}, and only text can be used.")
    return "\n".join(part["text"] for part in content)


def _flatten(place: str, record: Any, as_written: Collection[str]) -> dict[str, Any]:
    """Returns a record's cells, with a conversation spread over columns. Raises `InvalidRow` if it cannot."""
    if isinstance(record, InvalidRow):
        raise record
    if not isinstance(record, dict):
        raise InvalidRow(f"{place} is not an object with named fields.")
    if record.get(_SCORES_COLUMN):
        _best_scored_answer(place, record[_SCORES_COLUMN])  # only to check it
    if record.keys().isdisjoint(_CONVERSATION_COLUMNS + _PROMPT_COLUMNS):
        return record

    def column_with_turns(names: Sequence[str]) -> str | None:
        candidates = (name for name in names if name not in as_written)
        return next((name for name in candidates if holds_turns(record.get(name))), None)

    # Beside a text input, a `conversation` is only something that the row is about.
    source = column_with_turns(["messages"] if _has_text_input(record) else _CONVERSATION_COLUMNS)
    if source:
        turns = read_turns(place, record[source])
        other_cells = {column: cell for column, cell in record.items() if column != source}
        return other_cells | _conversation_cells(f"{place}: `{source}`", turns, "input", "output")

    source = column_with_turns(_PROMPT_COLUMNS)
    if source:
        reply_column = column_with_turns(_COMPLETION_COLUMNS) or "output"
        turns = read_turns(place, record[source])
        if holds_turns(record.get(reply_column)):
            turns += read_turns(place, record[reply_column])
        return record | _conversation_cells(f"{place}: `{source}`", turns, source, reply_column)
    return record


def _conversation_cells(
    place: str, turns: Sequence[Message], question_column: str, reply_column: str
) -> dict[str, Any]:
    """Splits a conversation into its system text, its earlier turns, its last question and the reply."""
    system_texts = [turn["content"] for turn in turns if turn["role"] == "system"]
    dialogue = [turn for turn in turns if turn["role"] != "system"]
    reply = dialogue.pop() if dialogue and dialogue[-1]["role"] == "assistant" else None
    if not dialogue or dialogue[-1]["role"] != "user":
        raise InvalidRow(f"{place} must end with a user turn, then at most one assistant turn.")
    *history, question = dialogue

    cells: dict[str, Any] = {}
    if system_texts:
        cells[SYSTEM_TURN] = "\n\n".join(system_texts)
    if history:
        cells[HISTORY_TURNS] = history
    cells[question_column] = question["content"]
    if reply is not None:
        cells[reply_column] = reply["content"]
    return cells


def _without_inherited_padding(cells: dict[str, Any]) -> dict[str, Any]:
    """Drops Arrow's padding from a row of tools that was saved again, as by `Dataset.to_json`.

    Outside Parquet a null may be meant. But no tool has a null in place of a parameter, so one gives it away.
    """
    if not any(map(_has_null_tool_parameter, cells.values())):
        return cells
    cleaned = dict(cells)
    for column, cell in cells.items():
        value = parse_cell(cell)
        if isinstance(value, dict | list) and without_null_fields(value) != value:
            cleaned[column] = without_null_fields(value)
    return cleaned


def _has_null_tool_parameter(cell: Any) -> bool:
    if isinstance(cell, str) and "properties" in cell:  # other text is not worth parsing
        cell = parse_cell(cell)
    if not _is_list_of(cell, dict):
        return False
    for tool in cell:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        for key in _TOOL_SCHEMA_KEYS:
            match function.get(key):
                case {"properties": dict(parameters)} if None in parameters.values():
                    return True
    return False


def _replace_scores_by_targets(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Gives each row that has BIG-bench's scores its best answer as `target`.

    If all rows score the same answers, those are returned as the names of the labels. Otherwise each row's
    answers become its `choices`.
    """
    scored_rows = []
    for row in rows:
        if row.cells.get(_SCORES_COLUMN):
            scored_rows.append((row, parse_cell(row.cells.pop(_SCORES_COLUMN))))
    answer_sets = {frozenset(scores) for _, scores in scored_rows}
    for row, scores in scored_rows:
        row.cells["target"] = _best_scored_answer(row.place, scores)
        if len(answer_sets) > 1:
            row.cells["choices"] = {answer: answer for answer in scores}
    return {"target": sorted(answer_sets.pop())} if len(answer_sets) == 1 else {}


def _best_scored_answer(place: str, cell: Any) -> str:
    scores = parse_cell(cell)
    if isinstance(scores, dict) and all(isinstance(score, int | float) for score in scores.values()):
        highest = max(scores.values(), default=None)
        best = [answer for answer, score in scores.items() if score == highest]
        if len(best) == 1:
            return str(best[0])
    raise InvalidRow(f"{place}: `target_scores` must give each answer a number, and one of them the highest.")


def _has_text_input(record: Mapping[str, Any]) -> bool:
    return any(isinstance(record.get(column), str) for column in INPUT_NAMES)


def _is_list_of(value: Any, kind: type) -> bool:
    """An empty list does not count."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
