"""Attention over a tree, a block of queries at a time. It runs on any device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sio.losses.precision import precise
from sio.model.packed.kernels import Queries, attend
from sio.model.packed.tree_mask import TreeMask

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which plans anew for each shape, and every block has its own."""


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into scores."""

    scale: float
    window: int | None
    softcap: float | None

    def __call__(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.capped(precise(queries @ keys.mT) * self.scale)

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else self.softcap * (scores / self.softcap).tanh()


class Blocks:
    def __init__(self, reach: TreeMask, like: Tensor) -> None:
        self.blocks = list(_blocks(reach, like, 192 if like.is_cpu else 2048))

    def __call__(self, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        if queries.is_cpu and scoring.softcap is None:
            return attend(queries, keys_values, self.blocks, scoring.scale)
        return torch.cat([_plain(*b.inputs(queries, keys_values), b.mask, scoring) for b in self.blocks], 2)


def _blocks(reach: TreeMask, like: Tensor, size: int) -> Iterator[Queries]:
    there, queries = reach.to(like.device), torch.arange(len(reach.places), device=like.device)
    for start in range(0, len(queries), size):
        span = slice(start, start + size)
        keys = reach.keys_for(span).to(like.device)
        hidden = ~there.sees(queries[span, None], keys)
        yield Queries(span, keys, like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf))


def _plain(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    if scoring.softcap is None:
        # Keys are broadcast over the batch and not the heads. With broadcast heads, CUDA's kernel misreads
        # the mask of a query that is alone in its tile.
        queries, keys, values = (tensor.transpose(0, 1) for tensor in (queries, keys, values))
        with sdpa_kernel(_KERNELS):
            output = scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
        return output.transpose(0, 1)
    return (scoring(queries, keys) + mask).softmax(-1).to(values.dtype) @ values
