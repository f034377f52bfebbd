"""Attention over a forest, plugged into transformers' attention interface.

The model runs unchanged on one packed row; only this function knows that the row is a tree. No
transformers cache is involved, so sliding windows crop nothing and gradient checkpointing drops nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sio.losses.precision import precise
from sio.model.forest import Forest
from sio.model.fused import FusedAttention, Queries

IMPLEMENTATION = "sio"

KeysValues = dict[nn.Module, Tensor]
"""For each attention module, [2, key heads, tokens, head size]."""


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into scores."""

    scale: float
    window: int | None
    softcap: float | None

    def __call__(self, queries: Tensor, keys: Tensor) -> Tensor:
        scores = precise(queries @ keys.mT) * self.scale
        return scores if self.softcap is None else self.softcap * (scores / self.softcap).tanh()


class Attention(Protocol):
    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        """Queries and result are [key heads, queries a key head, tokens, head size]."""


class ForestAttention:
    """Each token attends to its ancestors, in this forest and in the trunk whose keys are `past`."""

    def __init__(self, forest: Forest, past: KeysValues | None = None, keep: bool = False) -> None:
        self.forest, self.past, self.keep = forest, past, keep
        self.kept: KeysValues = {}
        self.blocks: dict[int | None, list[Queries]] = {}

    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        if self.keep:
            self.kept[layer] = keys_values
        if self.past:
            keys_values = torch.cat([self.past[layer].to(queries.dtype), keys_values], 2)
        if scoring.window not in self.blocks:
            self.blocks[scoring.window] = list(self._blocks(scoring.window, queries))
        blocks = self.blocks[scoring.window]
        if queries.is_cpu and scoring.softcap is None:
            return FusedAttention.apply(queries, keys_values, blocks, scoring.scale)
        return torch.cat([_plain(*b.inputs(queries, keys_values), b.mask, scoring) for b in blocks], 2)

    def _blocks(self, window: int | None, like: Tensor) -> Iterator[Queries]:
        size = 192 if like.is_cpu else 2048
        for index, (keys, visible) in enumerate(self.forest.blocks(size, window)):
            mask = like.new_zeros(visible.shape).masked_fill_(
                torch.from_numpy(~visible).to(like.device), -torch.inf
            )
            yield Queries(
                slice(index * size, (index + 1) * size), torch.from_numpy(keys).to(like.device), mask
            )


def _plain(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    if scoring.softcap is None:
        # Keys are broadcast over the batch and not the heads. With broadcast heads, CUDA's kernel misreads
        # the mask of a query that is alone in its tile.
        queries, keys, values = (tensor.transpose(0, 1) for tensor in (queries, keys, values))
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale).transpose(0, 1)
    return (scoring(queries, keys) + mask).softmax(-1).to(values.dtype) @ values


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    sio_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if any(bias is not None for bias in (attention_mask, others.get("s_aux"), others.get("position_bias"))):
        raise NotImplementedError("This attention has a bias or a sink of its own.")
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    queries = query.squeeze(0).unflatten(0, (key.shape[1], -1))
    output = sio_attention(module, queries, torch.cat([key, value]).to(query.dtype), scoring)
    return output.flatten(0, 1).transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
