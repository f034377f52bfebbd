"""A prompt file's demonstrations as questions, and the signs that it is being misread."""

import re
from collections.abc import Sequence

from sio.answers.kinds import AnswerKind
from sio.answers.labels import loose_key
from sio.data.invalid_rows import first_few
from sio.data.prompt import PromptFile
from sio.data.prompt.placeholders import names_in_braces
from sio.data.questions.columns import is_named_as_target
from sio.data.tables import Table
from sio.data.task import Task
from sio.prompts.message_template import text_of
from sio.prompts.question import Question
from sio.support.errors import UserError

_BULLET = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+(.+?)(?::| [-\u2013\u2014(]|$)", re.MULTILINE)


def demonstrations(task: Task, rule: AnswerKind) -> list[Question]:
    """All of them as they were written, repeats included."""
    if task.prompt is None:
        return []
    script, questions = task.prompt.script, []
    spelled = {loose_key(label): label for label in task.labels or ()}
    for index in script.pairs:
        asked, said = script.messages[index : index + 2]
        place = f"{task.prompt.name}, message {index + 1 - task.prompt.request.lead}"
        response = text_of(said)
        target = rule.grade(response, None).answer
        if task.answer == "label" and task.labels:
            target = spelled.get(loose_key(response), target)
            if target is None:
                raise UserError(
                    f"{place} is answered with {response[:60]!r}, which is not among the labels "
                    f"({first_few(task.labels, ', ', 20)}). Add it to --labels."
                )
        questions.append(Question(text_of(asked), target, response, place, written=(asked, said)))
    return questions


def doubts(asked: Task, task: Task, tables: Sequence[Table]) -> list[str]:
    if (prompt := task.prompt) is None:
        return []
    script, columns = prompt.script, [column for table in tables for column in table.columns]
    others = [message for index, message in enumerate(script.messages) if index != script.question]
    unfilled = {name for message in others for name in names_in_braces(text_of(message))} & set(columns)
    warnings = [
        f"{{{{ {name} }}}} is sent as it is written: only a last user message of {prompt.name}, with no "
        "answer after it, is filled in."
        for name in sorted(unfilled)
    ]
    if task.target is None and (named := [c for c in dict.fromkeys(columns) if is_named_as_target(c)]):
        warnings.append(
            f"The column {named[0]} is not used as the target: it does not hold the demonstrations' answers. "
            "If it is the target, say so with --target, and name any numbers in it with --labels."
        )
    if not asked.labels and task.labels and (unshown := _also_listed(prompt, task.labels)):
        warnings.append(
            f"{prompt.name} also seems to list {', '.join(unshown)}, which no demonstration has, so it is "
            f"never the answer. To allow it: --labels {','.join([*task.labels, *unshown])}"
        )
    short = prompt.answers and all(len(answer.split()) < 4 for answer in prompt.answers)
    if short and task.answer == "text" and not (asked.answer or asked.kind or task.target):
        warnings.append(
            f"The answers in {prompt.name} are taken as free text. If they are labels, pass --kind choice."
        )
    return warnings


def _also_listed(prompt: PromptFile, labels: Sequence[str]) -> list[str]:
    """The other names in a list of the prompt's that holds all of the labels."""
    known, text = set(map(loose_key, labels)), prompt.wording
    clauses = re.split(r"[:\n\[\]()]|[.?!](?:\s|$)", text)
    lists = [_BULLET.findall(text), *(re.split(r"[,;|/]|\b(?:or|and)\s", clause) for clause in clauses)]
    longest = max(len(label.split()) for label in labels) + 1
    for listed in lists:
        names = [name for own in listed if (name := own.strip("\"'`* "))]
        # The first may follow a few words: "Answer with yes, no or maybe".
        first = [label for label in labels if names and loose_key(names[0]).endswith(f" {loose_key(label)}")]
        if known <= set(map(loose_key, names := first + names[bool(first) :])):
            return [name for name in names if loose_key(name) not in known and len(name.split()) <= longest]
    return []
