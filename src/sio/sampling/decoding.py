"""Attention for decoding: a prompt's keys are stored once, however many responses read them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sio.model.attention import KeysValues, Scoring

_GROWTH = 64


class PromptCache:
    """One prompt's keys and values, and those of its unfinished responses."""

    def __init__(self, prompt: KeysValues, rows: int) -> None:
        self.prompt, self.rows = prompt, rows
        self.own: KeysValues = {
            layer: cached.new_empty(2, cached.shape[1], rows, 0, cached.shape[3])
            for layer, cached in prompt.items()
        }

    def keep(self, alive: Sequence[bool]) -> None:
        if not all(alive):
            self.rows = sum(alive)
            self.own = {layer: cached[:, :, list(alive)] for layer, cached in self.own.items()}

    def attend(self, layer: nn.Module, queries: Tensor, new: Tensor, scoring: Scoring, step: int) -> Tensor:
        """Queries and result are [key heads, rows, queries a key head, head size]."""
        own = self.own[layer]
        if step == own.shape[3]:
            own = self.own[layer] = nn.functional.pad(own, (0, 0, 0, _GROWTH))
        own[:, :, :, step] = new
        own, shared = own[:, :, :, : step + 1], self.prompt[layer]
        if scoring.window is not None:
            own = own[:, :, :, -scoring.window :]
            shared = shared[:, :, max(0, shared.shape[2] + own.shape[3] - scoring.window) :]
        # All rows meet the prompt in one product, so its keys are read once.
        to_prompt = scoring(queries.flatten(1, 2), shared[0]).unflatten(1, queries.shape[1:3])
        weights = torch.cat([to_prompt, scoring(queries, own[0])], -1).softmax(-1).to(queries.dtype)
        on_prompt, on_own = weights.split([shared.shape[2], own.shape[3]], -1)
        return (on_prompt.flatten(1, 2) @ shared[1]).view_as(queries) + on_own @ own[1]


class DecodingAttention:
    """One step: the packed row holds the newest token of each unfinished response, prompt by prompt."""

    def __init__(self, caches: Sequence[PromptCache], step: int) -> None:
        self.caches, self.step = [cache for cache in caches if cache.rows], step

    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        sizes = [cache.rows for cache in self.caches]
        pieces = zip(
            self.caches, queries.transpose(1, 2).split(sizes, 1), keys_values.split(sizes, 2), strict=True
        )
        outputs = [
            cache.attend(layer, own.contiguous(), new, scoring, self.step) for cache, own, new in pieces
        ]
        return torch.cat(outputs, 1).transpose(1, 2)
