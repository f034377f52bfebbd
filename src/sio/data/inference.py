"""Fills in what a task leaves unsaid, from its data. Where the data allows two readings, it asks."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sio.answers.labels import as_integer, label_key
from sio.answers.maths import looks_like_math
from sio.answers.rules import JsonRule
from sio.data.tables import Table
from sio.data.task import Task
from sio.support.errors import UserError

MAX_LABELS = 200

_INPUTS = {
    "input",
    "text",
    "question",
    "sentence",
    "problem",
    "prompt",
    "query",
    "message",
    "review",
    "content",
}
_TARGETS = {
    "target",
    "label",
    "answer",
    "answerkey",
    "output",
    "category",
    "class",
    "intent",
    "completion",
    "response",
}
_BOOKKEEPING = re.compile(r"(.*[_ ])?(id|idx|index)|system_turn|unnamed: \d+", re.IGNORECASE)


def infer(task: Task, tables: Sequence[Table]) -> Task:
    table = tables[0]
    task = task.replace(**_columns(task, table))
    if task.choices:
        if task.labels or task.answer not in (None, "label"):
            raise UserError(
                "With `choices`, each row brings its own labels. Leave out `labels` and `answer`."
            )
        return _checked(task.replace(kind=task.kind or "choice", answer="label"))
    columns = [(t, counterpart(t, task.target)) for t in tables] if task.target else []
    values = [text for t, column in columns if column for text in t.texts(column) if text]
    labels = task.labels or table.label_names.get(task.target or "")
    answer = task.answer or ("label" if labels or task.kind == "choice" else _answer_rule(values))
    kind = task.kind or ("choice" if answer == "label" else "generation")
    if (
        answer == "label"
        and (name := label_key(task.target or "")) not in _TARGETS
        and name in map(label_key, values)
    ):
        raise UserError(
            f"{table.name} seems to have no header: '{task.target}' is a label. "
            "Add a first line that names the columns."
        )
    if answer == "label":
        labels = labels or _labels(values, task.target)
    return _checked(task.replace(kind=kind, answer=answer, labels=labels))


def _checked(task: Task) -> Task:
    if task.kind == "choice" and task.answer != "label":
        raise UserError(f"A choice task is answered with a label, not by the '{task.answer}' rule.")
    if task.kind == "choice" and task.thinking:
        raise UserError(
            "A choice task scores its labels at once, with no room to think. Use --kind generation."
        )
    if "options" in task.noise and not task.choices:
        raise UserError("--noise options reorders each row's own options. Name their column with `choices`.")
    return task


def counterpart(table: Table, name: str) -> str | None:
    """The column called `name`, or the one that plays its part in a file that calls it something else."""
    role = next((names for names in (_INPUTS, _TARGETS | {"solution"}) if name.casefold() in names), set())
    alike = [column for column in table.columns if column.casefold() in role]
    return table.find(name) or (alike[0] if len(alike) == 1 else None)


def _columns(task: Task, table: Table) -> dict[str, Any]:
    inputs = [table.column(name) for name in task.input or ()]
    target = table.column(task.target) if task.target else None
    choices = [table.column(name) for name in task.choices or ()]
    free = [
        c for c in table.columns if c not in (*inputs, *choices, target) and not _BOOKKEEPING.fullmatch(c)
    ]
    if not inputs and task.template is None:
        if not choices and not task.labels and task.answer is None:
            choices = [column for column in free if _lists_options(table, column)][:1]
            free = [column for column in free if column not in choices]
        inputs = _inputs(table, free)
    target = target or _target(task, table, [column for column in free if column not in inputs])
    if target in inputs:
        raise UserError(f"The column '{target}' cannot be both the input and the target.")
    return {"input": inputs or None, "choices": choices or None, "target": target}


def _lists_options(table: Table, column: str) -> bool:
    return column.casefold() in ("choices", "options") and table.texts(column)[0].startswith(("[", "{"))


def _inputs(table: Table, free: list[str]) -> list[str]:
    if instruction := table.find("instruction"):  # Alpaca's shape
        return [column for column in (instruction, table.find("input")) if column]
    named = [column for column in free if column.casefold() in _INPUTS]
    prose = [c for c in free if c.casefold() not in _TARGETS and _varies_like_prose(table.texts(c))]
    candidates = named or prose or free
    if len(candidates) != 1:
        raise _ambiguous(table, "--input")
    return candidates


def _target(task: Task, table: Table, free: list[str]) -> str | None:
    solution = table.find("solution") if task.answer in (None, "math") and not task.labels else None
    if solution and _answer_rule(list(filter(None, table.texts(solution)))) == "math":
        return solution  # it holds the answer, and makes the better demonstration
    named = [column for column in free if column.casefold() in _TARGETS]
    if not named and task.template is not None:
        free = [column for column in free if column not in task.template]
    candidates = named or free
    if len(candidates) > 1 and task.labels:
        counts = {column: len(set(filter(None, table.texts(column)))) for column in candidates}
        candidates = [column for column in candidates if counts[column] == len(task.labels)] or candidates
    if len(candidates) > 1:
        raise _ambiguous(table, "--target")
    if not candidates:
        return None
    (target,) = candidates
    spelled_out = table.find(f"{target}_text") or table.find(f"{target}_name")
    return spelled_out if spelled_out and not task.labels else target


def _varies_like_prose(texts: list[str]) -> bool:
    return len(set(texts)) > len(texts) / 2 and sum(" " in text for text in texts) > len(texts) / 2


def _answer_rule(values: list[str]) -> str:
    """Few, short, recurring values are labels. Otherwise the rule is the one that most values fit."""

    def most(fits: list[bool]) -> bool:
        return sum(fits) > 0.9 * len(fits)

    distinct = {label_key(value) for value in values}
    head = values[:200]
    if most([value.startswith(("{", "[")) and JsonRule().extract(value) is not None for value in head]):
        return "json"
    math = most([looks_like_math(value) for value in head])
    few = len(distinct) <= min(20 if math else MAX_LABELS, len(values) / 2)
    if values and few and all(len(value) <= 80 and "\n" not in value for value in values):
        return "label"
    return "math" if math else "text"


def _labels(values: list[str], column: str | None) -> list[str]:
    """One label for the spellings that differ only in case: the commonest."""
    spellings: dict[str, str] = {}
    for value, _ in sorted(Counter(values).items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(label_key(value), value)
    if not 2 <= len(spellings) <= MAX_LABELS:
        raise UserError(
            f"A choice task needs 2 to {MAX_LABELS} labels, and the target column ({column or 'none found'}) "
            f"has {len(spellings)} distinct values. Pass --labels or --target, or use --kind generation."
        )
    return sorted(spellings.values(), key=lambda label: (as_integer(label) or 0, label.casefold()))


def _ambiguous(table: Table, flag: str) -> UserError:
    return UserError(f"Say which column of {table.name} to use with {flag}: {', '.join(table.columns)}.")
