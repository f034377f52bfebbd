"""Attention over a forest, plugged into transformers' attention interface.

The model runs unchanged on one packed row; only this function knows that the row is a tree. No
transformers cache is involved, so sliding windows crop nothing and gradient checkpointing drops nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sio.losses.precision import precise
from sio.model.packed.forest import Forest
from sio.model.packed.operators import FusedAttention, Queries

IMPLEMENTATION = "sio"

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which plans anew for each shape, and every block has its own."""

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
        with sdpa_kernel(_KERNELS):
            output = scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
        return output.transpose(0, 1)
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


_GROWTH = 64


class DecodingAttention:
    """Each step's packed row holds the newest token of each unfinished response.

    Responses sit in a grid, a line for each prompt, so that one product serves them all.
    """

    def __init__(self, past: KeysValues, paths: Sequence[np.ndarray], rows: Sequence[int]) -> None:
        """`paths` are each prompt's tokens in `past`, and `rows` how many responses it has."""
        device, longest = next(iter(past.values())).device, max(map(len, paths))
        # Padded on the left, so that a window is the same slice of every prompt.
        padded = np.stack([np.pad(path, (longest - len(path), 0), constant_values=-1) for path in paths])
        tokens = torch.as_tensor(padded, device=device)
        self.padding = torch.where(tokens < 0, -torch.inf, 0.0)[:, None]
        self.prompts = {layer: cached[:, :, tokens] for layer, cached in past.items()}
        """[2, key heads, lines, tokens, head size]"""
        self.own = {
            layer: cached.new_zeros(*cached.shape[:3], max(rows), 0, cached.shape[-1])
            for layer, cached in self.prompts.items()
        }
        """[2, key heads, lines, seats, steps, head size]"""
        self.lines, self.seats = _grid(torch.tensor(rows, device=device))
        self.step = 0

    def advance(self, alive: Sequence[bool]) -> None:
        """Ends a step. The grid shrinks once a quarter of it can go."""
        self.step += 1
        self.lines, self.seats = self.lines[list(alive)], self.seats[list(alive)]
        kept, rows = self.lines.unique(return_counts=True)
        before = len(self.padding) * next(iter(self.own.values())).shape[3]
        if len(kept) * int(rows.max()) > 0.75 * before:
            return
        lines, seats = _grid(rows)
        for layer, own in self.own.items():
            self.own[layer] = own.new_zeros(*own.shape[:2], len(kept), int(rows.max()), *own.shape[4:])
            self.own[layer][:, :, lines, seats] = own[:, :, self.lines, self.seats]
            if len(kept) < len(self.padding):
                self.prompts[layer] = self.prompts[layer].index_select(2, kept)
        self.lines, self.seats, self.padding = lines, seats, self.padding[kept]

    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        own, prompts, padding = self.own[layer], self.prompts[layer], self.padding
        if self.step == own.shape[4]:
            own = self.own[layer] = nn.functional.pad(own, (0, 0, 0, _GROWTH))
        own[:, :, self.lines, self.seats, self.step] = keys_values
        own = own[..., : self.step + 1, :]
        if scoring.window is not None:
            own = own[..., -scoring.window :, :]
            first = max(0, prompts.shape[3] + own.shape[4] - scoring.window)
            prompts, padding = prompts[..., first:, :], padding[..., first:]
        seated = queries.new_zeros(*own.shape[1:4], queries.shape[1], queries.shape[3])
        seated[:, self.lines, self.seats] = queries.transpose(1, 2)
        to_prompt = (scoring(seated.flatten(2, 3), prompts[0]) + padding).unflatten(2, seated.shape[2:4])
        weights = torch.cat([to_prompt, scoring(seated, own[0])], -1).softmax(-1).to(queries.dtype)
        on_prompt, on_own = weights.split([prompts.shape[3], own.shape[4]], -1)
        output = (on_prompt.flatten(2, 3) @ prompts[1]).view_as(seated) + on_own @ own[1]
        return output[:, self.lines, self.seats].transpose(1, 2)


def _grid(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each response's line and seat, given how many each line has."""
    lines = torch.repeat_interleave(rows)
    return lines, torch.arange(len(lines), device=rows.device) - (rows.cumsum(0) - rows)[lines]
