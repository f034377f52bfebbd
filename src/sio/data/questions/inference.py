"""Fills in what a task leaves out, from its data.

Where the data allows two readings, the error names the flag that settles it.
"""

from collections.abc import Sequence

from sio.answers.labels import label_key, loose_key
from sio.data.prompt import PromptFile
from sio.data.prompt.placeholders import as_jinja, placeholders_in
from sio.data.questions.column_names import (
    context_columns,
    is_named_as_ground_truth,
    names_a_column,
    names_in_message,
    template_columns,
    templated_messages,
)
from sio.data.questions.columns import infer_columns
from sio.data.questions.items import Items, lists_in
from sio.data.questions.options import non_position_labels, seem_to_name_positions
from sio.data.questions.target_column import answers_with_a_position, target_cells
from sio.data.questions.targets import (
    SAMPLE_SIZE,
    check_label_limit,
    infer_answer_kind,
    infer_kind_from_demonstrations,
    labels_in,
    listed_answers,
    lists_alternatives,
    nearly_all,
)
from sio.data.questions.templates import names_in
from sio.data.questions.tools import are_tools
from sio.data.tables import Table
from sio.data.task import IN_PROMPT, Task
from sio.support.errors import UserError

_ACCEPTED_ANSWER_COLUMNS = {"answer", "answers", "target", "targets", "aliases", "ideal"}
_ACCEPTED_ANSWER_COLUMNS |= {"reference", "references"}
KINDS_WITHOUT_POSITIONS = ("text", "span", "json", "math", "tool")
_MAX_SPAN_WORDS = 10


def infer(task: Task, tables: Sequence[Table]) -> Task:
    """Returns the task with nothing left to infer. Runs store it, so inferring again changes nothing."""
    _check_items_are_named(task)
    if task.prompt:
        _check_no_clash_with_prompt(task, task.prompt, tables)
        for table in tables:
            _check_placeholders(task, task.prompt, table)
    task = _infer_system_text(task.replace(**infer_columns(task, tables)), tables)
    return infer_answers(task, tables)


def infer_answers(task: Task, tables: Sequence[Table]) -> Task:
    """Fills in the kind of task, the kind of answer and the labels, once the columns are known."""
    if task.choices:
        task = _infer_for_choices(task)
    elif task.positions:
        task = _infer_for_positions(task, tables)
    else:
        task = _infer_answer_and_labels(task, tables)
    _check_consistent(task)
    return task


def has_tools(task: Task, tables: Sequence[Table]) -> bool:
    """Whether the items to reorder are tool definitions."""
    return not task.positions and are_tools(_all_lists(task, tables))


def _all_lists(task: Task, tables: Sequence[Table]) -> list[Items | None]:
    if not task.reorder:
        return []
    return [items for table in tables for items in lists_in(table, task.reorder)]


def _all_targets(task: Task, tables: Sequence[Table]) -> list[str]:
    return [cell for table in tables for cell in target_cells(task, table)]


def _infer_system_text(task: Task, tables: Sequence[Table]) -> Task:
    """If every row has the same system text, it becomes the task's."""
    if task.system is not None:
        return task
    texts = set()
    for table in tables:
        column, _ = context_columns(task, table)
        if column:
            texts.update(table.texts(column))
    return task.replace(system=texts.pop() or None) if len(texts) == 1 else task


def _infer_for_choices(task: Task) -> Task:
    if task.labels or task.positions or task.answer not in (None, "label"):
        raise UserError(
            "With `choices`, each row has its own labels. Leave out `labels`, `positions` and `answer`."
        )
    return task.replace(kind=task.kind or "choice", answer="label")


def _infer_for_positions(task: Task, tables: Sequence[Table]) -> Task:
    positions = task.positions or ()
    answer = task.answer or ("verdict" if task.kind == "generation" else "label")
    if answer in KINDS_WITHOUT_POSITIONS:
        raise UserError(
            "With --positions, --answer is label, verdict, ranking, score, meaning or your own function, "
            f"not {answer}."
        )
    labels: Sequence[str] = task.labels or ()
    if not labels and answers_with_a_position(task):
        labels = non_position_labels(_all_lists(task, tables), _all_targets(task, tables), positions)
    positions_by_key = {label_key(position): position for position in positions}
    labels = [positions_by_key.get(label_key(label), label) for label in labels]
    if not set(positions) <= set(labels):
        labels = [*positions, *(label for label in labels if label not in positions)]
    return task.replace(kind=task.kind or _default_kind(answer), answer=answer, labels=labels)


def _infer_answer_and_labels(task: Task, tables: Sequence[Table]) -> Task:
    values = list(filter(None, _all_targets(task, tables)))
    labels = task.labels or tables[0].label_names.get(task.target or "")
    if task.answer:
        answer = task.answer
    elif labels or task.kind == "choice":
        answer = "label"
    else:
        answer = _infer_answer(task, tables, values)
    if answer in ("label", "verdict") and not labels:
        if answer == "label" and task.prompt and task.prompt.answers:
            labels = _labels_with_demonstrations(task, task.prompt.answers, values)
        else:
            labels = labels_in(values, task.target)
        _check_not_positions(task, tables, labels, are_labels=True)
    elif task.answer is None and answer not in ("label", "json", "tool"):
        _check_not_positions(task, tables, sorted(set(values)), are_labels=False)
        if task.kind is None and task.target:
            check_label_limit(values, task.target)
    return task.replace(kind=task.kind or _default_kind(answer), answer=answer, labels=labels)


def _default_kind(answer: str) -> str:
    return "choice" if answer == "label" else "generation"


def _check_not_positions(
    task: Task, tables: Sequence[Table], targets: Sequence[str], are_labels: bool
) -> None:
    """An answer such as `A` or `A>B` changes with the order, so a perfect model would seem to flip."""
    if not task.reorder or not targets:
        return
    lists = list(filter(None, _all_lists(task, tables)))
    if not are_labels and set(targets) <= {text for items in lists for text in items.texts}:
        return  # they quote the items
    item_count = max((len(items.values) for items in lists), default=0)
    if seem_to_name_positions(targets, task.reorder, item_count, count_integers=are_labels):
        raise UserError(
            f"The targets of {tables[0].name} ({', '.join(targets)}) seem to name positions, so they change "
            "with the order. Say so with --positions A,B,... If they do not, pass them as --labels."
        )


def _labels_with_demonstrations(task: Task, answers: list[str], values: list[str]) -> list[str]:
    """Returns the demonstrations' labels in their spelling, and any others that the rows have."""
    spellings = {loose_key(answer): answer for answer in answers}
    if values and spellings.keys().isdisjoint(map(loose_key, values)):
        raise UserError(
            f"The targets in {task.target}, such as {values[0][:60]!r}, are not the prompt's answers, such "
            f"as {answers[0][:60]!r}. Name numbered targets with --labels, or another column with --target."
        )
    if not values and len(spellings) < 2:
        raise UserError(
            f"Every demonstration is answered with {answers[0][:60]!r}. List the labels: --labels."
        )
    # The answers count twice, so that none of them is taken for a stray value.
    respelled = [spellings.get(loose_key(value), value) for value in (*answers, *answers, *values)]
    return labels_in(respelled, task.target)


def _infer_answer(task: Task, tables: Sequence[Table], values: list[str]) -> str:
    if has_tools(task, tables):
        return "tool"
    answer = infer_answer_kind(values, task.target or "")
    examples = values
    if task.demos:
        in_prompt = task.demos == IN_PROMPT
        demonstrated = task.prompt.answers if task.prompt and in_prompt else target_cells(task, tables[0])
        instructions = f"{task.system or ''} {task.instruction or ''}"
        if task.prompt:
            instructions = task.prompt.instructions
        demonstrated_answer = infer_kind_from_demonstrations(demonstrated, instructions)
        # Rows with targets say more than a few demonstrations do, but a prompt file's labels are labels.
        if not values or (demonstrated_answer == "label" and (task.prompt or values == demonstrated)):
            answer = demonstrated_answer
            examples = demonstrated
    if _list_accepted_answers(task.target or "", values[:SAMPLE_SIZE], are_text=answer == "text"):
        return "span"
    are_short = nearly_all([len(example.split()) <= _MAX_SPAN_WORDS for example in examples])
    return "span" if answer == "text" and task.reorder and are_short else answer


def _list_accepted_answers(column: str, values: list[str], are_text: bool) -> bool:
    """Whether the targets are lists of accepted answers, and not JSON that the model should write."""
    if not any("'" in value or '"' in value for value in values):  # `[1, 2]` is one answer
        return False
    if column.casefold() in ("output", "outputs"):  # as in Natural Instructions
        return nearly_all([len(listed_answers(value) or ()) == 1 for value in values])
    if column.casefold() not in _ACCEPTED_ANSWER_COLUMNS and not is_named_as_ground_truth(column):
        return False
    are_lists = list(map(lists_alternatives, values))
    return any(are_lists) and (are_text or nearly_all(are_lists))


def _check_items_are_named(task: Task) -> None:
    flags = {
        "--positions": task.positions,
        "--right-item": task.right_item,
        "--noise items": "items" in task.noise,
    }
    for flag, is_given in flags.items():
        if is_given and not task.reorder:
            raise UserError(f"{flag} needs a list of items. Name its column, or columns, with --reorder.")


def _check_no_clash_with_prompt(task: Task, prompt: PromptFile, tables: Sequence[Table]) -> None:
    """A prompt file words the whole prompt, so any other setting that would word it is refused."""
    template = prompt.request.template
    shots = len(prompt.script.pairs)
    clashes = {
        "`system`": task.system,
        "`instruction`": task.instruction,
        "`layout`": task.layout != "turns",
        "`template`": template and task.template != as_jinja(template, task.input or ()),
        "--demos": shots and task.demos != IN_PROMPT,
        "--shots": task.demos in (None, IN_PROMPT) and task.shots != shots,
    }
    for setting, does_clash in clashes.items():
        if does_clash:
            raise UserError(
                f"--prompt is sent as it is written, with its {shots} demonstrations. Leave {setting} out."
            )
    if prompt.script.tools and has_tools(task, tables):
        raise UserError(f"The rows have tools of their own. Take `tools` out of {prompt.name}.")


def _check_placeholders(task: Task, prompt: PromptFile, table: Table) -> None:
    """In a message that rows fill in, every placeholder needs a column."""
    columns = ", ".join(table.columns)
    question = prompt.request.template
    filled = [message for message in templated_messages(task) if names_a_column(message, table)]
    for message in filled:
        if task.target and table.find(task.target) in map(table.find, names_in_message(message)):
            raise UserError(f"{prompt.name} shows the target '{task.target}', which gives the answer away.")
    for message in [*filled, question] if question and not task.input else filled:
        for name in placeholders_in(message):
            if name in names_in(as_jinja(message)) and not table.find(name):
                remedy = (
                    "Rename one, or name the column with --input" if message == question else "Rename one"
                )
                raise UserError(
                    f"{prompt.name} has {{{{ {name} }}}}, and {table.name} has no such column. "
                    f"{remedy}: {columns}."
                )
    if (
        question
        and not task.input
        and not template_columns(task, table)
        and not names_in(task.template or "")
    ):
        raise UserError(
            f"No placeholder of {prompt.name} names a column of {table.name} ({columns}), so the prompt "
            "would be the same for every row."
        )


def _check_consistent(task: Task) -> None:
    if task.kind == "choice" and task.answer != "label":
        raise UserError(f"A choice task is answered with a label, so --answer cannot be {task.answer}.")
    if task.kind == "choice" and task.thinking:
        raise UserError(
            "A choice task scores its labels at once, with no room to think. Use --kind generation."
        )
    if "options" in task.noise and task.reorder:
        raise UserError("A question has one list to reorder. With --reorder, use --noise items.")
    if "options" in task.noise and not task.choices:
        raise UserError("--noise options reorders each row's own options. Name their column with `choices`.")
