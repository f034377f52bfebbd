"""The command line: arguments in, tables and progress out."""

import io
import logging
import os
import signal
import sys

from sio.cli.commands import app
from sio.support.errors import UserError
from sio.support.progress import console, log, printable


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
    for name, value in {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}.items():
        os.environ.setdefault(name, value)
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
    except UserError as error:
        console.quiet = False
        console.print(f"Error: {printable(str(error))}", style="red", soft_wrap=True)
        sys.exit(2)
