"""Calls to a model, each of which goes through the response cache first."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sio.backends import Backend, GenerationRequest, Reply, ScoringBackend, ScoringRequest
from sio.model.packed.prefix_tree import TokenIds
from sio.prompts.variant import Prompt
from sio.storage.cache import ResponseCache
from sio.support.seeds import digest


class CachedModel:
    """Asks a backend only for what the cache lacks, and asks for equal requests once.

    Without a cache nothing is kept from one call to the next, as suits a model that is being trained.
    """

    def __init__(self, backend: Backend, cache: ResponseCache | None, namespace: str | None = None) -> None:
        """A `namespace` keeps a second model's replies apart from those of the job's own."""
        self.backend = backend
        self.cache = cache
        self._namespace = namespace

    @property
    def scorer(self) -> ScoringBackend:
        assert isinstance(self.backend, ScoringBackend)
        return self.backend

    def generate(
        self, requests: Sequence[GenerationRequest], max_new_tokens: int, with_confidence: bool = False
    ) -> list[Reply]:
        """Returns a reply to each request. `with_confidence` has a local model score its own replies."""
        keys = [self.generation_key(request, max_new_tokens) for request in requests]
        by_key = dict(zip(keys, requests, strict=True))
        replies = self._cached_replies(by_key, max_new_tokens)
        missing = [key for key in by_key if key not in replies]

        def store(index: int, reply: Reply) -> None:
            replies[missing[index]] = reply
            self._store_reply(missing[index], reply)

        if missing:
            self.backend.generate([by_key[key] for key in missing], max_new_tokens, store)
        if with_confidence and isinstance(self.backend, ScoringBackend):
            self._add_confidences({key: (by_key[key].prompt, reply) for key, reply in replies.items()})
        return [replies[key] for key in keys]

    def label_log_probs(self, variants_by_question: Sequence[Sequence[Prompt]]) -> list[np.ndarray]:
        """Returns each question's label log-probs, as a [prompts, labels] array."""
        keys_by_question = [list(map(self.label_key, prompts)) for prompts in variants_by_question]
        scores = {key: self._get(key) for keys in keys_by_question for key in keys}

        # A question is scored whole, because its variants share their prefixes.
        missing = {
            tuple(keys): ScoringRequest(prompts, self._labels(prompts[0]))
            for keys, prompts in zip(keys_by_question, variants_by_question, strict=True)
            if any(scores[key] is None for key in keys)
        }
        computed: dict[str, list[float]] = {}
        if missing:
            for keys, log_probs in zip(missing, self.scorer.log_probs(list(missing.values())), strict=True):
                computed.update(zip(keys, log_probs.tolist(), strict=True))
        self._put(computed)
        scores.update(computed)
        return [np.array([scores[key] for key in keys]) for keys in keys_by_question]

    def self_inconsistency(self, requests: Sequence[ScoringRequest]) -> list[float]:
        return self._memoized("self-inconsistency", requests, self.scorer.self_inconsistency)

    def total_variation(self, requests: Sequence[ScoringRequest]) -> list[float]:
        return self._memoized("total variation", requests, self.scorer.total_variation)

    def memoized(self, name: str, request: ScoringRequest, compute: Callable[[], float]) -> float:
        """Returns any other measurement on the model, which `name` and `request` identify."""
        (value,) = self._memoized(name, [request], lambda _: [compute()])
        return value

    def has_reply(self, request: GenerationRequest, max_new_tokens: int) -> bool:
        return self._get(self.generation_key(request, max_new_tokens)) is not None

    def generation_key(self, request: GenerationRequest, max_new_tokens: int) -> str:
        # Stored caches are keyed by exactly these parts.
        return self._key(request.prompt.text, float(request.temperature), request.seed, max_new_tokens)

    def label_key(self, prompt: Prompt) -> str:
        question = prompt.variant.question.source
        return self._key("labels", prompt.text, list(self.backend.data.answer_kind_for(question).labels))

    def _labels(self, prompt: Prompt) -> list[TokenIds]:
        return self.scorer.labels(prompt.variant.question.source)

    def _cached_replies(
        self, requests: dict[str, GenerationRequest], max_new_tokens: int
    ) -> dict[str, Reply]:
        if self.cache is None:
            return {}
        lower_limits = self.cache.lower_token_limits(max_new_tokens)
        replies = {}
        for key, request in requests.items():
            # A reply that ended by itself under a lower limit would be the same under this one.
            earlier = map(self._get, map(partial(self.generation_key, request), lower_limits))
            finished = (fields for fields in earlier if fields is not None and fields.get("finished", True))
            fields = self._get(key)
            if fields is None:
                fields = next(finished, self.cache.held_refusals.get(key))
            if fields is not None:
                replies[key] = self.backend.reply_type.model_validate(fields)
                self.backend.observe(replies[key])
        return replies

    def _store_reply(self, key: str, reply: Reply) -> None:
        if self.cache is not None:
            self.cache.add_reply(key, reply.model_dump(mode="json", exclude_defaults=True), reply.refusal)

    def _add_confidences(self, replies: dict[str, tuple[Prompt, Reply]]) -> None:
        """Sets each reply's confidence to the geometric mean of its tokens' probabilities."""
        unscored = {key: pair for key, pair in replies.items() if pair[1].confidence is None and pair[1].ids}
        requests = [ScoringRequest([prompt], [reply.ids or ()]) for prompt, reply in unscored.values()]
        log_probs = self.scorer.log_probs(requests) if requests else []
        for (key, (_, reply)), log_prob in zip(unscored.items(), log_probs, strict=True):
            reply.confidence = math.exp(log_prob.item() / len(reply.ids or ()))
            self._store_reply(key, reply)

    def _memoized(
        self,
        name: str,
        requests: Sequence[ScoringRequest],
        compute: Callable[[Sequence[ScoringRequest]], list[float]],
    ) -> list[float]:
        keys = [
            self._key(name, [prompt.text for prompt in prompts], responses) for prompts, responses in requests
        ]
        values = {key: self._get(key) for key in keys}
        missing = {key: request for key, request in zip(keys, requests, strict=True) if values[key] is None}
        computed = dict(zip(missing, compute(list(missing.values())), strict=True)) if missing else {}
        self._put(computed)
        values.update(computed)
        return [values[key] for key in keys]

    def _key(self, *parts: object) -> str:
        return digest(*parts) if self._namespace is None else digest(self._namespace, *parts)

    def _get(self, key: str) -> Any:
        return None if self.cache is None else self.cache.responses.get(key)

    def _put(self, values: dict[str, Any]) -> None:
        if self.cache is not None and values:
            self.cache.responses.update(values)
