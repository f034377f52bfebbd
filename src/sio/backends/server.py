"""A model behind an OpenAI-compatible server. It can be asked, and not looked into."""

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from sio.backends import Ask, Backend, ModelIdentity, Reply
from sio.data.dataset import TaskData
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, Prompt, Variant
from sio.support.errors import UserError

# Left unsaid, these take the server's or the model's own defaults. Servers differ in which they know.
_NEUTRAL = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,
}
_RETRIES = 5


class ServerBackend(Backend):
    """The key is read from OPENAI_API_KEY, and goes nowhere but into requests."""

    deterministic = False

    def __init__(self, data: TaskData, base_url: str, model: str, concurrency: int, timeout: float) -> None:
        try:
            import openai
        except ImportError:
            raise UserError(
                "--base-url needs the openai client: install sio with its `openai` extra."
            ) from None
        if not re.match(r"https?://[^/]", base_url):
            raise UserError("--base-url is an address such as http://localhost:8000/v1.")
        if concurrency < 1:
            raise UserError("--concurrency must be at least 1.")
        key = os.environ.get("OPENAI_API_KEY") or "none"
        self.client = openai.OpenAI(base_url=base_url, api_key=key, max_retries=_RETRIES, timeout=timeout)
        self.data, self.model, self.concurrency = data, model, concurrency
        self.refused: set[str] = set()
        """The fields that the server would not take."""
        self._limit_name = "max_tokens"
        parts = urlsplit(base_url)  # a password or a key may be in the address too
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    def identity(self) -> ModelIdentity:
        return ModelIdentity(model=self.model, dtype=None, server={"base_url": self.address, **_NEUTRAL})

    def rows(self) -> int:
        return 8 * self.concurrency

    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        return [Prompt(own, text) for text, own in self.data.variants(question, count, draw, _text).items()]

    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt:
        return Prompt(variant, _text(variant))

    def generate(self, asks: Sequence[Ask], max_new_tokens: int) -> list[list[Reply]]:
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            sent = [
                [
                    pool.submit(self._complete, prompt.variant, temperature, seed, max_new_tokens)
                    for seed in seeds
                ]
                for prompt, temperature, seeds in asks
            ]
            return [[reply.result() for reply in replies] for replies in sent]
        finally:
            pool.shutdown(cancel_futures=True)

    def warnings(self) -> list[str]:
        unseen = "A server does not give its whole distribution, so Self-Inconsistency is unavailable."
        refused = f"The server refused {', '.join(sorted(self.refused))}, so its own defaults applied."
        return [unseen, refused] if self.refused else [unseen]

    def _complete(self, prompt: Variant, temperature: float, seed: int, max_new_tokens: int) -> Reply:
        """One response a request, since some servers refuse `n` and others ignore it."""
        import openai

        place = prompt.question.source.place
        optional: dict[str, Any] = {**_NEUTRAL, "seed": seed % 2**31}
        if prompt.frame.chat:
            optional["chat_template_kwargs"] = {"enable_thinking": prompt.frame.thinking}
        while True:
            fields = {name: value for name, value in optional.items() if name not in self.refused}
            fields |= {"temperature": temperature, self._limit_name: max_new_tokens}
            try:
                return self._request(prompt, fields)
            except openai.APIConnectionError as error:
                raise UserError(f"Cannot reach {self.address}: {error} The same command resumes.") from None
            except openai.APIStatusError as error:
                named = {name for name in optional if name in fields and name in error.message}
                renamed = "max_tokens" in fields and "max_completion_tokens" in error.message
                if error.status_code not in (400, 422) or not (named or renamed):
                    advice = " Is OPENAI_API_KEY set?" if error.status_code in (401, 403) else ""
                    raise UserError(
                        f"{self.address} refused {place}: {error.message[:400]}{advice}"
                    ) from None
                self.refused |= named
                if renamed:
                    self._limit_name = "max_completion_tokens"

    def _request(self, prompt: Variant, fields: dict[str, Any]) -> Reply:
        answer: Any
        if prompt.frame.chat:
            messages: Any = prompt.messages()
            answer = self.client.chat.completions.create(
                model=self.model, messages=messages, extra_body=fields
            )
        else:
            answer = self.client.completions.create(
                model=self.model, prompt=prompt.text(), stop=SEPARATOR, extra_body=fields
            )
        if len(getattr(answer, "choices", None) or ()) != 1:
            raise UserError(f"{self.address} did not answer with one choice. Does the address end in /v1?")
        (choice,) = answer.choices
        text = (choice.message.content if prompt.frame.chat else choice.text) or ""
        if prompt.frame.thinking and "think>" not in text:  # the server has taken the thought out
            text = f"</think>{text}"
        return Reply(text.strip(), choice.finish_reason != "length")


def _text(variant: Variant) -> str:
    return (
        json.dumps(variant.messages(), ensure_ascii=False, indent=1) if variant.frame.chat else variant.text()
    )
