"""This module holds back Ctrl-C and SIGTERM while the weights or the training state are half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    def __init__(self) -> None:
        self._pending = False
        self._holding = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Inside, the first of either signal raises KeyboardInterrupt. Later ones wait, so a save can end."""
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in _SIGNALS:
                previous_handlers[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Delays a signal until the block ends.

        The block must not wait for other processes, since one of them may already have stopped.
        """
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
