"""Upgrades the files of a format 1 export."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

Fields = dict[str, Any]


def _upgrade_manifest(manifest: Fields, path: Path) -> Fields:
    """Format 1 recorded no training rows. An audit of it always drew demonstrations from the data."""
    tasks = manifest["tasks"]
    return manifest | {
        "salt": "",
        "trained_on": None,
        "used_labels": any(task.get("used_labels") for task in tasks),
        "tasks": [task | {"drawn": True} for task in tasks],
    }


FROM_FORMAT_1: dict[str, Callable[[Fields, Path], Fields]] = {"sio.json": _upgrade_manifest}
"""Each file's upgrade, by the file's name."""
