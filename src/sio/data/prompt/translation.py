"""Translates the fields of other APIs' requests into those of Chat Completions, which is what `sio` sends.

Servers such as vLLM ignore a field that they do not know. So each field of OpenAI's Responses API or of
Anthropic's Messages API is translated, refused by name, or reported as not sent.
"""

from typing import Any

from sio.support.errors import UserError

Body = dict[str, Any]

_REFUSED = {
    "previous_response_id": "Write the earlier turns into the file",
    "conversation": "Write the earlier turns into the file",
    "context_management": "Take it out",
    "mcp_servers": "List its tools under `tools`",
    "container": "Take it out",
}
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


def translate(name: str, body: Body, is_responses: bool) -> list[str]:
    """Rewrites the body in place, and returns the names of the fields that were dropped."""
    for field, advice in _REFUSED.items():
        if field in body:
            raise _untranslatable(name, field, advice)
    if isinstance(body.get("tool_choice"), dict):
        _translate_tool_choice(name, body)
    _translate_anthropic(name, body)
    return _translate_responses(name, body) if is_responses else []


def _translate_responses(name: str, body: Body) -> list[str]:
    if "prompt" in body:
        raise _untranslatable(name, "prompt", "Write the stored prompt's messages into the file")
    dropped = [field for field in _RESPONSES_NOT_SENT if body.pop(field, None)]
    for key, value in _pop_object(name, body, "text").items():
        if key == "format":
            body["response_format"] = _response_format(value)
        elif key == "verbosity":
            body["verbosity"] = value
        else:
            raise _untranslatable(name, f"text.{key}")
    for key, value in _pop_object(name, body, "reasoning").items():
        if key == "effort":
            body["reasoning_effort"] = value
        elif key in ("summary", "generate_summary", "context"):  # none of them changes a first answer
            dropped.append(f"reasoning.{key}")
        elif (key, value) != ("mode", "standard"):
            raise _untranslatable(name, f"reasoning.{key}")
    return dropped


def _translate_anthropic(name: str, body: Body) -> None:
    if "stop_sequences" in body:
        body["stop"] = body.pop("stop_sequences")
    if isinstance(body.get("output_format"), dict):
        body["response_format"] = _response_format(body.pop("output_format"))
    for key, value in _pop_object(name, body, "output_config").items():
        if key == "format":
            body["response_format"] = _response_format(value)
        elif key == "effort":
            body["reasoning_effort"] = value
        else:
            raise _untranslatable(name, f"output_config.{key}")


def _translate_tool_choice(name: str, body: Body) -> None:
    choice = body["tool_choice"]
    if choice.get("disable_parallel_tool_use"):
        body["parallel_tool_calls"] = False
    match choice:
        case {"function": dict()} | {"allowed_tools": dict()}:
            pass  # it is in the form of Chat Completions already
        case {"type": str(mode)} if mode in _ANTHROPIC_TOOL_CHOICES:
            body["tool_choice"] = _ANTHROPIC_TOOL_CHOICES[mode]
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_named_function(name, tool) for tool in tools]}
            body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        case _:
            body["tool_choice"] = _named_function(name, choice)


def _named_function(name: str, choice: Any) -> Body:
    match choice:
        case {"type": "function" | "tool", "name": str(function)}:
            return {"type": "function", "function": {"name": function}}
    raise _untranslatable(name, "tool_choice", 'Name a function, or write "auto" or "required"')


def _response_format(output_format: Any) -> Any:
    """Chat Completions nests a schema one level deeper, and needs a name for it."""
    if not isinstance(output_format, dict) or "schema" not in output_format:
        return output_format
    schema = {key: value for key, value in output_format.items() if key != "type"}
    return {"type": "json_schema", "json_schema": {"name": "response", **schema}}


def _pop_object(name: str, body: Body, field: str) -> Body:
    value = body.pop(field, {})
    if not isinstance(value, dict):
        raise UserError(f"{name}: `{field}` must be an object.")
    return {key: setting for key, setting in value.items() if setting is not None}


def _untranslatable(name: str, field: str, advice: str = "Take it out") -> UserError:
    return UserError(
        f"{name}: `{field}` has no counterpart in Chat Completions, the API that sio calls. {advice}."
    )
