"""Fills in what a task leaves unsaid, from its data. Where the data allows two readings, it asks."""

from collections.abc import Sequence
from string import ascii_lowercase

from sio.answers.labels import label_key, loose_key
from sio.data.prompt.placeholders import as_jinja, names_in_braces
from sio.data.questions.columns import context_columns, counterpart, infer_columns
from sio.data.questions.items import are_tools, lists_in
from sio.data.questions.options import shared_labels
from sio.data.questions.targets import answer_rule, demonstrated_rule, labels_in, listed_answers, most
from sio.data.questions.templates import names_in
from sio.data.tables import Table
from sio.data.task import IN_PROMPT, Task
from sio.support.errors import UserError
from sio.support.functions import is_function

_LISTS_ANSWERS = {"answer", "answers", "target", "targets", "aliases", "ideal", "references"}


def infer(task: Task, tables: Sequence[Table]) -> Task:
    """Inferring again changes nothing, since runs store the result."""
    _check_items(task)
    _check_prompt(task, tables)
    task = task.replace(**infer_columns(task, tables))
    if task.system is None:
        columns = [(table, context_columns(task, table)[0]) for table in tables]
        texts = {text for table, column in columns if column for text in table.texts(column)}
        task = task.replace(system=texts.pop() or None) if len(texts) == 1 else task
    if task.choices:
        if task.labels or task.positions or task.answer not in (None, "label"):
            raise UserError(
                "With `choices`, each row has its own labels. Leave out `labels`, `positions` and `answer`."
            )
        return _checked(task.replace(kind=task.kind or "choice", answer="label"))
    return _checked(_with_positions(task, tables) if task.positions else _with_rule(task, tables))


def target_cells(task: Task, table: Table) -> list[str]:
    column = counterpart(table, task.target) if task.target else None
    taken = column in (task.reorder or ()) or column == task.right_item
    return table.texts(column) if column and not taken else [""] * len(table.rows)


def has_tools(task: Task, tables: Sequence[Table]) -> bool:
    lists = [own for table in tables for own in lists_in(table, task.reorder)] if task.reorder else []
    return not task.positions and are_tools(lists)


def _with_positions(task: Task, tables: Sequence[Table]) -> Task:
    positions = task.positions or ()
    answer = task.answer or ("verdict" if task.kind == "generation" else "label")
    if answer not in ("label", "verdict") and not is_function(answer):
        raise UserError(f"With --positions, --answer is label, verdict or your own function, not {answer}.")
    lists = [own for table in tables for own in lists_in(table, task.reorder or ())]
    cells = [cell for table in tables for cell in target_cells(task, table)]
    spelled = {label_key(position): position for position in positions}
    labels = [spelled.get(label_key(x), x) for x in task.labels or shared_labels(lists, cells, positions)]
    if not set(positions) <= set(labels):
        labels = [*positions, *(label for label in labels if label not in positions)]
    kind = task.kind or ("choice" if answer == "label" else "generation")
    return task.replace(kind=kind, answer=answer, labels=labels)


def _with_rule(task: Task, tables: Sequence[Table]) -> Task:
    table = tables[0]
    values = [cell for table in tables for cell in target_cells(task, table) if cell]
    labels = task.labels or table.label_names.get(task.target or "")
    shown = task.prompt.answers if task.prompt else []
    answer = task.answer or ("label" if labels or task.kind == "choice" else _rule(task, tables, values))
    kind = task.kind or ("choice" if answer == "label" else "generation")
    if answer in ("label", "verdict") and not labels:
        labels = (
            _with_shown(task, shown, values)
            if shown and answer == "label"
            else labels_in(values, task.target)
        )
        places = {*ascii_lowercase[: len(labels) + 1], "tie", *map(label_key, task.reorder or ())}
        if task.reorder and set(map(label_key, labels)) <= places:
            raise UserError(
                f"The targets of {table.name} ({', '.join(labels)}) seem to name positions, so they change "
                "with the order. Say so with --positions A,B,... If they do not, pass them as --labels."
            )
    return task.replace(kind=kind, answer=answer, labels=labels)


def _with_shown(task: Task, shown: list[str], values: list[str]) -> list[str]:
    """The demonstrations' labels in their own spelling, and any others that the rows have."""
    spelled = {loose_key(answer): answer for answer in shown}
    if values and spelled.keys().isdisjoint(map(loose_key, values)):
        raise UserError(
            f"The targets in {task.target}, such as {values[0][:60]!r}, are not the prompt's answers, such "
            f"as {shown[0][:60]!r}. Name numbered targets with --labels, or another column with --target."
        )
    if not values and len(spelled) < 2:
        raise UserError(f"Every demonstration is answered with {shown[0][:60]!r}. List the labels: --labels.")
    # Twice, so that none is taken for a stray.
    return labels_in(
        [spelled.get(loose_key(value), value) for value in (*shown, *shown, *values)], task.target
    )


def _rule(task: Task, tables: Sequence[Table], values: list[str]) -> str:
    if has_tools(task, tables):
        return "tool"
    lists = [listed_answers(value) is not None for value in values[:200]]
    numeric = not any("'" in value or '"' in value for value in values[:200])  # [1, 2] is one answer
    rule = answer_rule(values, task.target or "")
    if task.demos:
        shown = (
            task.prompt.answers if task.demos == IN_PROMPT and task.prompt else target_cells(task, tables[0])
        )
        wording = task.prompt.wording if task.prompt else f"{task.system or ''} {task.instruction or ''}"
        own = demonstrated_rule(shown, wording)
        # Rows with targets say more than a few examples do, but a prompt's labels are its labels.
        if not values or (own == "label" and (task.prompt or values == shown)):
            rule, values = own, shown
    if (
        (task.target or "").casefold() in _LISTS_ANSWERS
        and any(lists)
        and (most(lists) or rule == "text")
        and not numeric
    ):
        return "span"
    short = most([len(value.split()) <= 10 for value in values])
    return "span" if rule == "text" and task.reorder and short else rule


def _check_items(task: Task) -> None:
    asked = {
        "--positions": task.positions,
        "--right-item": task.right_item,
        "--noise items": "items" in task.noise,
    }
    for flag in asked:
        if asked[flag] and not task.reorder:
            raise UserError(f"{flag} needs a list of items. Name its column, or columns, with --reorder.")


def _check_prompt(task: Task, tables: Sequence[Table]) -> None:
    """Nothing that words a prompt is passed over in silence."""
    if (prompt := task.prompt) is None:
        return
    template, count = prompt.request.template, len(prompt.script.pairs)
    clashes = {
        "`system`": task.system,
        "`instruction`": task.instruction,
        "`layout`": task.layout != "turns",
        "`template`": template and task.template != as_jinja(template, task.input or ()),
        "--demos": count and task.demos != IN_PROMPT,
        "--shots": task.demos in (None, IN_PROMPT) and task.shots != count,
    }
    if clash := next((name for name, found in clashes.items() if found), None):
        raise UserError(
            f"--prompt is sent as it is written, with its {count} demonstrations. Leave {clash} out."
        )
    if prompt.script.tools and has_tools(task, tables):
        raise UserError(f"The rows have tools of their own. Take `tools` out of {prompt.name}.")
    for table in tables if template and not task.input else ():
        names = [name for name in names_in_braces(template or "") if name in names_in(task.template or "")]
        if missing := [name for name in names if name not in table.columns]:
            raise UserError(
                f"{prompt.name} has {{{{ {missing[0]} }}}}, and {table.name} has no such column. Rename "
                f"one, or name the column with --input: {', '.join(table.columns)}."
            )


def _checked(task: Task) -> Task:
    if task.kind == "choice" and task.answer != "label":
        raise UserError(f"A choice task is answered with a label, not by the '{task.answer}' rule.")
    if task.kind == "choice" and task.thinking:
        raise UserError(
            "A choice task scores its labels at once, with no room to think. Use --kind generation."
        )
    if "options" in task.noise and task.reorder:
        raise UserError("A question has one list to reorder. With --reorder, use --noise items.")
    if "options" in task.noise and not task.choices:
        raise UserError("--noise options reorders each row's own options. Name their column with `choices`.")
    return task
