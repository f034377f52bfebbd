"""This module writes numbers, long texts and paths as the report and the terminal show them."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import PureWindowsPath

from sio.storage.figures import Estimate

_SMALLEST_WITH_FIXED_DECIMALS = 0.01
_MAX_PATH_CHARACTERS = 1024

_PATH_START = re.compile(r"""(?<![^\s'"`(\[=,])(?:/|[A-Za-z]:[\\/]|\\\\)(?=[^\s/\\])""")
_SEPARATOR = re.compile(r"[/\\]")
_FOLDERS = re.compile(r"""(?:[^\s/\\'"`,]+[/\\]+)*""")


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.3f}" if value == 0 or abs(value) >= _SMALLEST_WITH_FIXED_DECIMALS else f"{value:.2g}"


def percent(share: float | None) -> str:
    """Writes a share as a whole percentage, but never rounds it to none or to all."""
    if share is None:
        return "n/a"
    text = f"{share:.0%}"
    if text == "0%" and not _is_close(share, 0):
        return "<1%"
    return ">99%" if text == "100%" and not _is_close(share, 1) else text


def interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{number(estimate.low)} to {number(estimate.high)}"


def percent_interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{estimate.low:.0%} to {estimate.high:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def question_counts(estimates: Iterable[Estimate]) -> str:
    """Says how many questions some estimates rest on: one number, or the fewest and the most."""
    counts = [estimate.n for estimate in estimates if estimate.n]
    if not counts:
        return ""
    fewest, most = min(counts), max(counts)
    return f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"


def shorten(text: str, limit: int) -> str:
    """Cuts out the middle of a long text, since a question or a verdict often comes at its end."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} \N{HORIZONTAL ELLIPSIS} {text[-half:]}"


def short_name(name: str) -> str:
    """Returns the last part of an absolute path, of any system. Another name, such as a hub id, stays."""
    path = PureWindowsPath(name)  # it reads both kinds of separator
    return path.name if path.root else name


def without_folders(message: str) -> str:
    """Cuts each absolute path in a message down to its last part, since reports are passed around."""
    kept = []
    position = 0
    for match in _PATH_START.finditer(message):
        if match.start() >= position:
            kept.append(message[position : match.start()])
            position = _end_of_folders(message, match)
    return "".join([*kept, message[position:]])


def command_without_folders(command: str) -> str:
    """Cuts each absolute path in a shell command down to its last part."""
    return shlex.join(without_folders(short_name(word)) for word in shlex.split(command))


def _end_of_folders(message: str, root: re.Match[str]) -> int:
    """Only the disk can say whether a space is within a folder's name, or ends the path."""
    end = root.end()
    for separator in _SEPARATOR.finditer(message, root.end(), root.start() + _MAX_PATH_CHARACTERS):
        if not os.path.isdir(message[root.start() : separator.start()]):  # noqa: PTH112 (it never raises)
            break
        end = separator.end()
    other_folders = _FOLDERS.match(message, end)
    return other_folders.end() if other_folders else end


def _is_close(share: float, whole: int) -> bool:
    return round(share, 9) == whole
