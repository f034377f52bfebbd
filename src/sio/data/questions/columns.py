"""Infers which columns are the input, the options and the right item.

Where the data allows two readings, the error names the flag that settles it.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from string import ascii_lowercase
from typing import Any

from sio.answers.labels import as_integer
from sio.data.questions.column_names import (
    context_columns,
    is_bookkeeping,
    is_named_as_model_output,
    is_named_as_target,
    template_columns,
)
from sio.data.questions.items import Items, lists_in
from sio.data.questions.options import picked_items
from sio.data.questions.target_column import ambiguous, infer_target, target_like_demonstrations
from sio.data.tables import INPUT_NAMES, Table, cell_text
from sio.data.task import IN_PROMPT, Task
from sio.support.errors import UserError

_CONTEXT = re.compile(
    r"(context|passage|paragraph|article|story|document|background|evidence|fact|ctx)s?", re.IGNORECASE
)
_OPTION = re.compile(r"(?:option|choice|op|ending|answer|sol)[_ ]?([a-z]|\d\d?)|([a-z])", re.IGNORECASE)
_RIGHT_ITEM = re.compile(
    r"gold|(gold|right|correct|answer)[_ ](index|idx|item|position|passage)", re.IGNORECASE
)
_NUMBER_SEQUENCE = "".join(map(str, range(11)))
_SAMPLE_ROWS = 100


def infer_columns(task: Task, tables: Sequence[Table]) -> dict[str, Any]:
    """Returns the task's column fields, inferred where it leaves them out and spelled as in the data."""
    table = tables[0]
    inputs = [table.column(name) for name in task.input or ()]
    choices = [table.column(name) for name in task.choices or ()]
    reorder = [table.column(name) for name in task.reorder or ()]
    if len(set(reorder)) < len(reorder):
        raise UserError("--reorder names a column twice.")
    target = table.column(task.target) if task.target else None
    in_templates = [column for source in tables for column in template_columns(task, source).values()]
    shown = [*inputs, *choices, *reorder, *in_templates]
    right_item = _infer_right_item(task, tables, [*shown, target]) if reorder else None
    lists = lists_in(table, reorder) if reorder else []
    taken = [*inputs, *choices, *reorder, target, right_item, *context_columns(task, table)]
    free = _free_columns(table, taken, lists)

    if task.template is None:
        free = [column for column in free if column not in in_templates]
        if not (choices or task.labels or task.positions or task.answer):
            choices = _infer_choices(table, free, target, has_inputs=bool(inputs))
            free = [column for column in free if column not in choices]
        inputs = inputs or _with_context(table, _infer_inputs(table, free, has_items=bool(reorder)), free)
    if target is None:
        if task.prompt and task.demos in (None, IN_PROMPT) and not (choices or task.positions):
            target = target_like_demonstrations(task, task.prompt, tables, [*shown, *inputs, right_item])
        else:
            target = infer_target(task, table, [column for column in free if column not in inputs], lists)

    _check_roles(task, inputs, choices, reorder, target, right_item)
    return {
        "input": inputs or None,
        "choices": choices or None,
        "reorder": reorder or None,
        "target": target,
        "right_item": right_item,
    }


def varies_like_prose(texts: list[str]) -> bool:
    """Whether most of the texts are distinct, and most have several words."""
    return len(set(texts)) > len(texts) / 2 and sum(" " in text for text in texts) > len(texts) / 2


def _free_columns(table: Table, taken: Sequence[str | None], lists: Sequence[Items | None]) -> list[str]:
    """Returns the columns that may still become the input, the options or the target."""
    free = []
    for column in table.columns:
        if column in taken or is_bookkeeping(table, column):
            continue
        if is_named_as_target(column) or not _repeats_items(table.texts(column), lists):
            free.append(column)
    return free


def _check_roles(
    task: Task,
    inputs: list[str],
    choices: list[str],
    reorder: list[str],
    target: str | None,
    right_item: str | None,
) -> None:
    """A column has one role, except that one of several reordered columns may always be the right one."""
    if target in reorder and len(reorder) > 1:
        if not task.positions:
            raise UserError(
                f"The target '{target}' is one of the reordered columns, so the answer is its position. "
                "Name the positions with --positions A,B,..."
            )
        target = None
    roles: dict[str, Sequence[str | None]] = {
        "the input": inputs,
        "the options": choices,
        "reordered": reorder,
        "the target": [target],
        "the right item": [right_item],
    }
    for first, second in combinations(roles, 2):
        for column in roles[first]:
            if column and column in roles[second]:
                raise UserError(f"The column '{column}' cannot be both {first} and {second}.")


def _infer_right_item(task: Task, tables: Sequence[Table], taken: Sequence[str | None]) -> str | None:
    if task.right_item:
        table = next((table for table in tables if table.find(task.right_item)), tables[0])
        column = table.column(task.right_item)
        if column in template_columns(task, table).values():
            raise UserError(f"The template shows '{column}', which gives the answer away.")
        return column
    for column in (column for table in tables for column in table.columns):
        if _RIGHT_ITEM.fullmatch(column) and column not in taken:
            tables_with_it = [table for table in tables if table.find(column)]
            if all(_holds_item_indices(task, table, column) for table in tables_with_it):
                return column
    return None


def _holds_item_indices(task: Task, table: Table, name: str) -> bool:
    rows = zip(lists_in(table, task.reorder or ()), table.texts(table.column(name)), strict=True)
    return all(as_integer(cell) in range(len(items.values)) for items, cell in rows if items and items.values)


def _repeats_items(texts: Sequence[str], lists: Sequence[Items | None]) -> bool:
    """Whether a column mostly spells the items out again. Showing it would keep their order fixed."""
    repeats = []
    for text, items in zip(texts[:_SAMPLE_ROWS], lists, strict=False):
        if items and items.values:
            item_texts = list(map(_longest_field, items.values))
            fills_half = 2 * sum(map(len, item_texts)) > len(text)
            repeats.append(fills_half and all(item in text for item in item_texts))
    return 2 * sum(repeats) > len(repeats)


def _longest_field(item: Any) -> str:
    fields = item.values() if isinstance(item, dict) else [item]
    return max(map(cell_text, fields), key=len, default="")


def _infer_choices(table: Table, free: list[str], target: str | None, has_inputs: bool) -> list[str]:
    """Finds a column that lists options, or a run of columns such as A to D that the targets pick from.

    If the user has named the inputs, options are added only where the targets mean nothing without them.
    """
    list_column = _options_list_column(table, free)
    if list_column and not has_inputs:
        return [list_column]
    columns = [list_column] if list_column else _lettered_columns(free)
    if not columns:
        return []
    for column in [target] if target else filter(is_named_as_target, free):
        cells = table.texts(column)
        picks = picked_items(table, lists_in(table, columns), cells)
        mostly_pick_an_option = 2 * sum(pick is not None for pick in picks) > sum(map(bool, cells))
        are_spelled_out = max(map(len, cells)) > 2  # more than a letter or a number
        if mostly_pick_an_option and not (has_inputs and are_spelled_out):
            return columns
    return []


def _options_list_column(table: Table, free: list[str]) -> str | None:
    for column in free:
        is_named_so = column.casefold() in ("choices", "options")
        if is_named_so and any(text.startswith(("[", "{")) for text in table.texts(column)[:3]):
            return column
    return None


def _lettered_columns(free: list[str]) -> list[str]:
    """Returns columns such as `A`, `B`, `C` or `option1`, `option2`, if they form a run."""
    suffixes = {}
    for column in free:
        if match := _OPTION.fullmatch(column):
            suffixes[column] = (match[1] or match[2]).lower()
    run = "".join(suffixes.values())
    is_a_run = len(suffixes) > 1 and (ascii_lowercase.startswith(run) or run in _NUMBER_SEQUENCE)
    return list(suffixes) if is_a_run else []


def _infer_inputs(table: Table, free: list[str], has_items: bool) -> list[str]:
    instruction = table.find("instruction")
    if instruction in free:  # Alpaca's shape
        return [column for column in (instruction, table.find("input")) if column and column in free]
    candidates = [column for column in free if column.casefold() in INPUT_NAMES]
    if not candidates:
        prose = [c for c in free if not is_named_as_target(c) and varies_like_prose(table.texts(c))]
        candidates = [column for column in prose if not is_named_as_model_output(column)] or prose
    if not candidates and not has_items:
        candidates = free
    if len(candidates) > 1 or not (candidates or has_items):
        raise ambiguous(table, "--input")
    return candidates


def _with_context(table: Table, inputs: list[str], free: list[str]) -> list[str]:
    """Puts the passage that a question is about before the question."""
    if not inputs or inputs[0].casefold() not in ("question", "query", "instruction", "prompt"):
        return inputs
    contexts = []
    for column in free:
        if _CONTEXT.fullmatch(column) and column not in inputs and any(map(_is_passage, table.texts(column))):
            contexts.append(column)
    not_lists = [column for column in contexts if not table.texts(column)[0].startswith("[")]
    return [*(not_lists or contexts), *inputs]


def _is_passage(text: str) -> bool:
    """Whether a text is longer than a title or an id would be."""
    return len(text.split()) > 2 or len(text) > 20
