"""Finds the request in a prompt file, which may be a line of a Batch file or a prompt manager's export."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sio.support.errors import UserError

_SECRET = re.compile(r"(.*[_-])?(api[_-]?key|headers|authorization)", re.IGNORECASE)
_MAX_DEPTH = 3
_REQUEST_KEYS = ("body", "request", "params")
"""Where Batch files and logs keep a whole request."""
_SETTINGS_KEYS = ("config", "options", "params", "parameters", "model_parameters", "invocation_parameters")
"""Where prompt managers keep a request's other fields."""
_REQUEST_FIELDS = {"model", "system", "instructions", "temperature", "top_p", "top_k", "seed", "logit_bias"}
_REQUEST_FIELDS |= {"max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences"}
_REQUEST_FIELDS |= {"frequency_penalty", "presence_penalty", "response_format", "reasoning_effort"}
_REQUEST_FIELDS |= {"verbosity", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"}


class UnwrappedRequest(NamedTuple):
    messages: list[Any]
    path: tuple[str, ...]
    """The keys that lead to the messages in the file. There are none if the file is their array."""
    fields: dict[str, Any]
    """The request's other fields."""
    ignored: list[str]
    """The settings of an export that are no field of a chat request."""


def holds_a_request(record: Any) -> bool:
    """Whether a row is a line of a Batch file or a log, with a whole request under one of the usual keys."""
    requests = (record.get(key) for key in _REQUEST_KEYS) if isinstance(record, Mapping) else ()
    return any(isinstance(request, Mapping) and "messages" in request for request in requests)


def unwrap(name: str, content: Any) -> UnwrappedRequest:
    """Separates the messages and the request's fields from whatever else the file holds."""
    _check_plain_json(name, content)
    path = _path_to_messages(name, content)
    if not path:
        return UnwrappedRequest(content, path, {}, [])
    parents = [content]
    for key in path[:-1]:
        parents.append(parents[-1][key])
    for parent in parents:
        _refuse_secrets(name, parent)
    if path[-1] in ("messages", "input") and all(key in _REQUEST_KEYS for key in path[:-1]):
        fields = {field: value for field, value in parents[-1].items() if field != path[-1]}
        if isinstance(fields.get("extra_body"), dict):  # the OpenAI client's name for further fields
            fields |= fields.pop("extra_body")
            _refuse_secrets(name, fields)
        ignored: list[str] = []
    else:
        fields, ignored = _exported_fields(name, parents)
    fields = {field: value for field, value in fields.items() if value is not None}
    return UnwrappedRequest(messages_at(content, path), path, fields, ignored)


def messages_at(content: Any, path: tuple[str, ...]) -> list[Any]:
    """Returns the messages as the file has them. One text stands for one user message."""
    for key in path:
        content = content[key]
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def with_messages(content: Any, path: tuple[str, ...], messages: list[Any]) -> Any:
    """Returns a copy of the file's content that has other messages."""
    if not path:
        return messages
    return {**content, path[0]: with_messages(content[path[0]], path[1:], messages)}


def _path_to_messages(name: str, content: Any) -> tuple[str, ...]:
    if isinstance(content, list) and content:
        return ()
    if isinstance(content, Mapping):
        for key in ("messages", "input"):
            if isinstance(content.get(key), list) and content[key]:
                return (key,)
        paths = list(_message_lists(content, ()))
        if len(paths) > 1:
            places = ", ".join(".".join(path) for path in paths)
            raise UserError(f"{name} has several lists of messages ({places}). Save the one to use alone.")
        paths += [(key,) for key in ("input", "prompt") if isinstance(content.get(key), str)]
        if paths:
            return paths[0]
    raise UserError(
        f'{name} must hold a list of messages, such as [{{"role": "system", "content": "..."}}, ...], '
        "or a request body with one under `messages`."
    )


def _message_lists(parent: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for key, value in parent.items():
        if isinstance(value, list) and any(isinstance(entry, dict) and "role" in entry for entry in value):
            yield (*path, key)
        elif isinstance(value, dict) and len(path) < _MAX_DEPTH:
            yield from _message_lists(value, (*path, key))


def _exported_fields(name: str, parents: list[Any]) -> tuple[dict[str, Any], list[str]]:
    """An export also has a name, a version, tags and the like, which no server should get."""
    fields: dict[str, Any] = {}
    ignored = []
    settings_objects = []
    for parent in parents:
        fields |= {field: value for field, value in parent.items() if field in _REQUEST_FIELDS}
        settings_objects += [parent[key] for key in _SETTINGS_KEYS if isinstance(parent.get(key), dict)]
    while settings_objects:
        settings = settings_objects.pop(0)
        _refuse_secrets(name, settings)
        for field, value in settings.items():
            if field in _REQUEST_FIELDS:
                fields[field] = value
            elif field in _SETTINGS_KEYS and isinstance(value, dict):
                settings_objects.append(value)
            else:
                ignored.append(field)
    return fields, ignored


def _check_plain_json(name: str, content: Any) -> None:
    try:
        json.dumps(content, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeError:
        raise UserError(f"{name} holds half a character, such as a cut emoji.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{name} is not plain JSON: {error}.") from None


def _refuse_secrets(name: str, fields: Mapping[str, Any]) -> None:
    for field in fields:
        if _SECRET.fullmatch(str(field)):
            raise UserError(
                f"Take `{field}` out of {name}: the prompt is stored with the results. A server's key comes "
                "from OPENAI_API_KEY."
            )
