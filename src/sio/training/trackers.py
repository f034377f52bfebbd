"""This module sends a run's log on to TensorBoard or W&B, through Accelerate's trackers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from sio.support.errors import UserError

Track = Callable[[Mapping[str, Any], int], None]
"""Takes a line of the log, and how many steps the run has taken."""


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UserError(f"--log-with {name} needs that package: pip install {name}.")


@contextmanager
def tracking(names: Sequence[str], folder: Path) -> Iterator[Track]:
    trackers = [_make_tracker(name, folder) for name in names]

    def track(line: Mapping[str, Any], step: int) -> None:
        numbers = {key: value for key, value in line.items() if isinstance(value, int | float)}
        scalars = {f"{line['event']}/{key}": float(value) for key, value in numbers.items()}
        for tracker in trackers:
            tracker.log(scalars, step=step)

    with ExitStack() as stack:
        for tracker in trackers:
            PartialState()  # Accelerate's logging fails until this exists
            tracker.start()
            stack.callback(tracker.finish)
        yield track


def _make_tracker(name: str, folder: Path) -> GeneralTracker:
    if name == "tensorboard":
        return TensorBoardTracker(name, folder)
    return WandBTracker("sio", dir=folder, name=folder.name)
