"""Sampling from the posterior in this process: each prompt is read once, and finished rows leave."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sio.model.hardware import where_float64_works
from sio.model.merging import packed_for_decoding
from sio.model.packed.attention import KeysValues
from sio.model.packed.backbone import PrefixCache
from sio.model.packed.cuda_graph import RECORDERS, GraphedDecoder
from sio.model.packed.decoding import DecodingAttention, StaticDecodingAttention
from sio.model.packed.prefix_tree import Branch, TokenIds
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder


class SamplingRequest(NamedTuple):
    """One response for each temperature and seed. Zero is greedy; nothing else shapes the distribution."""

    prompt: TokenIds
    temperatures: Sequence[float]
    seeds: Sequence[int]


class SampledResponse(NamedTuple):
    ids: TokenIds  # with the stop token, if it finished
    finished: bool


class Sampler(Protocol):
    rows: int
    """How many responses it does well to be asked for at once."""

    def sample(
        self, requests: Sequence[SamplingRequest], prompt_encoder: PromptEncoder, max_new_tokens: int
    ) -> list[list[SampledResponse]]:
        """For each request, its responses in order."""


@dataclass
class _Row:
    """A response under way. It owns its random stream, so its neighbours cannot change it."""

    prompt: TokenIds
    temperature: float
    rng: random.Random
    tokens: list[int] = field(default_factory=list)
    finished: bool = False


class LocalSampler:
    def __init__(self, policy: Policy, rows: int) -> None:
        self.policy, self.rows = policy, rows

    @torch.no_grad()
    def sample(
        self,
        requests: Sequence[SamplingRequest],
        prompt_encoder: PromptEncoder,
        max_new_tokens: int,
        *,
        prefix_cache: PrefixCache | None = None,
    ) -> list[list[SampledResponse]]:
        """Returns each request's responses, in the order of its seeds.

        With a `prefix_cache`, each prompt continues from the longest cached prefix that it starts with, and
        only the rest of it is run.
        """
        by_request = [
            [_Row(prompt, t, random.Random(seed)) for t, seed in zip(temperatures, seeds, strict=True)]
            for prompt, temperatures, seeds in requests
        ]
        rows = sorted((row for own in by_request for row in own), key=lambda row: row.prompt)
        backbone = self.policy.backbone
        longest = backbone.short - max_new_tokens + 1 if backbone.shares_prefixes else 0
        for decode, own in (
            (
                partial(self._decode_shared, prefix_cache=prefix_cache),
                [row for row in rows if len(row.prompt) <= longest],
            ),
            (self._decode_plain, [row for row in rows if len(row.prompt) > longest]),
        ):
            for start in range(0, len(own), self.rows):
                decode(own[start : start + self.rows], prompt_encoder, max_new_tokens)
        return [[SampledResponse(tuple(row.tokens), row.finished) for row in own] for own in by_request]

    def _decode_shared(
        self,
        rows: list[_Row],
        prompt_encoder: PromptEncoder,
        max_new_tokens: int,
        prefix_cache: PrefixCache | None,
    ) -> None:
        backbone, by_prompt = self.policy.backbone, _by_prompt(rows)
        prefill = self._prefill if prefix_cache is None else prefix_cache.prefill
        cache = (*prefill(by_prompt), [len(own) for own in by_prompt.values()])
        run: Callable[[Sequence[int], np.ndarray], Tensor]
        attention: DecodingAttention
        if static := backbone.can_replay and backbone.device.type in RECORDERS:
            run = GraphedDecoder(backbone, attention := StaticDecodingAttention(*cache))
        else:
            run = partial(backbone.packed, attention=(attention := DecodingAttention(*cache)))
        del cache
        with packed_for_decoding(self.policy, max_new_tokens):
            for step in range(max_new_tokens):
                tokens = [row.tokens[-1] if step else row.prompt[-1] for row in rows]
                hidden = run(tokens, np.array([len(row.prompt) - 1 + step for row in rows]))
                live = [index for index, row in enumerate(rows) if not row.finished]
                _extend(
                    [rows[index] for index in live], self.policy.head.posterior(hidden[live]), prompt_encoder
                )
                stays = [not row.finished for row in rows]
                if not any(stays):
                    return
                if static and 2 * sum(stays) > len(rows):  # idle rows cost less than a new recording
                    stays = [True] * len(rows)
                attention.advance(stays)
                rows = list(compress(rows, stays))

    def _prefill(self, prompts: Collection[TokenIds]) -> tuple[KeysValues, list[np.ndarray]]:
        """The prompts' keys and values, and each one's tokens among them."""
        prefixes = self.policy.backbone.prefixes(prompts)
        return prefixes.past, [prefixes.tree.paths[Branch((), prompt[:-1])] for prompt in prompts]

    def _decode_plain(self, rows: list[_Row], prompt_encoder: PromptEncoder, max_new_tokens: int) -> None:
        """Where the model must keep its own cache: `generate` runs it, and we pick the tokens."""
        with self.policy.backbone.unshared():
            for prompt, own in _by_prompt(rows).items():
                self._generate(prompt, own, prompt_encoder, max_new_tokens)

    def _generate(
        self, prompt: TokenIds, rows: list[_Row], prompt_encoder: PromptEncoder, max_new_tokens: int
    ) -> None:
        policy = self.policy
        newest: list[Tensor] = []

        def force(_: Tensor, scores: Tensor) -> Tensor:
            # From hidden states, since `scores` lack z_v and carry the model's own sampling defaults.
            alive = [not row.finished for row in rows]
            _extend(
                [row for row in rows if not row.finished],
                policy.head.posterior(newest.pop()[alive]),
                prompt_encoder,
            )
            chosen = torch.tensor([[row.tokens[-1]] for row in rows], device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)

        with policy.backbone.decoder.register_forward_hook(
            lambda _, __, output: newest.append(output[0][:, -1])
        ):
            ids = torch.tensor([prompt] * len(rows), device=policy.device)
            policy.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                logits_processor=[force],
                stopping_criteria=[lambda *_, **__: ids.new_tensor([row.finished for row in rows]).bool()],
            )


def _by_prompt(rows: list[_Row]) -> dict[TokenIds, list[_Row]]:
    grouped: dict[TokenIds, list[_Row]] = {}
    for row in rows:
        grouped.setdefault(row.prompt, []).append(row)
    return grouped


def _drawn(rows: list[_Row], logits: Tensor) -> Tensor:
    """From the whole softmax, by inverting its cumulative distribution."""
    temperatures = logits.new_tensor([[row.temperature or 1.0] for row in rows])
    cumulative = (logits / temperatures).softmax(-1).cumsum(-1, dtype=torch.float64)
    points = cumulative.new_tensor([[row.rng.random()] for row in rows]) * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, points, right=True)[:, 0]
    if greedy := [index for index, row in enumerate(rows) if not row.temperature]:
        drawn[greedy] = logits[greedy].argmax(-1)
    return drawn


def _extend(rows: list[_Row], logits: Tensor, prompt_encoder: PromptEncoder) -> None:
    sampled = any(row.temperature for row in rows)
    drawn = _drawn(rows, where_float64_works(logits)) if sampled else logits.argmax(-1)
    for row, token in zip(rows, drawn.tolist(), strict=True):  # each read waits for the device
        row.tokens.append(token)
        row.finished = prompt_encoder.finished(row.tokens)
