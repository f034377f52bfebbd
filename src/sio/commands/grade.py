"""`sio grade`: a task's answer rule, applied to responses that came from anywhere."""

import ast
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sio.answers.kinds import AnswerKind, JsonKind, ToolKind, make_answer_kind
from sio.data.formats import ReadOptions, read_table
from sio.data.tables import Row, Table, cell_text
from sio.data.task import Task
from sio.support.errors import UserError
from sio.support.files import read_jsonl, user_path, write_jsonl
from sio.support.functions import is_function, name_of

_RULES = ("math", "text", "span", "json", "tool")
_TEXT_ONLY = (".csv", ".tsv", ".xlsx")


@dataclass(frozen=True)
class Grading:
    share_correct: float
    unparsable: int
    checker_failures: int
    rows: Sequence[dict[str, Any]] = field(repr=False)
    """A row for each response: the file's cells, with `extracted` and `correct`."""
    overlap: float | None = None
    """The mean token F1, under the span rule."""


def grade(
    file: str | Path,
    *,
    response: str,
    target: str,
    answer: str | Callable[[str], str | None] = "math",
    out: str | Path | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Grading:
    """Grades the column `response` against `target`. A dotted name reaches into nested objects."""
    if answer not in _RULES and not is_function(answer):
        raise UserError(f"--answer is {', '.join(_RULES)} or file.py:function, not '{answer}'.")
    answer = name_of(answer) if is_function(answer) else str(answer)
    file, out = user_path(file), None if out is None else user_path(out).resolve()
    Task.of(encoding=encoding)  # refuses one that is unknown
    table, rule = read_table(file, ReadOptions(encoding or "utf-8", sheet)), make_answer_kind(answer)
    response_keys, target_keys = _keys(table, response), _keys(table, target)
    if out is not None:
        _check_out(out, file, {response_keys[0], target_keys[0]})
    grades, rows = [], []
    for row in table.rows:
        said, wanted = _cell(row, response_keys), _cell(row, target_keys)
        if file.suffix.lower() in _TEXT_ONLY:
            said, wanted = _written_list(said), _written_list(wanted)
        gold, *accepted = _golds(row, wanted, rule, answer)
        several = _holds_responses(said, gold, rule)
        for index, one in enumerate((said or [None]) if several else [said]):
            graded = rule.grade(cell_text(one), gold, accepted=accepted)
            cells = _with(row.cells, response_keys, one) | {"response_index": index} if several else row.cells
            overlap = {} if graded.overlap is None else {"overlap": graded.overlap}
            rows.append(cells | {"extracted": graded.answer, "correct": graded.correct} | overlap)
            grades.append(graded)
    if out is not None:
        write_jsonl(out, rows)
    return Grading(
        sum(graded.correct for graded in grades) / len(grades),
        sum(graded.answer is None for graded in grades),
        sum(graded.checker_failed for graded in grades),
        rows,
        sum(graded.overlap or 0 for graded in grades) / len(grades) if answer == "span" else None,
    )


def _check_out(out: Path, file: Path, columns: set[str]) -> None:
    """Only an earlier grading of these columns may be replaced."""
    if not out.exists():
        return
    if out.samefile(file):
        raise UserError("--out is the file being graded. Choose another.")
    with suppress(UserError):
        rows = [row for _, row in read_jsonl(out)] if out.is_file() else []
        graded = rows and all(isinstance(row, dict) and {"extracted", "correct"} <= set(row) for row in rows)
        if graded and columns <= set().union(*rows):
            return
    raise UserError(f"{out} exists, and is not sio's grading of these columns. Choose another --out.")


def _golds(row: Row, cell: Any, rule: AnswerKind, name: str) -> list[str]:
    """The target, then any other accepted answers."""
    listed = isinstance(cell, list) and name in ("text", "span", "math")
    if listed and name == "math" and len(cell) > 1:
        if any(isinstance(item, str) for item in cell):
            raise UserError(f"{row.place}: a list of accepted answers needs --answer text or span.")
        listed = False  # [1, 2] is an interval
    texts = map(cell_text, cell if listed else [cell])
    if golds := [gold[0] for text in texts if text and (gold := rule.gold(text))]:
        return golds
    raise UserError(
        f"{row.place}: the '{name}' rule finds no answer in the target {cell_text(cell)[-60:]!r}."
    )


def _holds_responses(cell: Any, gold: str, rule: AnswerKind) -> bool:
    """A list is several responses, unless it is itself an answer: a list of calls, or the JSON asked for."""
    if not isinstance(cell, list):
        return False
    if isinstance(rule, JsonKind) and gold.startswith("["):
        return rule.extract(cell_text(cell)) != gold and any(
            isinstance(item, str) and (rule.extract(item) or "").startswith("[") for item in cell
        )
    return not (isinstance(rule, ToolKind) and all(isinstance(item, dict) for item in cell))


def _written_list(text: Any) -> Any:
    """A spreadsheet holds a list of texts as JSON, or as pandas writes it."""
    if isinstance(text, str) and text.startswith(("['", '["')):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := parse(text), list):
                    return items
    return text


def _keys(table: Table, name: str) -> list[str]:
    first, *inner = [name] if table.find(name) else name.split(".")
    return [table.column(first), *inner]


def _cell(row: Row, keys: list[str]) -> Any:
    value = row.cells.get(keys[0])
    for key in keys[1:]:
        if not isinstance(value, dict) or key not in value:
            raise UserError(f"{row.place} has no '{'.'.join(keys)}'.")
        value = value[key]
    return value


def _with(cells: dict[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    first, *inner = keys
    return cells | {first: _with(cells[first], inner, value) if inner else value}
