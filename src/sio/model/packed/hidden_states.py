"""Captures the hidden states of chosen tokens after a few of the model's layers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from sio.losses.precision import upcast

CAPTURED_SIXTHS = (2, 3, 4, 5, 6)
"""States are captured after this many sixths of the model's layers."""


@contextmanager
def capture_hidden_states(
    layers: Sequence[nn.Module], token_indices: Sequence[np.ndarray], device: torch.device
) -> Iterator[list[Tensor]]:
    """Watches the packed row that is run inside the block, and yields a list that is filled on leaving it.

    For each array of indices into the row, the list gets a tensor [captured layers, indices, H].
    """
    captured: list[Tensor] = []
    if not token_indices:
        yield captured
        return
    all_indices = torch.as_tensor(np.concatenate(token_indices), device=device)
    by_layer = []

    def capture(layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        states = output[0] if isinstance(output, tuple) else output
        by_layer.append(upcast(states[0, all_indices]))

    depths = {math.ceil(len(layers) * sixths / 6) for sixths in CAPTURED_SIXTHS}
    with ExitStack() as hooks:
        for depth in sorted(depths):
            hooks.enter_context(layers[depth - 1].register_forward_hook(capture))
        yield captured
    captured.extend(torch.stack(by_layer).split([len(indices) for indices in token_indices], 1))
