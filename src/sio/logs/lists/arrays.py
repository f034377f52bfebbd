"""Finds the elements of a JSON array within a text, such as a tool's result, and keeps its formatting."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from sio.logs.lists.request_list import Span
from sio.logs.lists.text import PromptText, TextList, split_at_counters

_MAX_DEPTH = 3
_MAX_VALUES_TRIED = 4
_MIN_PROSE_WORDS = 3
_DECODER = json.JSONDecoder(strict=False)
_JSON_START = re.compile(r'(?:[A-Za-z ]{1,30}:)?[ \t]{0,20}(?=\[\s{0,40}[{"]|\{\s{0,40}")')
_PUNCTUATION = re.compile(r"[\s,:]*")
_COUNTER = re.compile(
    r'"(?P<key>index|idx|id|n|number|rank|position|doc_id|document_id|source_id|ref)"\s{0,4}:\s{0,4}'
    r'"?(?:[A-Za-z]{1,12}[_ -]?)?(?P<label>\d{1,4})(?=["\s,}])'
)
_ORDERED_KEYS = re.compile(
    r"steps|instructions|history|messages|turns|conversation|rules|enum|required", re.I
)
_DOCUMENT_KEYS = re.compile(r"result|doc|passage|source|hits|chunk|context|matches|snippet", re.I)
_TIME_KEYS = {"step", "timestamp", "time", "turn"}


class JsonMember(NamedTuple):
    key: str
    value: Any
    span: Span


def json_lists(prompt: PromptText, is_tool_result: bool) -> Iterator[TextList]:
    """Yields the longest array of each JSON value that starts a line."""
    done = 0
    for start in islice(prompt.lines_matching(_JSON_START, 0, len(prompt.text)), _MAX_VALUES_TRIED):
        if start.end() < done:
            continue
        try:
            _, done = _DECODER.raw_decode(prompt.text, start.end())
            arrays = list(_arrays(prompt.text, prompt.heading(start.end()), start.end(), _MAX_DEPTH))
        except (ValueError, RecursionError):
            continue
        if arrays:
            key, elements = max(arrays, key=lambda array: array[1][-1].span[1] - array[1][0].span[0])
            yield _json_list(prompt.text, key, elements, is_tool_result)


def _members(text: str, start: int) -> list[JsonMember]:
    """Returns what the valid array or object at `start` holds."""
    members = []
    position = _skip_punctuation(text, start + 1)
    while text[position] not in "]}":
        key = ""
        if text[start] == "{":
            key, position = _DECODER.raw_decode(text, position)
            position = _skip_punctuation(text, position)
        value, end = _DECODER.raw_decode(text, position)
        members.append(JsonMember(key, value, (position, end)))
        position = _skip_punctuation(text, end)
    return members


def _skip_punctuation(text: str, position: int) -> int:
    match = _PUNCTUATION.match(text, position)
    return match.end() if match else position


def _arrays(text: str, key: str, start: int, depth: int) -> Iterator[tuple[str, list[JsonMember]]]:
    if _ORDERED_KEYS.search(key) and not _DOCUMENT_KEYS.search(key):
        return
    members = _members(text, start)
    if text[start] == "[" and len(members) > 1:
        if all(_may_be_document(member.value) for member in members):
            yield key, members
    elif depth:
        for member in members:
            if isinstance(member.value, list | dict):
                yield from _arrays(text, member.key, member.span[0], depth - 1)


def _may_be_document(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and not {"role", "content"} <= value.keys())


def _json_list(text: str, key: str, elements: list[JsonMember], is_tool_result: bool) -> TextList:
    spans = [element.span for element in elements]
    pieces, markers = split_at_counters(spans, [list(_COUNTER.finditer(text, *span)) for span in spans])
    first = elements[0].value
    is_series = isinstance(first, dict) and bool(first.keys() & _TIME_KEYS)
    has_prose = any(_has_prose(element.value) for element in elements)
    certain = bool(_DOCUMENT_KEYS.search(key)) or (is_tool_result and has_prose and not is_series)
    extent = (spans[0][0], spans[-1][1])
    return TextList("documents", "as a JSON array", extent, pieces, spans, markers, doubtful=not certain)


def _has_prose(value: Any) -> bool:
    fields = value.values() if isinstance(value, dict) else [value]
    return any(isinstance(field, str) and field.count(" ") >= _MIN_PROSE_WORDS - 1 for field in fields)
