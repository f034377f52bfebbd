"""Plugs attention over a prefix tree into transformers' attention interface.

The model runs unchanged on one packed row, and only the attention knows that the row is a tree. Importing
this module registers an attention implementation named "sio". In every layer, it hands the work to the
`Attention` object that the caller passed to the model as `sio_attention`.

No transformers cache is involved, so sliding windows crop nothing and gradient checkpointing drops nothing.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sio.model.packed import flex
from sio.model.packed.blocks import AttentionParams, BlockedAttention
from sio.model.packed.prefix_tree import PrefixTree
from sio.model.packed.tree_mask import TreeMask

IMPLEMENTATION = "sio"

KeysValues = dict[nn.Module, Tensor]
"""A KV cache. For each attention module it holds keys and values stacked, [2, kv heads, T, head size]."""


class Attention(Protocol):
    def __call__(
        self, layer: nn.Module, queries: Tensor, keys_values: Tensor, params: AttentionParams
    ) -> Tensor:
        """Computes one layer's attention for the tokens of a packed row.

        `queries` and the result are [kv heads, group, T, head size], and `keys_values` is
        [2, kv heads, T, head size].
        """


class TreeAttention:
    """Lets each token attend to its ancestors, both in this tree and in its trunk.

    `past` holds the trunk's keys and values. With `keep`, the tree's are collected in `kept`.
    """

    def __init__(self, tree: PrefixTree, past: KeysValues | None = None, keep: bool = False) -> None:
        self.tree = tree
        self.past = past
        self.keep = keep
        self.kept: KeysValues = {}
        self.by_window: dict[int | None, BlockedAttention | flex.FlexTreeAttention] = {}
        """Layers with the same sliding window have the same mask, which is prepared only once."""

    def __call__(
        self, layer: nn.Module, queries: Tensor, keys_values: Tensor, params: AttentionParams
    ) -> Tensor:
        if self.keep:
            self.kept[layer] = keys_values
        if self.past:
            keys_values = torch.cat([self.past[layer].to(queries.dtype), keys_values], 2)
        if params.window not in self.by_window:
            use_flex = flex.should_use(queries, keys_values, params)
            implementation = flex.FlexTreeAttention if use_flex else BlockedAttention
            self.by_window[params.window] = implementation(TreeMask.of(self.tree, params.window), queries)
        return self.by_window[params.window](queries, keys_values, params)


class ChunkedPrefillAttention:
    """Tree attention for one chunk of a tree's tokens, without gradients.

    It writes the chunk's keys and values into `cache`, which all chunks share, after those of the trunk. A
    token's ancestors come before it, so chunks that run in order find every key that they need.
    """

    def __init__(self, tree: PrefixTree, chunk: slice, cache: KeysValues) -> None:
        self.tree = tree
        self.chunk = chunk
        self.cache = cache
        self.by_window: dict[int | None, BlockedAttention] = {}

    def __call__(
        self, layer: nn.Module, queries: Tensor, keys_values: Tensor, params: AttentionParams
    ) -> Tensor:
        if layer not in self.cache:
            _, kv_heads, _, head_size = keys_values.shape
            self.cache[layer] = keys_values.new_empty(2, kv_heads, len(self.tree.tokens), head_size)
        start = self.tree.offset + self.chunk.start
        self.cache[layer][:, :, start : start + keys_values.shape[2]] = keys_values
        if params.window not in self.by_window:
            mask = TreeMask.of(self.tree, params.window).select_queries(self.chunk)
            self.by_window[params.window] = BlockedAttention(mask, queries)
        return self.by_window[params.window](queries, self.cache[layer], params)


def _attention_forward(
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
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Converts between transformers' layout and that of `Attention`.

    Transformers gives [1, heads, T, head size], and expects [1, T, heads, head size] in return.
    """
    biases = (attention_mask, kwargs.get("s_aux"), kwargs.get("position_bias"))
    if any(bias is not None for bias in biases):
        raise NotImplementedError("Tree attention supports neither attention biases nor attention sinks.")
    params = AttentionParams(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    kv_heads = key.shape[1]
    queries = query.squeeze(0).unflatten(0, (kv_heads, -1))
    output = sio_attention(module, queries, torch.cat([key, value]).to(query.dtype), params)
    return output.flatten(0, 1).transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
