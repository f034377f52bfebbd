"""Reads a completion from a server's response, in any of the shapes that servers give it."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from sio.answers.kinds import THOUGHTS

# These match a choice's `finish_reason`.
_FILTERED = re.compile(r"content_filter|refusal|safety|prohibited|recitation|guardrail|sensitive", re.I)
_CUT_OFF = re.compile(r"length|max_tokens|context", re.I)
_FAILED = re.compile(r"error|abort|cancel|insufficient_system_resource", re.I)

_NONEMPTY_THOUGHT = re.compile(
    "|".join(rf"{re.escape(start)}\s*+(?!{re.escape(end)}|final)\S" for start, end in THOUGHTS)
)


class MalformedCompletion(ValueError):
    """The response is JSON, but not a completion with one choice."""


class TokenLogProb(BaseModel):
    token: str
    logprob: float | None = Field(le=1e-3)  # rounding can leave a log-prob just above 0
    bytes: list[Annotated[int, Field(ge=0, le=255)]] | None = None


class GeneratedToken(TokenLogProb):
    """A token of the reply, with the likeliest tokens at its position."""

    top_logprobs: list[TokenLogProb]


class _ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class _FunctionCall(BaseModel):
    name: str
    arguments: Any = None


class _ToolCall(BaseModel):
    function: _FunctionCall


class _ResponseMessage(BaseModel):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[_ToolCall] | None = None

    @property
    def parts(self) -> list[_ContentPart]:
        return self.content if isinstance(self.content, list) else [_ContentPart(text=self.content)]


class _Choice(BaseModel):
    message: _ResponseMessage | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Any = None


class ChatCompletion(BaseModel):
    """A response with one choice. A malformed `usage` or `logprobs` is ignored, as neither is essential."""

    choices: list[_Choice] = Field(min_length=1, max_length=1)
    usage: Any = None

    @classmethod
    def read(cls, response: Any) -> Self:
        """Returns the completion in a response's JSON, or raises `MalformedCompletion`."""
        try:
            completion = cls.model_validate_json(_to_json(response))
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"])) or "the reply"
            raise MalformedCompletion(f"{location}: {first['msg']}") from None
        choice = completion.choices[0]
        if choice.message is None and choice.text is None and not choice.finish_reason:
            raise MalformedCompletion("it has no message")
        return completion

    @classmethod
    def cut_off(cls) -> Self:
        """Returns a completion that reached the token limit before it wrote anything."""
        return cls(choices=[_Choice(finish_reason="length")])

    @property
    def text(self) -> str:
        """The reply's text, or its tool calls as JSON."""
        message = self._message
        if message.tool_calls:
            return _to_json([_normalized(call) for call in message.tool_calls])
        text = "".join(part.text or "" for part in message.parts if part.type.endswith("text"))
        return (text or self._refusal).strip()

    @property
    def finished(self) -> bool:
        return not _CUT_OFF.search(self._finish_reason)

    @property
    def refused(self) -> bool:
        return bool(self._refusal or _FILTERED.search(self._finish_reason))

    @property
    def failure(self) -> str | None:
        """Why this is not the model's reply at all, or None if it is. A model may choose to write nothing."""
        if self.refused or not self.finished:
            return None
        if _FAILED.search(self._finish_reason):
            return f"its finish_reason was '{self._finish_reason}'"
        if not self.text and (self._message.content is None or not self._finish_reason):
            return "its reply had no content"
        return None

    @property
    def has_thought(self) -> bool:
        """Whether the model reasoned before it answered, wherever the server shows that."""
        match self.usage:
            case {"completion_tokens_details": {"reasoning_tokens": int(tokens)}} if tokens:
                return True
        message = self._message
        reasoning = str(message.reasoning or message.reasoning_content or "").strip()
        has_reasoning_part = any(part.type in ("thinking", "reasoning") for part in message.parts)
        return bool(reasoning or has_reasoning_part or _NONEMPTY_THOUGHT.search(self.text))

    @property
    def tokens(self) -> list[GeneratedToken]:
        """The reply's tokens with their log-probs. The list is empty if the server gave none."""
        with suppress(ValueError, AttributeError):
            match self.choices[0].logprobs:
                case {"content": list(tokens)}:  # from /chat/completions
                    return list(map(GeneratedToken.model_validate, tokens))
                case {"tokens": list(tokens), "token_logprobs": list(logprobs), "top_logprobs": list(tops)}:
                    return [_generated_token(*row) for row in zip(tokens, logprobs, tops, strict=True)]
        return []

    @property
    def _finish_reason(self) -> str:
        return self.choices[0].finish_reason or ""

    @property
    def _message(self) -> _ResponseMessage:
        return self.choices[0].message or _ResponseMessage(content=self.choices[0].text)

    @property
    def _refusal(self) -> str:
        return self._message.refusal or "".join(part.refusal or "" for part in self._message.parts)


def _generated_token(token: str, logprob: float | None, top: dict[str, float]) -> GeneratedToken:
    """Reads one position of the log-probs that /completions gives."""
    top_logprobs = [TokenLogProb(token=text, logprob=value) for text, value in top.items()]
    return GeneratedToken(token=token, logprob=logprob, top_logprobs=top_logprobs)


def _normalized(call: _ToolCall) -> dict[str, Any]:
    """Returns a tool call without its id, and with its arguments as JSON in one style if they are valid."""
    arguments = call.function.arguments
    with suppress(ValueError, RecursionError):
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments or {}
        arguments = _to_json(parsed)
    return {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _to_json(value: Any) -> str:
    """Returns JSON that can be written as UTF-8, even if a reply was cut off inside a surrogate pair."""
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", json.dumps(value, ensure_ascii=False))
