"""Messages and progress bars, on standard error."""

import logging
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("sio")
console = Console(stderr=True, markup=False, emoji=False, highlight=False)

_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    """Spells out control characters, so that users' text cannot steer a terminal."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c != "\n" else c for c in text)


@contextmanager
def bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields `advance(n)`. Where output goes to a file, an occasional line stands in for the bar."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    )
    task = progress.add_task(title, total=total, completed=done)
    started = told = time.monotonic()
    added = 0

    def advance(steps: int) -> None:
        nonlocal added, told
        added += steps
        progress.advance(task, steps)
        now = time.monotonic()
        if progress.disable and added and now - told > _SECONDS_BETWEEN_LINES:
            told = now
            left = timedelta(seconds=round((now - started) / added * (total - done - added)))
            log.info("%s: %d/%d, %s left", title, done + added, total, left)

    with progress:
        yield advance
