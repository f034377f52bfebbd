"""This module writes messages and progress bars to standard error."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("sio")
console = Console(stderr=True, markup=False, emoji=False, highlight=False)

_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # all but the line break
_SECONDS_BETWEEN_LINES = 30
_SPEED_WINDOW_SECONDS = 3600  # rich's default of 30 is shorter than one training iteration may be


def printable(text: str) -> str:
    """Spells out control characters, so that users' text cannot steer a terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar that starts at `done`, and yields a function that advances it by some steps.

    Where output goes to a file, an occasional line stands in for the bar.
    """
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        speed_estimate_period=_SPEED_WINDOW_SECONDS,
        disable=not console.is_terminal,
    )
    task = progress.add_task(title, total=total, completed=done)
    start_time = time.monotonic()
    last_logged = start_time
    steps_taken = 0

    def advance(steps: int) -> None:
        nonlocal steps_taken, last_logged
        steps_taken += steps
        progress.advance(task, steps)
        now = time.monotonic()
        if progress.disable and steps_taken and now - last_logged > _SECONDS_BETWEEN_LINES:
            last_logged = now
            completed = done + steps_taken
            seconds_per_step = (now - start_time) / steps_taken
            time_left = timedelta(seconds=round(seconds_per_step * (total - completed)))
            log.info("%s: %d/%d, %s left", title, completed, total, time_left)

    with progress:
        yield advance
