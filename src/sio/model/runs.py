"""A run folder, as evaluation and export read it."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sio.errors import UserError
from sio.model.config import Adapter
from sio.storage import read_stored
from sio.tasks.spec import Task

MANIFEST = "run.json"
SUMMARY = "summary.json"


class Run:
    def __init__(self, folder: Path) -> None:
        if not self.exists(folder):
            raise UserError(f"{folder} is not a run folder: it has no {MANIFEST}.")
        self.folder = folder
        self.manifest = read_stored(folder / MANIFEST)
        recipe = self.manifest["recipe"]
        self.base_model: str = recipe["model"]
        self.revision: str | None = self.manifest["model_revision"]
        self.adapter = Adapter.parse(recipe["adapter"])
        self.tasks = [Task.parse(task) for task in recipe["tasks"]]
        self.trained_on = frozenset[str](self.manifest["trained_on"])

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / MANIFEST).is_file()

    def summary(self) -> dict[str, Any]:
        if not (self.folder / SUMMARY).is_file():
            raise UserError(f"{self.folder} has no checkpoint yet. Run its train command again to go on.")
        return read_stored(self.folder / SUMMARY)

    def best_checkpoint(self) -> Path:
        return checkpoint_path(self.folder, self.summary()["best"])


def checkpoint_path(folder: Path, iteration: int) -> Path:
    return folder / "checkpoints" / f"{iteration:06d}.safetensors"


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"The checkpoint {path} is missing or damaged ({error}).") from None
