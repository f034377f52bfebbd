"""A request's sampling fields, and finding out which of them a server takes."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from sio.backends.server.rejection import Rejection
from sio.prompts.variant import PromptFormat

# Left unsaid, these take the server's or the model's own defaults. Servers differ in which they know.
NEUTRAL = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,
}
_TOP = (20, 5)
_ALSO_CALLED = {"top_logprobs": "logprobs", "enable_thinking": "chat_template_kwargs"}

Forms = Mapping[str, list[dict[str, Any]]]
"""The ways to send each field, best first."""


class Fields:
    def __init__(self) -> None:
        self._refused: Counter[str] = Counter()
        """How many of each field's forms the server would not take."""

    @staticmethod
    def wanted(
        frame: PromptFormat,
        temperature: float,
        seed: int,
        limit: int,
        log_probs: bool,
        limit_name: str | None = None,
    ) -> Forms:
        plain: dict[str, Any] = {**NEUTRAL, "temperature": temperature, "seed": seed % 2**31}
        if frame.chat:
            plain["chat_template_kwargs"] = {"enable_thinking": frame.thinking}
        if frame.chat and not frame.thinking:
            plain["reasoning_effort"] = "none"
        forms = {name: [{name: value}] for name, value in plain.items()}
        if log_probs:
            forms["logprobs"] = [
                {"logprobs": True, "top_logprobs": top} if frame.chat else {"logprobs": top} for top in _TOP
            ]
        own = frame.script.fields if frame.script else {}  # these go as they are, and are never dropped
        forms = {name: form for name, form in forms.items() if name not in own}
        names = ["max_tokens", "max_completion_tokens"][limit_name == "max_completion_tokens" :]
        return forms | {"max_tokens": [{name: limit} for name in names]}

    def negotiate(self, forms: Forms, send: Callable[[dict[str, Any]], Any]) -> tuple[Any, list[str]]:
        """The answer, and the fields dropped. One counts as refused only once a request passes without it."""
        refused = self._refused.copy()
        while True:
            sent = {name: own[refused[name]] for name, own in forms.items() if refused[name] < len(own)}
            try:
                answer = send({name: value for form in sent.values() for name, value in form.items()})
            except Rejection as rejection:
                named = {_ALSO_CALLED.get(word, word) for word in rejection.names} & sent.keys()
                if (
                    refused["max_tokens"] + 1 == len(forms["max_tokens"])
                    or "max_completion_tokens" not in rejection.words
                ):
                    named.discard("max_tokens")  # it may be renamed, but never dropped
                if not named:
                    raise
                refused.update(named - {"temperature"} or named)  # some take it, but not beside top_p
            else:
                self._refused = self._refused | refused
                return answer, sorted(forms.keys() - sent.keys())
