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
    question = _with_cells(TASK["question"], TASK["columns"], cells)
    messages = [dict(message) for message in TASK.get("messages") or [{"content": TASK["text"]}]]
    # A demonstration may hold the same placeholder as plain text, so only the last one is filled.
    last = next(message for message in reversed(messages) if "{question}" in message["content"])
    before, after = last["content"].rsplit("{question}", 1)
    for message in messages:
        message["content"] = _with_other_messages(message["content"], cells)
    last["content"] = _with_other_messages(before, cells) + question + _with_other_messages(after, cells)
    return messages if "messages" in TASK else last["content"]


def _with_cells(text: str, columns: list[str], cells: dict[str, Any]) -> str:
    """Puts each cell in place of its `{column}`, whose case need not match."""
    by_folded_name = {name.casefold(): cell for name, cell in cells.items()}

    def cell_text(match: re.Match[str]) -> str:
        name = match[1]
        return str(cells[name] if name in cells else by_folded_name[name.casefold()]).strip()

    return re.sub(rf"\{{({'|'.join(map(re.escape, columns))})}}", cell_text, text)


def _with_other_messages(content: str, cells: dict[str, Any]) -> str:
    """Fills in the prompt's other messages that have placeholders, such as a system message."""
    formats = {message["placeholder"]: message for message in TASK["other_messages"]}

    def text_of(match: re.Match[str]) -> str:
        message = formats.get(match[0])
        if message is None:
            return match[0]
        if message["key"] in cells:
            return str(cells[message["key"]])
        if not set(map(str.casefold, message["columns"])) & set(map(str.casefold, cells)):
            return str(message["as_written"])  # its braces name no column, so they are text
        if message["text"] is None:
            raise ValueError(f"Give the whole text of {message['as_written']!r} as `{message['key']}`.")
        return _with_cells(message["text"], message["columns"], cells)

    return re.sub(r"\{message_\d+}", text_of, content)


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


def cut_off() -> str:
    """Says that a reply did not end, and returns an empty answer, since part of one could be wrong."""
    print(f"The reply was cut off at max_new_tokens, which is {TASK['max_new_tokens']}.", file=sys.stderr)
    return ""


def show(answer: str) -> None:
    """Prints an answer on one line, as a JSON string if it has several."""
    print(json.dumps(answer, ensure_ascii=False) if "\n" in answer else answer, flush=True)
