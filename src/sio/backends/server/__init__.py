"""A model behind an OpenAI-compatible server. It writes replies, but cannot score them."""

import json
from collections.abc import Sequence
from functools import partial
from threading import Event
from typing import Any

from sio.answers.kinds import LabelKind
from sio.backends import Backend, GenerationRequest, ModelIdentity, OnReply, Reply
from sio.backends.server.completion import Completion
from sio.backends.server.diagnostics import ServerDiagnostics, ServerReply
from sio.backends.server.endpoint import Endpoint
from sio.backends.server.fields import Fields
from sio.backends.server.label_probabilities import answer_probability, label_probabilities
from sio.backends.server.rejection import Rejection
from sio.backends.server.truncation import PromptSize
from sio.data.dataset import TaskData
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, Prompt, Variant
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.seeds import digest

_REQUESTS_PER_WORKER = 8


class ServerBackend(Backend):
    deterministic = False
    reply_type = ServerReply

    def __init__(self, data: TaskData, endpoint: Endpoint, model: str) -> None:
        self.data = data
        self.endpoint = endpoint
        self.model = model
        self.fields = Fields()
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
        return ModelIdentity(model=self.model, dtype=None, server=server)

    def for_task(self, data: TaskData) -> "ServerBackend":
        backend = ServerBackend(data, self.endpoint, self.model)
        backend.fields = self.fields  # so that a field the server has refused is not tried again
        return backend

    def batch_size(self) -> int:
        return _REQUESTS_PER_WORKER * self.endpoint.concurrency

    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        self.diagnostics.expect(question.key)
        variants = self.data.variants(question, count, draw, _prompt_text)
        return [Prompt(variant, text) for text, variant in variants.items()]

    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt:
        return Prompt(variant, _prompt_text(variant))

    def observe(self, reply: Reply) -> None:
        assert isinstance(reply, ServerReply)
        self.diagnostics.add(reply)

    def forget_observed(self) -> None:
        expected = self.diagnostics.expected_questions
        self.diagnostics = ServerDiagnostics(self.endpoint.address)
        self.diagnostics.expected_questions = expected

    def warnings(self) -> list[str]:
        return [*self._prompt_warnings, *self.diagnostics.warnings()]

    def generate(self, requests: Sequence[GenerationRequest], max_new_tokens: int, on_reply: OnReply) -> None:
        # Each request asks for one choice, since some servers refuse `n` and others ignore it.
        def send(index: int, stop: Event) -> ServerReply:
            reply = self._complete(requests[index], max_new_tokens, stop)
            on_reply(index, reply)
            return reply

        jobs = [partial(send, index) for index in range(len(requests))]
        with self.endpoint.running(jobs) as replies:
            for count, reply in enumerate(replies, 1):
                self.diagnostics.add(reply)
                self.diagnostics.stop_if_all_refused(batch_is_done=count == len(jobs))

    def _complete(self, request: GenerationRequest, max_new_tokens: int, stop: Event) -> ServerReply:
        variant = request.prompt.variant
        frame = variant.frame
        question = variant.question.source
        answer_kind = self.data.answer_kind_for(question)
        wants_log_probs = isinstance(answer_kind, LabelKind) and not frame.thinking

        body = {"model": self.model, **self._user_fields, **_prompt_fields(variant)}
        sampling_fields = Fields.wanted(
            frame, request.temperature, request.seed, max_new_tokens, wants_log_probs, self._limit_name
        )
        try:
            response, dropped_fields = self.fields.negotiate(
                sampling_fields, lambda fields: self.endpoint.post(body | fields, question.place, stop)
            )
        except Rejection as rejection:
            if rejection.refusal is None:
                raise self.endpoint.failure(rejection, question.place) from None
            log.info("%s", self.endpoint.failure(rejection, question.place))
            return ServerReply(question=question.key, refusal=rejection.refusal)

        completion = Completion.read(response, self.endpoint.address)
        reply = ServerReply(
            question=question.key,
            text=completion.text,
            finished=completion.finished,
            refusal="filter" if completion.refused else None,
            dropped_fields=dropped_fields,
            unwanted_thought=completion.thought and not frame.thinking,
            prompt_size=PromptSize.of(variant, completion.usage),
        )
        if wants_log_probs and not (completion.refused or completion.thought):
            steps = completion.steps
            reply.top_logprobs = max((len(step.top_logprobs) for step in steps), default=0)
            reply.probabilities = label_probabilities(steps, answer_kind, reply.text)
            reply.confidence = answer_probability(steps, answer_kind, reply.text)
        if frame.thinking and "think>" not in reply.text:  # the server has taken the thought out
            reply.text = f"</think>{reply.text}"
        return reply


def _prompt_fields(variant: Variant) -> dict[str, Any]:
    """Returns the fields of a request that hold the prompt."""
    tools = variant.tools()
    if variant.frame.chat:
        return {"messages": variant.as_written(), **({"tools": tools} if tools else {})}
    if tools:
        raise UserError("Tools go in a chat request, and --raw sends plain text. Leave --raw out.")
    return {"prompt": variant.text(), "stop": SEPARATOR}


def _prompt_text(variant: Variant) -> str:
    """Returns the prompt as it is recorded. The response cache knows a request by this text."""
    fields = _prompt_fields(variant)
    if "prompt" in fields:
        return fields["prompt"]
    return json.dumps(fields if "tools" in fields else fields["messages"], ensure_ascii=False, indent=1)
