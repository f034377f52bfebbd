"""Finds the column that holds the right answers, and reads its cells."""

from collections.abc import Sequence

from sio.answers.labels import as_integer, loose_key
from sio.data.prompt import PromptFile
from sio.data.questions.column_names import (
    counterpart,
    is_bookkeeping,
    is_named_as_ground_truth,
    is_named_as_model_output,
    is_named_as_target,
    template_columns,
)
from sio.data.questions.items import Items
from sio.data.questions.options import picked_items, resolve_comparison
from sio.data.questions.targets import infer_answer_kind, infer_kind_from_demonstrations, listed_answers
from sio.data.questions.tools import are_tools
from sio.data.tables import TARGET_NAMES, Table
from sio.data.task import Task
from sio.support.errors import UserError
from sio.support.functions import is_function

# A file of results keeps some model's answers under these names, beside the right ones.
_MAY_BE_MODEL_OUTPUT = {"response", "output", "completion", "answer"}
_MAY_BE_GROUND_TRUTH = {"reference", "references"}


def answers_with_a_position(task: Task) -> bool:
    """Whether an answer picks one position, as a verdict does and a ranking does not."""
    return bool(task.positions) and (task.answer in (None, "label", "verdict") or is_function(task.answer))


def target_cells(task: Task, table: Table) -> list[str]:
    """Returns each row's target as text, which is empty where the row has none."""
    column = counterpart(table, task.target) if task.target else None
    if task.positions and task.reorder and task.target in task.reorder:  # that column's item is the right one
        index = task.reorder.index(task.target)
        if index >= len(task.positions):
            raise UserError(f"--reorder names {len(task.reorder)} columns, and --positions fewer.")
        cells = table.texts(table.column(task.reorder[index]))
        return [task.positions[index] if cell else "" for cell in cells]
    if column is None or column in (task.reorder or ()) or column == task.right_item:
        return [""] * len(table.rows)
    cells = table.texts(column)
    labels = task.labels or ()
    if answers_with_a_position(task):
        return [resolve_comparison(cell, task.positions or (), labels) for cell in cells]
    if task.answer in ("label", "verdict") or (task.answer is None and (labels or task.kind == "choice")):
        return [cell if cell in labels else _without_brackets(cell) for cell in cells]
    return cells


def _without_brackets(cell: str) -> str:
    """Reads `["good"]` as the label that it holds."""
    answers = listed_answers(cell) if cell.startswith("[") else None
    return answers[0] if answers and len(answers) == 1 else cell


def infer_target(task: Task, table: Table, free: list[str], lists: Sequence[Items | None]) -> str | None:
    """Picks the target among the `free` columns. `lists` has each row's items, if the task reorders any."""
    if solution := _math_solution_column(task, table):
        return solution
    answers = table.find("answers")
    if answers in free and (task.answer in ("span", "meaning") or (task.reorder and not task.positions)):
        return answers

    candidates, are_named = _target_candidates(task, table, free)
    if answers_with_a_position(task) and not (are_named and len(candidates) == 1):
        naming = [column for column in candidates if _names_positions(task, table, column, lists)]
        candidates = naming or (candidates if are_named else [])
    elif task.reorder and not are_named and not task.shots and (len(candidates) > 1 or are_tools(lists)):
        return None  # an audit of a list needs no target
    if len(candidates) > 1 and task.labels:
        fitting = [c for c in candidates if len(set(filter(None, table.texts(c)))) == len(task.labels)]
        candidates = fitting or candidates
    if len(candidates) > 1:
        raise ambiguous(table, "--target")
    if not candidates:
        return None
    (target,) = candidates
    spelled_out = table.find(f"{target}_text") or table.find(f"{target}_name")
    return spelled_out if spelled_out and not (task.labels or task.positions) else target


def _math_solution_column(task: Task, table: Table) -> str | None:
    """A worked solution holds the answer too, and makes the better demonstration."""
    if task.answer not in (None, "math") or task.labels or task.positions:
        return None
    column = table.find("solution")
    if column and infer_answer_kind(list(filter(None, table.texts(column)))) == "math":
        return column
    return None


def _target_candidates(task: Task, table: Table, free: list[str]) -> tuple[list[str], bool]:
    """Returns the columns that could be the target, and whether their names say so."""
    free = [column for column in free if not is_named_as_model_output(column)]
    not_shown = free
    if task.template is not None:
        shown = template_columns(task, table).values()
        not_shown = [column for column in free if column not in task.template and column not in shown]
    named = [column for column in free if column.casefold() in TARGET_NAMES]
    surely_targets = [column for column in named if column.casefold() not in _MAY_BE_MODEL_OUTPUT]
    if ground_truth := list(filter(is_named_as_ground_truth, not_shown)):
        return ground_truth + surely_targets, True
    if named and not surely_targets:
        named += [column for column in not_shown if column.casefold() in _MAY_BE_GROUND_TRUTH]
    named = named or list(filter(is_named_as_target, not_shown))
    return named or not_shown, bool(named)


def _names_positions(task: Task, table: Table, column: str, lists: Sequence[Items | None]) -> bool:
    positions = task.positions or ()
    cells = [resolve_comparison(cell, positions) for cell in table.texts(column)]
    return 2 * picked_items(table, lists, cells, positions).count(None) < len(lists)


def target_like_demonstrations(
    task: Task, prompt: PromptFile, tables: Sequence[Table], shown: Sequence[str | None]
) -> str | None:
    """Finds a column whose values resemble the answers in the prompt file.

    Rows from production have many columns and seldom a target, so no column is the target by elimination.
    """
    answer_keys = set(map(loose_key, [*prompt.answers, *(task.labels or ())]))
    has_labels = task.labels or infer_kind_from_demonstrations(prompt.answers, prompt.instructions) == "label"

    def could_be_target(table: Table, column: str) -> bool:
        cells = list(filter(None, table.texts(column)))
        matches = sum(loose_key(cell) in answer_keys for cell in cells)
        if 2 * matches > len(cells):
            return True
        numbers_the_labels = task.labels and any(as_integer(cell) is not None for cell in cells)
        is_named = is_named_as_target(column) or column.casefold() in _MAY_BE_GROUND_TRUTH
        return is_named and bool(matches or numbers_the_labels or not has_labels)

    for table in tables:
        free = [c for c in table.columns if c not in shown and not is_bookkeeping(table, c)]
        fitting = [c for c in free if not is_named_as_model_output(c) and could_be_target(table, c)]
        if any(map(is_named_as_target, fitting)):
            fitting = [c for c in fitting if is_named_as_target(c) or c.casefold() in _MAY_BE_GROUND_TRUTH]
        else:
            fitting = [column for column in fitting if column.casefold() not in _MAY_BE_GROUND_TRUTH]
        if fitting:
            return infer_target(task, table, fitting, []) or fitting[0]
    return None


def ambiguous(table: Table, flag: str) -> UserError:
    return UserError(f"Say which column of {table.name} to use with {flag}: {', '.join(table.columns)}.")
