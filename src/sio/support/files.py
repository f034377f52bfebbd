"""Reading users' files, and writing ours so that a crash never leaves half of one."""

import gc
import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from sio.support.errors import UserError

MAX_BYTES = 512 * 2**20
"""Of a user's file, unpacked."""


def user_path(path: str | Path) -> Path:
    """With `~` expanded. One that names no user stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path, encoding: str | None = None) -> str:
    """Pass an `encoding` only where the user can choose another. A .gz file is unpacked."""
    with _opened(path, encoding) as (first, rest):
        return first + rest.read()


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The same, a line at a time and without its end."""
    with _opened(path, encoding) as (first, rest):
        yield from (line.removesuffix("\n") for line in chain([first], rest))


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[tuple[str, TextIO]]:
    try:
        packed = path.suffix.lower() == ".gz"
        if packed:
            with gzip.open(path) as stream:
                if stream.seek(MAX_BYTES + 1) > MAX_BYTES:
                    raise UserError(
                        f"{path} unpacks to over the limit of {MAX_BYTES >> 20} MiB. Use a sample."
                    )
        with (gzip.open if packed else open)(path, "rt", encoding=encoding or "utf-8") as file:
            first = file.readline()
            if "\0" in first[:2]:  # UTF-16 passes for UTF-8
                raise UnicodeError
            yield first.removeprefix("\ufeff"), file
    except UnicodeError:
        flag = ", or name its encoding, as in --encoding cp1252 or --encoding utf-16" if encoding else ""
        name = (encoding or "utf-8").upper()
        raise UserError(
            f"{path} is not {name} text. Save it as UTF-8 (in Excel: 'CSV UTF-8'){flag}."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def read_jsonl(path: Path) -> list[tuple[int, Any]]:
    """Each line's number and value. Blank lines are skipped."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, parse_json(line, path, number)) for number, line in lines if line.strip()]


def parse_json(text: str, file: Path | str, line: int = 1) -> Any:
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
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What is written takes the file's place once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, _lines(rows))


def append_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with writing(path), path.open("a") as file:
        file.write(_lines(rows))


def _lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Files saved earlier are intact.") from None
