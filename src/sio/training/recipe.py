"""Every setting of a run. The values here are the recipe `sio`'s, for a choice task with labels."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sio.data.task import Task, anchored, task_fields
from sio.model.settings import DEFAULT_ENCODER, AdapterConfig, Dtype, MemoryConfig, SamplerConfig
from sio.storage.evaluation import EvalConfig
from sio.support.errors import UserError
from sio.support.functions import Function, beside
from sio.support.settings import Settings, find_toml, merge, read_toml
from sio.training.terms import CalibratedDi, CustomLoss, FineTuning, Gspo, Objective, SelfInconsistency

_MOST_PROMPTS = 10_000_000
_SHIPPED = Path(__file__).parent / "recipes"


class RolloutConfig(Settings):
    iterations: int = Field(64, ge=1, le=100_000)
    questions: int = Field(8, ge=1, le=10_000)
    """From each task, in each iteration."""
    questions_per_draw: int = Field(8, ge=1)
    """How many questions share one draw of demonstrations, and so the cost of reading it."""
    questions_per_list: int = Field(1, ge=1)
    """How many questions put their right items in one list, and so share the cost of reading it."""
    variants: int = Field(2, ge=1, le=5040)
    single_share: float = Field(0.0, ge=0, lt=1)
    """The share of the iterations, from the first, that take a single variant."""
    samples: int = Field(14, ge=1, le=1024)
    """Responses drawn under each variant, in a generation task."""
    temperatures: tuple[float, float] = (0.8, 1.2)
    """A variant's samples are spread evenly over this range."""
    max_new_tokens: int = Field(512, ge=1)
    replay: int = Field(4, ge=0)
    """Known-correct responses that join each group, in a generation task."""
    gold_share: float = Field(0.25, ge=0, lt=1)
    """Replay in a choice task: the share of a group that is given to the gold label."""
    format_reward: float = Field(0.2, ge=0)
    accuracy_reward: float = Field(1.0, ge=0)
    field_reward: float = Field(0.0, ge=0)
    """Times the share of fields that are right, where the answer is JSON."""
    rewards: tuple[Function, ...] = ()
    """Functions with TRL's signature, whose values are added to those."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not 0 < self.temperatures[0] <= self.temperatures[1]:
            raise ValueError("temperatures must be [low, high], above zero")
        if self.iterations * self.questions * self.variants > _MOST_PROMPTS:
            raise ValueError(f"iterations x questions x variants may be {_MOST_PROMPTS:,} at most")
        return self


class OptimizerConfig(Settings):
    learning_rate: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    warmup: float = Field(0.1, ge=0, le=1)
    schedule: Literal["run", "iteration"] = "run"
    """What one warm-up and cosine decay spans."""
    epochs: int = Field(1, ge=1, le=1000)
    """Passes over each rollout."""
    groups: int = Field(8, ge=1)
    """Groups in one step."""
    max_grad_norm: float = Field(1.0, gt=0)


class ValidationConfig(EvalConfig):
    questions: int = Field(64, ge=1)
    """From each task."""
    every: int = Field(32, ge=1)
    """Iterations between validations. There is always one before the first and after the last."""


class TeacherConfig(Settings):
    """For a choice task under `objective.self_taught`."""

    encoder: str = DEFAULT_ENCODER
    """A sentence encoder's hub id or folder, or `none`."""
    rows: int = Field(1000, ge=1, le=100_000)
    """The most training rows that are sorted."""


class Recipe(Settings):
    model: str
    tasks: tuple[Task, ...] = Field(min_length=1)
    use_labels: bool = True
    """If false, only the demonstrations' targets are ever read."""
    few_labels: bool = False
    """Even so, read the rows' targets where fewer than half have one."""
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

    def replace(self, **changes: Any) -> Self:
        """`memory` still knows which of its settings were given."""
        return self.parse(
            merge(self.model_dump() | {"memory": self.memory.model_dump(exclude_unset=True)}, changes)
        )

    @property
    def functions(self) -> list[str]:
        """The user's own, those of the tasks apart."""
        return [*self.rollout.rewards, *filter(None, [self.objective[CustomLoss].token_loss])]

    @property
    def needs_teacher(self) -> bool:
        taught = self.objective[FineTuning].self_taught or self.objective.needs("support")
        return taught or self.rollout.questions_per_list > 1

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        objective = self.objective
        if not any(term.on and not term.auxiliary for term in objective.terms):
            raise ValueError("With gspo, di and si all zero, there is nothing to train")
        if objective[FineTuning].on and (objective[Gspo].on or objective[CalibratedDi].on):
            raise ValueError("objective.sft takes the place of gspo and calibrated_di: set those to 0")
        if objective.needs("gold") and not (self.use_labels or objective[FineTuning].self_taught):
            raise ValueError("objective.sft trains on the targets, so it cannot go with --no-labels")
        if objective[FineTuning].self_taught and self.use_labels:
            raise ValueError("objective.self_taught takes the place of the targets, so it needs --no-labels")
        if objective[SelfInconsistency].on and self.rollout.variants < 2:
            raise ValueError("objective.si compares variants, so rollout.variants must be 2 or more")
        if objective[CalibratedDi].on and min(self.rollout.questions, self.rollout.questions_per_draw) < 2:
            raise ValueError("calibrated_di needs rollout.questions and questions_per_draw of 2 or more")
        return self


def shipped(name: str) -> Path:
    """A bare name would also match a user's file in the working folder."""
    return _SHIPPED / f"{name}.toml"


def read_recipe(name: str | Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A recipe's settings. It may build on another (`extends`), and each of its tasks on another (`task`)."""
    path = find_toml(name, _SHIPPED, "recipe")
    if path.resolve() in extended_by:
        raise UserError(f"The recipe {path} extends itself.")
    fields = read_toml(path)

    def named(other: object) -> str | Path:
        beside = path.parent / str(other)
        return beside if beside.is_file() else str(other)

    entries = fields.get("tasks", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"In {path}, write each task under [[tasks]].")
    for index, entry in enumerate(entries):
        base = task_fields(named(entry.pop("task"))) if "task" in entry else {}
        entries[index] = merge(base, anchored(entry, path.parent))
    for table, key in (("rollout", "rewards"), ("objective", "token_loss")):
        if isinstance(fields.get(table), dict) and key in fields[table]:
            fields[table][key] = beside(fields[table][key], path.parent)
    if "extends" in fields:
        return merge(read_recipe(named(fields.pop("extends")), (*extended_by, path.resolve())), fields)
    return fields
