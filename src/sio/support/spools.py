"""This module keeps sequences that may be too long for memory on disk, and cuts them into batches."""

import pickle
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import Generic, TypeVar

from sio.support.files import writing

T = TypeVar("T")


class Spool(Generic[T]):
    """A list in a temporary file, which is written once and read any number of times.

    The system removes the file, even if the process is killed.
    """

    def __init__(self, items: Iterable[T], folder: Path | None = None) -> None:
        self._length = 0
        folder = folder or Path(gettempdir())
        with writing(folder):
            self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for item in items:
            with writing(folder):
                pickle.dump(item, self._file)
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        offset = 0  # each iterator has its own, since several may share the file
        for _ in range(self._length):
            self._file.seek(offset)
            item = pickle.load(self._file)
            offset = self._file.tell()
            yield item


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields lists of `size` items. The last may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
