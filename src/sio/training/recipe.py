"""A recipe holds every setting of a run. The defaults here are `sio`'s, on a choice task with labels."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sio.data.task import Task
from sio.data.task_files import read_task_file, resolve_task_paths
from sio.model.settings import DEFAULT_ENCODER, AdapterConfig, Dtype, MemoryConfig, SamplerConfig
from sio.storage.evaluation import EvalConfig
from sio.support.errors import UserError
from sio.support.functions import Function, resolve_function_paths
from sio.support.settings import Settings, find_toml, merge, read_toml
from sio.training.terms import CustomLoss, FineTuning, Objective

_MAX_PROMPTS = 10_000_000
_SHIPPED = Path(__file__).parent / "recipes"


class RolloutConfig(Settings):
    iterations: int = Field(64, ge=1, le=100_000)
    questions: int = Field(8, ge=1, le=10_000)
    """How many questions each iteration takes from each task."""
    questions_per_draw: int = Field(8, ge=1)
    """How many questions share one draw of demonstrations, and so the cost of reading it."""
    questions_per_list: int = Field(1, ge=1)
    """How many questions put their right items in one list, and so share the cost of reading it."""
    list_growth: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field((1,), min_length=1)
    """Shared lists take these multiples of a row's length in turn, with as many times the questions."""
    variants: int = Field(2, ge=1, le=5040)
    single_share: float = Field(0.0, ge=0, lt=1)
    """The share of the iterations, from the first, that take a single variant."""
    samples: int = Field(14, ge=1, le=1024)
    """How many responses are sampled under each variant, in a generation task."""
    temperatures: tuple[float, float] = (0.8, 1.2)
    """A variant's samples are spread evenly over this range."""
    max_new_tokens: int = Field(512, ge=1)
    replay: int = Field(4, ge=0)
    """How many responses that are known to be correct join each group, in a generation task."""
    gold_share: float = Field(0.25, ge=0, lt=1)
    """Replay in a choice task: the share of a group that is given to the gold label."""
    format_reward: float = Field(0.2, ge=0)
    accuracy_reward: float = Field(1.0, ge=0)
    field_reward: float = Field(0.0, ge=0)
    """This is multiplied by the share of fields that are right, where the answer is JSON."""
    rewards: tuple[Function, ...] = ()
    """Reward functions with TRL's signature. Their values are added to the built-in rewards."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if not 0 < self.temperatures[0] <= self.temperatures[1]:
            raise ValueError("temperatures must be [low, high], above zero")
        if self.iterations * self.questions * self.variants > _MAX_PROMPTS:
            raise ValueError(f"iterations x questions x variants may be {_MAX_PROMPTS:,} at most")
        return self


class OptimizerConfig(Settings):
    learning_rate: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    warmup: float = Field(0.1, ge=0, le=1)
    schedule: Literal["run", "iteration"] = "run"
    """Whether warm-up and cosine decay span the whole run, or restart in each iteration."""
    epochs: int = Field(1, ge=1, le=1000)
    """How many times each rollout is trained on."""
    groups: int = Field(8, ge=1)
    """The batch size of one step, in questions."""
    max_grad_norm: float = Field(1.0, gt=0)


class ValidationConfig(EvalConfig):
    questions: int = Field(64, ge=1)
    """How many questions are taken from each task."""
    every: int = Field(32, ge=1)
    """Iterations between validations. There is always one before the first and after the last."""


class TeacherConfig(Settings):
    """How a choice task gets its pseudo-labels under `objective.self_taught`."""

    encoder: str = DEFAULT_ENCODER
    """A sentence encoder's hub id or folder, or `none`."""
    rows: int = Field(1000, ge=1, le=100_000)
    """The most training rows that get a pseudo-label."""


class RecipeFields(Settings):
    """A recipe's settings, each valid alone. Until every layer is merged they may contradict each other."""

    model: str
    tasks: tuple[Task, ...] = Field(min_length=1)
    use_labels: bool = True
    """If false, only the demonstrations' targets are read."""
    few_labels: bool = False
    """Read the rows' targets after all, if fewer than half of the rows have one."""
    limit: int | None = Field(None, ge=1)
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    dtype: Dtype = "auto"
    adapter: AdapterConfig = AdapterConfig()
    rollout: RolloutConfig = RolloutConfig()
    objective: Objective = Objective()
    teacher: TeacherConfig = TeacherConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    validation: ValidationConfig = ValidationConfig()
    memory: MemoryConfig = MemoryConfig()
    sampler: SamplerConfig = SamplerConfig()
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = ()

    @field_validator("log_with", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    def as_layer(self) -> dict[str, Any]:
        """The settings as a table. Batch sizes that were not given stay out, to be fitted to the device."""
        return self.model_dump() | {"memory": self.memory.model_dump(exclude_unset=True)}

    def replace(self, **changes: Any) -> Self:
        return self.parse(merge(self.as_layer(), changes))

    @property
    def rewards_only(self) -> bool:
        """Whether the user's reward functions take the place of labels."""
        return bool(self.rollout.rewards) and not self.use_labels

    @property
    def functions(self) -> list[str]:
        """The names of the user's rewards and loss. Each task lists its own functions."""
        token_loss = self.objective[CustomLoss].token_loss
        return [*self.rollout.rewards, token_loss] if token_loss else list(self.rollout.rewards)


class Recipe(RecipeFields):
    """A whole recipe, whose settings agree with each other."""

    def has_task(self, kind: Literal["choice", "generation"]) -> bool:
        return any(task.kind == kind for task in self.tasks)

    @property
    def self_taught(self) -> bool:
        return self.objective[FineTuning].self_taught

    @property
    def needs_teacher(self) -> bool:
        return self.self_taught or self.objective.needs("right_item") or self.rollout.questions_per_list > 1

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        active = [term for term in self.objective.terms if term.on]
        if all(term.auxiliary for term in active):
            raise ValueError("With gspo, sft, di and si all zero, there is nothing to train")
        for term in active:
            if conflict := term.conflict(self):
                raise ValueError(conflict)
        return self


def shipped(name: str) -> Path:
    """The file of a recipe that comes with sio. Its bare name would also match a user's file."""
    return _SHIPPED / f"{name}.toml"


def read_recipe(name: str | Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Reads a recipe's settings, with those of the recipe it `extends` and of the task files it names."""
    path = find_toml(name, _SHIPPED, "recipe")
    if path.resolve() in extended_by:
        raise UserError(f"The recipe {path} extends itself.")
    return _with_named_files(read_toml(path), path, (*extended_by, path.resolve()))


def _with_named_files(fields: dict[str, Any], path: Path, reading: tuple[Path, ...]) -> dict[str, Any]:
    """Fills in what a table of the file at `path` names. `reading` are the recipes that are being read."""

    def locate(other: object) -> str | Path:
        sibling = path.parent / str(other)
        return sibling if sibling.is_file() else str(other)

    entries = fields.get("tasks", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"In {path}, write each task under [[tasks]].")
    for index, entry in enumerate(entries):
        base = read_task_file(locate(entry.pop("task"))) if "task" in entry else {}
        entries[index] = merge(base, resolve_task_paths(entry, path.parent))
    for table, key in (("rollout", "rewards"), ("objective", "token_loss")):
        if isinstance(fields.get(table), dict) and key in fields[table]:
            fields[table][key] = resolve_function_paths(fields[table][key], path.parent)
    experiments = fields.get("reproduce")
    methods = experiments.get("methods") if isinstance(experiments, dict) else None
    if isinstance(methods, dict):
        for name, method in methods.items():
            if isinstance(method, dict):
                methods[name] = _with_named_files(method, path, reading)
    if "extends" not in fields:
        return fields
    parent = read_recipe(locate(fields.pop("extends")), reading)
    return merge(parent, fields)
