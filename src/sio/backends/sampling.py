"""Sampling from the posterior in this process: each prompt is read once, and finished rows leave."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sio.model.codec import Codec
from sio.model.hardware import where_float64_works
from sio.model.merging import packed_for_decoding
from sio.model.packed.attention import DecodingAttention
from sio.model.packed.forest import Branch, Ids
from sio.model.policy import Policy


class Request(NamedTuple):
    """One response for each temperature and seed. Zero is greedy; nothing else shapes the distribution."""

    prompt: Ids
    temperatures: Sequence[float]
    seeds: Sequence[int]


class Response(NamedTuple):
    ids: Ids  # with the stop token, if it finished
    finished: bool


class Sampler(Protocol):
    rows: int
    """How many responses it does well to be asked for at once."""

    def sample(self, requests: Sequence[Request], codec: Codec, max_new_tokens: int) -> list[list[Response]]:
        """For each request, its responses in order."""


@dataclass
class _Row:
    """A response under way. It owns its random stream, so its neighbours cannot change it."""

    prompt: Ids
    temperature: float
    rng: random.Random
    tokens: list[int] = field(default_factory=list)
    finished: bool = False


class LocalSampler:
    def __init__(self, policy: Policy, rows: int) -> None:
        self.policy, self.rows = policy, rows

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], codec: Codec, max_new_tokens: int) -> list[list[Response]]:
        by_request = [
            [_Row(prompt, t, random.Random(seed)) for t, seed in zip(temperatures, seeds, strict=True)]
            for prompt, temperatures, seeds in requests
        ]
        rows = sorted((row for own in by_request for row in own), key=lambda row: row.prompt)
        body = self.policy.body
        longest = body.short - max_new_tokens + 1 if body.shares_prefixes else 0
        for decode, own in (
            (self._decode_shared, [row for row in rows if len(row.prompt) <= longest]),
            (self._decode_plain, [row for row in rows if len(row.prompt) > longest]),
        ):
            for start in range(0, len(own), self.rows):
                decode(own[start : start + self.rows], codec, max_new_tokens)
        return [[Response(tuple(row.tokens), row.finished) for row in own] for own in by_request]

    def _decode_shared(self, rows: list[_Row], codec: Codec, max_new_tokens: int) -> None:
        attention = self._prefill(_by_prompt(rows))
        with packed_for_decoding(self.policy):
            for step in range(max_new_tokens):
                tokens = [row.tokens[-1] if step else row.prompt[-1] for row in rows]
                positions = np.array([len(row.prompt) - 1 + step for row in rows])
                hidden = self.policy.body.packed(tokens, positions, attention)
                _extend(rows, self.policy.head.posterior(hidden), codec)
                if all(row.finished for row in rows):
                    return
                attention.advance([not row.finished for row in rows])
                rows = [row for row in rows if not row.finished]

    def _prefill(self, by_prompt: dict[Ids, list[_Row]]) -> DecodingAttention:
        prefixes = self.policy.body.prefixes(by_prompt)
        paths = [prefixes.forest.paths[Branch((), prompt[:-1])] for prompt in by_prompt]
        return DecodingAttention(prefixes.past, paths, [len(rows) for rows in by_prompt.values()])

    def _decode_plain(self, rows: list[_Row], codec: Codec, max_new_tokens: int) -> None:
        """Where the model must keep its own cache: `generate` runs it, and we pick the tokens."""
        with self.policy.body.unshared():
            for prompt, own in _by_prompt(rows).items():
                self._generate(prompt, own, codec, max_new_tokens)

    def _generate(self, prompt: Ids, rows: list[_Row], codec: Codec, max_new_tokens: int) -> None:
        policy = self.policy
        newest: list[Tensor] = []

        def force(_: Tensor, scores: Tensor) -> Tensor:
            # From hidden states, since `scores` lack z_v and carry the model's own sampling defaults.
            alive = [not row.finished for row in rows]
            _extend(
                [row for row in rows if not row.finished], policy.head.posterior(newest.pop()[alive]), codec
            )
            chosen = torch.tensor([[row.tokens[-1]] for row in rows], device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)

        with policy.body.decoder.register_forward_hook(lambda _, __, output: newest.append(output[0][:, -1])):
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


def _by_prompt(rows: list[_Row]) -> dict[Ids, list[_Row]]:
    grouped: dict[Ids, list[_Row]] = {}
    for row in rows:
        grouped.setdefault(row.prompt, []).append(row)
    return grouped


def _extend(rows: list[_Row], logits: Tensor, codec: Codec) -> None:
    """Draws each row's next token from the whole softmax, by inverting its cumulative distribution."""
    logits = where_float64_works(logits)
    temperatures = logits.new_tensor([[row.temperature or 1.0] for row in rows])
    cumulative = (logits / temperatures).softmax(-1).cumsum(-1, dtype=torch.float64)
    points = cumulative.new_tensor([[row.rng.random()] for row in rows]) * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, points, right=True)[:, 0]
    if greedy := [index for index, row in enumerate(rows) if not row.temperature]:
        drawn[greedy] = logits[greedy].argmax(-1)
    for row, token in zip(rows, drawn.tolist(), strict=True):  # each read waits for the device
        row.tokens.append(token)
        row.finished = codec.finished(row.tokens)
