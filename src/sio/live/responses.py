"""Makes the HTTP response for the caller from a completion, as one JSON object or as a stream of events."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import httpx2

from sio.live.planning import JsonObject

BODY_HEADERS = frozenset({"content-length", "content-encoding", "transfer-encoding", "etag"})
"""These describe a body as it was sent, so they do not hold once it has been decoded or changed."""


def total_usage(usages: Sequence[Any]) -> JsonObject:
    """Adds up the `usage` of several completions, with the details that are nested in it."""
    mappings = [usage for usage in usages if isinstance(usage, dict)]
    total: JsonObject = {}
    for key in dict.fromkeys(key for usage in mappings for key in usage):
        values = [usage[key] for usage in mappings if usage.get(key) is not None]
        if values and all(type(value) in (int, float) for value in values):
            total[key] = sum(values)
        elif any(isinstance(value, dict) for value in values):
            total[key] = total_usage(values)
        else:
            total[key] = next(iter(values), None)
    return total


def response_for(
    body: Mapping[str, Any], completion: JsonObject, upstream: httpx2.Response
) -> httpx2.Response:
    """Returns the completion in the form that the request asked for, with the headers of `upstream`."""
    if body.get("stream"):
        options = body.get("stream_options")
        include_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        events = [*map(json.dumps, _chunks(completion, include_usage)), "[DONE]"]
        content_type = "text/event-stream"
        content = "".join(f"data: {event}\n\n" for event in events)
    else:
        content_type = "application/json"
        content = json.dumps(completion)
    replaced = BODY_HEADERS | {"content-type"}
    headers = [(name, value) for name, value in upstream.headers.raw if name.decode().lower() not in replaced]
    headers.append((b"content-type", content_type.encode()))
    # A wrapped client may be built on httpx or on httpx2, and expects a response of its own library.
    return type(upstream)(upstream.status_code, headers=headers, content=content.encode())


def _chunks(completion: JsonObject, include_usage: bool) -> Iterator[JsonObject]:
    """Every chunk has the `sio` field, so a caller knows of a mark for review before showing any text."""
    shared = {key: value for key, value in completion.items() if key not in ("choices", "usage")}
    shared["object"] = "chat.completion.chunk"
    choice = completion["choices"][0]
    delta = {key: value for key, value in choice["message"].items() if key != "role" and value is not None}
    if delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]

    steps: tuple[JsonObject, ...] = (
        {"delta": {"role": "assistant"}},
        {"delta": delta, "logprobs": choice.get("logprobs")},
        {"delta": {}, "finish_reason": choice.get("finish_reason") or "stop"},
    )
    for fields in steps:
        yield shared | {"choices": [{"index": 0, "finish_reason": None} | fields]}
    if include_usage:
        yield shared | {"choices": [], "usage": completion.get("usage")}
