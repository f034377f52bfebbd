"""Replays decoding steps as a CUDA graph. Launched one by one, a step's thousands of kernels wait on Python.

This is off unless `SIO_CUDA_GRAPHS=1` is set. It has never run on a GPU, and a failed capture may leave
PyTorch's stream and allocator in a state that the process cannot safely go on from.
"""

import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sio.losses.precision import errors_by_row, upcast
from sio.model.packed.backbone import Backbone
from sio.model.packed.decoding import StaticDecodingAttention
from sio.support.errors import UserError
from sio.support.progress import log

Step = Callable[[], Tensor]

ENABLING_VARIABLE = "SIO_CUDA_GRAPHS"
DEVICES = ("cuda",)
_TOLERANCE = 1e-2


def is_enabled(backbone: Backbone) -> bool:
    requested = os.environ.get(ENABLING_VARIABLE) == "1"
    return requested and backbone.device.type in DEVICES and backbone.can_replay


def capture(step: Step, device: torch.device) -> Step:
    """Records a step's kernels, and returns a function that replays them into the same output tensor."""
    graph = torch.cuda.CUDAGraph()
    # By default, PyTorch would capture a stream of the current device, which may not be the model's.
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        hidden = step()

    def replay() -> Tensor:
        graph.replay()
        return hidden

    return replay


class GraphedDecoder:
    """Runs decoding steps, as a graph where it can.

    A graph is valid only while the batch size and the cache's size stay the same. After each change, the
    first step is captured, the second runs both ways as a check, and later steps are only replayed.
    """

    def __init__(self, backbone: Backbone, attention: StaticDecodingAttention) -> None:
        self.backbone = backbone
        self.attention = attention
        self._shape = (0, 0)
        self._steps_in_shape = 0
        self._inputs = torch.empty(0)  # [2, responses]: tokens and positions, at a fixed address
        self._replay: Step = self._run_eagerly

    def __call__(self, tokens: Sequence[int], positions: np.ndarray) -> Tensor:
        """Returns the tokens' hidden states, [responses, H]. The next step may overwrite them."""
        inputs = torch.from_numpy(np.stack([tokens, positions]))
        shape = (len(tokens), self.attention.step // self.attention.cache_growth)
        if shape != self._shape:
            self._shape = shape
            self._steps_in_shape = 0
            self._replay = self._run_eagerly  # frees the old graph
            self._inputs = inputs.to(self.backbone.device)
        self._inputs.copy_(inputs)
        self._steps_in_shape += 1

        if not self.backbone.can_replay:
            return self._run_eagerly()
        if self._steps_in_shape == 1:
            return self._run_and_capture()
        if self._steps_in_shape == 2:
            return self._run_and_check()
        return self._replay()

    def _run_eagerly(self) -> Tensor:
        """A step stores the same keys however often it runs, so it is safe to repeat."""
        return self.backbone.packed(self._inputs[0], self._inputs[1], self.attention)

    def _run_and_capture(self) -> Tensor:
        hidden = self._run_eagerly()
        try:
            self._replay = capture(self._run_eagerly, self.backbone.device)
        except RuntimeError as failure:  # as when a model chooses its experts on the host
            reason = str(failure).splitlines()[0]
            raise UserError(
                f"A decoding step cannot be captured as a CUDA graph ({reason}). "
                f"Unset {ENABLING_VARIABLE}, and run the command again."
            ) from None
        return hidden

    def _run_and_check(self) -> Tensor:
        replayed = upcast(self._replay())
        hidden = self._run_eagerly()
        if not errors_by_row(replayed, upcast(hidden)).max() < _TOLERANCE:
            self.backbone.can_replay = False
            log.warning(
                f"On {self.backbone.device}, a replayed decoding step gives different results. "
                "Steps run one by one (slower)."
            )
        return hidden
