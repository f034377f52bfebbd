"""Reads the calls that a target expects, and checks a response's calls against them.

The Berkeley Function Calling Leaderboard (BFCL) lists the accepted values of each argument, as in
`[{"book": {"floor": [2], "note": ["", "quiet"]}}]`, where `""` means that the argument may be left out. In
canonical form, such a call has its first accepted `arguments`, and keeps the lists under `accepted`.
"""

import re
from collections.abc import Callable
from typing import Any

from sio.answers.calls import NO_TOOL, Call, canonical_calls, dump_calls, load_calls
from sio.answers.json_values import as_list, dump, load_value

TOOL_NAME = re.compile(r"[\w.:/-]*\w")
_OMITTED = ""
_LOOKS_LIKE_A_CALL = re.compile(r"[\[{<]|```|[\w.-]++\(|[\w.-]*_[\w.-]*+, ?[\w.-]++(?:,|$)")


def read_target(cell: str) -> str | None:
    """Returns a target's canonical calls, `NO_TOOL` for a reply in prose, or None if it cannot be read."""
    try:
        value = load_value(cell) if cell.startswith(("[", "{")) else None
    except ValueError:
        value = None
    if value is None:
        calls = canonical_calls(cell)
        return None if calls == NO_TOOL and _LOOKS_LIKE_A_CALL.match(cell) else calls
    if not value or _is_message_without_calls(value):
        return NO_TOOL
    try:
        return dump_calls([call for entry in as_list(value) for call in _expected_calls(entry)])
    except (ValueError, RecursionError):
        return None


def satisfies(answer: str, target: str, untyped: bool = False) -> bool:
    """Says whether the calls of a canonical answer are those that a canonical target expects.

    `untyped` says that the response's form could not tell the number 2 from the string "2".
    """
    calls, expected = load_calls(answer), load_calls(target)
    if not target.startswith(("{", "[")) and target != NO_TOOL:  # a bare name accepts any arguments
        return {call["name"] for call in calls} == {target}
    if len(calls) != len(expected):
        return False
    fits = [[_call_fits(call, wanted, untyped) for wanted in expected] for call in calls]
    if len(calls) <= 1:
        return all(map(all, fits))

    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    rows, columns = linear_sum_assignment(fits, maximize=True)
    return all(fits[row][column] for row, column in zip(rows, columns, strict=True))


def _is_message_without_calls(value: Any) -> bool:
    is_message = isinstance(value, dict) and ("tool_calls" in value or value.get("role") == "assistant")
    return (
        is_message and canonical_calls(dump(value)) == NO_TOOL and not isinstance(value.get("content"), list)
    )


def _expected_calls(entry: Any) -> list[Call]:
    if isinstance(entry, str) and TOOL_NAME.fullmatch(entry):
        return [{"name": entry, "arguments": {}, "accepted": None}]
    names = [str(entry.get("name"))] if isinstance(entry, dict) else []
    calls = canonical_calls(entry if isinstance(entry, str) else dump(entry), names)
    if calls not in (None, NO_TOOL):
        return load_calls(str(calls))
    if calls is None or not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError("The entry is not a call.")

    [(name, arguments)] = entry.items()
    if not isinstance(arguments, dict):
        raise ValueError("The entry has no arguments.")
    if not _lists_accepted_values(arguments):
        return [{"name": name, "arguments": arguments}]
    return [{"name": name, "arguments": _first_accepted(arguments), "accepted": arguments}]


def _lists_accepted_values(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(values, list) for values in value.values())


def _first_accepted(value: Any) -> Any:
    """Returns the shortest right value: what may be left out is left out."""
    if isinstance(value, list):
        return list(map(_first_accepted, value))
    if not _lists_accepted_values(value):
        return value
    return {key: _first_accepted(values[0]) for key, values in value.items() if not _is_optional(values)}


def _is_optional(values: list[Any]) -> bool:
    return not values or _OMITTED in values


def _call_fits(call: Call, expected: Call, untyped: bool) -> bool:
    if call["name"] != expected["name"]:
        return False
    spell = _untyped_spelling if untyped else dump
    if "accepted" not in expected:
        arguments, wanted = call["arguments"], expected["arguments"]
        return arguments.keys() == wanted.keys() and all(
            spell(arguments[k]) == spell(wanted[k]) for k in wanted
        )
    return expected["accepted"] is None or _is_accepted(call["arguments"], expected["accepted"], spell)


def _is_accepted(value: Any, accepted: Any, spell: Callable[[Any], str]) -> bool:
    if isinstance(value, dict) and _lists_accepted_values(accepted):
        if any(key not in value and not _is_optional(values) for key, values in accepted.items()):
            return False
        return all(
            any(_is_accepted(inner, option, spell) for option in accepted.get(key, ()))
            for key, inner in value.items()
        )
    if isinstance(value, list) and isinstance(accepted, list):
        pairs = zip(value, accepted, strict=False)
        return len(value) == len(accepted) and all(_is_accepted(*pair, spell) for pair in pairs)
    return _without_case_or_spaces(spell(value)) == _without_case_or_spaces(spell(accepted))


def _untyped_spelling(value: Any) -> str:
    return value.strip() if isinstance(value, str) else dump(value)


def _without_case_or_spaces(text: str) -> str:
    return "".join(text.casefold().split())
