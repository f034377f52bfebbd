"""A local model for any number of questions whose prompts open alike. Each opening is read once."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from sio.backends import Ask, Reply, Scored
from sio.backends.local import LocalBackend
from sio.backends.sampling import LocalSampler, Request
from sio.model.packed.attention import ForestAttention, KeysValues
from sio.model.packed.body import Prefixes
from sio.model.packed.forest import Branch, Forest, Ids, shared_length
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, Shown


class OpeningsBackend(LocalBackend):
    """The first question's variants give the openings. A prompt that has none of them is read whole."""

    _openings: Prefixes | None = None

    @torch.no_grad()
    def log_probs(self, groups: Sequence[Scored]) -> list[np.ndarray]:
        return self._log_probs(groups, self._read([prompt for prompts, _ in groups for prompt in prompts]))

    @torch.no_grad()
    def generate(self, asks: Sequence[Ask], max_new_tokens: int) -> list[list[Reply]]:
        if self.model.engine != "local" or self._read([ask.prompt for ask in asks]) is None:
            return super().generate(asks, max_new_tokens)
        requests = [Request(ask.prompt.ids, [ask.temperature] * len(ask.seeds), ask.seeds) for ask in asks]
        drawn = self._sampler.sample(requests, self.codec, max_new_tokens)
        return [[Reply(self.codec.decode(ids), finished, ids) for ids, finished in own] for own in drawn]

    @cached_property
    def _sampler(self) -> LocalSampler:
        assert self._openings is not None
        return _Sampler(self.model.policy, self.model.memory.sampling_rows, openings=self._openings)

    def _read(self, prompts: Sequence[Prompt]) -> Prefixes | None:
        body = self.model.policy.body
        if self._openings is None and body.shares_prefixes:
            first = [p for p in prompts if p.variant.question.source is prompts[0].variant.question.source]
            stems = [own for own in map(self._opening, first) if 1 < len(own) <= body.short]
            # Each loses its last token, so the first is empty: what any prompt may go on from.
            self._openings = Prefixes(body, [prompts[0].ids[:1], *stems]) if stems else None
        return self._openings

    def _opening(self, prompt: Prompt) -> Ids:
        """What stays when the question is another."""
        others = (replace(prompt.variant, question=Shown.of(Question(text))) for text in "0Z")
        texts = map(self.codec.render, others)
        return prompt.ids[: min(shared_length(prompt.ids, self.codec.encode(text)) for text in texts)]


class _Sampler(LocalSampler):
    def __init__(self, *arguments: Any, openings: Prefixes) -> None:
        super().__init__(*arguments)
        self.openings = openings

    def _prefill(self, prompts: Collection[Ids]) -> tuple[KeysValues, list[np.ndarray]]:
        openings = self.openings
        branches = [Branch(stem := openings.stem_of(p), p[len(stem) : -1]) for p in prompts]
        forest, past = Forest(branches, openings.forest), openings.past
        if forest.tokens:
            self.policy.body.packed(
                forest.tokens, forest.positions, own := ForestAttention(forest, past, True)
            )
            past = {layer: torch.cat([past[layer], kept], 2) for layer, kept in own.kept.items()}
        return past, [forest.paths[branch] for branch in branches]
