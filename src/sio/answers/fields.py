"""Compares JSON answers field by field. An answer is canonical text, or None where there was no JSON."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache

WHOLE = "(whole)"
"""The name of the one field of a value that is not an object."""


@lru_cache(maxsize=2**12)
def fields_of(answer: str | None) -> Mapping[str, str]:
    """Returns each value as JSON, by its dotted path. A list is one value, and so is an empty object."""
    if answer is None:
        return {}
    try:
        value = json.loads(answer)
        return _flatten(value, prefix="") if isinstance(value, dict) else {WHOLE: answer}
    except RecursionError:
        return {WHOLE: answer}


def right_fields(answer: str | None, target: str) -> dict[str, bool]:
    """Says whether each field of the answer or the target is right. A missing or made-up one is wrong."""
    actual = fields_of(answer)
    expected = fields_of(target)
    return {name: actual.get(name) == expected.get(name) for name in (*expected, *actual)}


def share_right(answer: str | None, target: str) -> float:
    """Returns the share of fields that are right, which is 1 only for the target itself."""
    is_right = right_fields(answer, target)
    return sum(is_right.values()) / len(is_right) if is_right else float(answer == target)


def changed_fields(answers: Collection[str | None]) -> dict[str, bool]:
    """Says for each field of any answer whether two answers differ in its value, or in having it."""
    flattened = [fields_of(answer) for answer in answers]
    changed = {}
    for name in dict.fromkeys(name for fields in flattened for name in fields):
        values = {fields.get(name) for fields in flattened}
        changed[name] = len(values) > 1
    return changed


def _flatten(value: dict[str, object], prefix: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for key, inner in value.items():
        needs_quotes = key in ("", WHOLE) or "." in key or '"' in key  # or two paths could read the same
        path = prefix + (json.dumps(key, ensure_ascii=False) if needs_quotes else key)
        if isinstance(inner, dict) and inner:
            fields |= _flatten(inner, prefix=f"{path}.")
        else:
            fields[path] = json.dumps(inner, ensure_ascii=False)
    return fields
