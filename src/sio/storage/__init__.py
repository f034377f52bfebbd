"""All that sio stores: each file's schema, and the rules for the folders that hold them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import BaseModel

from sio.storage import migrations
from sio.support.errors import UserError
from sio.support.files import read_text, write_text, writing

FORMAT = 2
"""The version of every stored file. A new field with a default needs no new one; any other change does."""
REPORT = "report.html"


class StoredFile(BaseModel):
    """A JSON file that carries its format's version, and is upgraded from an older one as it is read."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(read_text(path))
            check_format(path, int(fields["format"]))
            return cls.model_validate(migrations.upgrade(fields, path))
        except UserError:
            raise
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged, or was not written by sio.") from None

    def write(self, path: Path) -> None:
        """Writes the file, but never over one that sio did not write."""
        if path.exists():
            self.read(path)
        fields = {"format": FORMAT, **self.model_dump(mode="json")}
        write_text(path, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this sio reads up to {FORMAT}. Upgrade sio.")


def claim_folder(folder: Path, advice: str = "Choose another --out.") -> None:
    """Creates an output folder, and refuses one that already holds files."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise UserError(f"{folder} is not empty. {advice}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second process out of a folder. The system lifts the lock if this one is killed."""
    lock = FileLock(folder / ".lock", blocking=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another sio process is writing to {folder}.") from None
    try:
        yield
    finally:
        lock.release()
