"""What an export needs to run without sio: its prompt, labels and stop tokens, and scripts that use them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from sio.data.dataset import TaskData
from sio.data.questions import templates
from sio.data.task import Task
from sio.model.chat_template import ChatTemplate
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, Variant, fold_system
from sio.storage import StoredFile
from sio.support.errors import UserError
from sio.support.files import write_bytes, write_text

SCRIPTS = ("prompt_format.py", "run_transformers.py", "run_server.py")


class _PromptFormats(StoredFile):
    tasks: list[dict[str, Any]]


def write_serving_files(folder: Path, formats: Sequence[dict[str, Any]]) -> None:
    """The scripts are the same in every export, so none of the user's text is ever code."""
    _PromptFormats(tasks=formats).write(folder / "prompt_format.json")
    if labels := [formats[0]["lead"] + label for label in formats[0]["choices"]]:
        grammar = " | ".join(json.dumps(label, ensure_ascii=False) for label in labels)
        write_text(folder / "labels.gbnf", f"root ::= {grammar}\n")
    for name in SCRIPTS:
        write_bytes(folder / name, files("sio.reports").joinpath("snippets", name).read_bytes())


def prompt_format(data: TaskData, template: ChatTemplate) -> dict[str, Any]:
    task, tokenizer, stop_ids = data.task, template.tokenizer, sorted(template.stop_ids)
    variant = Variant.of(task.frame, data.demonstration, Question("{question}"))
    messages = variant.messages()
    if template.chat and template.folds(messages):
        messages = fold_system(messages)
    choices = list(task.labels or ()) if task.answer == "label" and not task.thinking else []
    columns, question = _question(task)
    arguments = task.prompt.request.template_arguments if task.prompt else {}
    stop = [tokenizer.decode([token]) for token in stop_ids] + [SEPARATOR] * (not template.chat)
    return task.model_dump(include={"name", "labels", "shots", "template", "input", "thinking"}) | {
        **({"messages": messages} if template.chat else {"text": variant.text()}),
        "columns": columns,
        "question": question,
        "tools": variant.tools(),
        "chat_template_kwargs": {**arguments, "enable_thinking": task.thinking} if template.chat else {},
        "after_prompt": template.prompt_lead,
        "lead": template.lead,
        "choices": choices,
        "end": tokenizer.decode(template.end) if template.chat else SEPARATOR,
        "stop": list(filter(None, stop)),
        "stop_token_ids": stop_ids,
        "max_new_tokens": max([len(label.encode()) + 8 for label in choices] or [0])
        or task.sampling.get("max_new_tokens", 512),
    }


def _question(task: Task) -> tuple[list[str], str]:
    """Its columns, and its text with `{column}` for each. Where that takes more, the caller writes it."""
    if not (task.reorder or task.choices) and task.template is None and task.input:
        lines = [f"{name}: {{{name}}}" if len(task.input) > 1 else f"{{{name}}}" for name in task.input]
        return list(task.input), "\n".join(lines)
    if not (task.reorder or task.choices) and task.template is not None and "{%" not in task.template:
        names = sorted(templates.names_in(task.template) - {"row"})
        # Only a template that fills its cells in unchanged has such a text.
        probes = {name: f"{{{name}}} aB\n<'\"> {'x' * 2000}" for name in names}
        with suppress(UserError):
            text = templates.render(task.template, probes, "the export")
            text = text if task.prompt and task.prompt.request.template else text.strip()
            if names and all(probe in text for probe in probes.values()):
                for name, probe in probes.items():
                    text = text.replace(probe, f"{{{name}}}")
                return names, text
    return ["question"], "{question}"
