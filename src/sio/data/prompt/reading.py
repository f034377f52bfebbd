"""Reads a prompt file's demonstrations as questions, and warns of signs that the file is being misread."""

import re
from collections.abc import Sequence

from sio.answers.kinds import AnswerKind
from sio.answers.labels import loose_key
from sio.data.invalid_rows import first_few
from sio.data.prompt import PromptFile
from sio.data.prompt.placeholders import placeholders_in
from sio.data.questions.column_names import is_named_as_target, names_a_column, template_columns
from sio.data.tables import Table
from sio.data.task import Task
from sio.prompts.message_template import text_of
from sio.prompts.question import Question
from sio.support.errors import UserError

_BULLET = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+(.+?)(?::| [-\u2013\u2014(]|$)", re.MULTILINE)
_CLAUSE_END = re.compile(r"[:\n\[\]()]|[.?!](?:\s|$)")
_LIST_SEPARATOR = re.compile(r"[,;|/]|\b(?:or|and)\s")
_MAX_LABEL_WORDS = 3


def demonstrations(task: Task, answer_kind: AnswerKind) -> list[Question]:
    """Returns all of the prompt file's demonstrations as they were written, repeats included."""
    if task.prompt is None:
        return []
    script = task.prompt.script
    labels_by_key = {loose_key(label): label for label in task.labels or ()}
    questions = []
    for index in script.pairs:
        user, assistant = script.messages[index : index + 2]
        place = f"{task.prompt.name}, message {index + 1 - task.prompt.request.message_offset}"
        response = text_of(assistant)
        target = answer_kind.grade(response, None).answer
        if task.answer == "label" and task.labels:
            target = labels_by_key.get(loose_key(response), target)
            if target is None:
                raise UserError(
                    f"{place} is answered with {response[:60]!r}, which is not among the labels "
                    f"({first_few(task.labels, ', ', 20)}). Add it to --labels."
                )
        questions.append(Question(text_of(user), target, response, place, written=(user, assistant)))
    return questions


def prompt_warnings(stated: Task, task: Task, tables: Sequence[Table]) -> list[str]:
    """Warns of what may be a slip. `stated` is the task as the user gave it, and `task` the inferred one."""
    prompt = task.prompt
    if prompt is None:
        return []
    warnings = _unfilled_placeholders(prompt, tables)
    if task.target is None and (column := _unused_target_column(task, tables)):
        warnings.append(
            f"The column {column} is not used as the target: it does not hold the demonstrations' answers. "
            "If it is the target, say so with --target, and name any numbers in it with --labels."
        )
    if not stated.labels and task.labels and (missing := _other_listed_labels(prompt, task.labels)):
        warnings.append(
            f"{prompt.name} also seems to list {', '.join(missing)}, which no demonstration has, so it is "
            f"never the answer. To allow it: --labels {','.join([*task.labels, *missing])}"
        )
    are_short = prompt.answers and all(len(answer.split()) <= _MAX_LABEL_WORDS for answer in prompt.answers)
    if are_short and task.answer == "text" and not (stated.answer or stated.kind or task.target):
        warnings.append(
            f"The answers in {prompt.name} are taken as free text. If they are labels, pass --kind choice."
        )
    return warnings


def _unfilled_placeholders(prompt: PromptFile, tables: Sequence[Table]) -> list[str]:
    script = prompt.script
    reasons: dict[str, str] = {}
    for index, message in enumerate(script.messages):
        text = text_of(message)
        if index in script.templated:
            if not any(names_a_column(text, table) for table in tables):
                reasons |= dict.fromkeys(placeholders_in(text), "the rows have no such column")
        elif index != script.question:
            columns = [name for name in placeholders_in(text) if any(table.find(name) for table in tables)]
            reasons |= dict.fromkeys(columns, "a demonstration is never filled in")
    return [
        f"In {prompt.name}, {{{{ {name} }}}} is sent as it is written: {reason}."
        for name, reason in sorted(reasons.items())
    ]


def _unused_target_column(task: Task, tables: Sequence[Table]) -> str | None:
    for table in tables:
        shown = template_columns(task, table).values()
        for column in table.columns:
            if is_named_as_target(column) and column not in shown:
                return column
    return None


def _other_listed_labels(prompt: PromptFile, labels: Sequence[str]) -> list[str]:
    """Finds a list in the prompt's instructions that has all of the labels, and returns its other entries."""
    label_keys = set(map(loose_key, labels))
    max_words = max(len(label.split()) for label in labels) + 1
    text = prompt.instructions
    for entries in [_BULLET.findall(text), *map(_LIST_SEPARATOR.split, _CLAUSE_END.split(text))]:
        names = list(filter(None, (entry.strip("\"'`* ") for entry in entries)))
        if not names:
            continue
        # The first entry may follow a few words, as in "Answer with yes, no or maybe".
        endings = [label for label in labels if loose_key(names[0]).endswith(f" {loose_key(label)}")]
        if endings:
            names = endings + names[1:]
        if label_keys <= set(map(loose_key, names)):
            others = [name for name in names if loose_key(name) not in label_keys]
            return [name for name in others if len(name.split()) <= max_words]
    return []
