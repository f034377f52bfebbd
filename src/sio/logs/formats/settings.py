"""Translates the fields beside a request's messages, from other APIs into Chat Completions.

Servers such as vLLM ignore a field that they do not know. So each field of OpenAI's Responses API or of
Anthropic's Messages API is translated, refused by name, or reported as not sent.
"""

from typing import Any

from sio.logs.formats import chat
from sio.logs.formats.chat import JsonObject, UnusableRequest, no_counterpart

# These draw on state that the provider holds, which the request does not have.
_REFUSED = ("previous_response_id", "conversation", "context_management", "mcp_servers", "container")
# These say how the Responses API delivers and stores a reply, or limit its built-in tools.
_RESPONSES_NOT_SENT = (
    "access_programs",
    "background",
    "background_options",
    "image",
    "include",
    "max_tool_calls",
    "storage_routing",
    "truncation",
)
_ANTHROPIC_TOOL_CHOICES = {"any": "required", "auto": "auto", "none": "none"}


def translate_settings(body: JsonObject, is_responses: bool) -> list[str]:
    """Rewrites the body in place, and returns the names of the fields that were dropped."""
    for field in _REFUSED:
        if body.pop(field, None):
            raise no_counterpart(field)
    if isinstance(body.get("tool_choice"), dict):
        _translate_tool_choice(body)
    _translate_anthropic(body)
    return _translate_responses(body) if is_responses else []


def _translate_responses(body: JsonObject) -> list[str]:
    if body.pop("prompt", None):  # one that the provider stores
        raise no_counterpart("prompt")
    dropped = [field for field in _RESPONSES_NOT_SENT if body.pop(field, None)]
    for key, value in _pop_object(body, "text").items():
        if key == "format":
            body["response_format"] = _response_format(value)
        elif key == "verbosity":
            body["verbosity"] = value
        else:
            raise no_counterpart(f"text.{key}")
    for key, value in _pop_object(body, "reasoning").items():
        if key == "effort":
            body["reasoning_effort"] = value
        elif key in ("summary", "generate_summary", "context"):  # none of them changes a first answer
            dropped.append(f"reasoning.{key}")
        elif (key, value) != ("mode", "standard"):
            raise no_counterpart(f"reasoning.{key}")
    return dropped


def _translate_anthropic(body: JsonObject) -> None:
    if "stop_sequences" in body:
        body["stop"] = body.pop("stop_sequences")
    if isinstance(body.get("output_format"), dict):
        body["response_format"] = _response_format(body.pop("output_format"))
    for key, value in _pop_object(body, "output_config").items():
        if key == "format":
            body["response_format"] = _response_format(value)
        elif key == "effort":
            body["reasoning_effort"] = value
        else:
            raise no_counterpart(f"output_config.{key}")


def _translate_tool_choice(body: JsonObject) -> None:
    choice = body["tool_choice"]
    if choice.get("disable_parallel_tool_use"):
        body["parallel_tool_calls"] = False
    match choice:
        case {"function": dict()} | {"allowed_tools": dict()}:
            pass  # it is in the form of Chat Completions already
        case {"type": str(mode)} if mode in _ANTHROPIC_TOOL_CHOICES:
            body["tool_choice"] = _ANTHROPIC_TOOL_CHOICES[mode]
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": list(map(_named_function, tools))}
            body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        case _:
            body["tool_choice"] = _named_function(choice)


def _named_function(choice: Any) -> JsonObject:
    match choice:
        case {"type": "function" | "tool", "name": str(function)}:
            return {"type": "function", "function": {"name": function}}
    raise no_counterpart("tool_choice")


def _response_format(output_format: Any) -> Any:
    """Chat Completions nests a schema one level deeper, and needs a name for it."""
    if not isinstance(output_format, dict) or "schema" not in output_format:
        return output_format
    schema = {key: value for key, value in output_format.items() if key != "type"}
    return {"type": "json_schema", "json_schema": {"name": "response", **schema}}


def _pop_object(body: JsonObject, field: str) -> JsonObject:
    value = body.pop(field, {})
    if not isinstance(value, dict):
        raise UnusableRequest(f"`{field}` must be an object")
    return chat.without_nulls(value)
