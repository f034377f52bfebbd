"""Attention over a tree, plugged into transformers' attention interface.

The model runs unchanged on one packed row; only this function knows that the row is a tree. No
transformers cache is involved, so sliding windows crop nothing and gradient checkpointing drops nothing.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sio.model.packed import flex
from sio.model.packed.blocks import Blocks, Scoring
from sio.model.packed.prefix_tree import PrefixTree
from sio.model.packed.tree_mask import TreeMask

IMPLEMENTATION = "sio"

KeysValues = dict[nn.Module, Tensor]
"""For each attention module, [2, key heads, tokens, head size]."""


class Attention(Protocol):
    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        """Queries and result are [key heads, queries a key head, tokens, head size]."""


class TreeAttention:
    """Each token attends to its ancestors, in this tree and in the trunk whose keys are `past`."""

    def __init__(self, tree: PrefixTree, past: KeysValues | None = None, keep: bool = False) -> None:
        self.tree, self.past, self.keep = tree, past, keep
        self.kept: KeysValues = {}
        self.by_window: dict[int | None, Blocks | flex.Flex] = {}

    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        if self.keep:
            self.kept[layer] = keys_values
        if self.past:
            keys_values = torch.cat([self.past[layer].to(queries.dtype), keys_values], 2)
        if scoring.window not in self.by_window:
            route = flex.Flex if flex.suits(queries, keys_values, scoring) else Blocks
            self.by_window[scoring.window] = route(TreeMask.of(self.tree, scoring.window), queries)
        return self.by_window[scoring.window](queries, keys_values, scoring)


class ChunkedPrefillAttention:
    """The same for one stretch of a tree's tokens, with no gradient. It adds its keys to those in `kept`.

    A token's ancestors come before it, so stretches that run in order find every key that they need.
    """

    def __init__(self, tree: PrefixTree, span: slice, kept: KeysValues) -> None:
        self.tree, self.span, self.kept = tree, span, kept
        self.by_window: dict[int | None, Blocks] = {}

    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        if layer not in self.kept:
            _, heads, _, size = keys_values.shape
            self.kept[layer] = keys_values.new_empty(2, heads, len(self.tree.tokens), size)
        self.kept[layer][:, :, self.span] = keys_values
        if scoring.window not in self.by_window:
            reach = TreeMask.of(self.tree, scoring.window).of_queries(self.span)
            self.by_window[scoring.window] = Blocks(reach, queries)
        return self.by_window[scoring.window](queries, self.kept[layer], scoring)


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
