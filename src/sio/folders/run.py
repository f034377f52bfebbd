"""A run folder, as evaluation and export read it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zlib import crc32

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sio.data.task import Task
from sio.model.settings import Adapter
from sio.support.errors import UserError
from sio.support.files import FORMAT, check_format, read_stored, write_bytes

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


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_bytes(path, save(dict(tensors), {"format": str(FORMAT), "crc32": _checksum(tensors)}))


def read_tensors(path: Path, advice: str = "") -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            tensors, facts = (
                {name: file.get_tensor(name) for name in file.offset_keys()},
                file.metadata() or {},
            )
        if "crc32" in facts and facts["crc32"] != _checksum(tensors):
            raise SafetensorError("its checksum does not match")
    except (SafetensorError, OSError) as error:
        raise UserError(f"The checkpoint {path} is missing or damaged ({error}).{advice}") from None
    check_format(path, int(facts.get("format", FORMAT)))
    return tensors


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    value = 0
    for name in sorted(tensors):
        value = crc32(tensors[name].cpu().numpy().tobytes(), crc32(name.encode(), value))
    return str(value)
