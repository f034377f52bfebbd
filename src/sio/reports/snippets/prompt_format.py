"""Reads the prompt that this model was trained with, and fills it in for one row."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent

Row = str | dict[str, Any]
"""The text, or a dict of the task's `columns`. It may bring its own `choices` or `tools`."""


def _read_prompt_file() -> Any:
    """It is in this folder if it was exported with --include-prompt, and otherwise beside it."""
    file = FOLDER / "prompt_format.json"
    if not file.is_file():
        file = FOLDER.parent / f"{FOLDER.name}.prompt_format.json"
    if not file.is_file():
        sys.exit(f"This folder holds no prompt. Put the one that it was exported with at {file}.")
    prompts = json.loads(file.read_text("utf-8"))
    manifest = FOLDER / "sio.json"  # a publisher may leave it out
    if manifest.is_file() and json.loads(manifest.read_text("utf-8"))["salt"] != prompts["salt"]:
        sys.exit(f"{file} is the prompt of another export.")
    return prompts


PROMPTS = _read_prompt_file()
TASK = PROMPTS["tasks"][0]


def filled(row: Row) -> Any:
    """Returns chat messages, or plain text if the model was trained on that."""
    cells = {TASK["columns"][0]: row} if isinstance(row, str) else row
    names = "|".join(map(re.escape, TASK["columns"]))
    question = re.sub(rf"\{{({names})}}", lambda match: str(cells[match[1]]).strip(), TASK["question"])
    messages = [dict(message) for message in TASK.get("messages") or [{"content": TASK["text"]}]]
    # A demonstration may hold the same placeholder as plain text, so only the last one is filled.
    last = next(message for message in reversed(messages) if "{question}" in message["content"])
    last["content"] = question.join(last["content"].rsplit("{question}", 1))
    return messages if "messages" in TASK else last["content"]


def choices(row: Row) -> list[str]:
    """Returns all that the model may say, or nothing if its answer is free text."""
    row_choices = row.get("choices") if isinstance(row, dict) else None
    return [TASK["lead"] + label for label in row_choices or TASK["choices"]]


def tools(row: Row) -> list[dict[str, Any]] | None:
    row_tools = row.get("tools") if isinstance(row, dict) else None
    return row_tools or TASK["tools"] or None


def rows() -> Iterator[Row]:
    """Yields each line of standard input: a text, or a JSON string or object."""
    for line in sys.stdin:
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        yield row if isinstance(row, str | dict) else line


def show(answer: str) -> None:
    """Prints an answer on one line, as a JSON string if it has several."""
    print(json.dumps(answer, ensure_ascii=False) if "\n" in answer else answer, flush=True)
