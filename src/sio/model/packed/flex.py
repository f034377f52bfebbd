"""Attention over a tree as one compiled FlexAttention kernel, for long rows on a GPU.

It gathers no keys and holds no mask. Before its first use for a shape of head, it is held to `Blocks`.
"""

import random
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from sio.losses.precision import errors_by_row, precise
from sio.model.packed.blocks import Blocks, Scoring
from sio.model.packed.prefix_tree import Branch, PrefixTree
from sio.model.packed.tree_mask import TreeMask
from sio.support.progress import log

DEVICES = ("cuda",)
"""A CPU has no kernel for the way back."""
FEWEST_KEYS = 4096
"""A shorter row would not repay the compiling."""
TILE = 128


class Flex:
    def __init__(self, reach: TreeMask, like: Tensor) -> None:
        reach = reach.padded(TILE)
        some, every = (tiles.to(like.device) for tiles in reach.tiles(TILE))
        there = reach.to(like.device)
        self.mask = BlockMask.from_kv_blocks(
            *_listed(some & ~every), *_listed(every), TILE, lambda _, __, query, key: there.sees(query, key)
        )

    def __call__(self, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        padded, (keys, values) = (pad(t, (0, 0, 0, -t.shape[2] % TILE)) for t in (queries, keys_values))
        output = kernel()(
            padded.flatten(0, 1)[None].contiguous(),
            keys[None].contiguous(),
            values[None].contiguous(),
            score_mod=None if scoring.softcap is None else lambda score, *_: scoring.capped(score),
            block_mask=self.mask,
            scale=scoring.scale,
            enable_gqa=True,
        )
        return output[0].unflatten(0, queries.shape[:2])[:, :, : queries.shape[2]]


@cache
def kernel() -> Callable[..., Tensor]:
    # A shape of head takes up to 6 graphs. TrainingProvenance the usual limit of 8, torch would form every score at once.
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(flex_attention))


def suits(queries: Tensor, keys_values: Tensor, scoring: Scoring) -> bool:
    if queries.device.type not in DEVICES or keys_values.shape[2] < FEWEST_KEYS:
        return False
    key_heads, each, _, size = queries.shape
    return agrees(queries.device, queries.dtype, key_heads, each, size, scoring)


@cache
def agrees(
    device: torch.device, dtype: torch.dtype, key_heads: int, each: int, size: int, scoring: Scoring
) -> bool:
    """Whether every token's output and gradients are right, in rows one past a whole number of tiles."""
    log.info("Compiling FlexAttention.")
    try:
        # This may run inside a checkpointed layer, whose count of saved tensors must not change.
        with torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            like = torch.empty(key_heads, each, 0, size, device=device, dtype=dtype)
            error = float(torch.stack([e for tiles in (2, 5) for e in _errors(like, scoring, tiles)]).max())
        found = None if error < (1e-2 if dtype.itemsize >= 4 else 0.1) else f"is off by {error:.2g}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:  # no compiler, or no kernel for this head
        found = f"fails ({str(failure).splitlines()[0]})"
    if found:
        log.warning(f"On {device}, FlexAttention {found}. Attention runs in blocks instead (slower).")
    return found is None


def _errors(like: Tensor, scoring: Scoring, tiles: int) -> Iterator[Tensor]:
    rng, seeded = random.Random(0), torch.Generator().manual_seed(0)
    stem, *sequels = (
        tuple(rng.choices(range(2**30), k=n)) for n in (tiles * TILE + 1, 1, 63, tiles * TILE - 63)
    )
    trunk = PrefixTree([Branch((), stem), Branch((), stem[:70])])
    tree = PrefixTree(map(Branch, (stem[:70], stem, stem), sequels), trunk)
    reach, (key_heads, each, _, size) = TreeMask.of(tree, scoring.window), like.shape
    queries, slope = torch.randn(2, key_heads, each, len(reach.places), size, generator=seeded).to(like)
    keys_values = torch.randn(2, key_heads, len(reach.ends), size, generator=seeded).to(like)

    def results(attend: Flex | Blocks) -> list[Tensor]:
        with torch.no_grad():  # which is another kernel
            found = [attend(queries, keys_values, scoring)]
        if not like.is_cpu:  # where only the way forward can be tried
            with torch.enable_grad():
                inputs = [tensor.clone().requires_grad_() for tensor in (queries, keys_values)]
                output = attend(inputs[0], inputs[1], scoring)
                found += [output.detach(), *torch.autograd.grad(output, inputs, slope)]
        return [precise(tensor).transpose(0, 2).flatten(1) for tensor in found]

    for got, expected in zip(results(Flex(reach, like)), results(Blocks(reach, like)), strict=True):
        yield errors_by_row(got, expected).max()


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of tiles, how many are set, and their columns first."""
    columns = tiles.int().argsort(dim=-1, descending=True, stable=True)
    return tiles.sum(-1).int()[None, None], columns.int()[None, None]
