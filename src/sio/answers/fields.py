"""Answers in JSON, compared field by field. Each is canonical text, or None where there was no JSON."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache

WHOLE = "(whole)"
"""The one field of a value that is not an object."""


@lru_cache(maxsize=2**12)
def fields_of(answer: str | None) -> Mapping[str, str]:
    """Each value as JSON, by its dotted path. A list is one value, and so is an empty object."""
    if answer is None:
        return {}
    try:
        value = json.loads(answer)
        return _leaves(value, "") if isinstance(value, dict) else {WHOLE: answer}
    except RecursionError:
        return {WHOLE: answer}


def right_fields(answer: str | None, target: str) -> dict[str, bool]:
    """Over the fields that either has, so one that is missing is wrong, and so is one that is made up."""
    said, due = fields_of(answer), fields_of(target)
    return {name: said.get(name) == due.get(name) for name in (*due, *said)}


def share_right(answer: str | None, target: str) -> float:
    """1 only for the target itself."""
    right = right_fields(answer, target)
    return sum(right.values()) / len(right) if right else float(answer == target)


def changed_fields(answers: Collection[str | None]) -> dict[str, bool]:
    """Over the fields that any has: whether some two differ in its value, or in having it."""
    each = list(map(fields_of, answers))
    return {name: len({own.get(name) for own in each}) > 1 for fields in each for name in fields}


def _leaves(value: dict[str, object], path: str) -> dict[str, str]:
    leaves: dict[str, str] = {}
    for key, inner in value.items():
        plain = key and key != WHOLE and not {".", '"'} & set(key)  # or two paths could read the same
        name = path + (key if plain else json.dumps(key, ensure_ascii=False))
        if isinstance(inner, dict) and inner:
            leaves |= _leaves(inner, f"{name}.")
        else:
            leaves[name] = json.dumps(inner, ensure_ascii=False)
    return leaves
