"""The hidden states of some tokens, after a few of the layers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from sio.losses.precision import precise

SIXTHS = (2, 3, 4, 5, 6)
"""Of the model's depth."""


@contextmanager
def capture_hidden_states(
    layers: Sequence[nn.Module], rows: Sequence[np.ndarray], device: torch.device
) -> Iterator[list[Tensor]]:
    """On leaving, the list holds [layers, *shape, H] for each array of places in the row run inside."""
    found: list[Tensor] = []
    if not rows:
        yield found
        return
    wanted, by_layer = torch.as_tensor(np.concatenate(rows, None), device=device), []

    def keep(_: nn.Module, __: object, output: Tensor | tuple[Tensor, ...]) -> None:
        by_layer.append(precise((output[0] if isinstance(output, tuple) else output)[0, wanted]))

    with ExitStack() as stack:
        for depth in sorted({math.ceil(len(layers) * sixth / 6) for sixth in SIXTHS}):
            stack.enter_context(layers[depth - 1].register_forward_hook(keep))
        yield found
    pieces = torch.stack(by_layer).split([own.size for own in rows], 1)
    found += (piece.unflatten(1, own.shape) for piece, own in zip(pieces, rows, strict=True))
