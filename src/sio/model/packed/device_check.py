"""Packed rows beside the plain model, on this very device. Its kernels may be ones that no test has run."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sio.losses.precision import errors_by_row, precise
from sio.model.packed.backbone import Backbone, Pair, PrefixCache
from sio.support.progress import log

_STEM, _BRANCHES = 129, (1, 63, 64)
"""The row has 257 tokens, or 129 after its prefix: one more than a whole number of a kernel's tiles."""


@torch.inference_mode(False)
@torch.enable_grad()
def check_device(backbone: Backbone) -> None:
    """Leaves the backbone on the plain path if they differ. A mean over tokens would hide a single wrong one."""
    tolerance = 1e-2 if backbone.decoder.dtype.itemsize >= 4 else 0.5
    try:
        states, gradient = errors(backbone)
        found = f"is off by {states:.2g} in hidden states and {gradient:.2g} in gradients"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # a kernel that this device lacks
        states, gradient, found = math.inf, math.inf, f"fails ({str(error).splitlines()[0]})"
    if not (states < tolerance and gradient < tolerance):
        backbone.use_own_attention()
        log.warning(
            f"On {backbone.device}, the fast path {found}. Each sequence runs alone instead (slower)."
        )


def errors(backbone: Backbone) -> tuple[float, float]:
    """The largest relative error in a token's last hidden state, and in its embedding's gradient."""
    pairs = _pairs(backbone.decoder.get_input_embeddings().num_embeddings)
    with backbone.unshared():
        expected = _states_and_gradient(backbone, pairs, apart=False)
    routes = [_states_and_gradient(backbone, pairs, apart) for apart in (False, True)]
    states, gradient = (
        torch.stack([errors_by_row(own[n], expected[n]) for own in routes]).max() for n in (0, 1)
    )
    return float(states), float(gradient)


def _pairs(vocabulary: int) -> list[Pair]:
    rng, usual = random.Random(0), range(vocabulary // 8, vocabulary // 2)
    stem, firsts = tuple(rng.choices(usual, k=_STEM)), rng.sample(usual, len(_BRANCHES))
    return [(stem, (first, *rng.choices(usual, k=n))) for first, n in zip(firsts, _BRANCHES, strict=True)]


def _states_and_gradient(backbone: Backbone, pairs: Sequence[Pair], apart: bool) -> tuple[Tensor, Tensor]:
    """The gradient is by token id, so that it does not depend on how the tokens were laid out."""
    ids = sorted({token for prompt, response in pairs for token in prompt + response[:-1]})
    known = torch.tensor(ids, device=backbone.device)
    offsets = torch.zeros(
        len(ids), backbone.decoder.get_input_embeddings().embedding_dim, device=backbone.device
    )

    def add_offsets(_: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        return embedded + offsets[torch.searchsorted(known, inputs[0])].to(embedded.dtype)

    offsets.requires_grad_()
    with backbone.decoder.get_input_embeddings().register_forward_hook(add_offsets):
        prefixes = PrefixCache(backbone, [prompt for prompt, _ in pairs]) if apart else None
        states, rows = backbone.states(pairs, prefixes)
        hidden = precise(states[rows])
        hidden.backward(torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden))
        if prefixes is not None:
            prefixes.backward()
    assert offsets.grad is not None
    return hidden.detach(), offsets.grad
