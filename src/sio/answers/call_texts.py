"""Finds the free text in tool calls' arguments, which may be reworded without changing the call."""

import re
from functools import partial
from typing import Any

from sio.answers.calls import Call
from sio.answers.json_values import dump

_TEXT_KEY = re.compile(
    r"(?:^|_)(?:q|query|queries|question|search|keywords?|text|message|body|content|description|summary"
    r"|notes?|comment|reason|prompt|subject|instructions?)$"
)
_EXACT_KEY = re.compile(
    r"(?:^|_)(?:id|key|name|code|sql|command|cmd|path|file|url|email|address|date|time|type|status|unit"
    r"|mode|category|format|expression|formula|pattern|regex|password|token)s?$"
)
_MIN_WORDS = 3
"""Under a key that does not announce text, anything shorter is taken for a name or an enum's value."""
_IDENTIFIER = re.compile(r"[_/@.:-]\w|[A-Z]{2}|[a-z][A-Z]|\d")
_CODE = re.compile(r"[{}=]|\w\(|^(?:SELECT|INSERT|UPDATE|DELETE|CREATE|WITH)\b|^select\b.*\bfrom\b")
_DATE_WORD = re.compile(
    r"jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|(?:nov|dec)(?:ember)?|(?:mon|tues|wednes|thurs|fri|satur|sun|to|yester)day|tomorrow"
    r"|next|last|this|ago|(?:minute|hour|day|week|month|year)s?|morning|afternoon|evening|noon"
    r"|[ap]m|utc|st|nd|rd|th|at|on|in|of|to|the|t|z"
)


def differing_texts(first: list[Call], second: list[Call]) -> list[tuple[str, str]] | None:
    """Pairs the free texts in which two sets of calls differ. None if anything else differs."""
    first_by_shape, second_by_shape = _texts_by_shape(first), _texts_by_shape(second)
    if first_by_shape.keys() != second_by_shape.keys():
        return None
    pairs: list[tuple[str, str]] = []
    for shape, first_calls in first_by_shape.items():
        second_calls = second_by_shape[shape]
        if len(first_calls) != len(second_calls):
            return None
        for texts in first_calls:
            closest = max(second_calls, key=partial(_overlap, texts))
            second_calls.remove(closest)
            pairs += [(text, other) for text, other in zip(texts, closest, strict=True) if text != other]
    return pairs


def is_free_text(key: str, value: str) -> bool:
    """Says whether an argument is prose. Identifiers, enums, numbers, dates and code are not."""
    key = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    words = value.split()
    is_date_or_number = all(map(_DATE_WORD.fullmatch, re.findall(r"[^\W\d_]+", value.lower())))
    if is_date_or_number or _EXACT_KEY.search(key) or _CODE.search(value):
        return False
    if _TEXT_KEY.search(key):
        return len(words) > 1 or not _IDENTIFIER.search(value)
    return len(words) >= _MIN_WORDS and sum(word.islower() for word in words) >= _MIN_WORDS - 1


def _texts_by_shape(calls: list[Call]) -> dict[str, list[list[str]]]:
    """Groups the calls' free texts by everything else in the call."""
    groups: dict[str, list[list[str]]] = {}
    for call in calls:
        texts: list[str] = []
        shape = dump([call["name"], _take_texts("", call["arguments"], texts)])
        groups.setdefault(shape, []).append(texts)
    return groups


def _take_texts(key: str, value: Any, texts: list[str]) -> Any:
    """Moves a value's free texts into `texts`, and returns the value with a placeholder for each."""
    if isinstance(value, dict):
        return {name: _take_texts(name, inner, texts) for name, inner in sorted(value.items())}
    if isinstance(value, list):
        return [_take_texts(key, inner, texts) for inner in value]
    if isinstance(value, str) and is_free_text(key, value):
        texts.append(value)
        return "\0text"
    return value


def _overlap(texts: list[str], others: list[str]) -> float:
    words = set(" ".join(texts).casefold().split())
    other_words = set(" ".join(others).casefold().split())
    return len(words & other_words) / max(len(words | other_words), 1)
