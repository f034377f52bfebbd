"""The command line takes flags in, and puts tables and progress out."""

import io
import logging
import os
import signal
import sys
import traceback

from sio.cli.commands import app
from sio.support.errors import UserError
from sio.support.progress import console, log, printable
from sio.support.tuning import keep_freed_memory, limit_spinning

_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}
_EXIT_USER_ERROR = 2
_EXIT_BUG = 3  # 1 is kept for a gate that failed


class _PrintOnce(logging.Handler):
    """Prints each message once. A warning about the data comes at the start, and again with the result."""

    def __init__(self) -> None:
        super().__init__()
        self.printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = ("Warning: " if is_warning else "") + printable(record.getMessage())
        if text not in self.printed:
            self.printed.add(text)
            console.print(text, style="yellow" if is_warning else None, soft_wrap=True)


def main() -> None:
    """Runs `sio`, and turns what goes wrong into a message and an exit code."""
    _set_up_process()
    try:
        app()
    except Exception as error:
        console.quiet = False
        message = _user_error_message(error)
        if message is None:
            traceback.print_exc()
            sys.exit(_EXIT_BUG)
        console.print(f"Error: {printable(message)}", style="red", soft_wrap=True)
        sys.exit(_EXIT_USER_ERROR)


def _set_up_process() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    limit_spinning()
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack some of the data's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    console.quiet = os.environ.get("RANK", "0") != "0"  # under torchrun, one process speaks for all
    log.handlers = [_PrintOnce()]
    log.propagate = False
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _user_error_message(error: Exception) -> str | None:
    """Describes an error that is the user's to fix. Returns None for a bug in sio."""
    from sio.support.functions import files_run

    if isinstance(error, UserError) or (isinstance(error, OSError) and error.filename):
        return str(error)
    user_frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files_run
    ]
    if not user_frames:
        return None
    return f"{user_frames[-1].filename}, line {user_frames[-1].lineno}: {type(error).__name__}: {error}"
