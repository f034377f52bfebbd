"""Blocks of attention on a CPU, as one step of the graph.

Left to autograd, each block would hold a copy of the keys that it reads until the way back, and would
return a gradient the size of all keys.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Queries(NamedTuple):
    span: slice  # of the queries
    seen: Tensor  # the keys that any of them reads
    mask: Tensor  # [queries, seen], added to the scores

    def inputs(self, queries: Tensor, keys_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gathered = keys_values.index_select(2, self.seen)[:, :, None]
        keys, values = gathered.expand(-1, -1, queries.shape[1], -1, -1)
        return queries[:, :, self.span], keys, values


class FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, queries: Tensor, keys_values: Tensor, blocks: Sequence[Queries], scale: float
    ) -> Tensor:
        # Tokens come first in memory, as the output projection wants them.
        output = queries.new_empty(queries.permute(2, 0, 1, 3).shape).permute(1, 2, 0, 3)
        log_sums = []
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


_SMALLEST_WEIGHT = 2**16  # below it, setting a product up costs more than doing it
_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def speed_up_products(model: nn.Module) -> None:
    """For a model whose weights are all frozen."""
    for module in model.modules():
        if type(module) is nn.Linear and _suits_onednn(module.weight):
            vars(module)["forward"] = partial(_forward, module)


def frozen_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if _suits_onednn(weight):
        return _FrozenProduct.apply(weight, bias, inputs)
    return nn.functional.linear(inputs, weight, bias)


def product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """As a linear layer, without a gradient. The weight may be one that oneDNN has packed."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _suits_onednn(weight: Tensor) -> bool:
    return _WIDE_VECTORS and has_onednn(weight) and weight.numel() >= _SMALLEST_WEIGHT


def _forward(linear: nn.Linear, inputs: Tensor) -> Tensor:
    return frozen_linear(linear.weight, linear.bias, inputs)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        context.weight = weight
        return product(weight, bias, inputs).detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, product(context.weight.T, None, gradient)
