"""Translates a request to OpenAI's Responses API into a chat completion body."""

from typing import Any

from sio.logs.formats import chat
from sio.logs.formats.chat import JsonObject, no_counterpart
from sio.logs.formats.settings import translate_settings


def from_responses(request: JsonObject) -> JsonObject:
    body = chat.without_nulls(request)
    translate_settings(body, is_responses=True)
    instructions = body.pop("instructions", None)
    opening = [{"role": "system", "content": instructions}] if instructions else []
    body["messages"] = opening + responses_messages(body.pop("input"))
    if tools := body.pop("tools", None):
        body["tools"] = list(map(chat.function_tool, tools))
    if "max_output_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_output_tokens")
    if body.get("top_logprobs"):
        body["logprobs"] = True
    else:
        body.pop("top_logprobs", None)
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
