"""Which column plays which part. Where the data allows two readings, it asks."""

import re
from collections.abc import Sequence
from itertools import combinations
from string import ascii_lowercase
from typing import Any

from sio.answers.labels import as_integer, loose_key
from sio.data.prompt import PromptFile
from sio.data.questions.items import Items, are_tools, lists_in
from sio.data.questions.options import picked
from sio.data.questions.targets import answer_rule, demonstrated_rule
from sio.data.questions.templates import names_in
from sio.data.shapes import holds_turns
from sio.data.tables import HISTORY_TURNS, INPUTS, SYSTEM_TURN, TARGETS, Table, cell_text, unpacked
from sio.data.task import IN_PROMPT, Task
from sio.support.errors import UserError

_OTHER_TARGETS = {"answers", "targets", "winner", "verdict", "preference", "call", "tool_call", "tool_calls"}
_OTHER_TARGETS |= {"ideal"}
_BOOKKEEPING = re.compile(r"(.*[_ ])?(id|idx|index)|system_turn|history_turns|unnamed: \d+", re.IGNORECASE)
_CONTEXT = re.compile(
    r"(context|passage|paragraph|article|story|document|background|evidence|fact|ctx)s?", re.I
)
_OPTION = re.compile(r"(?:option|choice|op|ending|answer|sol)[_ ]?([a-z]|\d\d?)|([a-z])", re.IGNORECASE)
_RIGHT_ITEM = re.compile(r"gold|(gold|right|correct|answer)[_ ](index|idx|item|position|passage)", re.I)


def counterpart(table: Table, name: str) -> str | None:
    """The column called `name`, or the one that plays its part in a file that calls it something else."""
    targets = TARGETS | {"solution", "answers"}
    role = next((names for names in (INPUTS, targets) if name.casefold() in names), set())
    alike = [column for column in table.columns if column.casefold() in role]
    alike = [column for column in alike if column.casefold() != "answers"] or alike
    return table.find(name) or (alike[0] if len(alike) == 1 else None)


def is_named_as_target(column: str) -> bool:
    return column.casefold() in TARGETS | _OTHER_TARGETS


def context_columns(task: Task, table: Table) -> tuple[str | None, str | None]:
    """Those with a row's own system text and earlier turns."""
    if task.prompt:  # it is the whole conversation
        return None, None
    asked = set(map(str.casefold, task.columns)) | set(map(str.casefold, names_in(task.template or "")))
    system, history = (
        next((found for name in names if name not in asked and (found := table.find(name))), None)
        for names in ((SYSTEM_TURN, "system_prompt", "system"), (HISTORY_TURNS, "history"))
    )
    if system and system.casefold() == "system" and not table.find("instruction"):
        sentences = [len(text.split()) > 2 or text.endswith(".") for text in table.texts(system) if text]
        system = system if 2 * sum(sentences) > len(sentences) else None  # else it names a system
    if history and not any(_lists_turns(row.cells.get(history)) for row in table.rows):
        history = None
    return system, history


def _lists_turns(cell: Any) -> bool:
    turns = unpacked(cell)
    return holds_turns(cell) or (isinstance(turns, list) and bool(turns) and isinstance(turns[0], list))


def infer_columns(task: Task, tables: Sequence[Table]) -> dict[str, Any]:
    table = tables[0]
    inputs, choices, reorder = (
        [table.column(name) for name in names or ()] for names in (task.input, task.choices, task.reorder)
    )
    if len(set(reorder)) < len(reorder):
        raise UserError("--reorder names a column twice.")
    target = table.column(task.target) if task.target else None
    shown = [*inputs, *choices, *reorder, *(names_in(task.template) if task.template else ())]
    right_item = _right_item(task, tables, [*shown, target]) if reorder else None
    lists = lists_in(table, reorder) if reorder else []
    taken = (*inputs, *choices, *reorder, target, right_item, *context_columns(task, table))
    free = [c for c in table.columns if c not in taken and not _BOOKKEEPING.fullmatch(c)]
    free = [c for c in free if is_named_as_target(c) or not _repeats(table.texts(c), lists)]
    if task.template is None:
        if not choices and not task.labels and not task.positions and task.answer is None:
            choices = _choices(table, free, target, only_if_needed=bool(inputs))
            free = [column for column in free if column not in choices]
        inputs = inputs or _with_context(table, _inputs(table, free, bool(reorder)), free)
    if task.prompt and task.demos in (None, IN_PROMPT) and not (target or choices or task.positions):
        target = _like_the_demonstrations(task, task.prompt, tables, [*shown, *inputs, right_item])
    else:
        target = target or _target(task, table, [column for column in free if column not in inputs], lists)
    _refuse_double_parts(inputs, choices, reorder, [target], [right_item])
    found = {"input": inputs, "choices": choices, "reorder": reorder, "target": target}
    return {key: value or None for key, value in found.items()} | {"right_item": right_item}


def _refuse_double_parts(*columns: Sequence[str | None]) -> None:
    parts = ("the input", "the options", "reordered", "the target", "the right item")
    for (first, ours), (second, theirs) in combinations(zip(parts, columns, strict=True), 2):
        if both := [column for column in ours if column and column in theirs]:
            raise UserError(f"The column '{both[0]}' cannot be both {first} and {second}.")


def _right_item(task: Task, tables: Sequence[Table], taken: Sequence[str | None]) -> str | None:
    if task.right_item:
        having = next((table for table in tables if table.find(task.right_item)), tables[0])
        if (column := having.column(task.right_item)) in names_in(task.template or ""):
            raise UserError(f"The template shows '{column}', which gives the answer away.")
        return column

    def holds_indices(table: Table, name: str) -> bool:
        pairs = zip(lists_in(table, task.reorder or ()), table.texts(table.column(name)), strict=True)
        return all(as_integer(cell) in range(len(own.values)) for own, cell in pairs if own and own.values)

    named = (c for table in tables for c in table.columns if _RIGHT_ITEM.fullmatch(c) and c not in taken)
    return next((c for c in named if all(holds_indices(t, c) for t in tables if t.find(c))), None)


def _repeats(texts: Sequence[str], lists: Sequence[Items | None]) -> bool:
    """Whether a column only spells the items out again, and so would hold them still."""

    def words(value: Any) -> str:
        return max(
            map(cell_text, value.values() if isinstance(value, dict) else [value]), key=len, default=""
        )

    def repeats(text: str, items: list[str]) -> bool:
        return all(item in text for item in items) and 2 * sum(map(len, items)) > len(text)

    rows = [(text, own) for text, own in zip(texts[:100], lists, strict=False) if own and own.values]
    return 2 * sum(repeats(text, list(map(words, own.values))) for text, own in rows) > len(rows)


def _choices(table: Table, free: list[str], target: str | None, only_if_needed: bool) -> list[str]:
    """A column that lists options, or a run of columns such as A to D that the targets pick from."""
    listing = [c for c in free if c.casefold() in ("choices", "options")]
    listing = [c for c in listing if any(text.startswith(("[", "{")) for text in table.texts(c)[:3])][:1]
    if listing and not only_if_needed:
        return listing
    marks = {c: (match[1] or match[2]).lower() for c in free if (match := _OPTION.fullmatch(c))}
    run = "".join(marks.values())
    in_a_run = len(marks) > 1 and (ascii_lowercase.startswith(run) or run in "012345678910")
    columns = listing or (list(marks) if in_a_run else [])
    for column in [target] if target else filter(is_named_as_target, free):
        cells = table.texts(column)
        picks = picked(table, lists_in(table, columns), cells) if columns else []
        spelled_out = only_if_needed and max(map(len, cells)) > 2
        if 2 * sum(pick is not None for pick in picks) > sum(map(bool, cells)) and not spelled_out:
            return columns
    return []


def _with_context(table: Table, inputs: list[str], free: list[str]) -> list[str]:
    """A question comes after the passage that it is about."""
    if not inputs or inputs[0].casefold() not in ("question", "query", "instruction", "prompt"):
        return inputs
    contexts = [c for c in free if _CONTEXT.fullmatch(c) and c not in inputs]
    contexts = [
        c for c in contexts if any(len(text.split()) > 2 or len(text) > 20 for text in table.texts(c))
    ]
    prose = [c for c in contexts if not table.texts(c)[0].startswith("[")]
    return [*(prose or contexts), *inputs]


def _inputs(table: Table, free: list[str], has_items: bool) -> list[str]:
    if (instruction := table.find("instruction")) in free:  # Alpaca's shape
        return [column for column in (instruction, table.find("input")) if column in free and column]
    named = [column for column in free if column.casefold() in INPUTS]
    prose = [c for c in free if not is_named_as_target(c) and varies_like_prose(table.texts(c))]
    candidates = named or prose or ([] if has_items else free)
    if len(candidates) > 1 or not (candidates or has_items):
        raise _ambiguous(table, "--input")
    return candidates


def _target(task: Task, table: Table, free: list[str], lists: Sequence[Items | None]) -> str | None:
    solution = table.find("solution") if task.answer in (None, "math") and not task.labels else None
    if solution and not task.positions and answer_rule(list(filter(None, table.texts(solution)))) == "math":
        return solution  # it holds the answer, and makes the better demonstration
    answers = table.find("answers")
    if answers in free and (task.answer == "span" or (task.reorder and not task.positions)):
        return answers
    named = [column for column in free if column.casefold() in TARGETS]
    if not named and task.template is not None:
        free = [column for column in free if column not in task.template]
    named = named or [column for column in free if is_named_as_target(column)]
    candidates = named or free
    if task.positions and len(named) != 1:
        picks = {c: picked(table, lists, table.texts(c), task.positions) for c in candidates}
        candidates = [c for c in candidates if 2 * picks[c].count(None) < len(lists)] or named
    elif task.reorder and not named and not task.shots and (len(free) > 1 or are_tools(lists)):
        return None
    if len(candidates) > 1 and task.labels:
        counts = {column: len(set(filter(None, table.texts(column)))) for column in candidates}
        candidates = [column for column in candidates if counts[column] == len(task.labels)] or candidates
    if len(candidates) > 1:
        raise _ambiguous(table, "--target")
    if not candidates:
        return None
    (target,) = candidates
    spelled_out = table.find(f"{target}_text") or table.find(f"{target}_name")
    return spelled_out if spelled_out and not (task.labels or task.positions) else target


def _like_the_demonstrations(
    task: Task, prompt: PromptFile, tables: Sequence[Table], shown: Sequence[str | None]
) -> str | None:
    """Rows from production have many columns, and seldom a target. One must look the part."""
    known = set(map(loose_key, [*prompt.answers, *(task.labels or ())]))
    labelled = task.labels or demonstrated_rule(prompt.answers, prompt.wording) == "label"

    def fits(texts: list[str], named: bool) -> bool:
        cells = list(filter(None, texts))
        matches = sum(loose_key(cell) in known for cell in cells)
        numbered = task.labels and any(as_integer(cell) is not None for cell in cells)
        return bool(named and (matches or numbered or not labelled)) or 2 * matches > len(cells)

    for table in tables:
        free = [c for c in table.columns if c not in shown and not _BOOKKEEPING.fullmatch(c)]
        fitting = [c for c in free if fits(table.texts(c), is_named_as_target(c))]
        if candidates := list(filter(is_named_as_target, fitting)) or fitting:
            return _target(task, table, candidates, []) or candidates[0]
    return None


def varies_like_prose(texts: list[str]) -> bool:
    return len(set(texts)) > len(texts) / 2 and sum(" " in text for text in texts) > len(texts) / 2


def _ambiguous(table: Table, flag: str) -> UserError:
    return UserError(f"Say which column of {table.name} to use with {flag}: {', '.join(table.columns)}.")
