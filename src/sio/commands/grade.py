"""`sio grade`: a task's answer rule, applied to responses that came from anywhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sio.answers.rules import make_rule
from sio.data.formats import read_table
from sio.data.tables import Row, Table, cell_text
from sio.support.errors import UserError
from sio.support.files import write_jsonl
from sio.support.functions import is_function, name_of


@dataclass(frozen=True)
class Grading:
    share_correct: float
    unparsable: int
    checker_failures: int
    rows: Sequence[dict[str, Any]] = field(repr=False)
    """The file's rows, each with `extracted` and `correct`."""


def grade(
    file: str | Path,
    *,
    response: str,
    target: str,
    answer: str | Callable[[str], str | None] = "math",
    out: str | Path | None = None,
) -> Grading:
    """Grades the column `response` against `target`. A dotted name reaches into nested objects."""
    if answer not in ("math", "text", "json") and not is_function(answer):
        raise UserError(f"--answer is math, text, json or file.py:function, not '{answer}'.")
    answer = name_of(answer) if is_function(answer) else str(answer)
    if out is not None and Path(out).resolve() == Path(file).resolve():
        raise UserError("--out is the file being graded. Choose another.")
    table, rule = read_table(Path(file)), make_rule(answer)
    grades = []
    for row, said, cell in zip(table.rows, _column(table, response), _column(table, target), strict=True):
        if (gold := rule.gold(cell) if cell else None) is None:
            raise UserError(f"{row.place}: the '{answer}' rule finds no answer in the target {cell[-60:]!r}.")
        grades.append(rule.grade(said, gold[0]))
    rows = [
        row.cells | {"extracted": g.answer, "correct": g.correct}
        for row, g in zip(table.rows, grades, strict=True)
    ]
    if out is not None:
        write_jsonl(Path(out), rows)
    return Grading(
        sum(graded.correct for graded in grades) / len(grades),
        sum(graded.answer is None for graded in grades),
        sum(graded.checker_failed for graded in grades),
        rows,
    )


def _column(table: Table, name: str) -> list[str]:
    if table.find(name) or "." not in name:
        return table.texts(table.column(name))
    first, *inner = name.split(".")
    column = table.column(first)

    def nested(row: Row) -> str:
        value = row.cells.get(column)
        for key in inner:
            if not isinstance(value, dict) or key not in value:
                raise UserError(f"{row.place} has no '{name}'.")
            value = value[key]
        return cell_text(value)

    return [nested(row) for row in table.rows]
