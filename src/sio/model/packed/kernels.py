"""Blocks of attention on a CPU, as one step of the graph.

Left to autograd, each block would hold a copy of the keys that it reads until the way back, and would
return a gradient the size of all keys.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sio.model.packed.operators import product

_SMALLEST_HEAD = 64
_MOST_SCORES = 2**22
"""That one key head may hold at once. Beyond it the fused kernel's tiles repay their slower products."""


class Queries(NamedTuple):
    span: slice  # of the queries
    seen: Tensor  # the keys that any of them reads
    mask: Tensor  # [queries, seen], added to the scores

    def inputs(self, queries: Tensor, keys_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gathered = keys_values.index_select(2, self.seen)[:, :, None]
        keys, values = gathered.expand(-1, -1, queries.shape[1], -1, -1)
        return queries[:, :, self.span], keys, values


def attend(queries: Tensor, keys_values: Tensor, blocks: Sequence[Queries], scale: float) -> Tensor:
    by_products = (
        _has_slow_blas()
        and queries.dtype in (torch.float32, torch.bfloat16)
        and queries.shape[3] >= _SMALLEST_HEAD
        and queries.shape[1] * max(block.mask.numel() for block in blocks) <= _MOST_SCORES
    )
    return (_ByProducts if by_products else _Fused).apply(queries, keys_values, blocks, scale)


@cache
def _has_slow_blas() -> bool:
    """The fused kernel multiplies with MKL, which runs at half of oneDNN's rate on these processors."""
    cpu = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and cpu.get("avx512_bf16") and "AMD" in cpu["cpu_name"])


def _output_for(queries: Tensor) -> Tensor:
    """Tokens come first in memory, as the output projection wants them."""
    return queries.new_empty(queries.permute(2, 0, 1, 3).shape).permute(1, 2, 0, 3)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, queries: Tensor, keys_values: Tensor, blocks: Sequence[Queries], scale: float
    ) -> Tensor:
        output, log_sums = _output_for(queries), []
        for block in blocks:
            output[:, :, block.span], log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *block.inputs(queries, keys_values), attn_mask=block.mask, scale=scale
            )
            log_sums.append(log_sum)
        context.blocks, context.scale = blocks, scale
        context.save_for_backward(queries, keys_values, output, torch.cat(log_sums, 2))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, keys_values, output, log_sums = context.saved_tensors
        to_queries, to_keys_values = torch.empty_like(queries), torch.zeros_like(keys_values)
        for block in context.blocks:
            span = block.span
            to_queries[:, :, span], *to_seen = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    gradient[:, :, span],
                    *block.inputs(queries, keys_values),
                    output[:, :, span],
                    log_sums[:, :, span],
                    dropout_p=0.0,
                    is_causal=False,
                    attn_mask=block.mask,
                    scale=context.scale,
                )
            )
            for total, part in zip(to_keys_values, to_seen, strict=True):
                total.index_add_(1, block.seen, part.sum(1))
        return to_queries, to_keys_values, None, None


class _ByProducts(torch.autograd.Function):
    """A key head at a time. The weights of attention are made again on the way back, and never kept."""

    @staticmethod
    def forward(
        context: Any, queries: Tensor, keys_values: Tensor, blocks: Sequence[Queries], scale: float
    ) -> Tensor:
        output = _output_for(queries)
        for block in blocks:
            for head, (keys, values) in enumerate(keys_values.index_select(2, block.seen).unbind(1)):
                weights = _weights(queries[head, :, block.span], keys, block.mask, scale)
                output[head, :, block.span] = _times(weights, values)
        context.blocks, context.scale = blocks, scale
        context.save_for_backward(queries, keys_values)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (queries, keys_values), scale = context.saved_tensors, context.scale
        to_queries, to_keys_values = torch.empty_like(queries), torch.zeros_like(keys_values)
        for span, seen, mask in context.blocks:
            for head, (keys, values) in enumerate(keys_values.index_select(2, seen).unbind(1)):
                own, to_output = queries[head, :, span], gradient[head, :, span]
                weights = _weights(own, keys, mask, scale)
                to_scores = torch.ops.aten._softmax_backward_data(
                    _times(to_output * scale, values.T), weights, -1, weights.dtype
                )
                to_queries[head, :, span] = _times(to_scores, keys)
                pairs = (own, to_scores), (to_output, weights)
                for total, (narrow, wide) in zip(to_keys_values[:, head], pairs, strict=True):
                    total.index_add_(0, seen, _times(narrow.flatten(0, 1).T, wide.flatten(0, 1)).T)
        return to_queries, to_keys_values, None, None


def _weights(queries: Tensor, keys: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Scores are in float32 whatever the dtype, as in the fused kernel."""
    scores = _times(queries.float() * scale, keys.float().T).add_(mask)
    return torch.softmax(scores, -1, out=scores).to(queries.dtype)


def _times(left: Tensor, right: Tensor) -> Tensor:
    return product(right.T, None, left)
