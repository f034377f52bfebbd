"""A run's folder. Only its tensors import torch."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired
from zlib import crc32

from pydantic import BaseModel, ConfigDict, Field, model_validator, with_config
from safetensors import SafetensorError, safe_open
from typing_extensions import TypedDict

from sio.data.task import Task
from sio.model.settings import AdapterConfig
from sio.storage import FORMAT, StoredFile, check_format
from sio.support.errors import UserError
from sio.support.files import write_bytes
from sio.support.progress import log

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.source import ModelSource

MANIFEST, SUMMARY, STATE, LOG = "run.json", "summary.json", "state.safetensors", "metrics.jsonl"
READINGS = "readings.json"


class StoredValidation(BaseModel, extra="allow"):
    questions: int


class StoredRecipe(BaseModel, extra="allow"):
    """What using a run takes of its recipe. Only resuming reads the rest."""

    model: str
    tasks: tuple[Task, ...]
    use_labels: bool
    few_labels: bool = False
    limit: int | None
    seed: int
    adapter: AdapterConfig
    validation: StoredValidation


class Manifest(StoredFile):
    """run.json"""

    recipe: StoredRecipe
    defaults: int | None = None
    """The edition of the default recipes. A run resumes under the one that it began with."""
    model_revision: str | None
    data_fingerprints: list[str]
    functions: list[str] | None = None
    versions: dict[str, str]
    trained_on: list[str]
    """The training questions' keys."""
    # Earlier runs lack these.
    labelled: tuple[str, ...] = ()
    """In a run without labels, the keys of the few whose targets it read."""
    weights: str | None = None
    """A digest of the base model's."""
    quantised: bool = False
    files: dict[str, str] | None = None
    """A digest of each local file or folder that the tasks name."""
    rows: list[list[str]] | None = None
    """For each task, its training rows, as `evaluation.leaks` knows them under any wording."""


@with_config(ConfigDict(extra="allow"))
class ValidationResult(TypedDict):
    """One validation. Every other metric's value is beside these, and each task's own under `tasks`."""

    event: str
    iteration: int
    questions: int
    collapsed: bool
    accuracy: float | None
    accuracy_error: NotRequired[float]
    """Its standard error, with the questions of one draw of demonstrations counted together."""
    teacher_agreement: NotRequired[float]
    """The share of answers that are the teacher's, where a choice task has no labels."""
    teacher_top_share: NotRequired[float]
    labelled: NotRequired[int]
    """How many of the questions then have a target all the same."""
    flip_rate: float | None
    self_inconsistency: float | None
    top_answer_share: float


def describe(result: ValidationResult) -> str:
    shown = {
        "accuracy": (result["accuracy"], ".3f"),
        "agreement with the teacher": (result.get("teacher_agreement"), ".3f"),
        "flip rate": (result["flip_rate"], ".3f"),
        "Self-Inconsistency": (result["self_inconsistency"], ".3g"),
        "top answer's share": (result["top_answer_share"], ".2f"),
    }
    if "teacher_agreement" not in result:
        del shown["agreement with the teacher"]
    return ", ".join(
        f"{name} {'unknown' if v is None else format(v, form)}" for name, (v, form) in shown.items()
    )


class Summary(StoredFile):
    """summary.json"""

    iterations: int
    completed: int
    best: int
    before: ValidationResult
    after: ValidationResult
    warnings: list[str]


class TeacherAnswer(BaseModel):
    item: int
    """The one under which the base model finds the question likeliest."""
    response: str | None
    """Its answer from that item alone, in a run without labels."""


class PseudoLabels(BaseModel):
    rows: dict[str, tuple[str, float]]
    """By key: the label that a row is taken to have, and its probability."""
    mix: list[float]
    """Each label's share of the rows."""


class TeacherOutputs(StoredFile):
    """readings.json"""

    by_task: dict[str, dict[str, TeacherAnswer]] = Field(default_factory=dict)
    """Then by the question's key."""
    sorted: dict[str, PseudoLabels] = Field(default_factory=dict)
    """By task, for choice tasks."""


class StoredGroup(BaseModel):
    """The fields of `training.groups`."""

    prompts: list[tuple[int, ...]]
    responses: list[tuple[int, ...]]
    rewards: list[float]
    temperatures: list[float]
    scored: list[list[bool]]
    old: list[list[float]]
    di_weights: list[list[float]]
    supervised: bool = False
    gold: int | None = None
    gold_share: float | None = None
    """Only a choice group has one."""
    positional: bool = False
    spoken: list[list[int]] | None = None
    targets: dict[str, list[list[float]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _one_target(cls, fields: Any) -> Any:
        """Earlier runs hold their one target under a name of its own."""
        target = fields.get("calibrated_reference")
        return fields | {"targets": {"calibrated_di": target}} if target else fields


class RolloutState(BaseModel):
    """An iteration whose rollout is done."""

    groups: list[list[list[StoredGroup]]]
    """By process, then by batch. After the first step they hold the old policy's log-probs."""
    statistics: dict[str, float]
    steps_taken: int = 0


class TrainerState(BaseModel):
    """All that a run carries forward, weights and optimiser apart."""

    iteration: int = 0
    """How many are finished."""
    steps: int = 0
    log: list[dict[str, Any]] = []
    replay: dict[str, list[tuple[int, ...]]] = {}
    validation_texts: dict[str, list[tuple[int, ...]]] = {}
    underway: RolloutState | None = None

    @property
    def validations(self) -> list[Any]:
        return [line for line in self.log if line["event"] == "validation"]


class Run:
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
        if self.manifest and not (self.folder / SUMMARY).is_file():
            raise UserError(f"{self.folder} has no checkpoint yet. Run its train command again to go on.")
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
        from sio.model.source import Checkpoint, ModelSource

        name = str(base or self.recipe.model)
        iteration = self._choose_iteration(checkpoint)
        if base is None and Path(name).is_absolute() and not Path(name).is_dir():
            raise UserError(f"The run's base model is no longer at {name}. Say where it is now: --base DIR.")
        revision = self.manifest.model_revision if name == self.recipe.model else None
        path = self.checkpoint(iteration)
        adapter = None
        if iteration > 0 or path.is_file():  # the base model needs no file
            adapter = Checkpoint(self.folder, path, self.recipe.adapter, lambda: read_tensors(path))
        source = ModelSource(name, trust_remote_code, revision, adapter)
        # A run on a quantised model is merged by naming the unquantised one, whose digest differs.
        if base is not None and source.quantised != self.manifest.quantised:
            log.warning(f"One of the two is quantised, so sio cannot tell if {name} is the run's base model.")
        else:
            self.check_base(source)
        return source

    def _choose_iteration(self, checkpoint: int | None) -> int:
        if checkpoint is None:
            summary = self.summary()
            if summary.best == 0:
                log.warning(f"{self.folder}: {' '.join(summary.warnings)}")
            return summary.best
        if checkpoint not in self.checkpoints():
            available = ", ".join(map(str, self.checkpoints()))
            raise UserError(
                f"{self.folder} has no checkpoint {checkpoint}. It has {available}, where 0 is the base model."
            )
        return checkpoint

    def check_base(self, source: "ModelSource") -> None:
        """An adapter on other weights is another model, and gives plausible figures."""
        if source.revision is not None and source.revision == self.manifest.model_revision:
            return
        if self.manifest.weights is None:
            began = (self.folder / MANIFEST).stat().st_mtime
            newer = any(file.stat().st_mtime > began for file in Path(source.base).glob("*.safetensors"))
            if newer or source.base != self.recipe.model:
                log.warning(
                    f"The run did not record its base weights: sio cannot tell if {source.base} has them."
                )
        elif source.weights != self.manifest.weights:
            raise UserError(
                f"The weights in {source.base} are not those that {self.folder} was trained on. "
                "Restore them, or say where they are: --base DIR, or in `sio train` --model DIR."
            )


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    from safetensors.torch import save

    write_bytes(path, save(dict(tensors), {"format": str(FORMAT), "crc32": _checksum(tensors)}))


def read_tensors(path: Path, advice: str = "") -> dict[str, "Tensor"]:
    try:
        with safe_open(path, "pt") as file:  # cloned, since Windows cannot replace a file that is mapped
            tensors, facts = (
                {name: file.get_tensor(name).clone() for name in file.offset_keys()},
                file.metadata() or {},
            )
        if "crc32" in facts and facts["crc32"] != _checksum(tensors):
            raise SafetensorError("its checksum does not match")
    except (SafetensorError, OSError) as error:
        raise UserError(f"The checkpoint {path} is missing or damaged ({error}).{advice}") from None
    check_format(path, int(facts.get("format", FORMAT)))
    return tensors


def _checksum(tensors: Mapping[str, "Tensor"]) -> str:
    value = 0
    for name in sorted(tensors):
        value = crc32(tensors[name].cpu().numpy().tobytes(), crc32(name.encode(), value))
    return str(value)
