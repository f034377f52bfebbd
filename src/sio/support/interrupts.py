"""Ctrl-C and SIGTERM, held back while the weights or the state are half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    def __init__(self) -> None:
        self._pending = self._holding = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Inside, the first of either signal raises KeyboardInterrupt. Later ones wait, so a save ends."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._handle) for number in _SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """No collective belongs inside: another process may already have stopped."""
        self._holding = True
        yield
        self._holding = False
        if self._pending:
            self._handle()

    def _handle(self, *_: object) -> None:
        self._pending = True
        if not self._holding:
            self._holding = True
            raise KeyboardInterrupt
