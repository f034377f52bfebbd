"""Turns a request to any of the three APIs into a chat completion body, and a reply into a chat message."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from sio.logs.formats.anthropic import anthropic_messages, from_anthropic, is_anthropic
from sio.logs.formats.chat import JsonObject, UnusableRequest
from sio.logs.formats.responses import from_responses, responses_messages

_SECRET = re.compile(
    r"api[_-]?key|headers?$|authorization|secret|password|credential|cookie|(?:access|private)[_-]?key"
    r"|(?:^|auth|access|bearer|session|refresh|api|[_-]ad|hf|id)[_-]?token$|^(?:key|auth|bearer)$",
    re.IGNORECASE,
)
# A client takes these beside the body. They say where and how to send it, and may hold a key too.
_CLIENT_ARGUMENTS = {"base_url", "api_base", "api_version", "azure_endpoint", "extra_query", "default_query"}
_CLIENT_ARGUMENTS |= {"timeout", "max_retries", "organization", "litellm_params", "proxy_server_request"}
# These are what the model reads, so a tool's parameter that is called `api_key` stays.
_PROMPT_FIELDS = {
    "messages",
    "input",
    "system",
    "tools",
    "functions",
    "response_format",
    "text",
    "prediction",
}
_PROMPT_FIELDS |= {"output_config", "output_format", "guided_json", "json_schema", "structured_outputs"}
_PROMPT_FIELDS |= {"documents", "chat_template_kwargs"}


def to_chat_body(body: Mapping[str, Any]) -> JsonObject:
    """Returns a request as a chat completion body, without keys or headers.

    Args:
        body: A request to Chat Completions, which stays as it is, or to OpenAI's Responses API or
            Anthropic's Messages API, which is translated. It is not changed.

    Returns:
        The body. Where there is no faithful translation, `UnusableRequest` is raised, and names the field.

    >>> to_chat_body({"instructions": "Be brief.", "input": "Hi", "api_key": "secret"})
    {'messages': [{'role': 'system', 'content': 'Be brief.'}, {'role': 'user', 'content': 'Hi'}]}
    """
    with reporting_malformed():
        request = dict(body)
        request |= request.pop("extra_body", None) or {}  # the OpenAI client's name for further fields
        request = {
            field: value if field in _PROMPT_FIELDS else _without_secrets(value)
            for field, value in request.items()
            if not _is_secret(field)
        }
        if "messages" not in request:
            request = from_responses(request)
        elif is_anthropic(request):
            request = from_anthropic(request)
        roles = [message["role"] for message in request["messages"]]
    if not roles:
        raise UnusableRequest("the request has no messages")
    return request


@contextmanager
def reporting_malformed() -> Iterator[None]:
    """The translators assume the documented shape. This turns any other into a reason to skip."""
    try:
        yield
    except UnusableRequest:
        raise
    except KeyError as error:
        raise UnusableRequest(f"the request is malformed: a `{error.args[0]}` is missing") from None
    except (TypeError, AttributeError, ValueError, IndexError, RecursionError):
        raise UnusableRequest("the request is malformed: a field has the wrong type") from None


def _is_secret(field: str) -> bool:
    return field in _CLIENT_ARGUMENTS or bool(_SECRET.search(field))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(inner) for key, inner in value.items() if not _is_secret(key)}
    return list(map(_without_secrets, value)) if isinstance(value, list) else value


def to_reply(response: Any) -> JsonObject | None:
    """Returns a logged response as the assistant's message. One that cannot be read costs no request."""
    with suppress(UnusableRequest), reporting_malformed():
        match response:
            case str(text) if text:
                return {"role": "assistant", "content": text}
            case {"choices": [{"message": inner}, *_]} | {"body": inner} | {"message": dict(inner)}:
                return to_reply(inner)
            case {"output": list(items)}:
                return to_reply(items)
            case {"role": "assistant"}:
                return anthropic_messages(response, drop_thinking=True)[-1]
            case [*_, {"type": "message" | "function_call"}]:
                return responses_messages([item for item in response if item["type"] != "reasoning"])[-1]
            case [{"role": "assistant"} as first, *_]:
                return to_reply(first)
    return None
