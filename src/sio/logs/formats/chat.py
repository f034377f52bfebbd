"""Builds the pieces of a chat completion body, for the modules that translate other formats into one."""

import json
from collections.abc import Mapping
from typing import Any

from sio.support.errors import UserError

JsonObject = dict[str, Any]

TRUNCATED = "the logger truncated or hid part of the request"
_MAX_NAME_SHOWN = 40


class UnusableRequest(UserError):
    """A request that cannot be sent as it was. The message gives the reason, without the request's place."""


def no_counterpart(field: object) -> UnusableRequest:
    return UnusableRequest(f"`{str(field)[:_MAX_NAME_SHOWN]}` has no counterpart in Chat Completions")


def without_nulls(fields: Mapping[str, Any]) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def decoded(value: Any) -> Any:
    """Tracing tools often store JSON as a string. One that does not parse was cut short."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise UnusableRequest(TRUNCATED) from None


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> JsonObject:
    return {"type": "image_url", "image_url": without_nulls({"url": url, "detail": detail})}


def data_url(media_type: str, base64_data: str) -> str:
    return f"data:{media_type};base64,{base64_data}"


def content_of(parts: list[JsonObject]) -> str | list[JsonObject]:
    """One text part is written as a plain string, which every server accepts."""
    if not parts:
        return ""
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts


def tool_call(call_id: str | None, name: str, arguments: Any) -> JsonObject:
    if not call_id:
        raise UnusableRequest("a tool call was logged without its id")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": as_text(arguments)}}


def tool_result(call_id: str | None, parts: list[JsonObject]) -> JsonObject:
    if not call_id:
        raise UnusableRequest("a tool's result was logged without its call's id")
    if any(part["type"] != "text" for part in parts):
        raise UnusableRequest("an image or a file in a tool's result has no counterpart in Chat Completions")
    return {"role": "tool", "tool_call_id": call_id, "content": content_of(parts)}


def turn(role: str, parts: list[JsonObject], calls: list[JsonObject]) -> JsonObject:
    if not calls:
        return {"role": role, "content": content_of(parts)}
    return {"role": role, "content": content_of(parts) or None, "tool_calls": calls}


def function_tool(tool: Mapping[str, Any]) -> JsonObject:
    """Returns a tool's definition in the chat form, from that of any of the APIs."""
    if isinstance(tool.get("function"), dict):
        return dict(tool)
    if tool.get("type") not in (None, "function") and "input_schema" not in tool:
        raise no_counterpart(f"tools.{tool['type']}")
    if tool.get("defer_loading"):
        raise no_counterpart("tools.defer_loading")
    if tool.get("input_examples"):
        raise no_counterpart("tools.input_examples")
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": decoded(tool.get("parameters", tool.get("input_schema"))),
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": without_nulls(function)}


def last_user_turn(messages: list[JsonObject]) -> int:
    """Returns the index of the last message that the user wrote, which a tool's result is not."""
    for index in reversed(range(len(messages))):
        content = messages[index].get("content")
        blocks = content if isinstance(content, list) else []
        is_result = any(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks)
        if messages[index].get("role") == "user" and not is_result:
            return index
    return -1
