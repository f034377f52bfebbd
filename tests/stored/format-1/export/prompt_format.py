"""The prompt that this model was trained with, filled in for one row."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent
TASK = json.loads((FOLDER / "prompt_format.json").read_text("utf-8"))["tasks"][0]

Row = str | dict[str, Any]
"""The text, or a dict of the task's `columns`. It may bring its own `choices` or `tools`."""


def filled(row: Row) -> Any:
    """Chat messages, or plain text if the model was trained on that."""
    cells = {TASK["columns"][0]: row} if isinstance(row, str) else row
    names = "|".join(map(re.escape, TASK["columns"]))
    question = re.sub(rf"\{{({names})}}", lambda name: str(cells[name[1]]).strip(), TASK["question"])
    messages = [dict(own) for own in TASK.get("messages") or [{"content": TASK["text"]}]]
    slot = next(own for own in reversed(messages) if "{question}" in own["content"])
    slot["content"] = question.join(slot["content"].rsplit("{question}", 1))
    return messages if "messages" in TASK else slot["content"]


def choices(row: Row) -> list[str]:
    """All that the model may say. Empty if its answer is free."""
    own = row.get("choices") if isinstance(row, dict) else None
    return [TASK["lead"] + label for label in own or TASK["choices"]]


def tools(row: Row) -> list[dict[str, Any]] | None:
    return (row.get("tools") if isinstance(row, dict) else None) or TASK["tools"] or None


def rows() -> Iterator[Row]:
    """From standard input, one on each line: a text, or a JSON string or object."""
    for line in sys.stdin:
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        yield row if isinstance(row, str | dict) else line


def show(answer: str) -> None:
    print(json.dumps(answer, ensure_ascii=False) if "\n" in answer else answer, flush=True)
