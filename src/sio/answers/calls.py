"""JSON in a response: one value, or calls to tools."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

NO_TOOL = "no tool"
CHANNEL_CALL = re.compile(r"to=functions\.([\w.-]{1,128}+).{0,80}?<\|message\|>")  # gpt-oss

# A tag, which may name the tool and leave only the arguments to JSON; or, with no tag, JSON itself.
_OPENING = re.compile(
    rf"(?:{CHANNEL_CALL.pattern}|<function=([\w.-]++)>|\[TOOL_CALLS\]\s*+([\w.-]++)\[ARGS\]"
    r"|<\|?tool_calls?\|?>|\[TOOL_CALLS\]|<\|python_tag\|>)\s*+(?:```(?:json)?\s*+)?"
    r"""|(?=(?:\[\s*+)?\{\s*+["'])"""
)
_CALL_KEY = re.compile(r"""["'](?:name|function|arguments|parameters)["']\s*+:""")
_DECODER = json.JSONDecoder(parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)


def canonical_json(response: str) -> str | None:
    """The response's one value, bare or in its first code fence. A string in it may hold a fence too."""
    with suppress(ValueError, RecursionError):
        return _dump(_DECODER.decode(response))
    if fence := re.search(r"```(?:json)?\s*", response, re.IGNORECASE):
        with suppress(ValueError, RecursionError):
            value, end = _DECODER.raw_decode(response, fence.end())
            return _dump(value) if response[end:].lstrip().startswith("```") else None
    return None


def canonical_calls(response: str) -> str | None:
    """One call, a sorted list of several, or `NO_TOOL`. None if any is malformed."""
    try:
        calls = sorted(_calls(response), key=_dump)
        return _dump(calls if len(calls) > 1 else calls[0]) if calls else NO_TOOL
    except (ValueError, RecursionError):
        return None


def called_tools(answer: str) -> list[str]:
    """The names in a canonical answer or target."""
    if not answer.startswith(("{", "[")):
        return [] if answer == NO_TOOL else [answer]
    return [call["name"] for call in _as_list(json.loads(answer))]


def called_tool(answer: str) -> str | None:
    return next(iter(called_tools(answer)), None)


def _calls(text: str) -> Iterator[dict[str, Any]]:
    end = 0
    while opening := _OPENING.search(text, end):
        tagged = bool(opening[0])
        try:
            value, end = _DECODER.raw_decode(text, opening.end())
        except ValueError:
            if tagged or _CALL_KEY.search(text, opening.end()):
                raise
            return
        if opening.lastindex:
            value = {"name": opening[opening.lastindex], "arguments": value}
        elif isinstance(value, dict) and "tool_calls" in value:  # a whole message
            value = value["tool_calls"] or []
        yield from (_call(item) for item in _as_list(value) if tagged or _is_call(item))


def _is_call(value: Any) -> bool:
    """`{"name": "Ada", "born": 1815}` is an answer in JSON."""
    keys = value.keys() if isinstance(value, dict) else set()
    return bool(keys & {"function", "arguments", "parameters"}) or keys - {"type", "id"} == {"name"}


def _call(value: Any) -> dict[str, Any]:
    match value:
        case {"function": dict(function)}:
            return _call(function)
        case {"name": str(name), **rest} | {"function": str(name), **rest} if name:
            arguments = next((rest[key] for key in ("arguments", "parameters", "args") if key in rest), None)
            if isinstance(arguments, str):
                arguments = _DECODER.decode(arguments.strip() or "{}")
            if isinstance(arguments, dict | None):
                return {"name": name, "arguments": arguments or {}}
    raise ValueError("not a call")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _dump(value: Any) -> str:
    # An escape for half a character would make the answer impossible to store.
    return json.dumps(value, sort_keys=True, ensure_ascii=False).encode(errors="replace").decode()
