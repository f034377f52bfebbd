"""How much of the attention that follows a list goes to one of its items."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sio.model.packed.attention import Attention
from sio.model.packed.blocks import Scoring

Spans = Sequence[Sequence[int]]
"""The start and end of each item among a prompt's tokens. The item that is watched comes first."""

LOWER_LAYERS = 0.4
"""The share of layers that is not watched. They have yet to match a question with an item."""
MOST_ROWS = 64


class AttentionProbe:
    """Attends as `attention` does, and keeps where each prompt's last tokens look."""

    def __init__(
        self,
        attention: Attention,
        prompts: Sequence[tuple[np.ndarray, Spans]],
        layers: int,
        device: torch.device,
    ) -> None:
        """A prompt is given as the place of each of its tokens in the packed row."""
        self.attention, self.first = attention, int(LOWER_LAYERS * layers)
        self.counts = [min(MOST_ROWS, len(path) - max(end for _, end in spans)) for path, spans in prompts]
        longest = max(len(path) for path, _ in prompts)
        # Padded on the left, so that every prompt ends at the same place.
        paths, marks = np.full((len(prompts), longest), -1), np.zeros((len(prompts), longest, 2), np.float32)
        for row, (path, spans) in enumerate(prompts):
            shift = longest - len(path)
            paths[row, shift:] = path
            for index, (start, end) in enumerate(spans):
                marks[row, shift + start : shift + end] = index == 0, True
        self.paths, self.marks = torch.as_tensor(paths, device=device), torch.as_tensor(marks, device=device)
        self.rows = self.paths[:, -max(self.counts) :]
        places = torch.arange(longest, device=device)
        self.distance = places[-max(self.counts) :, None] - places
        self._layers: dict[nn.Module, int] = {}
        self._masses: dict[nn.Module, Tensor] = {}

    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        if self._layers.setdefault(layer, len(self._layers)) >= self.first:
            # A checkpointed layer comes again on the way back, and must do the same work.
            self._masses.setdefault(layer, self._measure(queries, keys_values[0], scoring))
        return self.attention(layer, queries, keys_values, scoring)

    def masses(self) -> list[Tensor]:
        """For each prompt, [layers, rows, 2]: the heads' mean attention on the item, and on all items."""
        masses = torch.stack(list(self._masses.values()), 1)
        return [own[:, -count:] for own, count in zip(masses, self.counts, strict=True)]

    def _measure(self, queries: Tensor, keys: Tensor, scoring: Scoring) -> Tensor:
        near = (self.distance >= 0) & (self.distance < (scoring.window or len(self.distance.T)))
        hidden = ~((near & (self.paths[:, None] >= 0)) | (self.distance == 0))
        scores = scoring(queries[:, :, self.rows], keys[:, None, self.paths])
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).mean((0, 1))
        return weights @ self.marks.to(weights.dtype)
