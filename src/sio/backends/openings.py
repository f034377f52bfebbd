"""A local model for any number of questions whose prompts open alike. Each opening is read once."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from sio.backends import GenerationRequest, Reply, ScoringRequest
from sio.backends.local import LocalBackend
from sio.backends.sampling import LocalSampler, SamplingRequest
from sio.model.packed.attention import KeysValues, TreeAttention
from sio.model.packed.backbone import PrefixCache
from sio.model.packed.prefix_tree import Branch, PrefixTree, TokenIds, shared_length
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, ShownQuestion


class OpeningsBackend(LocalBackend):
    """The first question's variants give the openings. A prompt that has none of them is read whole."""

    _openings: PrefixCache | None = None

    @torch.no_grad()
    def log_probs(self, groups: Sequence[ScoringRequest]) -> list[np.ndarray]:
        return self._log_probs(groups, self._read([prompt for prompts, _ in groups for prompt in prompts]))

    @torch.no_grad()
    def generate(self, asks: Sequence[GenerationRequest], max_new_tokens: int) -> list[list[Reply]]:
        if self.model.engine != "local" or self._read([ask.prompt for ask in asks]) is None:
            return super().generate(asks, max_new_tokens)
        requests = [
            SamplingRequest(ask.prompt.ids, [ask.temperature] * len(ask.seeds), ask.seeds) for ask in asks
        ]
        drawn = self._sampler.sample(requests, self.prompt_encoder, max_new_tokens)
        return [
            [Reply(self.prompt_encoder.decode(ids), finished, ids) for ids, finished in own] for own in drawn
        ]

    @cached_property
    def _sampler(self) -> LocalSampler:
        assert self._openings is not None
        return _Sampler(self.model.policy, self.model.memory.sampling_rows, openings=self._openings)

    def _read(self, prompts: Sequence[Prompt]) -> PrefixCache | None:
        backbone = self.model.policy.backbone
        if self._openings is None and backbone.shares_prefixes:
            first = [p for p in prompts if p.variant.question.source is prompts[0].variant.question.source]
            stems = [own for own in map(self._opening, first) if 1 < len(own) <= backbone.short]
            # Each loses its last token, so the first is empty: what any prompt may go on from.
            self._openings = PrefixCache(backbone, [prompts[0].ids[:1], *stems]) if stems else None
        return self._openings

    def _opening(self, prompt: Prompt) -> TokenIds:
        """What stays when the question is another."""
        others = (replace(prompt.variant, question=ShownQuestion.of(Question(text))) for text in "0Z")
        texts = map(self.prompt_encoder.render, others)
        return prompt.ids[
            : min(shared_length(prompt.ids, self.prompt_encoder.encode(text)) for text in texts)
        ]


class _Sampler(LocalSampler):
    def __init__(self, *arguments: Any, openings: PrefixCache) -> None:
        super().__init__(*arguments)
        self.openings = openings

    def _prefill(self, prompts: Collection[TokenIds]) -> tuple[KeysValues, list[np.ndarray]]:
        openings = self.openings
        branches = [Branch(stem := openings.stem_of(p), p[len(stem) : -1]) for p in prompts]
        tree, past = PrefixTree(branches, openings.tree), openings.past
        if tree.tokens:
            self.policy.backbone.packed(tree.tokens, tree.positions, own := TreeAttention(tree, past, True))
            past = {layer: torch.cat([past[layer], kept], 2) for layer, kept in own.kept.items()}
        return past, [tree.paths[branch] for branch in branches]
