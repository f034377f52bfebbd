"""Computes attention over a tree with one compiled FlexAttention kernel, for long rows on a GPU.

Unlike `BlockedAttention`, it gathers no keys and stores no dense mask. Before the kernel is first used for a
shape of head, its outputs and gradients are compared with those of `BlockedAttention`.

Queries are [KV heads, query heads per KV head, queries, head size]. Keys and values are stacked as
[2, KV heads, keys, head size]. There are more keys than queries where a tree continues from a trunk, which is
an earlier tree whose keys and values are cached.
"""

import random
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from sio.losses.precision import errors_by_row, is_half_precision, upcast
from sio.model.packed.blocks import AttentionParams, BlockedAttention
from sio.model.packed.prefix_tree import Branch, PrefixTree
from sio.model.packed.tree_mask import TreeMask
from sio.support.progress import log

DEVICES = ("cuda",)
"""FlexAttention has no backward pass on a CPU."""
MIN_KEYS = 4096
"""A shorter row would not repay the time spent compiling."""
TILE = 128

_RECOMPILE_LIMIT = 64
"""One shape of head is compiled up to 6 times, for other lengths and with and without gradients.

Past its default limit of 8, torch stops compiling and builds the whole matrix of scores, in quadratic memory.
"""
_TOLERANCE = 1e-2
_HALF_PRECISION_TOLERANCE = 0.1
_PROBE_TILES = (2, 5)


class FlexTreeAttention:
    """Attention under one tree mask, on the device of the example tensor `like`."""

    def __init__(self, mask: TreeMask, like: Tensor) -> None:
        mask = mask.padded(TILE)
        some_allowed, all_allowed = (tiles.to(like.device) for tiles in mask.tiles(TILE))
        mask_on_device = mask.to(like.device)
        self.block_mask = BlockMask.from_kv_blocks(
            *_counts_and_columns(some_allowed & ~all_allowed),
            *_counts_and_columns(all_allowed),
            TILE,
            lambda batch, head, query, key: mask_on_device.allows(query, key),
        )

    def __call__(self, queries: Tensor, keys_values: Tensor, params: AttentionParams) -> Tensor:
        kv_heads, heads_per_kv, tokens, _ = queries.shape
        keys, values = _pad_to_tiles(keys_values)
        output = compiled_kernel()(
            _pad_to_tiles(queries).flatten(0, 1)[None].contiguous(),
            keys[None].contiguous(),
            values[None].contiguous(),
            score_mod=None if params.softcap is None else lambda score, *_: params.apply_softcap(score),
            block_mask=self.block_mask,
            scale=params.scale,
            enable_gqa=True,
        )
        return output[0].unflatten(0, (kv_heads, heads_per_kv))[:, :, :tokens]


@cache
def compiled_kernel() -> Callable[..., Tensor]:
    return torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT)(torch.compile(flex_attention))


def should_use(queries: Tensor, keys_values: Tensor, params: AttentionParams) -> bool:
    if queries.device.type not in DEVICES or keys_values.shape[2] < MIN_KEYS:
        return False
    kv_heads, heads_per_kv, _, head_size = queries.shape
    return passes_check(queries.device, queries.dtype, kv_heads, heads_per_kv, head_size, params)


@cache
def passes_check(
    device: torch.device,
    dtype: torch.dtype,
    kv_heads: int,
    heads_per_kv: int,
    head_size: int,
    params: AttentionParams,
) -> bool:
    """Returns whether the kernel gets every token's output and gradients right. If not, it warns."""
    log.info("Compiling FlexAttention.")
    errors: list[Tensor] = []
    try:
        # The check needs gradients even if the caller is in inference mode. It may also run inside a
        # checkpointed layer, whose count of saved tensors must not change, so it brings hooks of its own.
        with torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            like = torch.empty(kv_heads, heads_per_kv, 0, head_size, device=device, dtype=dtype)
            for tiles in _PROBE_TILES:
                errors += _probe_errors(like, params, tiles)
            error = float(torch.stack(errors).max())
        if error < (_HALF_PRECISION_TOLERANCE if is_half_precision(dtype) else _TOLERANCE):
            return True
        problem = f"is off by {error:.2g}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:  # there is no compiler, or no kernel for this head
        problem = f"fails ({str(failure).splitlines()[0]})"
    log.warning(f"On {device}, FlexAttention {problem}. Attention runs in blocks instead (slower).")
    return False


def _probe_tree(tiles: int) -> PrefixTree:
    """Builds a tree and a trunk that are each one token past a whole number of tiles, where kernels err."""
    rng = random.Random(0)
    # The tree's three branches add up to that too. 63 and 70 put the joins in the middle of a tile.
    lengths = (tiles * TILE + 1, 1, 63, tiles * TILE - 63)
    prompt, first, second, third = (tuple(rng.choices(range(2**30), k=length)) for length in lengths)
    short_prompt = prompt[:70]
    trunk = PrefixTree([Branch((), prompt), Branch((), short_prompt)])
    return PrefixTree([Branch(short_prompt, first), Branch(prompt, second), Branch(prompt, third)], trunk)


def _probe_errors(like: Tensor, params: AttentionParams, tiles: int) -> Iterator[Tensor]:
    """Yields the largest relative error over tokens, for each output and gradient on random inputs."""
    mask = TreeMask.of(_probe_tree(tiles), params.window)
    kv_heads, heads_per_kv, _, head_size = like.shape
    generator = torch.Generator().manual_seed(0)
    query_count = len(mask.indices)
    key_count = len(mask.ends)
    query_shape = (kv_heads, heads_per_kv, query_count, head_size)
    queries, grad_output = torch.randn(2, *query_shape, generator=generator).to(like)
    keys_values = torch.randn(2, kv_heads, key_count, head_size, generator=generator).to(like)

    def results_by_token(attention: FlexTreeAttention | BlockedAttention) -> list[Tensor]:
        with torch.no_grad():  # this compiles to a different kernel
            results = [attention(queries, keys_values, params)]
        if not like.is_cpu:  # tests run the forward kernel on a CPU
            with torch.enable_grad():
                inputs = [tensor.clone().requires_grad_() for tensor in (queries, keys_values)]
                output = attention(inputs[0], inputs[1], params)
                results += [output.detach(), *torch.autograd.grad(output, inputs, grad_output)]
        return [upcast(tensor).transpose(0, 2).flatten(1) for tensor in results]

    flex_results = results_by_token(FlexTreeAttention(mask, like))
    blocked_results = results_by_token(BlockedAttention(mask, like))
    for actual, expected in zip(flex_results, blocked_results, strict=True):
        yield errors_by_row(actual, expected).max()


def _pad_to_tiles(tensor: Tensor) -> Tensor:
    """Pads the token dimension of [..., ..., T, head size]."""
    return pad(tensor, (0, 0, 0, -tensor.shape[2] % TILE))


def _counts_and_columns(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Converts to `BlockMask`'s format: how many tiles of each row are set, and their columns first."""
    columns = tiles.int().argsort(dim=-1, descending=True, stable=True)
    return tiles.sum(-1).int()[None, None], columns.int()[None, None]
