"""The backend for a model behind an OpenAI-compatible server, which writes replies but cannot score them."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import Event
from typing import Any

from sio.answers.kinds import LabelKind
from sio.backends import Backend, GenerationRequest, ModelIdentity, OnReply, Reply
from sio.backends.server.diagnostics import ServerDiagnostics, ServerReply
from sio.backends.server.endpoint import Endpoint
from sio.backends.server.errors import ServerError
from sio.backends.server.fields import AddedFields, FieldNegotiator, Negotiated, added_fields
from sio.backends.server.label_probabilities import answer_probability, label_probabilities
from sio.backends.server.logged import body_to_send, ends_as_intended, with_fresh_seed
from sio.backends.server.truncation import PromptSize
from sio.backends.server.usage import CallLimitReached, ServerUsage, TokenUsage
from sio.backends.server.workers import run_concurrently
from sio.data.task_data import TaskData
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, Prompt, Variant
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.seeds import digest

__all__ = ["CallLimitReached", "Endpoint", "ServerBackend", "ServerReply", "ServerUsage", "TokenUsage"]

_REQUESTS_PER_WORKER = 8

_PROBE = "Write an empty JSON object."
"""A prompt that any working server answers. OpenAI's JSON mode requires the word JSON."""


class ServerBackend(Backend):
    deterministic = False
    reply_type = ServerReply

    def __init__(
        self, data: TaskData, endpoint: Endpoint, model: str | None, sampling: Mapping[str, Any] | None = None
    ) -> None:
        """A logged request keeps its model, unless `model` replaces it.

        Likewise, `sampling` may hold a `temperature` and a `max_new_tokens` to replace its own.
        """
        self.data = data
        self.endpoint = endpoint
        self.model = model
        self.sampling = sampling or {}
        self.negotiator = FieldNegotiator()
        self.diagnostics = ServerDiagnostics(endpoint.address)

        prompt_file = data.task.prompt
        self._user_fields = prompt_file.script.fields if prompt_file else {}
        self._limit_name = prompt_file.request.limit_name if prompt_file else None
        self._prompt_warnings = prompt_file.unused(served=True) if prompt_file else []
        for warning in self._prompt_warnings:
            log.warning(warning)

    def identity(self) -> ModelIdentity:
        request = json.dumps([self._user_fields, self.data.task.thinking], sort_keys=True)
        server = {
            "base_url": self.endpoint.address,
            "query": self.endpoint.query_digest,
            "request": digest(request),
        }
        logged_models = ", ".join(self.data.log.models) if self.data.log else ""
        return ModelIdentity(
            model=self.model or logged_models or self.endpoint.address, dtype=None, server=server
        )

    def for_task(self, data: TaskData) -> "ServerBackend":
        backend = ServerBackend(data, self.endpoint, self.model, self.sampling)
        backend.negotiator = self.negotiator  # so that a field the server has rejected is not tried again
        return backend

    def batch_size(self) -> int:
        return _REQUESTS_PER_WORKER * self.endpoint.concurrency

    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        self.diagnostics.expect(question.key)
        variants = self.data.variants(question, count, draw, self._prompt_text)
        return [Prompt(variant, text) for text, variant in variants.items()]

    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt:
        return Prompt(variant, self._prompt_text(variant))

    def observe(self, reply: Reply) -> None:
        assert isinstance(reply, ServerReply)
        self.diagnostics.add(reply)

    def forget_observed(self) -> None:
        expected = self.diagnostics.expected_questions
        self.diagnostics = ServerDiagnostics(self.endpoint.address)
        self.diagnostics.expected_questions = expected

    def warnings(self) -> list[str]:
        return [*self._prompt_warnings, *self.diagnostics.warnings()]

    def usage(self) -> ServerUsage:
        """Returns the calls sent and the tokens used so far, by all backends that share this endpoint."""
        return self.endpoint.meter.total

    def generate(self, requests: Sequence[GenerationRequest], max_new_tokens: int, on_reply: OnReply) -> None:
        """Gets a reply to each request, and hands it to `on_reply`.

        Before any error is raised, `CallLimitReached` included, the replies under way are handed over.
        """

        # Each request asks for one choice, since some servers refuse `n` and others ignore it.
        def job(index: int, stop: Event) -> ServerReply:
            reply = self._reply_to(requests[index], max_new_tokens, stop)
            on_reply(index, reply)
            return reply

        jobs = [partial(job, index) for index in self._sending_order(requests)]
        with run_concurrently(jobs, self.endpoint.concurrency, self.endpoint.address) as replies:
            for count, reply in enumerate(replies, 1):
                self.diagnostics.add(reply)
                self.diagnostics.stop_if_all_refused(batch_is_done=count == len(jobs))

    def _sending_order(self, requests: Sequence[GenerationRequest]) -> Sequence[int]:
        """Sends each logged question's first request before any second, and its repeats before the rest.

        A provider caches a prompt only once it has read it, so requests that go out together share nothing.
        """
        if self.data.log is None:
            return range(len(requests))
        sent: Counter[tuple[str, bool]] = Counter()
        turns = []
        for request in requests:
            group = (request.prompt.variant.question.source.key, request.is_repeat)
            sent[group] += 1
            is_first = sent[group] == 1 and not request.is_repeat
            turns.append((not is_first, not request.is_repeat, sent[group]))
        return sorted(range(len(requests)), key=turns.__getitem__)

    def _prompt_text(self, variant: Variant) -> str:
        """Returns the prompt as it is recorded. The response cache knows a request by this text."""
        if logged := variant.logged_body():
            return json.dumps(body_to_send(logged, self.model, self.sampling), ensure_ascii=False, indent=1)
        fields = _prompt_fields(variant)
        if "prompt" in fields:
            return fields["prompt"]
        return json.dumps(fields if "tools" in fields else fields["messages"], ensure_ascii=False, indent=1)

    def _body(self, request: GenerationRequest) -> dict[str, Any]:
        """Returns what the user asks to have sent. No field of this is ever changed or dropped."""
        if logged := request.prompt.variant.logged_body():
            body = body_to_send(logged, self.model, self.sampling)
            return with_fresh_seed(body, request.seed) if request.is_repeat else body
        body = {"model": self.model, **self._user_fields, **_prompt_fields(request.prompt.variant)}
        if self.data.task.sampling.get("temperature") == request.temperature:  # it is the prompt file's
            body["temperature"] = request.temperature
        return body

    def _reply_to(self, request: GenerationRequest, max_new_tokens: int, stop: Event) -> ServerReply:
        variant = request.prompt.variant
        question = variant.question.source
        body = self._body(request)
        fields: AddedFields = {}
        if question.request is None:  # a logged request gets nothing added
            added = added_fields(request, max_new_tokens, self._wants_log_probs(variant), self._limit_name)
            fields = {name: forms for name, forms in added.items() if name not in body}
        send = partial(self._send, fields=fields, place=question.place, stop=stop)
        # In a log, any field may be what sets one request apart from those that the server takes.
        probe = {name: body[name] for name in body if not question.request or name in ("model", "messages")}

        server_works = False
        while True:
            try:
                return self._read_reply(variant, send(body), body)
            except ServerError as error:
                description = self.endpoint.describe(error, question.place)
                if error.refusal:
                    log.info("%s", description)
                    return ServerReply(question=question.key, refusal=error.refusal)

                may_be_this_prompt = error.is_transient or error.is_bad_request
                if may_be_this_prompt and server_works:
                    log.warning("%s This request is left out.", description)
                    return ServerReply(question=question.key, refusal="error")

                # One prompt must not end the job, and an outage must not empty it. A probe tells them apart.
                server_works = may_be_this_prompt and _answers_probe(send, probe)
                if not server_works:
                    raise self.endpoint.user_error(error, question.place) from None

    def _send(self, body: dict[str, Any], fields: AddedFields, place: str, stop: Event) -> Negotiated:
        if not fields:
            return Negotiated(self.endpoint.complete(body, place, stop), [])
        return self.negotiator.send(fields, lambda added: self.endpoint.complete(body | added, place, stop))

    def _wants_log_probs(self, variant: Variant) -> bool:
        answer_kind = self.data.answer_kind_for(variant.question.source)
        return isinstance(answer_kind, LabelKind) and not variant.frame.thinking

    def _read_reply(self, variant: Variant, negotiated: Negotiated, body: dict[str, Any]) -> ServerReply:
        completion = negotiated.completion
        question = variant.question.source
        thinking = variant.frame.thinking
        is_logged = question.request is not None
        reply = ServerReply(
            question=question.key,
            text=completion.text,
            finished=completion.finished or (is_logged and ends_as_intended(body, completion.text)),
            refusal="filter" if completion.refused else None,
            dropped_fields=negotiated.dropped_fields,
            unwanted_thought=completion.has_thought and not (thinking or is_logged),
            prompt_size=PromptSize.of(variant, completion.usage),
            usage=TokenUsage.read(completion.usage),
        )
        if self._wants_log_probs(variant) and not (completion.refused or completion.has_thought):
            answer_kind = self.data.answer_kind_for(question)
            tokens = completion.tokens
            reply.top_logprobs = max((len(token.top_logprobs) for token in tokens), default=0)
            reply.probabilities = label_probabilities(tokens, answer_kind, reply.text)
            reply.confidence = answer_probability(tokens, answer_kind, reply.text)
        if thinking and "think>" not in reply.text:  # the server has taken the thought out
            reply.text = f"</think>{reply.text}"
        return reply


def _answers_probe(send: Callable[[dict[str, Any]], Negotiated], body: dict[str, Any]) -> bool:
    """Returns whether the server answers the same request with a trivial prompt in it."""
    prompt = {"messages": [{"role": "user", "content": _PROBE}]} if "messages" in body else {"prompt": _PROBE}
    try:
        send(body | prompt)
    except ServerError:
        return False
    return True


def _prompt_fields(variant: Variant) -> dict[str, Any]:
    """Returns the fields of a request that hold the prompt."""
    tools = variant.tools()
    if variant.frame.chat:
        messages = variant.as_written()
        return {"messages": messages, "tools": tools} if tools else {"messages": messages}
    if tools:
        raise UserError("Tools go in a chat request, and --raw sends plain text. Leave --raw out.")
    return {"prompt": variant.text(), "stop": SEPARATOR}
