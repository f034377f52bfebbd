"""Reads a prompt file's content as one Chat Completions request, whichever API it was written for."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sio.data.prompt.envelopes import unwrap
from sio.data.prompt.placeholders import is_template
from sio.data.questions.tools import as_tool, is_tool
from sio.logs import UnusableRequest
from sio.logs.formats.settings import translate_settings
from sio.prompts.message_template import Json, MessageTemplate, text_of
from sio.support.errors import UserError

_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_REPLY_SHAPING_FIELDS = ("n", "stream", "stream_options", "logprobs", "top_logprobs")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant")}
_ROLES |= {"human": "user", "ai": "assistant", "model": "assistant"}
# The Responses API and prompt managers add these, and Chat Completions does not know them.
_FOREIGN_MESSAGE_FIELDS = ("type", "id", "status", "phase")
_FOREIGN_PART_FIELDS = ("annotations", "logprobs")
_ACKNOWLEDGEMENT = re.compile(
    r"(ok|okay|understood|sure|got it|i understand|i'm ready|i am ready|ready)\b", re.IGNORECASE
)
_SINGLE_BRACES = re.compile(r"\$?\{\s*(\w+)\s*\}")


class ChatRequest(NamedTuple):
    """A prompt file, taken apart."""

    script: MessageTemplate
    template: str | None
    """The text of the last user message, if no answer follows it."""
    path: tuple[str, ...]
    """The keys that lead to the messages in the file."""
    message_offset: int
    """How many messages were put before the file's list, from fields such as `system`."""
    model: Any
    sampling: dict[str, Any]
    """`temperature` and `max_new_tokens`, where the request sets them."""
    limit_name: str | None
    """What the request calls its limit on new tokens."""
    not_sent: list[str]
    """The names of the fields that are left out of what a server gets."""

    @property
    def template_arguments(self) -> Json:
        """The arguments for the model's chat template."""
        return self.script.fields.get("chat_template_kwargs", {})

    @property
    def asks_for_thinking(self) -> bool:
        """Whether the request turns thinking on, for a chat template or in Anthropic's way."""
        thinking = self.script.fields.get("thinking")
        if isinstance(thinking, dict) and thinking.get("type") in ("enabled", "adaptive"):
            return True
        return self.template_arguments.get("enable_thinking") is True

    @property
    def server_only_fields(self) -> list[str]:
        return [name for name in self.script.fields if name != "chat_template_kwargs"]


def read_request(name: str, content: Any) -> ChatRequest:
    """Reads the content of a prompt file. `name` is the file's, for messages."""
    listed_messages, path, body, ignored = unwrap(name, content)
    messages = []
    for field in ("system", "instructions"):
        if text := body.pop(field, None):
            messages.append(_read_message(f"{name}, `{field}`", {"role": "system", "content": text}))
    message_offset = len(messages)
    for number, message in enumerate(listed_messages, 1):
        messages.append(_read_message(f"{name}, message {number}", message))
    pairs = _find_demonstrations(messages)
    question = _find_question(messages)
    if question is None:
        question = len(messages)
        messages.append({"role": "user", "content": ""})

    tools = _read_tools(name, body.pop("tools", []))
    if not isinstance(body.get("chat_template_kwargs", {}), dict):
        raise UserError(f"{name}: `chat_template_kwargs` must be an object.")
    limit_name = next((field for field in _TOKEN_LIMITS if field in body), None)
    sampling = {}
    if "temperature" in body:
        sampling["temperature"] = body.pop("temperature")
    if limit_name:
        sampling["max_new_tokens"] = body.pop(limit_name)
    not_sent = [field for field in (*_REPLY_SHAPING_FIELDS, *_TOKEN_LIMITS) if body.pop(field, None)]
    try:
        not_sent += translate_settings(body, is_responses=path[-1:] == ("input",)) + ignored
    except UnusableRequest as error:
        raise UserError(
            f"{name}: {error}. Take it out, and write into the file any messages or tools that it stands for."
        ) from None
    model = body.pop("model", None)
    script = _mark_templated(MessageTemplate(messages, pairs, question, tools, body))
    template = _question_template(name, script)
    return ChatRequest(script, template, path, message_offset, model, sampling, limit_name, not_sent)


def _read_message(place: str, message: Any) -> Json:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        if isinstance(message, dict) and "type" in message:
            raise UserError(f"{place} is of type {str(message['type'])[:40]!r}, and only text can be used.")
        raise UserError(f"{place} must be an object with a `role` and a `content`.")
    role = message["role"].lower()
    if role in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise UserError(f"{place} is a tool's call or result, and a demonstration must be text.")
    if role not in _ROLES:
        raise UserError(f"{place} has the role {role[:40]!r}, not system, developer, user or assistant.")
    content = message.get("content")
    if isinstance(content, list):
        content = [_read_part(place, part) for part in content]
    elif not isinstance(content, str):
        raise UserError(f"{place} must have text, or a list of text parts, as its `content`.")
    message = _without(message, _FOREIGN_MESSAGE_FIELDS) | {"role": _ROLES[role], "content": content}
    if message["role"] in ("user", "assistant") and not text_of(message).strip():
        raise UserError(f"{place} is empty. Give it a text, or delete it.")
    return message


def _read_part(place: str, part: Any) -> Json:
    if isinstance(part, str):
        part = {"text": part}
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        part_type = part.get("type") if isinstance(part, dict) else part
        raise UserError(f"{place} has a part of type {str(part_type)[:40]!r}, and only text can be used.")
    return _without(part, _FOREIGN_PART_FIELDS) | {"type": "text"}


def _without(fields: Json, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _read_tools(name: str, tools: Any) -> list[Json]:
    if not isinstance(tools, list):
        raise UserError(f"{name}: `tools` must list functions, each with a name.")
    for tool in tools:
        tool_type = tool.get("type") if isinstance(tool, dict) else None
        if tool_type not in (None, "function") and "input_schema" not in tool:
            raise UserError(f"{name} has a tool of type {str(tool_type)[:40]!r}. Only functions can be sent.")
        if not is_tool(tool):
            raise UserError(f"{name}: `tools` must list functions, each with a name.")
    return list(map(as_tool, tools))


def _find_demonstrations(messages: Sequence[Json]) -> list[int]:
    """Returns the index of each user message that an assistant message answers."""
    roles = [message["role"] for message in messages]
    pairs = [index for index in range(len(roles) - 1) if roles[index : index + 2] == ["user", "assistant"]]
    return pairs[1:] if _opens_with_instructions(messages, pairs) else pairs


def _opens_with_instructions(messages: Sequence[Json], pairs: Sequence[int]) -> bool:
    """For a model with no system role, people open with their instructions and a reply like "Understood"."""
    if len(pairs) < 2 or pairs[0] != 0:
        return False
    texts = list(map(text_of, messages))
    opening, reply = texts[:2]
    if not _ACKNOWLEDGEMENT.match(reply) or texts.count(reply) > 1:
        return False
    # A single word such as "ok" may be a label, unless the opening is what lists the labels.
    return " " in reply.strip() or any(texts[index + 1].strip() in opening for index in pairs[1:])


def _find_question(messages: Sequence[Json]) -> int | None:
    """Returns the index of the last user message, if no answer follows it."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            return None
        if messages[index]["role"] == "user":
            return index
    return None


def _question_template(name: str, script: MessageTemplate) -> str | None:
    text = text_of(script.messages[script.question])
    if not text:
        return None
    if is_template(text) or script.templated:
        return text
    if match := _SINGLE_BRACES.search(text):
        advice = f"Write {{{{ {match[1]} }}}} in place of {match[0]}"
    else:
        advice = "Write {{ column }} where a row's text goes, or delete the message, and the text becomes it"
    raise UserError(f"The last user message of {name} would be the same for every row. {advice}.")


def _mark_templated(script: MessageTemplate) -> MessageTemplate:
    templated = [index for index in script.fixed_indices if is_template(text_of(script.messages[index]))]
    return replace(script, templated=templated)
