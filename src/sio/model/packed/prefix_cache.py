"""Runs prompts once, and keeps their keys and values for any number of responses to continue from."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch

from sio.losses.precision import upcast
from sio.model.packed.attention import ChunkedPrefillAttention, KeysValues, TreeAttention
from sio.model.packed.prefix_tree import Branch, PrefixTree, TokenIds

if TYPE_CHECKING:
    from sio.model.packed.backbone import Backbone

_CPU_CHUNK_TOKENS = 768
"""With more tokens in a pass, the activations are so large that each layer maps fresh memory for them."""
_GPU_CHUNK_TOKENS = 8192
"""This bounds the activations' memory, however many prompts there are."""


class PrefixCache:
    """The keys and values of some prompts, each without its last token.

    The last token is left out because its hidden state predicts the response's first token. So it runs with
    the response.

    Training goes through the cache too. `past` is detached from the prompts' graph, so each micro-batch of
    responses leaves its gradient there. `backward` then takes the sum through the prompts, only once.

    Attributes:
        tree: The cached tokens, which are the trunk of every tree that continues from them.
        past: Their keys and values.
        windows: The sizes of the sliding windows that the layers used. None stands for full attention.
    """

    def __init__(self, backbone: "Backbone", prompts: Iterable[TokenIds]) -> None:
        self._backbone = backbone
        # A prompt over `backbone.short` is always run whole. It leaves one token, so that the row has some.
        prefixes = (prompt[:-1] if len(prompt) <= backbone.short else prompt[:1] for prompt in prompts)
        self.tree = PrefixTree(Branch((), prefix) for prefix in prefixes)
        run = _run_in_one_pass if torch.is_grad_enabled() else _run_in_chunks
        self._attached, self.windows = run(backbone, self.tree)
        # Gradients add up in float32, whatever the model's dtype.
        self.past: KeysValues = {
            layer: upcast(tensor.detach()).requires_grad_() if tensor.requires_grad else tensor
            for layer, tensor in self._attached.items()
        }

    def __contains__(self, prompt: TokenIds) -> bool:
        return Branch((), prompt[:-1]) in self.tree.paths

    def longest_prefix(self, prompt: TokenIds) -> TokenIds:
        """Returns the longest cached prefix that the prompt continues. There must be one, if only ()."""
        cacheable = prompt[:-1]
        if prompt in self:
            return cacheable
        prefixes = (branch.tokens for branch in self.tree.paths)
        return max((prefix for prefix in prefixes if cacheable[: len(prefix)] == prefix), key=len)

    def prefill(self, prompts: Collection[TokenIds]) -> tuple[KeysValues, list[np.ndarray]]:
        """Runs what is not cached of each prompt, up to its last token, and leaves the cache as it is.

        Returns the keys and values of the cached and the new tokens, and each prompt's indices among them.
        """
        branches = []
        for prompt in prompts:
            prefix = self.longest_prefix(prompt)
            branches.append(Branch(prefix, prompt[len(prefix) : -1]))
        tree = PrefixTree(branches, self.tree)
        past = self.past
        if tree.tokens:
            past, _ = _run_in_chunks(self._backbone, tree, self.past)
        return past, [tree.paths[branch] for branch in branches]

    def backward(self) -> None:
        """Backpropagates the gradient that has gathered on `past` through the prompts."""
        outputs = []
        gradients = []
        for layer, detached in self.past.items():
            if detached.grad is not None:
                outputs.append(self._attached[layer])
                gradients.append(detached.grad.to(self._attached[layer].dtype))
        torch.autograd.backward(outputs, gradients)


def _run_in_one_pass(backbone: "Backbone", tree: PrefixTree) -> tuple[KeysValues, list[int | None]]:
    """Returns the tree's keys and values, and the layers' sliding windows."""
    attention = TreeAttention(tree, keep=True)
    backbone.packed(tree.tokens, tree.positions, attention)
    keys_values = attention.kept
    # Checkpointed layers call the attention again in the backward pass, and must not keep anything then.
    attention.keep = False
    attention.kept = {}
    return keys_values, list(attention.by_window)


def _run_in_chunks(
    backbone: "Backbone", tree: PrefixTree, past: KeysValues | None = None
) -> tuple[KeysValues, list[int | None]]:
    """Does the same without gradients, in bounded memory. The result starts with the trunk's `past`."""
    chunk_tokens = _CPU_CHUNK_TOKENS if backbone.device.type == "cpu" else _GPU_CHUNK_TOKENS
    keys_values: KeysValues = {
        layer: torch.nn.functional.pad(cached, (0, 0, 0, len(tree.tokens)))
        for layer, cached in (past or {}).items()
    }
    for start in range(0, max(1, len(tree.tokens)), chunk_tokens):
        chunk = slice(start, start + chunk_tokens)
        attention = ChunkedPrefillAttention(tree, chunk, keys_values)
        backbone.packed(tree.tokens[chunk], tree.positions[chunk], attention)
    return keys_values, list(attention.by_window)
