"""Computes all blocks of a layer's attention on a CPU, as a single step of the autograd graph.

Left to autograd, each block would keep a copy of its gathered keys until the backward pass, and would return
a gradient the size of all keys. These functions gather the keys again instead, and add into one gradient.

Queries and outputs are [kv heads, group, queries, head size]. `keys_values` is
[2, kv heads, keys, head size].
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sio.model.packed.onednn import onednn_linear

_MIN_HEAD_SIZE = 64
"""The smallest head size at which oneDNN is worth using."""
_MAX_SCORES = 2**22
"""The most scores that one kv head may hold at once. Beyond this, the flash kernel's tiling is faster."""


class QueryBlock(NamedTuple):
    """A run of consecutive queries, with the keys that any of them attends to."""

    span: slice
    key_indices: Tensor
    mask: Tensor  # [block's queries, block's keys], 0 or -inf, added to the scores

    def gather(self, queries: Tensor, keys_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the block's queries, keys and values, each [kv heads, group, tokens, head size]."""
        gathered = keys_values.index_select(2, self.key_indices)[:, :, None]
        keys, values = gathered.expand(-1, -1, queries.shape[1], -1, -1)
        return queries[:, :, self.span], keys, values


def attend_on_cpu(queries: Tensor, keys_values: Tensor, blocks: Sequence[QueryBlock], scale: float) -> Tensor:
    """Runs whichever of the two kernels is faster for this processor and these shapes."""
    _, group, _, head_size = queries.shape
    use_onednn = (
        _has_slow_blas()
        and queries.dtype in (torch.float32, torch.bfloat16)
        and head_size >= _MIN_HEAD_SIZE
        and group * max(block.mask.numel() for block in blocks) <= _MAX_SCORES
    )
    kernel = _OneDnnAttention if use_onednn else _FlashAttention
    return kernel.apply(queries, keys_values, blocks, scale)


@cache
def _has_slow_blas() -> bool:
    """The flash kernel multiplies with MKL, which runs at half of oneDNN's rate on recent AMD processors."""
    cpu = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and cpu.get("avx512_bf16") and "AMD" in cpu["cpu_name"])


def _empty_output(queries: Tensor) -> Tensor:
    """Has the shape of `queries`, but with tokens first in memory, as the output projection wants them."""
    kv_heads, group, tokens, head_size = queries.shape
    return queries.new_empty(tokens, kv_heads, group, head_size).permute(1, 2, 0, 3)


class _FlashAttention(torch.autograd.Function):
    """Calls PyTorch's flash attention kernel for CPUs on each block."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys_values: Tensor, blocks: Sequence[QueryBlock], scale: float
    ) -> Tensor:
        output = _empty_output(queries)
        logsumexps = []
        for block in blocks:
            output[:, :, block.span], logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *block.gather(queries, keys_values), attn_mask=block.mask, scale=scale
            )
            logsumexps.append(logsumexp)
        ctx.blocks = blocks
        ctx.scale = scale
        ctx.save_for_backward(queries, keys_values, output, torch.cat(logsumexps, 2))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, keys_values, output, logsumexps = ctx.saved_tensors
        flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        grad_queries = torch.empty_like(queries)
        grad_keys_values = torch.zeros_like(keys_values)
        for block in ctx.blocks:
            grad_queries[:, :, block.span], grad_keys, grad_values = flash_backward(
                grad_output[:, :, block.span],
                *block.gather(queries, keys_values),
                output[:, :, block.span],
                logsumexps[:, :, block.span],
                dropout_p=0.0,
                is_causal=False,
                attn_mask=block.mask,
                scale=ctx.scale,
            )
            # The query heads of a group share their keys and values, so those gradients add up.
            grad_keys_values[0].index_add_(1, block.key_indices, grad_keys.sum(1))
            grad_keys_values[1].index_add_(1, block.key_indices, grad_values.sum(1))
        return grad_queries, grad_keys_values, None, None


class _OneDnnAttention(torch.autograd.Function):
    """Computes softmax(Q K') V with oneDNN's matrix multiplications, one kv head at a time.

    The attention weights are never kept. The backward pass computes them again.
    """

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys_values: Tensor, blocks: Sequence[QueryBlock], scale: float
    ) -> Tensor:
        output = _empty_output(queries)
        for span, key_indices, mask in blocks:
            for head, (keys, values) in enumerate(keys_values.index_select(2, key_indices).unbind(1)):
                weights = _attention_weights(queries[head, :, span], keys, mask, scale)
                output[head, :, span] = _matmul(weights, values)
        ctx.blocks = blocks
        ctx.scale = scale
        ctx.save_for_backward(queries, keys_values)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, keys_values = ctx.saved_tensors
        grad_queries = torch.empty_like(queries)
        grad_keys_values = torch.zeros_like(keys_values)
        for span, key_indices, mask in ctx.blocks:
            for head, (keys, values) in enumerate(keys_values.index_select(2, key_indices).unbind(1)):
                head_queries = queries[head, :, span]
                head_grad = grad_output[head, :, span]
                weights = _attention_weights(head_queries, keys, mask, ctx.scale)
                grad_scores = torch.ops.aten._softmax_backward_data(
                    _matmul(head_grad * ctx.scale, values.T), weights, -1, weights.dtype
                )
                grad_queries[head, :, span] = _matmul(grad_scores, keys)
                grad_keys, grad_values = grad_keys_values[:, head]
                grad_keys.index_add_(0, key_indices, _sum_over_queries(grad_scores, head_queries))
                grad_values.index_add_(0, key_indices, _sum_over_queries(weights, head_grad))
        return grad_queries, grad_keys_values, None, None


def _attention_weights(queries: Tensor, keys: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Returns [group, queries, keys]. Scores are in float32 whatever the dtype, as in the flash kernel."""
    scores = _matmul(queries.float() * scale, keys.float().T).add_(mask)
    return torch.softmax(scores, -1, out=scores).to(queries.dtype)


def _sum_over_queries(weights: Tensor, vectors: Tensor) -> Tensor:
    """Maps [group, queries, keys] and [group, queries, head size] to weighted sums, [keys, head size]."""
    return _matmul(vectors.flatten(0, 1).T, weights.flatten(0, 1)).T


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return onednn_linear(right.T, None, left)
