"""Decoding steps as a CUDA graph. Run one by one, a step's thousands of kernels wait on Python."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sio.losses.precision import errors_by_row, precise
from sio.model.packed.backbone import Backbone
from sio.model.packed.decoding import StaticDecodingAttention
from sio.support.progress import log

Step = Callable[[], Tensor]


def _as_cuda_graph(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        hidden = step()

    def replay() -> Tensor:
        graph.replay()
        return hidden

    return replay


RECORDERS: dict[str, Callable[[Step], Step]] = {"cuda": _as_cuda_graph}


class GraphedDecoder:
    """After a change of shape, the first step is recorded, and the second runs both ways as a check."""

    def __init__(self, backbone: Backbone, attention: StaticDecodingAttention) -> None:
        self.backbone, self.attention = backbone, attention
        self._shape, self._age = (0, 0), 0
        self._inputs = attention.at
        self._replay: Step = self._run

    def __call__(self, tokens: Sequence[int], positions: np.ndarray) -> Tensor:
        """As `Backbone.packed`. The next step may overwrite the result."""
        inputs = torch.from_numpy(np.stack([tokens, positions]))
        if (shape := (len(tokens), self.attention.step // self.attention.growth)) != self._shape:
            self._shape, self._age, self._replay = shape, 0, self._run
            self._inputs = inputs.to(self.backbone.device)
        self._inputs.copy_(inputs)
        self._age += 1
        if not self.backbone.can_replay:
            return self._run()
        if self._age > 2:
            return self._replay()
        try:
            if self._age == 1:
                hidden = self._run()  # a step stores the same keys however often it runs
                self._replay = RECORDERS[self.backbone.device.type](self._run)
                return hidden
            replayed, hidden = precise(self._replay()), self._run()
            if errors_by_row(replayed, precise(hidden)).max() < 1e-2:
                return hidden
            found = "gives other figures"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as failure:  # as where experts are chosen on the host
            found = f"fails ({str(failure).splitlines()[0]})"
        self.backbone.can_replay = False
        log.warning(
            f"On {self.backbone.device}, a recorded decoding step {found}. Steps run one by one (slower)."
        )
        return self._run()

    def _run(self) -> Tensor:
        return self.backbone.packed(self._inputs[0], self._inputs[1], self.attention)
