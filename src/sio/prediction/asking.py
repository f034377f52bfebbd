"""Putting each row's question to a back end under its variants, once for all the rows that ask it."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from sio.backends import Backend, GenerationRequest, Reply, ScoringBackend
from sio.data.dataset import TaskData
from sio.prompts.drawing import default_variant_count
from sio.prompts.question import Question
from sio.prompts.variant import Prompt
from sio.storage.prediction import PredictionIdentity, Shelf
from sio.support import functions
from sio.support.errors import InvalidRow
from sio.support.progress import bar, log
from sio.support.seeds import digest, seed_of
from sio.support.spools import batches

_USUAL_VARIANTS, _MOST_BALANCED = 4, 12
_NOT_WORDING = {
    "name",
    "data",
    "test_data",
    "demos",
    "prompt",
    "target",
    "right_item",
    "cluster",
    "class_mix",
}
_REFUSED = "the server refused it"
_UNSEEN = 1e-6
"""The probability of a label that is not among a server's likeliest tokens."""


class Said(NamedTuple):
    """What the model said under one variant."""

    answer: str | None
    """What it means by it. None if it gave none."""
    response: str = ""
    sureness: float | None = None
    """Of a response that was generated here: the geometric mean of its tokens' probabilities."""
    labels: Sequence[str] = ()
    """What each label means in this variant, where their probabilities are known."""
    log_probs: Sequence[float] = ()
    trouble: str | None = None


Heard = list[Said] | str
"""A question's variants, or why it could not be asked."""


@dataclass(frozen=True)
class Asker:
    backend: Backend
    data: TaskData
    variants: int | None
    """None is as many as suit the question."""
    max_new_tokens: int
    seed: int
    batch_tokens: int

    def prompts(self, question: Question) -> list[Prompt]:
        """In the orders of an audit with the same seed."""
        task = self.data.task
        if self.variants:
            count = self.variants
        elif task.noise == ("items",):
            count = min(len(question.items), _MOST_BALANCED)
        else:
            lone = task.shots < 2 and set(task.noise) == {"order"}
            count = 1 if lone else default_variant_count(task.noise, task.shots, _USUAL_VARIANTS)
        blind = replace(question, target=None, solution=None, accepted=(), right_item=None)
        while True:
            try:
                return self.backend.prompts(blind, count, self.max_new_tokens, "evaluation", self.seed, None)
            except InvalidRow:  # a short text may have too few variants, and still has an answer
                if not (count := count // 2):
                    raise

    def work(self, question: Question) -> tuple[list[Prompt], list[int]]:
        """Its prompts, and the most tokens of each response to one of them."""
        if isinstance(self.backend, ScoringBackend) and self._scores_labels:
            return self.prompts(question), list(map(len, self.backend.labels(question)))
        return self.prompts(question), [self.max_new_tokens]

    def identity(self, file: str) -> PredictionIdentity:
        task, shown = self.data.task, [(_key(own), own.solution) for own in self.data.demonstration]
        return PredictionIdentity(
            **dict(self.backend.identity()),
            data=file,
            task=task.model_dump(mode="json", exclude=_NOT_WORDING),
            prompt=digest(shown, task.prompt and task.prompt.content, *functions.fingerprint(task.functions)),
            variants=self.variants,
            max_new_tokens=self.max_new_tokens,
            seed=self.seed,
        )

    def hear(self, questions: Iterable[Question | str], total: int, shelf: Shelf) -> Iterator[Heard]:
        """One for each. A text in place of a question says why its row has none."""
        advance, done = None, 0
        with ExitStack() as stack:
            for batch in batches(questions, self._batch_size()):
                heard, asked = dict[str, Heard](), dict[str, list[Prompt]]()
                keys = [self._look_up(own, shelf, heard, asked) for own in batch]
                if asked and advance is None:
                    if done:
                        log.info("Going on after row %d: the responses so far were kept.", done)
                    advance = stack.enter_context(bar("Answering", total, done))
                found = dict(zip(asked, self._ask(list(asked.values())), strict=True)) if asked else {}
                # A server may have more room next time. What it did answer is kept by request.
                whole = {key: own for key, own in found.items() if all(s.trouble != _REFUSED for s in own)}
                shelf.put({key: json.dumps(own) for key, own in whole.items()})
                done += len(batch)
                if advance:
                    advance(len(batch))
                yield from (found.get(key) or heard[key] for key in keys)

    def _look_up(
        self, question: Question | str, shelf: Shelf, heard: dict[str, Heard], asked: dict[str, list[Prompt]]
    ) -> str:
        """Puts it in `heard`, or else its prompts in `asked`, and returns the key."""
        try:
            if isinstance(question, str):
                raise InvalidRow(question)
            if stored := shelf.get(key := _key(question)):
                heard[key] = [Said(*said) for said in json.loads(stored)]
            elif key not in asked:
                asked[key] = self.prompts(question)
        except InvalidRow as problem:
            key = heard[str(problem)] = str(problem)
        return key

    def _batch_size(self) -> int:
        """Enough to fill the machine. A kill loses no more than this."""
        prompts = self.batch_tokens // 32 if self._scores_labels else self.backend.rows()
        return max(8, prompts // (self.variants or _USUAL_VARIANTS))

    @property
    def _scores_labels(self) -> bool:
        return isinstance(self.backend, ScoringBackend) and self.data.task.kind == "choice"

    def _ask(self, cases: Sequence[Sequence[Prompt]]) -> list[list[Said]]:
        backend, prompts = self.backend, [prompt for own in cases for prompt in own]
        if self._scores_labels:
            assert isinstance(backend, ScoringBackend)
            scores = backend.log_probs([(own, backend.labels(_question(own[0]))) for own in cases])
            said = iter(map(self._chosen, prompts, (row for own in scores for row in own)))
        else:
            asks = [GenerationRequest(prompt, 0.0, [seed_of("prediction", self.seed)]) for prompt in prompts]
            replies = [reply for (reply,) in backend.generate(asks, self.max_new_tokens)]
            said = iter(map(self._generated, prompts, replies, self._sureness(prompts, replies)))
        return [[next(said) for _ in own] for own in cases]

    def _chosen(self, prompt: Prompt, log_probs: np.ndarray) -> Said:
        shown, labels = prompt.variant.question, self.data.answer_kind_for(_question(prompt)).labels
        meant = [shown.to_given(label) or label for label in labels]
        return Said(meant[log_probs.argmax()], labels=meant, log_probs=log_softmax(log_probs).tolist())

    def _generated(self, prompt: Prompt, reply: Reply, sureness: float | None) -> Said:
        if reply.refused:
            return Said(None, trouble=_REFUSED)
        if not reply.finished:
            return Said(None, reply.text, trouble="its response was cut off. Raise --max-new-tokens")
        rule = self.data.answer_kind_for(_question(prompt))
        answer = prompt.variant.question.to_given(
            rule.grade(reply.text, None, self.data.task.thinking).answer
        )
        if answer is None:
            return Said(None, reply.text, trouble=f"its response, {reply.text[:60]!r}, holds no answer")
        if not reply.probabilities:
            return Said(answer, reply.text, sureness)
        shares = [max(reply.probabilities.get(label, 0), _UNSEEN) for label in rule.labels]
        return self._chosen(prompt, np.log(shares))._replace(answer=answer, response=reply.text)

    def _sureness(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> Sequence[float | None]:
        if not isinstance(self.backend, ScoringBackend):
            return [None] * len(replies)
        groups = [([prompt], [reply.ids or ()]) for prompt, reply in zip(prompts, replies, strict=True)]
        scores = zip(self.backend.log_probs(groups), groups, strict=True)
        return [math.exp(score.item() / len(ids)) for score, (_, (ids,)) in scores]


def _question(prompt: Prompt) -> Question:
    return prompt.variant.question.source


def _key(question: Question) -> str:
    """Unlike `Question.key`, it differs wherever the prompt does."""
    parts = (question.text, question.items, question.tools, question.system, question.history)
    return digest(text := repr(parts)) + digest(text, "more bits")
