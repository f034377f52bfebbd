"""What an export needs to run without sio: its prompt, labels and stop tokens, and scripts that use them."""

import json
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sio.data.prompt.placeholders import as_jinja
from sio.data.questions import templates
from sio.data.questions.column_names import names_in_message, templated_messages
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.prompts.message_template import MESSAGE_BREAK
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, Variant, fold_system
from sio.storage.evaluation import RunnerConfig
from sio.support.errors import UserError
from sio.support.files import write_bytes, write_text

if TYPE_CHECKING:
    from sio.model.chat_template import ChatTemplate

_SCRIPTS = ("prompt_format.py", "run_transformers.py", "run_server.py")
_SPARE_LABEL_TOKENS = 8
_AWKWARD_TEXT = " aB\n<'\"> " + "x" * 2000
"""Any filter that changes case, spacing or length, or that escapes, changes this text."""


class _QuestionFormat(NamedTuple):
    columns: list[str]
    text: str
    """It has `{column}` where each cell goes."""


def write_scripts(folder: Path) -> None:
    """The scripts are the same in every export, so none of the user's text is ever code."""
    for name in _SCRIPTS:
        write_bytes(folder / name, files("sio.reports").joinpath("snippets", name).read_bytes())


def write_grammar(folder: Path, prompt: dict[str, Any]) -> None:
    """Writes the labels of a `prompt_format`, if it has any, as a grammar for llama.cpp."""
    labels = [json.dumps(prompt["lead"] + label, ensure_ascii=False) for label in prompt["choices"]]
    if labels:
        write_text(folder / "labels.gbnf", f"root ::= {' | '.join(labels)}\n")


def prompt_format(data: TaskData, template: "ChatTemplate") -> dict[str, Any]:
    """Returns a task's prompt as the scripts read it."""
    task = data.task
    message_formats = _message_formats(task)
    placeholders = [*(message["placeholder"] for message in message_formats), "{question}"]
    variant = Variant.of(task.frame, data.demonstration, Question(MESSAGE_BREAK.join(placeholders)))
    choices = list(task.labels or ()) if task.answer == "label" and not task.thinking else []
    fillable = _question_format(task)
    question = fillable or _QuestionFormat(["question"], "{question}")
    stop_ids = sorted(template.stop_ids)
    stop = list(filter(None, (template.tokenizer.decode([token]) for token in stop_ids)))

    fields = task.model_dump(include={"name", "labels", "shots", "template", "input", "thinking"})
    if template.chat:
        messages = variant.messages()
        arguments = task.prompt.request.template_arguments if task.prompt else {}
        fields["messages"] = fold_system(messages) if template.folds_system_messages(messages) else messages
        fields["chat_template_kwargs"] = {**arguments, "enable_thinking": task.thinking}
        fields["end"] = template.tokenizer.decode(template.end)
    else:
        fields["text"] = variant.text()
        fields["chat_template_kwargs"] = {}
        fields["end"] = SEPARATOR
        stop.append(SEPARATOR)
    return fields | {
        "columns": question.columns,
        "question": question.text,
        "needs_whole_question": fillable is None,
        "other_messages": message_formats,
        "tools": variant.tools(),
        "after_prompt": template.prompt_lead,
        "lead": template.lead,
        "choices": choices,
        "stop": stop,
        "stop_token_ids": stop_ids,
        "max_new_tokens": _max_new_tokens(task, choices),
    }


def _max_new_tokens(task: Task, choices: list[str]) -> int:
    if choices:  # a text has no more tokens than bytes
        return max(len(label.encode()) for label in choices) + _SPARE_LABEL_TOKENS
    return int(task.sampling.get("max_new_tokens", RunnerConfig().max_new_tokens))


def _question_format(task: Task) -> _QuestionFormat | None:
    """Returns None if wording a question takes more than filling in its cells."""
    if task.reorder or task.choices:
        return None
    if task.template is not None:
        is_from_prompt = bool(task.prompt and task.prompt.request.template)
        return _template_format(task.template, strip=not is_from_prompt)
    columns = list(task.input or ())
    if len(columns) > 1:
        return _QuestionFormat(columns, "\n".join(f"{name}: {{{name}}}" for name in columns))
    return _QuestionFormat(columns, f"{{{columns[0]}}}") if columns else None


def _message_formats(task: Task) -> list[dict[str, Any]]:
    """Describes each message of the prompt file, other than the question, that has placeholders.

    `text` is None if filling it in takes more than its cells. A row then gives all of it, under `key`.
    """
    formats = []
    for number, message in enumerate(templated_messages(task), 1):
        columns = sorted(names_in_message(message))
        fillable = None
        if not set(map(str.casefold, columns)) & set(map(str.casefold, task.reorder or ())):
            with suppress(UserError):  # it is no valid template
                fillable = _template_format(as_jinja(message), strip=False)
        key = f"message_{number}"
        text = fillable and fillable.text
        formats.append(
            {"key": key, "placeholder": f"{{{key}}}", "columns": columns, "text": text, "as_written": message}
        )
    return formats


def _template_format(template: str, strip: bool) -> _QuestionFormat | None:
    """Renders the template with awkward cells, to see whether it fills them in unchanged."""
    if "{%" in template:
        return None
    probes = {name: f"{{{name}}}{_AWKWARD_TEXT}" for name in sorted(templates.names_in(template) - {"row"})}
    try:
        text = templates.render(template, probes, "the export")
    except UserError:
        return None
    if not probes or any(probe not in text for probe in probes.values()):
        return None
    for name, probe in probes.items():
        text = text.replace(probe, f"{{{name}}}")
    return _QuestionFormat(list(probes), text.strip() if strip else text)
