"""The command line: arguments in, tables and progress out."""

import io
import logging
import os
import signal
import sys
import traceback

from sio.cli.commands import app
from sio.support.errors import UserError
from sio.support.heap import keep_freed_memory
from sio.support.progress import console, log, printable

_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    # Left to spin, a thread that waits for another holds the core that one needs, if the cores are shared.
    "OMP_WAIT_POLICY": "PASSIVE",
}


class _Handler(logging.Handler):
    """Says each thing once: a warning about the data comes at the start, and again with the result."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = ("Warning: " if warning else "") + printable(record.getMessage())
        if text not in self.said:
            self.said.add(text)
            console.print(text, style="yellow" if warning else None, soft_wrap=True)


def main() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack some of the data's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    console.quiet = os.environ.get("RANK", "0") != "0"  # under torchrun, one process speaks for all
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except Exception as error:
        # Exit code 1 is kept for a failed gate.
        console.quiet = False
        if (mistake := _mistake(error)) is None:
            traceback.print_exc()
            sys.exit(3)
        console.print(f"Error: {printable(mistake)}", style="red", soft_wrap=True)
        sys.exit(2)


def _mistake(error: Exception) -> str | None:
    """In words, if it is the user's to fix and not a fault in sio."""
    from sio.support.functions import files_run

    if isinstance(error, UserError) or (isinstance(error, OSError) and error.filename):
        return str(error)
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files_run]
    return f"{own[-1].filename}, line {own[-1].lineno}: {type(error).__name__}: {error}" if own else None
