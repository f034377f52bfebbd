"""Measures how much the tokens after a list attend to one of its items, for the focus loss.

Fast attention kernels never form their weights. So the probe computes the weights again, for only the last
few tokens of each prompt, and gradients flow through them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sio.model.packed.attention import Attention
from sio.model.packed.blocks import AttentionParams

Spans = Sequence[Sequence[int]]
"""The start and end of each item among a prompt's tokens. The item of interest comes first."""

SKIPPED_LAYER_SHARE = 0.4
"""The lower layers are not measured, since they have yet to match a question with an item."""
MAX_QUERIES = 64
"""The most tokens at the end of a prompt whose attention is measured."""
_PADDING = -1


class AttentionProbe:
    """Wraps an `Attention`, and records where each prompt's last tokens attend.

    Each of the `prompts` is given as its tokens' indices in the packed row, with its items' spans.
    """

    def __init__(
        self,
        attention: Attention,
        prompts: Sequence[tuple[np.ndarray, Spans]],
        layer_count: int,
        device: torch.device,
    ) -> None:
        self.attention = attention
        self._first_measured_layer = int(SKIPPED_LAYER_SHARE * layer_count)
        self._layer_numbers: dict[nn.Module, int] = {}
        self._masses: dict[nn.Module, Tensor] = {}

        # The prompts are padded on the left, so that they all end in the same column.
        longest = max(len(path) for path, _ in prompts)
        paths = np.full((len(prompts), longest), _PADDING)
        membership = np.zeros((len(prompts), longest, 2), np.float32)  # in the first item; in any item
        self._query_counts = []
        for row, (path, spans) in enumerate(prompts):
            padding = longest - len(path)
            paths[row, padding:] = path
            for item, (start, end) in enumerate(spans):
                membership[row, padding + start : padding + end] = (item == 0, True)
            list_end = max(end for _, end in spans)
            self._query_counts.append(min(MAX_QUERIES, len(path) - list_end))

        query_count = max(self._query_counts)
        columns = torch.arange(longest, device=device)
        self._membership = torch.as_tensor(membership, device=device)
        self._key_indices = torch.as_tensor(paths, device=device)  # [prompts, keys]
        self._query_indices = self._key_indices[:, -query_count:]  # [prompts, queries]
        self._distances = columns[-query_count:, None] - columns  # [queries, keys]

    def __call__(
        self, layer: nn.Module, queries: Tensor, keys_values: Tensor, params: AttentionParams
    ) -> Tensor:
        number = self._layer_numbers.setdefault(layer, len(self._layer_numbers))
        if number >= self._first_measured_layer:
            # A checkpointed layer runs again in the backward pass, and must repeat the same operations.
            self._masses.setdefault(layer, self._measure(queries, keys_values[0], params))
        return self.attention(layer, queries, keys_values, params)

    def masses(self) -> list[Tensor]:
        """Returns [layers, queries, 2] for each prompt, averaged over heads.

        The two numbers are the attention on the first item, and the attention on all items together.
        """
        by_prompt = torch.stack(list(self._masses.values()), 1)
        return [masses[:, -count:] for masses, count in zip(by_prompt, self._query_counts, strict=True)]

    def _measure(self, queries: Tensor, keys: Tensor, params: AttentionParams) -> Tensor:
        """Returns one layer's masses, [prompts, queries, 2]."""
        window = params.window or self._distances.shape[1]
        in_window = (self._distances >= 0) & (self._distances < window)
        is_token = self._key_indices[:, None] != _PADDING
        # Even a padding query attends to itself, or its softmax would be NaN.
        allowed = (in_window & is_token) | (self._distances == 0)
        scores = params.scores(queries[:, :, self._query_indices], keys[:, None, self._key_indices])
        weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1).mean((0, 1))
        return weights @ self._membership.to(weights.dtype)
