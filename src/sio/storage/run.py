"""The files in a run's folder, and `Run`, which opens one. Only reading or writing tensors imports torch."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zlib import crc32

from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open

from sio.data.task import Task
from sio.model.settings import AdapterConfig
from sio.storage import FORMAT, StoredFile, check_format, migrations
from sio.storage.validations import ValidationResult
from sio.support.errors import UserError
from sio.support.files import write_bytes
from sio.support.progress import log

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.source import ModelSource

MANIFEST = "run.json"
SUMMARY = "summary.json"
STATE = "state.safetensors"
LOG = "metrics.jsonl"
TEACHER_OUTPUTS = "readings.json"


class StoredValidation(BaseModel, extra="allow"):
    questions: int


class StoredRecipe(BaseModel, extra="allow"):
    """A run's recipe. The fields are those that using the run needs; only resuming reads the others."""

    model: str
    tasks: tuple[Task, ...]
    use_labels: bool
    few_labels: bool = False
    limit: int | None
    seed: int
    adapter: AdapterConfig
    validation: StoredValidation


class Manifest(StoredFile):
    """run.json says what was trained, on what, and how. A digest that is None was not recorded."""

    recipe: StoredRecipe
    model_revision: str | None
    data_fingerprints: list[str]
    functions: list[str] | None = None
    """A digest of the source of each of the user's rewards and losses."""
    task_functions: list[str] | None = None
    """The same for the tasks' answer kinds and perturbations."""
    versions: dict[str, str]
    trained_on: list[str]
    """The keys of the training questions."""
    labelled: tuple[str, ...] = ()
    """In a run without labels, the keys of the few questions whose targets were read."""
    weights: str | None = None
    """A digest of the base model's weights."""
    quantised: bool = False
    files: dict[str, str] | None = None
    """A digest of each local file or folder that the tasks name."""
    rows: list[list[str]] | None = None
    """For each task, digests of its training rows that do not depend on the prompt's wording."""


class Summary(StoredFile):
    """summary.json says which checkpoint was kept, and how it compares with the base model."""

    iterations: int
    completed: int
    best: int
    """The iteration that was kept, where 0 is the base model."""
    before: ValidationResult
    after: ValidationResult
    warnings: list[str]


def describe(result: ValidationResult) -> str:
    """The main figures of a validation, in one line."""

    def show(value: float | None, spec: str) -> str:
        return "unknown" if value is None else format(value, spec)

    figures = [f"accuracy {show(result['accuracy'], '.3f')}"]
    if "reward" in result:
        figures.append(f"reward {result['reward']:.3g}")
    if "teacher_agreement" in result:
        figures.append(f"agreement with the pseudo-labels {result['teacher_agreement']:.3f}")
    figures.append(f"flip rate {show(result['flip_rate'], '.3f')}")
    figures.append(f"Self-Inconsistency {show(result['self_inconsistency'], '.3g')}")
    figures.append(f"top answer's share {show(result['top_answer_share'], '.2f')}")
    return ", ".join(figures)


class TeacherAnswer(BaseModel):
    item: int
    """The most relevant item: the one after which the base model finds the question likeliest."""
    response: str | None
    """The base model's answer from that item alone, in a run without labels."""


class PseudoLabels(BaseModel):
    rows: dict[str, tuple[str, float]]
    """Each question's pseudo-label and its probability, by the question's key."""
    mix: list[float]
    """The class proportions, in the order of the task's labels."""


class TeacherOutputs(StoredFile):
    """readings.json holds what the base model made of the training questions before training."""

    by_task: dict[str, dict[str, TeacherAnswer]] = Field(default_factory=dict)
    """For tasks with items: by the task's name, and then by the question's key."""
    sorted: dict[str, PseudoLabels] = Field(default_factory=dict)
    """For choice tasks, by the task's name."""


class StoredGroup(BaseModel):
    """A `training.groups.TrainingGroup`, which describes these fields, with lists in place of tensors."""

    prompts: list[tuple[int, ...]]
    responses: list[tuple[int, ...]]
    rewards: list[float]
    temperatures: list[float]
    scored: list[list[bool]]
    old: list[list[float]]
    di_weights: list[list[float]]
    supervised: bool = False
    """Whether it is a `GoldGroup`."""
    gold: int | None = None
    gold_share: float | None = None
    """Only a `ChoiceGroup` has one."""
    positional: bool = False
    spoken: list[list[int]] | None = None
    """The group's `label_of_answer`."""
    term_inputs: dict[str, dict[str, Any]] = {}
    """By the name of the term, which has the schema."""


class RolloutState(BaseModel):
    """An iteration whose rollout is done, and whose steps are not."""

    groups: list[list[list[StoredGroup]]]
    """By process, and then by batch. After the first step they hold the old policy's log-probs."""
    statistics: dict[str, float]
    steps_taken: int = 0


class TrainerState(BaseModel):
    """Everything that a run needs to resume, apart from its weights and its optimiser."""

    iteration: int = 0
    """How many iterations are finished."""
    steps: int = 0
    log: list[dict[str, Any]] = []
    replay: dict[str, list[tuple[int, ...]]] = {}
    """The latest correct responses to each question, by its key."""
    validation_texts: dict[str, list[tuple[int, ...]]] = {}
    """The base model's responses to each validation question, by its key."""
    underway: RolloutState | None = None

    @property
    def validations(self) -> list[Any]:
        return [line for line in self.log if line["event"] == "validation"]


class Run:
    """A run's folder, opened for reading."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def exists(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    @cached_property
    def manifest(self) -> Manifest:
        if not self.exists():
            raise UserError(f"{self.folder} is not a run folder: it has no {MANIFEST}.")
        return Manifest.read(self.folder / MANIFEST)

    @property
    def recipe(self) -> StoredRecipe:
        return self.manifest.recipe

    def summary(self) -> Summary:
        # Reading the manifest first gives a folder that is no run its own message.
        if self.manifest and not (self.folder / SUMMARY).is_file():
            raise UserError(f"{self.folder} has no checkpoint yet. Run its train command again to resume it.")
        return Summary.read(self.folder / SUMMARY)

    def checkpoint(self, iteration: int) -> Path:
        return self.folder / "checkpoints" / f"{iteration:06d}.safetensors"

    def checkpoints(self) -> list[int]:
        """The iterations that can be loaded. The base model, 0, always can."""
        names = (file.stem for file in self.checkpoint(0).parent.glob("*.safetensors"))
        return sorted({0, *(int(name) for name in names if name.isdecimal())})

    def source(
        self, trust_remote_code: bool = False, base: str | Path | None = None, checkpoint: int | None = None
    ) -> "ModelSource":
        """Opens the base model with one of the run's checkpoints.

        Args:
            trust_remote_code: Whether the base model may run code from its repository.
            base: Where the base model is now, if it has moved.
            checkpoint: The iteration to load, where 0 is the base model. By default, the one that was kept.
        """
        from sio.model.source import AdapterCheckpoint, ModelSource

        name = str(base or self.recipe.model)
        iteration = self._choose_iteration(checkpoint)
        if base is None and Path(name).is_absolute() and not Path(name).is_dir():
            raise UserError(f"The run's base model is no longer at {name}. Say where it is now: --base DIR.")
        revision = self.manifest.model_revision if name == self.recipe.model else None
        read = partial(self._read_checkpoint, iteration)
        adapter = AdapterCheckpoint(self.folder, self.checkpoint(iteration), self.recipe.adapter, read)
        source = ModelSource(name, trust_remote_code, revision, adapter)
        # A run on a quantised model is merged by naming the unquantised one, whose digest differs.
        if base is not None and source.quantised != self.manifest.quantised:
            log.warning(f"One of the two is quantised, so sio cannot tell if {name} is the run's base model.")
        else:
            self.check_base(source)
        return source

    def _read_checkpoint(self, iteration: int) -> dict[str, "Tensor"]:
        """The base model has no file. It is any checkpoint with every tensor set to zero."""
        if iteration > 0:
            return read_tensors(self.checkpoint(iteration))
        trained = read_tensors(self.checkpoint(self.summary().completed))
        return {name: tensor.zero_() for name, tensor in trained.items()}

    def _choose_iteration(self, checkpoint: int | None) -> int:
        summary = self.summary()
        if checkpoint is None:
            if summary.best == 0:
                log.warning(f"{self.folder}: {' '.join(summary.warnings)}")
            return summary.best
        if checkpoint not in self.checkpoints():
            available = ", ".join(map(str, self.checkpoints()))
            raise UserError(
                f"{self.folder} has no checkpoint {checkpoint}. It has {available}; 0 is the base model."
            )
        return checkpoint

    def check_base(self, source: "ModelSource") -> None:
        """Refuses other base weights. The adapter would load on them, and give misleading figures."""
        if source.revision is not None and source.revision == self.manifest.model_revision:
            return
        if self.manifest.weights is None:
            if source.base != self.recipe.model or self.modified_since_start(
                Path(source.base).glob("*.safetensors")
            ):
                log.warning(
                    f"The run did not record its base weights: sio cannot tell if {source.base} has them."
                )
        elif source.weights != self.manifest.weights:
            raise UserError(
                f"The weights in {source.base} are not those that {self.folder} was trained on. "
                "Restore them, or say where they are: --base DIR, or in `sio train` --model DIR."
            )

    def modified_since_start(self, files: Iterable[Path]) -> bool:
        started = (self.folder / MANIFEST).stat().st_mtime
        return any(file.stat().st_mtime > started for file in files)


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    from safetensors.torch import save

    write_bytes(path, save(dict(tensors), {"format": str(FORMAT), "crc32": _checksum(tensors)}))


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    tensors, _ = _read_safetensors(path)
    return tensors


def write_state(path: Path, state: TrainerState, tensors: Mapping[str, "Tensor"]) -> None:
    """The state goes in as a tensor of JSON bytes. One file is replaced atomically, and two could not be."""
    import torch

    encoded = bytearray(json.dumps(state.model_dump()).encode())
    write_tensors(path, {**tensors, "state": torch.frombuffer(encoded, dtype=torch.uint8)})


def read_state(path: Path) -> tuple[TrainerState, dict[str, "Tensor"]]:
    advice = " The files in checkpoints/ still evaluate and export. Restore it, or train into another --out."
    tensors, version = _read_safetensors(path, advice)
    fields = json.loads(tensors.pop("state").numpy().tobytes()) | {"format": version}
    return TrainerState.model_validate(migrations.upgrade(fields, path)), tensors


def _read_safetensors(path: Path, advice: str = "") -> tuple[dict[str, "Tensor"], int]:
    """Returns the file's tensors and the version of its format."""
    try:
        with safe_open(path, "pt") as file:
            # They are cloned because Windows cannot replace a file that is still mapped.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            metadata = file.metadata() or {}
        if "crc32" in metadata and metadata["crc32"] != _checksum(tensors):
            raise SafetensorError("its checksum does not match")
    except (SafetensorError, OSError) as error:
        raise UserError(f"The checkpoint {path} is missing or damaged ({error}).{advice}") from None
    version = int(metadata.get("format", FORMAT))
    check_format(path, version)
    return tensors, version


def _checksum(tensors: Mapping[str, "Tensor"]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = crc32(name.encode(), checksum)
        checksum = crc32(tensors[name].cpu().numpy().tobytes(), checksum)
    return str(checksum)
