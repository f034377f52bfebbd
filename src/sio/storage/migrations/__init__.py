"""Upgrades what an older format stored. No other module knows that there were older formats.

Files are upgraded as they are read and are left alone on disk, so a read-only folder still opens.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sio.storage.migrations import evaluation, export, run

Fields = dict[str, Any]

_FROM_FORMAT_1: dict[str, Callable[[Fields, Path], Fields]] = {
    **evaluation.FROM_FORMAT_1,
    **export.FROM_FORMAT_1,
    **run.FROM_FORMAT_1,
}


def upgrade(fields: Fields, path: Path) -> Fields:
    """Returns the fields of the JSON file at `path` as the current format has them."""
    if fields["format"] == 1 and path.name in _FROM_FORMAT_1:
        return _FROM_FORMAT_1[path.name](fields, path)
    return fields
