"""A server's reply, in the shapes that servers give it."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from sio.answers.kinds import THOUGHTS
from sio.support.errors import UserError

_FILTERED = re.compile(r"content_filter|refusal|safety|prohibited|recitation|guardrail|sensitive", re.I)
_CUT_OFF = re.compile(r"length|max_tokens|context|error|abort", re.I)
_THOUGHT = re.compile("|".join(rf"{re.escape(a)}\s*+(?!{re.escape(b)}|final)\S" for a, b in THOUGHTS))


class Token(BaseModel):
    token: str
    logprob: float | None = Field(le=1e-3)
    bytes: list[Annotated[int, Field(ge=0, le=255)]] | None = None


class Step(Token):
    """A token of the response, and the likeliest in its place."""

    top_logprobs: list[Token]


class _Part(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class _Function(BaseModel):
    name: str
    arguments: Any = None


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[_Call] | None = None

    @property
    def parts(self) -> list[_Part]:
        return self.content if isinstance(self.content, list) else [_Part(text=self.content)]


class _Choice(BaseModel):
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Any = None


class Completion(BaseModel):
    """An odd `usage` or `logprobs` counts as none: an audit can do without them."""

    choices: list[_Choice] = Field(min_length=1, max_length=1)
    usage: Any = None

    @classmethod
    def read(cls, answer: Any, address: str) -> Self:
        try:
            completion = cls.model_validate_json(_json(answer))
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc'])) or 'the reply'}: {first['msg']}"
        else:
            choice = completion.choices[0]
            if choice.message or choice.text is not None or completion.refused or not completion.finished:
                return completion
            fault = "it has no message"
        raise UserError(f"{address} did not answer with one choice ({fault}). Does the address end in /v1?")

    @property
    def text(self) -> str:
        if calls := self._message.tool_calls:
            return _json([{"type": "function", "function": _called(call.function)} for call in calls])
        said = "".join(part.text or "" for part in self._message.parts if part.type.endswith("text"))
        return (said or self._refusal).strip()

    @property
    def finished(self) -> bool:
        return not _CUT_OFF.search(self.choices[0].finish_reason or "")

    @property
    def refused(self) -> bool:
        return bool(self._refusal or _FILTERED.search(self.choices[0].finish_reason or ""))

    @property
    def thought(self) -> bool:
        match self.usage:
            case {"completion_tokens_details": {"reasoning_tokens": int(tokens)}} if tokens:
                return True
        message = self._message
        apart = str(message.reasoning or message.reasoning_content or "").strip()
        parts = any(part.type in ("thinking", "reasoning") for part in message.parts)
        return bool(apart or parts or _THOUGHT.search(self.text))

    @property
    def steps(self) -> list[Step]:
        with suppress(ValueError, AttributeError):
            match self.choices[0].logprobs:
                case {"content": list(steps)}:
                    return list(map(Step.model_validate, steps))
                case {"tokens": list(tokens), "token_logprobs": list(own), "top_logprobs": list(tops)}:
                    others = [[Token(token=t, logprob=p) for t, p in top.items()] for top in tops]
                    rows = zip(tokens, own, others, strict=True)
                    return [Step(token=t, logprob=p, top_logprobs=top) for t, p, top in rows]
        return []

    @property
    def _message(self) -> _Message:
        return self.choices[0].message or _Message(content=self.choices[0].text)

    @property
    def _refusal(self) -> str:
        return self._message.refusal or "".join(part.refusal or "" for part in self._message.parts)


def _called(function: _Function) -> dict[str, str]:
    """The arguments are JSON inside JSON, with escapes of their own. Malformed ones stay as they are."""
    arguments = function.arguments
    with suppress(ValueError, RecursionError):
        arguments = _json(json.loads(arguments) if isinstance(arguments, str) else arguments or {})
    return {"name": function.name, "arguments": arguments}


def _json(value: Any) -> str:
    """Half of a surrogate pair, left where a response was cut, cannot be written as UTF-8."""
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", json.dumps(value, ensure_ascii=False))
