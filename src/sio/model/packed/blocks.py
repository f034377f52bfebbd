"""Computes attention over a tree one block of queries at a time. This works on any device.

Each block gathers only the keys that its queries can attend to, and has a small dense mask over those.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sio.losses.precision import upcast
from sio.model.packed.cpu_attention import QueryBlock, attend_on_cpu
from sio.model.packed.tree_mask import TreeMask

_CPU_BLOCK_SIZE = 192
_GPU_BLOCK_SIZE = 2048
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN is left out. It makes a new plan for each shape, and every block has a different shape."""


@dataclass(frozen=True)
class AttentionParams:
    """How one layer turns queries and keys into attention scores."""

    scale: float
    window: int | None
    """The size of the layer's sliding window, if it has one."""
    softcap: float | None
    """The bound that tanh squeezes scores under, as in Gemma 2."""

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Maps [..., queries, head size] and [..., keys, head size] to [..., queries, keys], in float32."""
        return self.apply_softcap(upcast(queries @ keys.mT) * self.scale)

    def apply_softcap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else self.softcap * (scores / self.softcap).tanh()


class BlockedAttention:
    """Attention under one tree mask. The blocks' masks take the device and dtype of `like`."""

    def __init__(self, mask: TreeMask, like: Tensor) -> None:
        block_size = _CPU_BLOCK_SIZE if like.is_cpu else _GPU_BLOCK_SIZE
        self.blocks = list(_split_into_blocks(mask, like, block_size))

    def __call__(self, queries: Tensor, keys_values: Tensor, params: AttentionParams) -> Tensor:
        if queries.is_cpu and params.softcap is None:
            return attend_on_cpu(queries, keys_values, self.blocks, params.scale)
        return torch.cat([attend_block(block, queries, keys_values, params) for block in self.blocks], 2)


def attend_block(block: QueryBlock, queries: Tensor, keys_values: Tensor, params: AttentionParams) -> Tensor:
    """Returns one block's output, [kv heads, group, block's queries, head size], by ordinary operations."""
    queries, keys, values = block.gather(queries, keys_values)
    if params.softcap is not None:  # the fused kernels cannot cap scores
        return (params.scores(queries, keys) + block.mask).softmax(-1).to(values.dtype) @ values
    # Keys are broadcast over the batch and not the heads. With broadcast heads, CUDA's kernel misreads
    # the mask of a query that is alone in its tile.
    queries, keys, values = (tensor.transpose(0, 1) for tensor in (queries, keys, values))
    with sdpa_kernel(_SDPA_BACKENDS):
        output = scaled_dot_product_attention(queries, keys, values, block.mask, scale=params.scale)
    return output.transpose(0, 1)


def _split_into_blocks(mask: TreeMask, like: Tensor, block_size: int) -> Iterator[QueryBlock]:
    mask_on_device = mask.to(like.device)
    queries = torch.arange(len(mask.indices), device=like.device)
    for start in range(0, len(queries), block_size):
        span = slice(start, start + block_size)
        keys = mask.keys_for(span).to(like.device)
        forbidden = ~mask_on_device.allows(queries[span, None], keys)
        yield QueryBlock(span, keys, like.new_zeros(forbidden.shape).masked_fill_(forbidden, -torch.inf))
