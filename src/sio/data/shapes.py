"""The shapes that the field keeps rows in, as plain columns."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sio.data.tables import HISTORY_TURNS, INPUTS, SYSTEM_TURN, Records, Row, Table, cell_text, unpacked
from sio.prompts.question import Message
from sio.support.errors import InvalidRow, UserError

MAX_CELL = 4_000_000
"""In characters: about a million tokens."""

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS, _COMPLETIONS = ("prompt", "input"), ("completion", "output", "response")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "developer": "system",
}


def rows_within(name: str, value: Any, several_lines: bool) -> list[Any] | None:
    """The rows in a file's one JSON value. None if it is itself a row, on a line."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        raise UserError(f"{name} must hold a list of rows, each an object with named fields.")
    cells = list(value.values())
    if not value.keys() & _CONVERSATIONS and not any(isinstance(value.get(key), str) for key in INPUTS):
        keys = [key for key, inner in value.items() if _lists(inner, dict) and not holds_turns(inner)]
        if ".jsonl" in name.lower() and not several_lines:  # likelier one row, with a list of its own
            keys = [key for key in keys if key in ("data", "examples", "rows", "records")]
        if len(keys) > 1:
            raise UserError(f"{name} has rows under several keys ({', '.join(keys)}). Save each by itself.")
        if keys:
            return list(value[keys[0]])
        if _lists(value.get("columns"), str) and _lists(value.get("data"), list):  # pandas, split
            return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
        if _lists(cells, dict) and all(index.isdigit() for index in cells[0]):  # pandas, by default
            return [{key: inner.get(index) for key, inner in value.items()} for index in cells[0]]
        if _lists(cells, dict) and len(cells) > 1:
            return cells
        if _lists(cells, list) and len(set(map(len, cells))) == 1 and value.keys() & INPUTS:
            return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
    return [value] if several_lines else None


def make_table(
    name: str,
    records: Records,
    as_written: Collection[str] = (),
    label_names: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    rows, odd = [], []
    for where, record in records.rows:
        place = f"{name}, {where}"
        try:
            cells = _flattened(place, record, as_written)
            sizes = [len(cell_text(cell)) for cell in cells.values() if not isinstance(cell, bytes)]
        except InvalidRow as problem:
            odd.append(str(problem))
            continue
        if max(sizes, default=0) > MAX_CELL:
            raise UserError(f"{place} has a cell over the limit of {MAX_CELL:,} characters.")
        if any(sizes):
            rows.append(Row(place, cells))
    if not rows:
        raise UserError(odd[0] if odd else f"{name} has no rows.")
    if "target_scores" not in as_written:
        label_names = _unpack_scores(rows) or label_names
    return Table(name, rows, label_names or {}, odd, records.notes)


def read_turns(place: str, cell: Any) -> list[Message]:
    """Chat messages, ShareGPT's turns, or Alpaca's pairs of a question and a reply."""
    turns = []
    if not isinstance(listed := unpacked(cell), list):
        raise InvalidRow(f"{place} has earlier turns that are not a list.")
    for turn in listed:
        if isinstance(turn, list) and len(turn) == 2:
            turns += [
                Message(role=r, content=cell_text(c))
                for r, c in zip(("user", "assistant"), turn, strict=True)
            ]
            continue
        role = cell_text(turn.get("role") or turn.get("from")).lower() if isinstance(turn, dict) else ""
        if (role := _ROLES.get(role, role)) not in ("system", "user", "assistant"):
            raise InvalidRow(f"{place} has a turn whose role is {role!r}, not system, user or assistant.")
        content = turn.get("content") or turn.get("value") or turn.get("parts") or turn.get("content")
        turns.append(
            Message(role=role, content=cell_text(turn.get("tool_calls") or _text_of(place, content)))
        )
    return turns


def holds_turns(cell: Any) -> bool:
    turns = unpacked(cell)
    return _lists(turns, dict) and bool(turns[0].keys() & {"role", "from"})


def _flattened(place: str, record: Any, as_written: Collection[str]) -> dict[str, Any]:
    """A conversation becomes its last question, the reply to it, and what came before."""
    if isinstance(record, InvalidRow):
        raise record
    if not isinstance(record, dict):
        raise InvalidRow(f"{place} is not an object with named fields.")
    if scores := record.get("target_scores"):
        _best(place, scores)
    if record.keys().isdisjoint(_CONVERSATIONS + _PROMPTS):
        return record

    def first(names: Sequence[str]) -> str | None:
        return next(
            (name for name in names if name not in as_written and holds_turns(record.get(name))), None
        )

    has_input = any(isinstance(record.get(name), str) for name in INPUTS)
    if source := first(("messages",) if has_input else _CONVERSATIONS):
        asked, replied, turns = "input", "output", read_turns(place, record[source])
        record = {column: value for column, value in record.items() if column != source}
    elif source := first(_PROMPTS):
        asked, replied, turns = source, first(_COMPLETIONS) or "output", read_turns(place, record[source])
        turns += read_turns(place, record[replied]) if holds_turns(record.get(replied)) else []
    else:
        return record
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    turns = [turn for turn in turns if turn["role"] != "system"]
    reply = {replied: turns.pop()["content"]} if turns and turns[-1]["role"] == "assistant" else {}
    if not turns or turns[-1]["role"] != "user":
        raise InvalidRow(f"{place}: `{source}` must end with a user turn, then at most one assistant turn.")
    cells = {SYSTEM_TURN: "\n\n".join(system)} if system else {}
    history = {HISTORY_TURNS: turns[:-1]} if turns[:-1] else {}
    return record | cells | history | {asked: turns[-1]["content"]} | reply


def _text_of(place: str, content: Any) -> Any:
    """Content may come in parts."""
    if not (_lists(content, dict) and all(part.keys() & {"type", "text"} for part in content)):
        return content
    if other := [part.get("type") for part in content if not isinstance(part.get("text"), str)]:
        raise InvalidRow(f"{place} has a part of type {other[0]!r}, and only text can be used.")
    return "\n".join(part["text"] for part in content)


def _unpack_scores(rows: Sequence[Row]) -> dict[str, list[str]]:
    """BIG-bench scores each answer. They are labels if every row has the same, and else the row's options."""
    scored = [
        (row, unpacked(row.cells.pop("target_scores"))) for row in rows if row.cells.get("target_scores")
    ]
    sets = {frozenset(scores) for _, scores in scored}
    for row, scores in scored:
        row.cells["target"] = _best(row.place, scores)
        if len(sets) > 1:
            row.cells["choices"] = {option: option for option in scores}
    return {"target": sorted(sets.pop())} if len(sets) == 1 else {}


def _best(place: str, cell: Any) -> str:
    scores = unpacked(cell)
    if isinstance(scores, dict) and all(isinstance(score, int | float) for score in scores.values()):
        best = [answer for answer, score in scores.items() if score == max(scores.values())]
        if len(best) == 1:
            return str(best[0])
    raise InvalidRow(f"{place}: `target_scores` must give each answer a number, and one of them the highest.")


def _lists(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(inner, kind) for inner in value)
