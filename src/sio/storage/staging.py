"""Fills a folder all at once, so that a failed or stopped export is never mistaken for a model."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from sio.storage import claim_folder, locked
from sio.support.errors import UserError
from sio.support.files import writing
from sio.support.interrupts import Interrupts

_PREFIX = ".partial-"
_STAGING_NAME = re.compile(re.escape(_PREFIX) + r"[a-z0-9_]{8}")
_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder, whose files move into `folder` if the block ends well.

    An error, Ctrl-C or SIGTERM leaves nothing. What a killed process left is removed by the next one.
    """
    existed = folder.exists()
    claim_folder(folder)
    interrupts = Interrupts()
    try:
        with interrupts.caught(), locked(folder), writing(folder), _rust_errors_as_os_errors():
            try:
                claim_folder(folder)  # another process may have filled it meanwhile
                _remove_abandoned(folder)
                with TemporaryDirectory(prefix=_PREFIX, dir=folder) as name:
                    yield Path(name)
                    with interrupts.held():
                        _move_files(Path(name), folder)
            finally:
                with suppress(OSError):
                    (folder / ".lock").unlink()
    finally:
        if not existed:
            with suppress(OSError):  # it fails unless the folder is empty
                folder.rmdir()


def _remove_abandoned(folder: Path) -> None:
    for entry in folder.iterdir():
        if _STAGING_NAME.fullmatch(entry.name) and entry.is_dir():
            shutil.rmtree(entry)


def _move_files(staging: Path, folder: Path) -> None:
    # Safetensors makes files that only their owner can read. A new file shows the user's usual mode.
    model_of_mode = staging / ".mode"
    model_of_mode.touch()
    for file in filter(Path.is_file, staging.rglob("*")):
        shutil.copymode(model_of_mode, file)
    model_of_mode.unlink()
    for entry in list(staging.iterdir()):
        entry.rename(folder / entry.name)


@contextmanager
def _rust_errors_as_os_errors() -> Iterator[None]:
    """Safetensors and tokenizers report a full disk in the text of another kind of exception."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        match = _RUST_OS_ERROR.search(str(error))
        if match is None:
            raise
        raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
