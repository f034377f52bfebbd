"""Reads the generations that Langfuse exports, from its API, its user interface or its blob storage."""

from contextlib import suppress
from typing import Any

from sio.logs.formats import chat
from sio.logs.formats.chat import JsonObject, UnusableRequest

_MODEL_KEYS = ("model", "providedModelName", "provided_model_name")
_NUMBERS = ["temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed", "max_tokens"]
_NUMBERS += ["max_completion_tokens", "max_output_tokens"]
_SETTINGS = ("stop", "stop_sequences", "response_format", "reasoning_effort", "verbosity", "tool_choice")
_RESPONSES_TYPES = ("function_call", "function_call_output", "reasoning", "message")
_RESPONSES_PARTS = ("input_text", "input_image", "input_file", "output_text")


def is_observation(record: JsonObject) -> bool:
    has_trace = "traceId" in record or "trace_id" in record
    return record.get("type") == "GENERATION" or (has_trace and str(record.get("type")).isupper())


def is_bare_trace(record: JsonObject) -> bool:
    """A trace's `input` is the application's, and is not what a model was sent."""
    return "input" in record and bool(record.keys() & {"projectId", "project_id", "htmlPath", "observations"})


def from_generation(generation: JsonObject) -> tuple[JsonObject, Any]:
    """Returns a generation's request, in the form of whichever API it called, and its response."""
    logged = generation.get("input")
    if not logged:
        raise UnusableRequest("the trace does not record the messages")
    if isinstance(logged, str) and logged.lstrip().startswith(("[{", '{"', "[\n", "{\n")):
        logged = chat.decoded(logged)
    if isinstance(logged, str):
        logged = [{"role": "user", "content": logged}]
    request = dict(logged) if isinstance(logged, dict) else {"messages": logged}
    if "messages" in request:
        _separate_tools(request)
        if any(map(_is_responses_item, request["messages"])):
            request["input"] = request.pop("messages")
    model = next((generation[key] for key in _MODEL_KEYS if generation.get(key)), None)
    if "embed" in str(model):
        raise UnusableRequest("it is not a chat request")
    parameters = chat.decoded(generation.get("modelParameters") or generation.get("model_parameters") or {})
    response = generation.get("output")
    if isinstance(response, str) and ('"role"' in response or '"choices"' in response):
        with suppress(UnusableRequest):
            response = chat.decoded(response)
    return chat.without_nulls(
        {"model": model} | _settings(parameters, "input" in request)
    ) | request, response


def _separate_tools(request: JsonObject) -> None:
    """The LangChain integration logs each tool's definition as one more message."""
    messages = []
    for message in request["messages"]:
        content = message.get("content")
        if message.get("role") == "tool" and isinstance(content, dict) and "tool_call_id" not in message:
            request["tools"] = [*request.get("tools", []), chat.function_tool(content)]
        else:
            messages.append(_from_langchain(message))
    request["messages"] = messages


def _from_langchain(message: JsonObject) -> JsonObject:
    message = {key: value for key, value in message.items() if key != "additional_kwargs"}
    if message.get("tool_calls"):
        message["tool_calls"] = [
            chat.tool_call(call["id"], call["name"], call["args"]) if "args" in call else call
            for call in message["tool_calls"]
        ]
    return message


def _is_responses_item(item: JsonObject) -> bool:
    parts = item["content"] if isinstance(item.get("content"), list) else []
    return item.get("type") in _RESPONSES_TYPES or any(part.get("type") in _RESPONSES_PARTS for part in parts)


def _settings(parameters: JsonObject, is_responses: bool) -> JsonObject:
    """Langfuse may store a number as text, and writes infinity where the request set no limit."""
    settings = {key: chat.decoded(parameters[key]) for key in _SETTINGS if key in parameters}
    for key in _NUMBERS:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            number = float(parameters[key])
            settings[key] = int(number) if number == int(number) else number
            if isinstance(parameters[key], int):  # a float would round a long seed
                settings[key] = parameters[key]
    if "max_output_tokens" in settings and not is_responses:
        settings["max_completion_tokens"] = settings.pop("max_output_tokens")
    return settings
