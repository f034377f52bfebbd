"""Writes a task's prompt as a file that `--prompt` reads back."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from sio.data.dataset import load_task
from sio.data.prompt import PromptFile
from sio.data.prompt.envelopes import messages_at, with_messages
from sio.data.prompt.placeholders import escaped, placeholder
from sio.data.task import IN_PROMPT, Task
from sio.prompts.message_template import MESSAGE_BREAK, MessageTemplate
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, ShownQuestion, Variant
from sio.support.files import write_text

_QUESTION_MARKER = "\0"

Element = TypeVar("Element")


def write_prompt(
    path: Path, task: Task, order: Sequence[int] | None = None, shown: Sequence[Question] | None = None
) -> None:
    """Saves the `prompt_content` of a task as JSON."""
    write_text(path, json.dumps(prompt_content(task, order, shown), indent=2, ensure_ascii=False) + "\n")


def prompt_content(
    task: Task, order: Sequence[int] | None = None, shown: Sequence[Question] | None = None
) -> Any:
    """Returns the task's prompt file in the shape that it came in, or else a messages array.

    Args:
        task: A task with nothing left to infer, such as a stored one.
        order: The order to put the demonstrations in, as in `Variant.order`.
        shown: The demonstrations, unless the prompt file has them. By default the task's files are read.
    """
    if task.prompt and task.demos in (None, IN_PROMPT):
        script = _file_script(task.prompt)
        pairs = [script.messages[index : index + 2] for index in script.pairs]
        return _with_demonstrations(task.prompt, _in_order(pairs, order))
    if shown is None:
        shown = load_task(task).shown(0)
    shown = _in_order(shown, order)
    if task.prompt:
        return _with_demonstrations(task.prompt, list(map(_turns, shown)))
    frame = task.frame if task.chat else task.frame._replace(layout="turns")  # plain text has one layout
    *messages, last = Variant.of(frame, shown, Question(_QUESTION_MARKER)).messages()
    template = _question_template(task)
    if template is None:
        return messages
    before, _, after = last["content"].rpartition(_QUESTION_MARKER)
    return [*messages, {"role": "user", "content": escaped(before) + template + escaped(after)}]


def _in_order(demonstrations: Sequence[Element], order: Sequence[int] | None) -> list[Element]:
    if order is None:
        return list(demonstrations)
    if sorted(order) != list(range(len(demonstrations))):
        raise ValueError(f"{list(order)} is no order of {len(demonstrations)} demonstrations")
    return [demonstrations[index] for index in order]


def _turns(demonstration: Question) -> Sequence[Any]:
    shown = ShownQuestion.of(demonstration)
    return replace(shown, stem=shown.stem.replace(MESSAGE_BREAK, SEPARATOR)).turns()


def _file_script(prompt: PromptFile) -> MessageTemplate:
    """Returns the messages as the file has them. An empty one stands in for a missing question."""
    offset = prompt.request.message_offset
    messages: list[Any] = [*messages_at(prompt.content, prompt.request.path), {}]
    pairs = [index - offset for index in prompt.script.pairs]
    return MessageTemplate(messages, pairs, prompt.script.question - offset)


def _with_demonstrations(prompt: PromptFile, demonstrations: Sequence[Sequence[Any]]) -> Any:
    script = _file_script(prompt)
    messages = script.assemble(demonstrations, [script.messages[script.question]])
    return with_messages(prompt.content, prompt.request.path, list(filter(None, messages)))


def _question_template(task: Task) -> str | None:
    """Returns None where the flags that read a row's list also word its message."""
    if task.template is not None:
        if "{%" in task.template:
            return "{% filter trim %}" + task.template + "{% endfilter %}"
        return task.template.strip()
    if task.reorder or task.choices:
        return None
    inputs = task.input or ()
    if len(inputs) == 1:
        return placeholder(inputs[0])
    return "\n".join(f"{name}: {placeholder(name)}" for name in inputs)
