"""Reads a log one request at a time, whichever tool wrote it. Each record's format is told by its fields."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sio.logs.formats import langfuse, opentelemetry
from sio.logs.formats.chat import TRUNCATED, JsonObject, UnusableRequest, decoded
from sio.logs.formats.translation import reporting_malformed, to_chat_body, to_reply
from sio.logs.records import INVALID_JSON, read_records
from sio.support.files import user_path

_REQUEST_KEYS = ("request", "body", "params", "request_body", "kwargs")
_TARGET_KEYS = ["target", "expected", "expected_output", "expectedOutput", "ideal", "ground_truth"]
_TARGET_KEYS += ["reference", "gold", "label", "answer"]
_ID_KEYS = ("custom_id", "request_id", "id", "spanId")
_RESPONSE_KEYS = ("response", "reply", "response_body", "output", "completion")
# A logger writes these beside the fields of a request, and a server would refuse them.
_LOG_FIELDS = {"id", "custom_id", "request_id", "trace_id", "session_id", "timestamp", "time", "created"}
_LOG_FIELDS |= {"created_at", "latency", "latency_ms", "duration", "duration_ms", "status", "status_code"}
_LOG_FIELDS |= {"usage", "cost", "url", "method", "level", "tags", "truncated", "sio"}
_LOG_FIELDS |= {*_TARGET_KEYS, *_RESPONSE_KEYS}
_CONTAINER_KEYS = ("observations", "data", "spans", "traces")
_MAX_DEPTH = 4
# What Langfuse, LiteLLM and OpenInference write in place of a text or a file that they left out.
_LOGGER_MARKS = (
    "<truncated due to size exceeding limit>",
    "@@@langfuseMedia:",
    "litellm_truncated",
    "redacted-by-litellm",
    "__REDACTED__",
)
_CUT_ENDING = re.compile(
    r"(?:\.\.\.|\u2026) ?[\[(<]?truncated[^\n]{0,40}$|[\[<]truncated[^\n]{0,40}[\]>]$", re.I
)
_ENDING_LENGTH = 80
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


class LoggedRequest(NamedTuple):
    """A request from a log, ready to be sent again."""

    place: str
    """Where it stands, such as "log.jsonl, line 3"."""
    body: JsonObject
    """A chat completion body, with no keys or headers."""
    target: Any = None
    """The right answer as the log has it, or None."""
    reply: JsonObject | None = None
    """The assistant's message that was logged, in the chat form, or None."""
    id: str | None = None
    """What the log calls it, such as a Batch file's `custom_id`."""


class SkippedRequest(NamedTuple):
    """A record that holds no request that can be sent again."""

    place: str
    reason: str
    """It names no place, so that equal reasons can be counted."""


def read_log(path: str | Path) -> Iterator[LoggedRequest | SkippedRequest]:
    """Reads the requests in a log, holding one record in memory at a time.

    Args:
        path: A file of JSON Lines, a JSON array or a trace export, which may be gzipped.

    Returns:
        The requests and the skipped records, in the file's order. The parts of a trace that are not model
        calls are passed over.

    Example:
        bodies = [entry.body for entry in read_log("log.jsonl") if isinstance(entry, LoggedRequest)]
    """
    path = user_path(path)
    for place, record in read_records(path):
        if record is INVALID_JSON:
            yield SkippedRequest(f"{path.name}, {place}", "it is not valid JSON, or was cut short")
        else:
            yield from _entries(f"{path.name}, {place}", record, _MAX_DEPTH)


def _entries(place: str, record: Any, depth: int) -> Iterator[LoggedRequest | SkippedRequest]:
    try:
        with reporting_malformed():
            children = _children(record) if depth else None
            request = _logged_request(place, record) if children is None else None
    except UnusableRequest as error:
        yield SkippedRequest(place, str(error))
        return
    if request:
        yield request
    for number, child in enumerate(children or [], 1):
        yield from _entries(f"{place}, entry {number}", child, depth - 1)


def _children(record: Any) -> list[Any] | None:
    """Returns the records within an export, a trace or a page of an API's results."""
    if isinstance(record, list):
        return record if record and not _is_message_list(record) else None
    if not isinstance(record, dict):
        return None
    if "resourceSpans" in record or "resourceLogs" in record:
        return list(opentelemetry.spans_in(record))
    for key in _CONTAINER_KEYS:
        children = record.get(key)
        if "messages" not in record and isinstance(children, list) and children:
            return children if isinstance(children[0], dict) else None
    return None


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(entry, dict) and "role" in entry for entry in value)


def _logged_request(place: str, record: Any) -> LoggedRequest | None:
    """Returns None for a part of a trace that is no model call."""
    if _is_message_list(record):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise UnusableRequest("it is not a request")
    target = _first(record, _TARGET_KEYS)
    if langfuse.is_observation(record):
        if record["type"] != "GENERATION":
            return None
        request, response = langfuse.from_generation(record)
    elif langfuse.is_bare_trace(record):
        raise UnusableRequest("it is a Langfuse trace without its observations")
    elif "messages" not in record and record.keys() & {"attributes", "spanId"}:
        attributes = opentelemetry.attributes_of(record)
        if not opentelemetry.is_model_call(attributes):
            return None
        request, response = opentelemetry.from_span(record, attributes)
    else:
        request = _unwrapped(record, _MAX_DEPTH)
        response = _first(record, _RESPONSE_KEYS)
    body = to_chat_body(request)
    if record.get("truncated") is True or _is_truncated(body):
        raise UnusableRequest(TRUNCATED)
    request_id = _first(record, _ID_KEYS)
    return LoggedRequest(
        place, body, target, to_reply(response), None if request_id is None else str(request_id)
    )


def _first(record: JsonObject, keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _unwrapped(record: JsonObject, depth: int) -> JsonObject:
    """Returns the request within a line of a Batch file or of an application's own log."""
    if "embeddings" in str(record.get("url")) or "embed" in str(record.get("model")):
        raise UnusableRequest("it is not a chat request")
    for key in (*_REQUEST_KEYS, "input"):
        inner = decoded(record.get(key)) if key != "input" else record.get(key)
        if depth and isinstance(inner, dict) and inner.keys() & {"messages", "input", *_REQUEST_KEYS}:
            return _unwrapped(inner, depth - 1)
    if any(record.get(key) in _LOGGER_MARKS for key in (*_REQUEST_KEYS, "messages")):
        raise UnusableRequest(TRUNCATED)
    if not record.keys() & {"messages", "input", "previous_response_id"}:
        raise UnusableRequest("it is not a chat request")
    request = {field: value for field, value in record.items() if field not in _LOG_FIELDS}
    if "messages" in request:
        request["messages"] = decoded(request["messages"])
    return request


def _is_truncated(body: JsonObject) -> bool:
    text = json.dumps(body, ensure_ascii=False, allow_nan=False)
    if any(mark in text for mark in _LOGGER_MARKS) or _HALF_A_CHARACTER.search(text):
        return True
    # Langfuse does not log `previous_response_id`, so a tool's result may have lost the turns before it.
    has_calls = any(message.get("tool_calls") for message in body["messages"])
    if not has_calls and any(message.get("tool_call_id") for message in body["messages"]):
        return True
    # An agent often shortens a tool's result itself, and then that is what the model was sent.
    contents = [message.get("content") for message in body["messages"] if message["role"] != "tool"]
    return any(isinstance(each, str) and _CUT_ENDING.search(each[-_ENDING_LENGTH:]) for each in contents)
