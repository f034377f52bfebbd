"""A task's prompt as a file that `--prompt` reads back."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sio.data.dataset import load_task
from sio.data.prompt import PromptFile
from sio.data.prompt.placeholders import escaped, placeholder
from sio.data.task import IN_PROMPT, Task
from sio.prompts.drawing import draw_demonstrations
from sio.prompts.message_template import MessageTemplate
from sio.prompts.question import Question
from sio.prompts.variant import ShownQuestion, Variant
from sio.support.files import write_text

_ROW = "\0"


def write_prompt(
    path: Path, task: Task, order: Sequence[int] | None = None, shown: Sequence[Question] | None = None
) -> None:
    write_text(path, json.dumps(prompt_content(task, order, shown), indent=2, ensure_ascii=False) + "\n")


def prompt_content(
    task: Task, order: Sequence[int] | None = None, shown: Sequence[Question] | None = None
) -> Any:
    """The task's prompt file in the shape that it came in; without one, a messages array.

    `task` has nothing left to infer, as a stored one. `order` is a `Variant.order`. Demonstrations that are
    not in a prompt file are `shown`, or else are read from the task's files.
    """
    if task.prompt and task.demos in (None, IN_PROMPT):
        written, pairs = (
            _listed(task.prompt),
            [n - task.prompt.request.lead for n in task.prompt.script.pairs],
        )
        return _refilled(task.prompt, _arranged([written[n : n + 2] for n in pairs], order))
    if shown is None:
        data = load_task(task)
        shown = data.demonstration if task.demos else draw_demonstrations(data.strata, task.shots, 0)
    shown = _arranged(shown, order)
    if task.prompt:
        return _refilled(task.prompt, [ShownQuestion.of(question).turns() for question in shown])
    frame = task.frame if task.chat else task.frame._replace(layout="turns")  # plain text has one layout
    *messages, last = Variant.of(frame, shown, Question(_ROW)).messages()
    if (template := _template(task)) is None:
        return messages
    before, _, after = last["content"].rpartition(_ROW)
    return [*messages, {"role": "user", "content": escaped(before) + template + escaped(after)}]


def _arranged(things: Sequence[Any], order: Sequence[int] | None) -> list[Any]:
    if order is not None and sorted(order) != list(range(len(things))):
        raise ValueError(f"{list(order)} is no order of {len(things)} demonstrations")
    return list(things) if order is None else [things[index] for index in order]


def _listed(prompt: PromptFile) -> list[Any]:
    return prompt.content if isinstance(prompt.content, list) else prompt.content[prompt.request.key]


def _refilled(prompt: PromptFile, demonstrations: Sequence[Sequence[Any]]) -> Any:
    written, lead, script = _listed(prompt), prompt.request.lead, prompt.script
    # An empty one stands for the question, if the file has no message for that.
    own = MessageTemplate([*written, {}], [n - lead for n in script.pairs], script.question - lead)
    messages = list(filter(None, own.filled(demonstrations, own.messages[own.question])))
    return messages if isinstance(prompt.content, list) else prompt.content | {prompt.request.key: messages}


def _template(task: Task) -> str | None:
    """None where the flags that read a row's list also word its message."""
    if task.template is not None:
        return (
            f"{{% filter trim %}}{task.template}{{% endfilter %}}"
            if "{%" in task.template
            else task.template.strip()
        )
    if task.reorder or task.choices:
        return None
    inputs = task.input or ()
    return "\n".join(f"{name}: " * (len(inputs) > 1) + placeholder(name) for name in inputs)
