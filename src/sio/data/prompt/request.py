"""A prompt file's content, in the shapes that APIs and their clients save it, as one chat request."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sio.data.prompt.placeholders import names_in_braces
from sio.data.questions.items import as_tool, is_tool
from sio.prompts.message_template import Json, MessageTemplate, text_of
from sio.support.errors import UserError

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

_ROLES = {role: role for role in ("system", "developer", "user", "assistant")}
_ROLES |= {"human": "user", "ai": "assistant", "model": "assistant"}
_NOT_SENT = ("n", "stream", "stream_options", "logprobs", "top_logprobs")  # they shape the reply
_SECRET = re.compile(r"(.*[_-])?(api[_-]?key|headers|authorization)", re.IGNORECASE)
_ASSENT = re.compile(r"(ok|okay|understood|sure|got it|i understand|i'm ready|i am ready|ready)\b", re.I)


class ChatRequest(NamedTuple):
    script: MessageTemplate
    template: str | None
    """The last user message, if it has no answer."""
    key: str
    """The field that holds the messages."""
    lead: int
    """How many of the script's messages come from a field of their own, such as `system`."""
    model: Any
    sampling: dict[str, Any]
    """`temperature` and `max_new_tokens`, where it sets them."""
    limit_name: str | None
    not_sent: list[str]

    @property
    def template_arguments(self) -> Json:
        return self.script.fields.get("chat_template_kwargs", {})

    @property
    def for_servers(self) -> list[str]:
        return [name for name in self.script.fields if name != "chat_template_kwargs"]


def read_request(name: str, content: Any) -> ChatRequest:
    body = _body(name, content)
    key = next((key for key in ("messages", "input") if isinstance(body.get(key), list) and body[key]), None)
    if key is None:
        raise UserError(
            f'{name} must hold a list of messages, such as [{{"role": "system", "content": "..."}}, ...], '
            "or a request body with one under `messages`."
        )
    lead = [
        _message(f"{name}, `{field}`", {"role": "system", "content": text})
        for field in ("system", "instructions")
        if (text := body.pop(field, None))
    ]
    messages = lead + [_message(f"{name}, message {n}", own) for n, own in enumerate(body.pop(key), 1)]
    roles = [message["role"] for message in messages]
    pairs = _pairs(messages)
    last = max((n for n, role in enumerate(roles) if role in ("user", "assistant")), default=None)
    if last is not None and roles[last] == "user":
        question, template = last, _template(name, messages[last])
    else:
        question, template, messages = len(messages), None, [*messages, {"role": "user", "content": ""}]

    tools = body.pop("tools", [])
    if not isinstance(tools, list) or not all(map(is_tool, tools)):
        raise UserError(f"{name}: `tools` must list functions, each with a name.")
    if not isinstance(body.get("chat_template_kwargs", {}), dict):
        raise UserError(f"{name}: `chat_template_kwargs` must be an object.")
    limit = next((field for field in _LIMITS if field in body), None)
    sampling = {"temperature": body.pop("temperature", None), "max_new_tokens": body.pop(limit or "", None)}
    not_sent = [field for field in (*_NOT_SENT, *_LIMITS) if body.pop(field, None) not in (None, False)]
    if "stop_sequences" in body:
        body["stop"] = body.pop("stop_sequences")
    model = body.pop("model", None)
    script = MessageTemplate(messages, pairs, question, list(map(as_tool, tools)), body)
    sampling = {field: value for field, value in sampling.items() if value is not None}
    return ChatRequest(script, template, key, len(lead), model, sampling, limit, not_sent)


def _body(name: str, content: Any) -> dict[str, Any]:
    try:
        json.dumps(content, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeError:
        raise UserError(f"{name} holds half a character, such as a cut emoji.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{name} is not plain JSON: {error}.") from None
    body = dict(content) if isinstance(content, Mapping) else {"messages": content}
    if isinstance(body.get("extra_body"), dict):  # the OpenAI client's name for more fields
        body |= body.pop("extra_body")
    if secret := next((field for field in body if _SECRET.fullmatch(str(field))), None):
        raise UserError(
            f"Take `{secret}` out of {name}: the prompt is stored with the results. A server's key comes "
            "from OPENAI_API_KEY."
        )
    return {field: value for field, value in body.items() if value is not None}


def _message(place: str, message: Any) -> Json:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UserError(f"{place} must be an object with a `role` and a `content`.")
    role, content = message["role"].lower(), message.get("content")
    if role in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise UserError(f"{place} is a tool's call or result, and a demonstration must be text.")
    if role not in _ROLES:
        raise UserError(f"{place} has the role {role[:40]!r}, not system, developer, user or assistant.")
    if isinstance(content, list):
        content = [_part(place, part) for part in content]
    elif not isinstance(content, str):
        raise UserError(f"{place} must have text, or a list of text parts, as its `content`.")
    read = {**message, "role": _ROLES[role], "content": content}
    if read["role"] in ("user", "assistant") and not text_of(read).strip():
        raise UserError(f"{place} is empty. Give it a text, or delete it.")
    return read


def _part(place: str, part: Any) -> Json:
    part = {"text": part} if isinstance(part, str) else part
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        kind = part.get("type") if isinstance(part, dict) else part
        raise UserError(f"{place} has a part of type {str(kind)[:40]!r}, and only text can be used.")
    return {**part, "type": "text"}


def _pairs(messages: Sequence[Json]) -> list[int]:
    """Where a model has no system role, people open with their instructions and the model's assent."""
    roles, texts = [message["role"] for message in messages], list(map(text_of, messages))
    pairs = [n for n in range(len(roles) - 1) if roles[n : n + 2] == ["user", "assistant"]]
    if len(pairs) > 1 and pairs[0] == 0 and _ASSENT.match(texts[1]) and texts.count(texts[1]) == 1:
        names_an_answer = any(texts[n + 1].strip() in texts[0] for n in pairs[1:])
        return pairs[1:] if names_an_answer or " " in texts[1].strip() else pairs
    return pairs


def _template(name: str, message: Json) -> str:
    text = text_of(message)
    if names_in_braces(text) or "{%" in text:
        return text
    single = re.search(r"\$?\{\s*(\w+)\s*\}", text)
    advice = (
        f"Write {{{{ {single[1]} }}}} in place of {single[0]}"
        if single
        else "Write {{ column }} where a row's text goes, or delete the message, and the text becomes it"
    )
    raise UserError(f"The last user message of {name} would be the same for every row. {advice}.")
