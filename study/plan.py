"""What the study runs, as `plan.toml` says it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sio.data.task import Task
from sio.support.seeds import digest
from sio.support.settings import Settings, merge, nested, read_toml
from sio.training.recipe import Recipe, read_recipe
from sio.training.resolve import default_layers


class Exam(Settings):
    task: str
    shots: int = 4
    wrong_demonstrations: bool = False
    """Also ask with the demonstrations mislabelled, to see whether they are read at all."""


class Arm(Settings):
    name: str
    recipe: str
    baseline: bool = False
    set: dict[str, Any] = Field(default_factory=dict)
    tries: tuple[dict[str, Any], ...]
    """Settings to choose among, on validation questions."""
    repeated: bool = False
    """Whether it gets every seed even if it is not the best."""
    tested: Literal["everywhere", "on the lead", "nowhere"] = "everywhere"


class Training(Settings):
    on: tuple[str, ...]
    exams: tuple[Exam, ...]


class Setting(Settings):
    name: str
    title: str
    use_labels: bool = True
    aim: Literal["self_inconsistency", "flip_rate"]
    """What tuning lowers."""
    trainings: tuple[Training, ...]
    """The first one's first exam is the lead: arms are tuned there, and seeds are repeated there."""
    final: bool = False
    """Whether the best baseline and the best other arm repeat their tries on the second training, and choose
    on the two together. What suits one task can be too much for the next."""
    arms: tuple[Arm, ...]

    @property
    def lead(self) -> Exam:
        return self.trainings[0].exams[0]

    @model_validator(mode="after")
    def _can_be_tuned(self) -> Self:
        if len({len(arm.tries) for arm in self.arms}) != 1:
            raise ValueError("every arm must have the same number of tries")
        if self.final and len(self.trainings) < 2:
            raise ValueError("a final needs a second training")
        return self


class Protocol(Settings):
    """What all jobs share. Results under another protocol are not used."""

    model: str
    teraflop: float = Field(gt=0)
    """Each run's training budget."""
    shots: int = 4
    orders: int = 4
    questions_per_draw: int = 8
    validation_draws: int
    test_draws: int


class Job(Settings):
    """One exam of one model: the base, or the result of a recipe."""

    protocol: Protocol
    recipe: dict[str, Any] | None = None
    trained_on: dict[str, dict[str, Any]] = Field(default_factory=dict)
    exam: Exam
    task: dict[str, Any]
    split: Literal["validation", "test"]

    @property
    def key(self) -> str:
        return _digest(self.model_dump())

    @property
    def title(self) -> str:
        model = "the base model" if self.recipe is None else f"run {self.run_key}"
        return f"{model}, on {self.exam.task}'s {self.split} questions at {self.exam.shots} shots"

    @property
    def run_key(self) -> str:
        return _digest(
            self.model_dump(include={"protocol", "recipe", "trained_on"}) | {"settings": self.settings()}
        )

    def settings(self) -> dict[str, Any]:
        """The recipe with sio's defaults filled in, as they are today."""
        if self.recipe is None:
            return {}
        defaults = default_layers([Task(kind="choice")], self.recipe["use_labels"])
        recipe = Recipe.parse(merge(*defaults, self.recipe, {"model": "", "tasks": [{}]}))
        return recipe.model_dump(mode="json", include={"adapter", "rollout", "objective", "optimizer"})


class Plan(Settings):
    protocol: Protocol
    seeds: int = Field(3, ge=1)
    tasks: dict[str, dict[str, Any]]
    """Fields of `sio.Task`, with paths inside the data folder."""
    settings: tuple[Setting, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_toml(path))

    def untrained(self, exam: Exam, split: Literal["validation", "test"]) -> Job:
        return Job(protocol=self.protocol, exam=exam, task=self.tasks[exam.task], split=split)

    def trained(
        self,
        job: Job,
        setting: Setting,
        arm: Arm,
        tried: Mapping[str, Any],
        training: Training,
        seed: int = 0,
    ) -> Job:
        """The same exam as `job`, after training."""
        own = {"use_labels": setting.use_labels, "seed": seed}
        recipe = merge(read_recipe(arm.recipe), nested(arm.set), nested(tried), own)
        return job.replace(recipe=recipe, trained_on={name: self.tasks[name] for name in training.on})


def _digest(fields: Mapping[str, Any]) -> str:
    def ordered(value: Any) -> Any:
        return sorted((k, ordered(v)) for k, v in value.items()) if isinstance(value, Mapping) else value

    return digest(ordered(fields))[:12]
