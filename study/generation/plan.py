"""What the study runs, as `plan.toml` says it."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from sio.support.seeds import digest
from sio.support.settings import Settings


class Arm(Settings):
    recipe: str | None = None
    """With none, the base model is tested."""
    set: dict[str, Any] = Field(default_factory=dict)
    reranker: str | None = None
    """If named, each test question keeps only the item that this cross-encoder scores highest."""


class Exam(Settings):
    model: str
    task: dict[str, Any]
    """Fields of `sio.Task`, with paths inside the data folder."""
    questions: int
    max_new_tokens: int


class Job(Settings):
    exam: Exam
    arm: Arm
    seed: int

    @property
    def key(self) -> str:
        return digest(self.model_dump(exclude_defaults=True))[:12]

    @property
    def run_key(self) -> str:
        return digest(self.exam.model, self.exam.task, self.arm.recipe, self.arm.set, self.seed)[:12]


class Comparison(Settings):
    """One table. Each arm is set against the first."""

    title: str
    exam: Exam
    arms: dict[str, Arm]
    seeds: int = 1

    def jobs(self, arm: Arm) -> list[Job]:
        return [Job(exam=self.exam, arm=arm, seed=seed) for seed in range(self.seeds if arm.recipe else 1)]


class Plan(Settings):
    comparisons: tuple[Comparison, ...]

    def jobs(self) -> Iterator[tuple[str, Job]]:
        """With their arms' names. Every arm has a first seed before any has a second."""
        named = [
            (name, job) for own in self.comparisons for name, arm in own.arms.items() for job in own.jobs(arm)
        ]
        yield from sorted(named, key=lambda pair: pair[1].seed)
