"""The metrics log, sent on to TensorBoard or W&B through Accelerate's trackers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import TensorBoardTracker, WandBTracker

from sio.support.errors import UserError

Track = Callable[[Mapping[str, Any], int], None]
"""Takes a line of the log, and how many steps the run has taken."""


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UserError(f"--log-with {name} needs that package: pip install {name}.")


@contextmanager
def tracking(names: Sequence[str], folder: Path) -> Iterator[Track]:
    trackers = [
        TensorBoardTracker(name, folder)
        if name == "tensorboard"
        else WandBTracker("sio", dir=folder, name=folder.name)
        for name in names
    ]

    def track(line: Mapping[str, Any], step: int) -> None:
        values = {f"{line['event']}/{key}": float(v) for key, v in line.items() if isinstance(v, int | float)}
        for tracker in trackers:
            tracker.log(values, step=step)

    with ExitStack() as stack:
        for tracker in trackers:
            PartialState()  # a tracker's own logging fails without it
            tracker.start()
            stack.callback(tracker.finish)
        yield track
