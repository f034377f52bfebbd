"""Reads model calls from OpenTelemetry spans, in the three conventions that instrumentations write.

They are the GenAI conventions (`gen_ai.input.messages`), their older flat form (`gen_ai.prompt.0.role`), and
OpenInference (`llm.input_messages.0.message.role`).
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sio.logs.formats import chat
from sio.logs.formats.chat import TRUNCATED, JsonObject, UnusableRequest, no_counterpart

_CHAT_OPERATIONS = ("chat", "generate_content", "text_completion")
_MESSAGE_KEYS = ("gen_ai.input.messages", "gen_ai.prompt.", "llm.input_messages.")
_SETTINGS = {name: name for name in ("model", "temperature", "top_p", "top_k", "max_tokens", "seed")}
_SETTINGS |= {name: name for name in ("frequency_penalty", "presence_penalty")}
_SETTINGS |= {"stop_sequences": "stop", "choice.count": "n"}
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


def spans_in(export: JsonObject) -> Iterator[JsonObject]:
    """Yields the spans of an OTLP export, or its log records, which may carry the same attributes."""
    for outer, inner, leaves in (
        ("resourceSpans", "scopeSpans", "spans"),
        ("resourceLogs", "scopeLogs", "logRecords"),
    ):
        for resource in export.get(outer, []):
            for scope in resource.get(inner, []):
                yield from scope.get(leaves, [])


def attributes_of(span: JsonObject) -> JsonObject:
    """Returns the attributes of a span and of its events. They may be a list, as in OTLP, or a map."""
    attributes: JsonObject = {}
    for holder in (*(span.get("events") or []), span):
        listed = holder.get("attributes") or {}
        attributes |= listed if isinstance(listed, dict) else _key_values(listed)
    return attributes


def _key_values(pairs: list[JsonObject]) -> JsonObject:
    return {pair["key"]: _any_value(pair.get("value", {})) for pair in pairs}


def _any_value(value: JsonObject) -> Any:
    match value:
        case {"intValue": number}:
            return int(number)  # OTLP writes 64-bit integers as strings
        case {"arrayValue": array}:
            return list(map(_any_value, array.get("values", [])))
        case {"kvlistValue": pairs}:
            return _key_values(pairs.get("values", []))
    return next(iter(value.values()), None)


def is_model_call(attributes: JsonObject) -> bool:
    """An agent's span may repeat the messages of the calls under it, and is not one itself."""
    if "openinference.span.kind" in attributes:
        return attributes["openinference.span.kind"] == "LLM"
    if "gen_ai.operation.name" in attributes:
        return attributes["gen_ai.operation.name"] in _CHAT_OPERATIONS
    return attributes.get("llm.request.type") != "embedding" and _has_key(attributes, _MESSAGE_KEYS)


def _has_key(attributes: JsonObject, prefixes: str | tuple[str, ...]) -> bool:
    return any(key.startswith(prefixes) for key in attributes)


def from_span(span: JsonObject, attributes: JsonObject) -> tuple[JsonObject, Any]:
    """Returns a span's request and its response."""
    if int(span.get("droppedAttributesCount") or 0):
        raise UnusableRequest(TRUNCATED)
    if "gen_ai.input.messages" in attributes:
        request = _settings(attributes) | _gen_ai_request(attributes)
    elif _has_key(attributes, "llm.input_messages."):
        request = _open_inference_request(attributes)
    elif _has_key(attributes, "gen_ai.prompt.0."):
        request = _settings(attributes) | _flat_request(attributes)
    elif _has_key(attributes, "gen_ai.prompt.1"):
        raise UnusableRequest(TRUNCATED)
    else:
        raise UnusableRequest("the trace does not record the messages")
    return request, _response(attributes)


def _response(attributes: JsonObject) -> Any:
    with suppress(UnusableRequest, KeyError, TypeError, AttributeError):
        outputs = chat.decoded(attributes.get("gen_ai.output.messages", []))
        return [
            *(_gen_ai_messages(output, drop_reasoning=True)[-1] for output in outputs),
            *map(_open_inference_message, _numbered(attributes, "llm.output_messages")),
            *(
                _flat_message({"role": "assistant"} | each)
                for each in _numbered(attributes, "gen_ai.completion")
            ),
        ]
    return None


def _settings(attributes: JsonObject) -> JsonObject:
    settings = {field: attributes.get(f"gen_ai.request.{key}") for key, field in _SETTINGS.items()}
    if attributes.get("gen_ai.output.type") == "json":
        settings["response_format"] = {"type": "json_object"}
    return chat.without_nulls(settings)


def _with_tools(messages: list[JsonObject], tools: list[JsonObject]) -> JsonObject:
    if not tools:
        return {"messages": messages}
    return {"messages": messages, "tools": list(map(chat.function_tool, tools))}


def _gen_ai_request(attributes: JsonObject) -> JsonObject:
    messages = []
    if instructions := chat.decoded(attributes.get("gen_ai.system_instructions")):
        parts = [chat.text_part(instructions)] if isinstance(instructions, str) else map(_part, instructions)
        messages.append(chat.turn("system", list(parts), []))
    logged = chat.decoded(attributes["gen_ai.input.messages"])
    last_user_turn = chat.last_user_turn(logged)
    for index, message in enumerate(logged):
        messages += _gen_ai_messages(message, drop_reasoning=index < last_user_turn)
    return _with_tools(messages, chat.decoded(attributes.get("gen_ai.tool.definitions", [])))


def _gen_ai_messages(message: JsonObject, drop_reasoning: bool) -> list[JsonObject]:
    if "parts" not in message:
        return [message]
    results, parts, calls = [], [], []
    for part in message["parts"]:
        if part["type"] == "tool_call":
            calls.append(chat.tool_call(part.get("id"), part["name"], part.get("arguments") or {}))
        elif part["type"] == "tool_call_response":
            result = part["result"] if "result" in part else part["response"]
            results.append(chat.tool_result(part.get("id"), [chat.text_part(chat.as_text(result))]))
        elif not (drop_reasoning and part["type"] in ("reasoning", "thinking")):
            parts.append(_part(part))
    return results if results and not parts else [*results, chat.turn(message["role"], parts, calls)]


def _part(part: JsonObject) -> JsonObject:
    match part:
        case {"type": "text", "content": str(text)}:
            return chat.text_part(text)
        case {"type": "text"}:
            raise UnusableRequest(TRUNCATED)
        case {"type": "uri", "modality": "image", "uri": uri}:
            return chat.image_part(uri)
        case {"type": "blob", "modality": "image", "mime_type": media_type, "content": data}:
            return chat.image_part(chat.data_url(media_type, data))
        case {"type": "blob", "mime_type": media_type, "content": data} if media_type in _AUDIO_FORMATS:
            return {
                "type": "input_audio",
                "input_audio": {"data": data, "format": _AUDIO_FORMATS[media_type]},
            }
        case {"type": "file", "file_id": file_id}:
            return {"type": "file", "file": {"file_id": file_id}}
    raise no_counterpart(f"parts.{part['type']}")


def _numbered(attributes: JsonObject, prefix: str) -> list[JsonObject]:
    """Gathers `prefix.0.key`, `prefix.1.key` and so on into one object for each number."""
    entries: dict[int, JsonObject] = {}
    for key, value in attributes.items():
        if key.startswith(f"{prefix}."):
            number, _, rest = key[len(prefix) + 1 :].partition(".")
            if number.isdecimal():
                entries.setdefault(int(number), {})[rest] = value
    if sorted(entries) != list(range(len(entries))):  # a span has a limit on its number of attributes
        raise UnusableRequest(TRUNCATED)
    return [entries[number] for number in range(len(entries))]


def _flat_request(attributes: JsonObject) -> JsonObject:
    messages = list(map(_flat_message, _numbered(attributes, "gen_ai.prompt")))
    return _with_tools(messages, _numbered(attributes, "llm.request.functions"))


def _flat_message(fields: JsonObject) -> JsonObject:
    calls = [
        chat.tool_call(call.get("id"), call["name"], call.get("arguments", {}))
        for call in _numbered(fields, "tool_calls")
    ]
    content = fields.get("content")
    if isinstance(content, str) and content.startswith('[{"type":') and fields["role"] != "tool":
        content = chat.decoded(content)
    return _message(fields["role"], content, calls, fields.get("tool_call_id"))


def _message(role: str, content: Any, calls: list[JsonObject], call_id: str | None) -> JsonObject:
    if calls:
        return {"role": role, "content": content or None, "tool_calls": calls}
    if role == "tool":
        return chat.tool_result(call_id, []) | {"content": content or ""}
    if content is None:
        raise UnusableRequest(TRUNCATED)
    return {"role": role, "content": content}


def _open_inference_request(attributes: JsonObject) -> JsonObject:
    """`input.value` is preferred, since it holds the whole request where a client was instrumented."""
    with suppress(UnusableRequest):
        match chat.decoded(attributes.get("input.value")):
            case {"model": _, "messages": [{"role": _}, *_]} | {"model": _, "input": _} as request:
                return dict(request)
    parameters = chat.decoded(attributes.get("llm.invocation_parameters", {}))
    known = (
        *_SETTINGS.values(),
        "max_completion_tokens",
        "response_format",
        "tool_choice",
        "reasoning_effort",
    )
    settings = {"model": attributes.get("llm.model_name")} | {
        key: value for key, value in parameters.items() if key in known
    }
    messages = list(map(_open_inference_message, _numbered(attributes, "llm.input_messages")))
    tools = [chat.decoded(tool["tool.json_schema"]) for tool in _numbered(attributes, "llm.tools")]
    return chat.without_nulls(settings) | _with_tools(messages, tools or parameters.get("tools"))


def _open_inference_message(fields: JsonObject) -> JsonObject:
    calls = [
        chat.tool_call(
            call.get("tool_call.id"),
            call["tool_call.function.name"],
            call.get("tool_call.function.arguments", {}),
        )
        for call in _numbered(fields, "message.tool_calls")
    ]
    parts = list(map(_open_inference_part, _numbered(fields, "message.contents")))
    content = parts or fields.get("message.content")
    return _message(fields["message.role"], content, calls, fields.get("message.tool_call_id"))


def _open_inference_part(fields: JsonObject) -> JsonObject:
    match fields:
        case {"message_content.type": "text", "message_content.text": text}:
            return chat.text_part(text)
        case {"message_content.image.image.url": url} | {"message_content.image.url": url}:
            return chat.image_part(url)
    raise no_counterpart(f"message_content.{fields.get('message_content.type')}")
