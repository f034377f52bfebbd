"""Reads tool calls from a response, in the JSON, XML and Python forms that models write them in."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from sio.answers.json_values import DECODER, as_list, dump, literal_value, load_value, parse_python

Call = dict[str, Any]
"""A tool's `name`, and its `arguments` as a dict."""

NO_TOOL = "no tool"
CHANNEL_CALL = re.compile(r"to=functions\.([\w.-]{1,128}+).{0,80}?<\|message\|>")  # gpt-oss
XML_ARGUMENT = re.compile(
    r"<parameter=([^<>\n]{1,128}+)>|<arg_key>([^<>\n]{1,128}+)</arg_key>\s*+<arg_value>"
)
"""Opens an argument in Qwen's XML or in GLM's. Neither says whether a value is a number or a string."""

_TAG = r"<\|?tool_calls?(?:_start)?\|?>|\[TOOL_CALLS\]|<\|python_(?:tag|start)\|>"
# A tag, which may name the tool and leave only the arguments to JSON; or, with no tag, JSON itself.
_JSON_OPENING = re.compile(
    rf"(?:{CHANNEL_CALL.pattern}|<function=([\w.-]++)>|\[TOOL_CALLS\]\s*+([\w.-]++)\[ARGS\]"
    rf"|(?:{_TAG})(?!\s*+<function=))\s*+(?:```(?:json)?\s*+)?"
    r"""|(?=(?:\[\s*+)?\{\s*+["'])"""
)
_CALL_KEY = re.compile(r"""["'](?:name|function|arguments|parameters)["']\s*+:""")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_WRAPPER_KEYS = ("function", "function_call", "functionCall")

_XML_OPENING = re.compile(
    r"<function=([\w.-]++)>\s*+(?=<parameter=|</function>)"
    r"|<tool_call>\s*+([\w.-]++)\s*+(?=<arg_key>|</tool_call>)"
)
_PYTHON_START = r"\s*+(?:\[\s*+)?[A-Za-z_][\w.]*+\("
_PYTHON_OPENING = re.compile(rf"(?:{_TAG})(?={_PYTHON_START})")
_PYTHON_CLOSING = re.compile(r"</tool_calls?>|<\|\w{1,20}\|>")
_PYTHON_WITH_KEYWORDS = re.compile(rf"{_PYTHON_START}\s*+(?:\w++\s*+=|\))")


def canonical_calls(response: str, tools: Collection[str] = ()) -> str | None:
    """Returns one call, a sorted list of several, or `NO_TOOL`. Returns None if any call is malformed.

    An object that has a name and no arguments, such as `{"name": "Maya"}`, may be an ordinary answer. It is
    a call only if it is tagged as one, stands beside one, or names one of `tools`.
    """
    try:
        return dump_calls(_xml_calls(response) or _python_calls(response) or _json_calls(response, tools))
    except (ValueError, RecursionError):
        return None


def dump_calls(calls: list[Call]) -> str:
    if not calls:
        return NO_TOOL
    return dump(sorted(calls, key=dump) if len(calls) > 1 else calls[0])


def load_calls(answer: str) -> list[Call]:
    """Returns the calls in a canonical answer or target. A bare name is a call with no arguments."""
    if answer.startswith(("{", "[")):
        return as_list(json.loads(answer))
    return [] if answer == NO_TOOL else [{"name": answer, "arguments": {}}]


def called_tools(answer: str) -> list[str]:
    """Returns the names in a canonical answer or target."""
    return [call["name"] for call in load_calls(answer)]


def called_tool(answer: str) -> str | None:
    return next(iter(called_tools(answer)), None)


def _json_calls(text: str, tools: Collection[str]) -> list[Call]:
    calls = []
    bare_names = []
    for value, is_tagged in _json_objects(text):
        if is_tagged or _has_arguments(value):
            calls.append(_as_call(value))
        elif isinstance(value, dict) and value.keys() - {"type", "id"} == {"name"}:
            bare_names.append(value)
    return calls + [_as_call(value) for value in bare_names if calls or str(value["name"]) in tools]


def _json_objects(text: str) -> Iterator[tuple[Any, bool]]:
    """Yields each JSON value that may be a call, and whether something marks it as one."""
    end = 0
    while opening := _JSON_OPENING.search(text, end):
        is_tagged = bool(opening[0])
        try:
            value, end = DECODER.raw_decode(text, opening.end())
        except ValueError:
            if is_tagged or _CALL_KEY.search(text, opening.end()):
                raise
            return
        if opening.lastindex:
            value = {"name": opening[opening.lastindex], "arguments": value}
        elif isinstance(value, dict) and "tool_calls" in value:  # a whole message
            value = value["tool_calls"] or []
            is_tagged = True
        for entry in as_list(value):
            yield entry, is_tagged


def _has_arguments(value: Any) -> bool:
    """Tells a call from an ordinary answer in JSON, such as `{"name": "Ada", "function": "engineer"}`."""
    if not isinstance(value, dict):
        return False
    if "arguments" in value or value.get("type") in ("function", "tool_use"):
        return True
    if any(isinstance(value.get(key), dict) for key in _WRAPPER_KEYS):
        return True
    if "name" not in value and isinstance(value.get("function"), str):
        return value.keys() <= {"function", "id", *_ARGUMENT_KEYS}
    parameters = value.get("parameters")
    is_encoded = isinstance(parameters, str) and parameters.startswith("{")
    return is_encoded or any(isinstance(value.get(key), dict) for key in _ARGUMENT_KEYS if "name" in value)


def _as_call(value: Any) -> Call:
    match value:
        case {"function": dict(inner)} | {"function_call": dict(inner)} | {"functionCall": dict(inner)}:
            return _as_call(inner)
        case {"name": str(name), **rest} | {"function": str(name), **rest} if name:
            arguments = next((rest[key] for key in _ARGUMENT_KEYS if key in rest), None)
            if isinstance(arguments, str):
                arguments = DECODER.decode(arguments.strip() or "{}")
            if isinstance(arguments, dict | None):
                return {"name": name, "arguments": arguments or {}}
    raise ValueError("The value is not a call.")


def _xml_calls(text: str) -> list[Call]:
    calls = []
    end = 0
    while opening := _XML_OPENING.search(text, end):
        is_qwen = opening[1] is not None
        end = text.index("</function>" if is_qwen else "</tool_call>", opening.end())
        body = text[opening.end() : end]
        arguments = _xml_arguments(body, "</parameter>" if is_qwen else "</arg_value>")
        calls.append({"name": opening[1] or opening[2], "arguments": arguments})
    return calls


def _xml_arguments(body: str, closing_tag: str) -> dict[str, Any]:
    arguments = {}
    end = 0
    while opening := XML_ARGUMENT.search(body, end):
        end = body.index(closing_tag, opening.end())
        text = body[opening.end() : end].strip()
        arguments[opening[1] or opening[2]] = _xml_value(text)
    return arguments


def _xml_value(text: str) -> Any:
    """Chat templates write a string bare, and any other value as JSON or as Python prints it."""
    with suppress(ValueError):
        is_structured = text.startswith(("[", "{")) or text in ("True", "False", "None")
        return load_value(text) if is_structured else DECODER.decode(text)
    return text


def _python_calls(text: str) -> list[Call]:
    """Reads calls such as `[book(floor=2)]` after a tag, as the whole text, or as its last line or fence."""
    _, *tagged = _PYTHON_OPENING.split(text)
    if tagged:
        return [call for part in tagged for call in _parse_python_calls(_PYTHON_CLOSING.split(part)[0])]
    text = _PYTHON_CLOSING.sub("", text).strip()
    if _PYTHON_WITH_KEYWORDS.match(text):
        with suppress(ValueError):
            return _parse_python_calls(text)
        return _parse_python_calls(text.partition("\n")[0])
    if re.match(_PYTHON_START, text) and text.endswith((")", ")]")) and _is_python(text):
        raise ValueError("Arguments without names cannot be compared.")

    if text.endswith("```"):
        ending = text.removesuffix("```").rpartition("```")[2].partition("\n")[2]
    else:
        ending = "" if "```" in text else text.rpartition("\n")[2]
    if _PYTHON_WITH_KEYWORDS.match(ending):
        with suppress(ValueError):  # an answer may end with other code
            return _parse_python_calls(ending)
    return []


def _is_python(text: str) -> bool:
    with suppress(ValueError):
        return bool(parse_python(text))
    return False


def _parse_python_calls(text: str) -> list[Call]:
    calls: list[Call] = []
    for statement in parse_python(text):
        match statement:
            case ast.Expr(ast.List(nodes) | ast.Tuple(nodes)):
                calls += map(_python_call, nodes)
            case ast.Expr(node):
                calls.append(_python_call(node))
            case _:
                raise ValueError("The statement is not a call.")
    return calls


def _python_call(node: ast.expr) -> Call:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("The expression is not a call with named arguments.")
    name = ast.unparse(node.func)
    if not re.fullmatch(r"[\w.]+", name):
        raise ValueError("The call is not to a named tool.")
    return {
        "name": name,
        "arguments": {keyword.arg: literal_value(keyword.value) for keyword in node.keywords},
    }
