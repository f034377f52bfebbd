"""Upgrades the files of a format 1 evaluation."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

Fields = dict[str, Any]

FROM_FORMAT_1: dict[str, Callable[[Fields, Path], Fields]] = {}
"""Each file's upgrade, by the file's name."""
