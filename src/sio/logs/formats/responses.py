"""Translates a request to OpenAI's Responses API into a chat completion body."""

from typing import Any

from sio.logs.formats import chat
from sio.logs.formats.chat import JsonObject, no_counterpart

# These draw on state that the provider holds, which the log does not have.
_REFUSED = ("previous_response_id", "conversation", "prompt", "context_management")
DELIVERY_FIELDS = (
    "access_programs",
    "background",
    "background_options",
    "image",
    "include",
    "max_tool_calls",
    "storage_routing",
    "truncation",
)
"""These say how a reply is delivered and stored, or limit the built-in tools, so they are dropped."""


def from_responses(request: JsonObject) -> JsonObject:
    body = {
        field: value for field, value in chat.without_nulls(request).items() if field not in DELIVERY_FIELDS
    }
    for field in _REFUSED:
        if body.pop(field, None):
            raise no_counterpart(field)
    instructions = body.pop("instructions", None)
    opening = [{"role": "system", "content": instructions}] if instructions else []
    body["messages"] = opening + responses_messages(body.pop("input"))
    if tools := body.pop("tools", None):
        body["tools"] = list(map(chat.function_tool, tools))
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = _tool_choice(body["tool_choice"])
    if "max_output_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_output_tokens")
    if body.get("top_logprobs"):
        body["logprobs"] = True
    else:
        body.pop("top_logprobs", None)
    _translate_text_and_reasoning(body)
    return body


def responses_messages(items: str | list[JsonObject]) -> list[JsonObject]:
    """Translates the items of a request's `input`, or of a reply's `output`."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[JsonObject] = []
    last_user_turn = chat.last_user_turn(items)
    for index, item in enumerate(items):
        match item.get("type") or "message":
            case "message":
                messages.append(chat.turn(item["role"], _parts(item["content"]), []))
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": None})
                call = chat.tool_call(item["call_id"], item["name"], item["arguments"])
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append(chat.tool_result(item["call_id"], _parts(item["output"])))
            case "reasoning" if index < last_user_turn:
                pass  # by default, the model is not shown the reasoning of earlier turns
            case other:
                raise no_counterpart(f"input.{other}")
    return messages


def _parts(content: Any) -> list[JsonObject]:
    return [chat.text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(part: JsonObject) -> JsonObject:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return chat.text_part(text)
        case {"type": "refusal"} | {"type": "input_audio"}:
            return part
        case {"type": "input_image", "image_url": str(url)}:
            return chat.image_part(url, part.get("detail"))
        case {"type": "input_image"}:
            raise no_counterpart("input_image.file_id")
        case {"type": "input_file", "file_url": str()}:
            raise no_counterpart("input_file.file_url")
        case {"type": "input_file"}:
            file = {key: part.get(key) for key in ("filename", "file_data", "file_id")}
            return {"type": "file", "file": chat.without_nulls(file)}
    raise no_counterpart(f"content.{part.get('type')}")


def _tool_choice(choice: JsonObject) -> JsonObject:
    if choice.get("type") != "allowed_tools":
        return chat.named_function(choice)
    allowed = {"mode": choice["mode"], "tools": list(map(chat.named_function, choice["tools"]))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _translate_text_and_reasoning(body: JsonObject) -> None:
    for key, value in chat.without_nulls(body.pop("text", {})).items():
        if key == "format":
            body["response_format"] = chat.response_format(value)
        elif key == "verbosity":
            body["verbosity"] = value
        else:
            raise no_counterpart(f"text.{key}")
    for key, value in chat.without_nulls(body.pop("reasoning", {})).items():
        if key == "effort":
            body["reasoning_effort"] = value
        elif key not in ("summary", "generate_summary", "context") and (key, value) != ("mode", "standard"):
            raise no_counterpart(f"reasoning.{key}")
