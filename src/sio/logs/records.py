"""Streams the JSON values of a file, whether it has one to a line, an array of them, or indented ones."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sio.support.errors import UserError
from sio.support.files import MAX_LINE, read_lines

INVALID_JSON = object()
"""Stands for a record that does not parse."""

_LINES_SAMPLED = 5
_MIN_READ = 2**16
_DECODER = json.JSONDecoder()
_MESSAGE_ARRAY = re.compile(r'\[\s*\{\s*"(?:role|content)"')
_BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each record's place, such as "line 3", and its value."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    sample = list(islice(lines, _LINES_SAMPLED))
    if _is_json_lines([line for _, line in sample]):
        for number, line in chain(sample, lines):
            yield f"line {number}", _parsed(line)
    else:
        values = _streamed_values(path, (line for _, line in chain(sample, lines)))
        for number, value in enumerate(values, 1):
            yield f"record {number}", value


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return INVALID_JSON


def _is_json_lines(sample: list[str]) -> bool:
    """A log's first line may be cut short or be a banner, so the next few are looked at too."""
    if not sample or not sample[0].lstrip().startswith(("{", "[")):
        return True
    first = sample[0].strip()
    if first.startswith("[") and first[1:].lstrip()[:1] in ("", "{"):
        is_one_array = len(sample) == 1 and not _MESSAGE_ARRAY.match(first)
        return not is_one_array and _parsed(first) is not INVALID_JSON
    if len(sample) == 1:
        return True
    return any(line.startswith("{") and _parsed(line) is not INVALID_JSON for line in sample)


def _streamed_values(path: Path, lines: Iterable[str]) -> Iterator[Any]:
    """Yields the objects of an array one at a time. After one that does not parse, no other can be found."""
    lines = iter(lines)
    buffer = ""
    position = 0
    count = 0
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)
        position = gap.end() if gap else position
        try:
            value, position = _DECODER.raw_decode(buffer, position)
        except (ValueError, RecursionError):
            unread = buffer[position:]
            if len(unread) > MAX_LINE:
                raise UserError(
                    f"{path} has a record that is not valid JSON, or is over the limit of {MAX_LINE:,} "
                    "characters. Export it as JSON Lines."
                ) from None
            more = _read_at_least(lines, max(_MIN_READ, len(unread)))  # doubling keeps the retries linear
            if not more:
                break
            buffer = unread + more
            position = 0
        else:
            count += 1
            yield value
    if unread:  # how many requests were lost is unknown, so they cannot be counted as skipped
        raise UserError(f"{path} is cut short or is not valid JSON, from record {count + 1} on.")


def _read_at_least(lines: Iterator[str], size: int) -> str:
    pieces = []
    for line in lines:
        pieces.append(line + "\n")
        size -= len(line) + 1
        if size <= 0:
            break
    return "".join(pieces)
