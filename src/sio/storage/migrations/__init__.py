"""Upgrades what an older format stored. No other module knows that there were older formats.

Files are upgraded as they are read and are left alone on disk, so a read-only folder still opens.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sio.storage.migrations import evaluation, export, run
from sio.storage.migrations.evaluation import record_upgrader as record_upgrader
from sio.storage.migrations.evaluation import upgrade_local_replies as upgrade_local_replies
from sio.storage.migrations.evaluation import upgrade_prediction_cache as upgrade_prediction_cache
from sio.storage.migrations.evaluation import upgrade_replies as upgrade_replies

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
