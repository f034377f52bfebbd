"""Translates a request to Anthropic's Messages API into a chat completion body.

`top_k` and `thinking` are kept as they are, since the servers that have them take them under these names.
"""

from typing import Any

from sio.logs.formats import chat
from sio.logs.formats.chat import JsonObject, no_counterpart
from sio.logs.formats.settings import translate_settings

_DROPPED = ["anthropic_version", "anthropic_beta", "betas", "cache_control", "inference_geo", "service_tier"]
_DROPPED += ["diagnostics", "speed", "user_profile_id", "workspace_id"]
_TELLING_FIELDS = (
    "system",
    "stop_sequences",
    "output_config",
    "output_format",
    "anthropic_version",
    "mcp_servers",
    "container",
    "context_management",
)
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_TELLING_BLOCKS = ("tool_use", "tool_result", "server_tool_use", "search_result", *_THINKING_BLOCKS)
_TELLING_TOOL_CHOICES = ("tool", "any", "auto", "none")


def is_anthropic(body: JsonObject) -> bool:
    """A request with none of these signs is a valid chat completion body as it stands."""
    if any(body.get(field) is not None for field in _TELLING_FIELDS):
        return True
    if any("input_schema" in tool or ("name" in tool and "type" in tool) for tool in body.get("tools") or []):
        return True
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") in _TELLING_TOOL_CHOICES:
        return True
    contents = [
        message["content"] for message in body["messages"] if isinstance(message.get("content"), list)
    ]
    blocks = (block for content in contents for block in content if isinstance(block, dict))
    return any(block.get("type") in _TELLING_BLOCKS or "source" in block for block in blocks)


def from_anthropic(request: JsonObject) -> JsonObject:
    body = {field: value for field, value in chat.without_nulls(request).items() if field not in _DROPPED}
    translate_settings(body, is_responses=False)
    system = body.pop("system", None)
    messages = [chat.turn("system", _parts(system), [])] if system else []
    last_user_turn = chat.last_user_turn(body["messages"])
    for index, message in enumerate(body["messages"]):
        messages += anthropic_messages(message, drop_thinking=index < last_user_turn)
    body["messages"] = messages
    if tools := body.pop("tools", None):
        body["tools"] = list(map(chat.function_tool, tools))
    if user := body.pop("metadata", {}).get("user_id"):
        body["user"] = user
    return body


def anthropic_messages(message: JsonObject, drop_thinking: bool) -> list[JsonObject]:
    """Translates one message. Each tool's result in it becomes a message of its own."""
    if not isinstance(message.get("content"), list):
        return [message]
    results, parts = [], []
    calls = list(message.get("tool_calls") or [])
    for block in message["content"]:
        if block["type"] == "tool_use":
            calls.append(chat.tool_call(block["id"], block["name"], block["input"]))
        elif block["type"] == "tool_result":
            if block.get("is_error"):
                raise no_counterpart("tool_result.is_error")
            results.append(chat.tool_result(block["tool_use_id"], _parts(block.get("content") or "")))
        elif not (drop_thinking and block["type"] in _THINKING_BLOCKS):
            parts.append(_part(block))
    if results and not parts:
        return results
    return [*results, message | chat.turn(message["role"], parts, calls)]


def _parts(content: Any) -> list[JsonObject]:
    return [chat.text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(block: JsonObject) -> JsonObject:
    match block:
        case {"type": "text", "text": str(text)}:
            return chat.text_part(text)
        case {"citations": {"enabled": True}}:
            raise no_counterpart("citations")
        case {"type": "image_url" | "file"}:
            return block
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return chat.image_part(url)
        case {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            return chat.image_part(chat.data_url(media_type, data))
        case {"type": "document", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            if block.get("context"):
                raise no_counterpart("document.context")
            name = block.get("title") or "document.pdf"
            return {"type": "file", "file": {"filename": name, "file_data": chat.data_url(media_type, data)}}
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return _document(block, text)
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _document(block, content)
        case {"type": "search_result", "content": content}:
            return _document(block, content)
        case {"type": "image" | "document", "source": {"type": source_type}}:
            raise no_counterpart(f"{block['type']}.source.{source_type}")
    raise no_counterpart(f"content.{block.get('type')}")


def _document(block: JsonObject, content: Any) -> JsonObject:
    """Writes a document of text in the tags that Anthropic's guide to long prompts recommends."""
    parts = _parts(content)
    if any(part["type"] != "text" for part in parts):
        raise no_counterpart("document.source.content")
    fields = {key: block[key] for key in ("source", "title", "context") if isinstance(block.get(key), str)}
    fields["document_content"] = "\n".join(part["text"] for part in parts)
    lines = [f"<{key}>{value}</{key}>" for key, value in fields.items()]
    return chat.text_part("\n".join(["<document>", *lines, "</document>"]))
