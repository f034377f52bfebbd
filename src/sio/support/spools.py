"""A list on disk, for what may be too many to hold."""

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
    """Written once, and read any number of times. The system removes its file, even after a kill."""

    def __init__(self, items: Iterable[T], folder: Path | None = None) -> None:
        self._length, place = 0, folder or Path(gettempdir())
        with writing(place):
            self._file = TemporaryFile(dir=place)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for item in items:
            with writing(place):
                pickle.dump(item, self._file)
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        offset = 0
        for _ in range(self._length):
            self._file.seek(offset)
            item, offset = pickle.load(self._file), self._file.tell()
            yield item


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    source = iter(items)
    while batch := list(islice(source, size)):
        yield batch
