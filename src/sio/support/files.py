"""This module reads users' text files, and replaces ours atomically. Either fails with a clear message.

A caller that holds a whole file of the user's calls `check_size` first. Appending is not atomic, so the
readers of appended files skip a torn last line.
"""

import gc
import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from sio.support.errors import UserError

MAX_BYTES = 512 * 2**20
"""The limit on a user's file that is held in memory, and on any compressed file once it is unpacked."""
MAX_LINE = 64_000_000
"""The most characters in one line of a file that is read line by line."""

_GZIP_BEST_RATIO = 1032
"""DEFLATE compresses no better than this."""
_GZIP_SIZE_FIELD_BYTES = 4
"""A gzip file ends with its unpacked size, in a field of this width."""


class LineTooLong(UserError):
    """A line is over `MAX_LINE`. `start` is its text so far, which shows what format it is in."""

    start = ""


def user_path(path: str | Path) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it leaves a name such as `~$book.xlsx` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_size(path: Path) -> None:
    """Refuses a file that is too large to hold in memory, without reading it."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Use a sample of its rows.")


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} unpacks to over the limit of {MAX_BYTES >> 20} MiB. Use a sample.")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns a file's text. A .gz file is unpacked.

    Pass an `encoding` only where the user can choose another, since the error then suggests `--encoding`.
    """
    with _open_text(path, encoding) as file:
        return _without_byte_order_mark(file.read())


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Like `read_text`, but yields a line at a time, without its line break. Raises `LineTooLong`."""
    with _open_text(path, encoding) as file:
        for number, text in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            line = text.removesuffix("\n")
            if len(line) > MAX_LINE:
                error = LineTooLong(f"{path}, line {number} is over the limit of {MAX_LINE:,} characters.")
                error.start = line
                raise error
            yield _without_byte_order_mark(line) if number == 1 else line


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    try:
        is_gzip = path.suffix.lower() == ".gz"
        if is_gzip:
            status = path.stat()
            _check_gzip_size(path, status.st_size, status.st_mtime_ns)
        open_file = gzip.open if is_gzip else open
        with open_file(path, "rt", encoding=encoding or "utf-8") as file:
            yield file
    except UnicodeError:
        name = (encoding or "utf-8").upper()
        advice = "Save it as UTF-8 (in Excel: 'CSV UTF-8')"
        if encoding:
            advice += ", or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        raise UserError(f"{path} is not {name} text. {advice}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _without_byte_order_mark(start: str) -> str:
    """Drops the mark from a file's first text. UTF-16 raises the error that `_open_text` explains."""
    if "\0" in start[:2]:  # UTF-16 without the mark decodes as UTF-8, with a NUL beside each letter
        raise UnicodeError
    return start.removeprefix("\ufeff")


@lru_cache
def _check_gzip_size(path: Path, size: int, modified: int) -> None:
    """A reader opens its file several times, and `modified` lets the cache tell when to measure again."""
    largest_possible = size * _GZIP_BEST_RATIO
    if largest_possible <= MAX_BYTES:
        return
    with gzip.open(path) as unpacked, path.open("rb") as packed:
        unpacked.peek(1)  # raises if this is no gzip file
        packed.seek(-_GZIP_SIZE_FIELD_BYTES, os.SEEK_END)
        stated_size = int.from_bytes(packed.read(), "little")
        if MAX_BYTES < stated_size <= largest_possible:  # a larger one cannot be a size at all
            raise UserError(
                f"{path} unpacks to over the limit of {MAX_BYTES >> 20} MiB, or its end is missing. "
                "Use a sample, or copy it again."
            )
        # The stated size wraps at 4 GiB, and covers only the last part of joined files. So unpack up to
        # the limit: `seek` returns how far it got.
        check_unpacked_size(path, unpacked.seek(MAX_BYTES + 1))


def read_jsonl(path: Path) -> list[tuple[int, Any]]:
    """Returns each line's number and value. Blank lines are skipped."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, parse_json(line, path, number)) for number, line in lines if line.strip()]


def parse_json(text: str, file: Path | str, line: int = 1) -> Any:
    """Parses `text`, which starts on `line` of `file`. An error names its place in that file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {line + error.lineno - 1} is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise UserError(f"{file}, line {line} is nested too deeply, or holds too long a number.") from None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def bulk_reading() -> Iterator[None]:
    """Pauses the garbage collector, which would walk the rows read so far again and again, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Files saved earlier are intact.") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which takes the place of `path` only once it is completely written."""
    temporary = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, _to_json_lines(rows))


def append_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with writing(path), path.open("a") as file:
        file.write(_to_json_lines(rows))


def _to_json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)
