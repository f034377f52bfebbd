"""Compares tree attention with the plain model on the device in use, whose kernels no test may have run.

The check takes the worst token's error, since a mean over tokens would hide a single wrong one.
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sio.losses.precision import errors_by_row, is_half_precision, upcast
from sio.model.packed.backbone import Backbone, Pair
from sio.model.packed.prefix_cache import PrefixCache
from sio.support.progress import log

# The packed row has 257 tokens, or 129 after a cached prompt: one more than a whole number of tiles.
_PROMPT_LENGTH = 129
_BRANCH_LENGTHS = (1, 63, 64)
_TOLERANCE = 1e-2
_HALF_PRECISION_TOLERANCE = 0.5


@torch.inference_mode(False)
@torch.enable_grad()
def check_device(backbone: Backbone) -> None:
    """Switches the backbone to the model's attention, with a warning, if tree attention is wrong here."""
    tolerance = _HALF_PRECISION_TOLERANCE if is_half_precision(backbone.decoder.dtype) else _TOLERANCE
    try:
        state_error, gradient_error = errors(backbone)
        if state_error < tolerance and gradient_error < tolerance:
            return
        problem = f"is off by {state_error:.2g} in hidden states and {gradient_error:.2g} in gradients"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # this device lacks a kernel
        problem = f"fails ({str(error).splitlines()[0]})"
    backbone.disable_tree_attention()
    log.warning(f"On {backbone.device}, the fast path {problem}. Each sequence runs alone instead (slower).")


def errors(backbone: Backbone) -> tuple[float, float]:
    """Returns the largest relative error in a token's last hidden state, and in its embedding's gradient."""
    pairs = _probe_pairs(backbone.decoder.get_input_embeddings().num_embeddings)
    with backbone.without_tree_attention():
        expected_states, expected_gradient = _states_and_gradient(backbone, pairs, cache_prompts=False)
    state_errors = []
    gradient_errors = []
    for cache_prompts in (False, True):
        states, gradient = _states_and_gradient(backbone, pairs, cache_prompts)
        state_errors.append(errors_by_row(states, expected_states))
        gradient_errors.append(errors_by_row(gradient, expected_gradient))
    return float(torch.stack(state_errors).max()), float(torch.stack(gradient_errors).max())


def _probe_pairs(vocabulary: int) -> list[Pair]:
    """Draws one prompt, and responses that part at their first token."""
    rng = random.Random(0)
    ordinary_tokens = range(vocabulary // 8, vocabulary // 2)  # special tokens lie at either end
    prompt = tuple(rng.choices(ordinary_tokens, k=_PROMPT_LENGTH))
    first_tokens = rng.sample(ordinary_tokens, len(_BRANCH_LENGTHS))
    return [
        (prompt, (first, *rng.choices(ordinary_tokens, k=length)))
        for first, length in zip(first_tokens, _BRANCH_LENGTHS, strict=True)
    ]


def _states_and_gradient(
    backbone: Backbone, pairs: Sequence[Pair], cache_prompts: bool
) -> tuple[Tensor, Tensor]:
    """Returns the responses' hidden states, [T, H], and a gradient on the embeddings, [distinct ids, H].

    The gradient is taken for each token id, so that it does not depend on how the tokens were laid out.
    """
    embeddings = backbone.decoder.get_input_embeddings()
    distinct_ids = set().union(*(prompt + response[:-1] for prompt, response in pairs))
    sorted_ids = torch.tensor(sorted(distinct_ids), device=backbone.device)
    # The embeddings are frozen, so these zeros are added to them to receive the gradient.
    offsets = torch.zeros(len(sorted_ids), embeddings.embedding_dim, device=backbone.device)
    offsets.requires_grad_()

    def add_offsets(module: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        return embedded + offsets[torch.searchsorted(sorted_ids, inputs[0])].to(embedded.dtype)

    with embeddings.register_forward_hook(add_offsets):
        cache = PrefixCache(backbone, [prompt for prompt, _ in pairs]) if cache_prompts else None
        states, rows = backbone.states(pairs, cache)
        hidden = upcast(states[rows])
        hidden.backward(torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden))
        if cache is not None:
            cache.backward()
    assert offsets.grad is not None
    return hidden.detach(), offsets.grad
