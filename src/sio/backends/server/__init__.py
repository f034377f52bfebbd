"""A model behind an OpenAI-compatible server. It can be asked, and not looked into."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from sio.answers.kinds import LabelKind
from sio.backends import Backend, GenerationRequest, ModelIdentity, Reply
from sio.backends.server.completion import Completion
from sio.backends.server.endpoint import Endpoint
from sio.backends.server.fields import NEUTRAL, Fields
from sio.backends.server.journal import Entry, Journal
from sio.backends.server.label_probabilities import label_probabilities
from sio.backends.server.rejection import Rejection
from sio.backends.server.truncation import PromptSize
from sio.data.dataset import TaskData
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, Prompt, Variant
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.seeds import digest

# A server that has answered nothing is given up on after so many questions; or so many requests, over three.
_HOPELESS_QUESTIONS, _HOPELESS_REQUESTS = 8, 150


class ServerBackend(Backend):
    deterministic = False

    def __init__(self, data: TaskData, base_url: str, model: str, concurrency: int, timeout: float) -> None:
        self.data, self.model, self.fields = data, model, Fields()
        self.endpoint = Endpoint(base_url, concurrency, timeout)
        prompt, frame = data.task.prompt, data.task.frame
        wording = [frame[:-1], prompt.content] if prompt else [frame[:-1]]  # the last is the prompt's script
        self.journal = Journal(digest(self.endpoint.address, model, *wording))
        self._own = prompt.script.fields if prompt else {}
        self._limit_name = prompt.request.limit_name if prompt else None
        self._unused = prompt.unused(served=True) if prompt else []
        for warning in self._unused:
            log.warning(warning)
        self._questions: set[str] = set()
        self._refused: list[str] = []
        """The question of each request, until one is answered."""

    def identity(self) -> ModelIdentity:
        server: dict[str, str | int | float] = {"base_url": self.endpoint.address, **NEUTRAL}
        server = {name: value for name, value in server.items() if name not in self._own}
        return ModelIdentity(model=self.model, dtype=None, server=server)

    def rows(self) -> int:
        return 8 * self.endpoint.concurrency

    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        self._questions.add(question.key)
        return [Prompt(own, text) for text, own in self.data.variants(question, count, draw, _text).items()]

    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt:
        return Prompt(variant, _text(variant))

    def keep_replies(self, file: Path) -> None:
        self.journal.open(file)

    def warnings(self) -> list[str]:
        return [*self._unused, *self.journal.warnings()]

    def generate(self, asks: Sequence[GenerationRequest], max_new_tokens: int) -> list[list[Reply]]:
        """One response a request, since some servers refuse `n` and others ignore it."""
        jobs = [
            partial(self._complete, prompt, temperature, seed, max_new_tokens)
            for prompt, temperature, seeds in asks
            for seed in seeds
        ]
        entries = []
        with self.endpoint.running(jobs) as results:
            for entry in results:
                entries.append(entry)
                self._check_hope(entry, last=len(entries) == len(jobs))
        replies = (entry.reply for entry in entries)
        return [[next(replies) for _ in ask.seeds] for ask in asks]

    def _check_hope(self, entry: Entry, last: bool) -> None:
        if self.journal.answered:
            return
        self._refused.append(entry.question)
        requests, questions = len(self._refused), len(set(self._refused))
        enough = 3 if requests >= _HOPELESS_REQUESTS else _HOPELESS_QUESTIONS
        if questions >= enough or (last and questions == len(self._questions)):
            advice = (
                "The prompts are longer than its context: raise that, or lower --shots or --max-new-tokens"
                if entry.refusal == "context"
                else "Its content filter may object to the instruction or a demonstration: change that"
            )
            raise UserError(
                f"{self.endpoint.address} refused all of the first {requests} requests. {advice}, "
                "and start again with --overwrite."
            )

    def _complete(self, prompt: Prompt, temperature: float, seed: int, limit: int, stop: Event) -> Entry:
        request = digest(prompt.text, float(temperature), seed, limit)
        if stored := self.journal.find(request):
            return stored
        variant, frame, question = prompt.variant, prompt.variant.frame, prompt.variant.question.source
        rule, body = (
            self.data.answer_kind_for(question),
            {"model": self.model, **self._own, **_content(variant)},
        )
        labelled = isinstance(rule, LabelKind) and not frame.thinking
        entry = Entry(scope=self.journal.scope, request=request, question=question.key)
        try:
            answer, entry.dropped = self.fields.negotiate(
                Fields.wanted(frame, temperature, seed, limit, labelled, self._limit_name),
                lambda fields: self.endpoint.post(body | fields, question.place, stop),
            )
        except Rejection as rejection:
            if rejection.refusal is None:
                raise self.endpoint.failure(rejection, question.place) from None
            entry.refusal = rejection.refusal
            log.info("%s", self.endpoint.failure(rejection, question.place))
            return self.journal.add(entry)
        completion = Completion.read(answer, self.endpoint.address)
        entry.text, entry.finished = completion.text, completion.finished
        entry.refusal = "filter" if completion.refused else None
        entry.thought = completion.thought and not frame.thinking
        entry.size = PromptSize.of(variant, completion.usage)
        if labelled and not (completion.refused or completion.thought):
            steps = completion.steps
            entry.top = max((len(step.top_logprobs) for step in steps), default=0)
            entry.probabilities = label_probabilities(steps, rule, entry.text)
        if frame.thinking and "think>" not in entry.text:  # the server has taken the thought out
            entry.text = f"</think>{entry.text}"
        return self.journal.add(entry)


def _content(variant: Variant) -> dict[str, Any]:
    tools = variant.tools()
    if variant.frame.chat:
        return {"messages": variant.as_written(), **({"tools": tools} if tools else {})}
    if tools:
        raise UserError("Tools go in a chat request, and --raw sends plain text. Leave --raw out.")
    return {"prompt": variant.text(), "stop": SEPARATOR}


def _text(variant: Variant) -> str:
    content = _content(variant)
    shown = content if "tools" in content else content.get("messages")
    return content["prompt"] if shown is None else json.dumps(shown, ensure_ascii=False, indent=1)
