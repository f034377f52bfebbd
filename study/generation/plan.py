"""What the study runs, as `plan.toml` says it."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, model_validator

from sio.support.seeds import digest
from sio.support.settings import Settings, merge


class Arm(Settings):
    recipe: str | None = None
    """A shipped one, or a file's stem in this folder. With none, the base model is tested."""
    set: dict[str, Any] = Field(default_factory=dict)
    reranker: str | None = None
    """If named, each test question keeps only the item that this cross-encoder scores highest."""


class Exam(Settings):
    model: str
    dtype: Literal["float32", "bfloat16"] = "float32"
    task: dict[str, Any]
    """Fields of `sio.Task`, with paths inside the data folder."""
    tested: dict[str, Any] = Field(default_factory=dict)
    """Those that differ in the exam from the training."""
    split: Literal["test", "validation"] = "test"
    questions: int
    variants: int | None = None
    """With none, each item is once in each position."""
    per_draw: int | None = None
    """How many questions share a draw of demonstrations."""
    max_new_tokens: int


class Job(Settings):
    exam: Exam
    arm: Arm
    seed: int

    @property
    def key(self) -> str:
        return digest(json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True))[:12]

    @property
    def run_key(self) -> str:
        exam, arm = self.exam, self.arm
        return digest(exam.model, exam.dtype, exam.task, arm.recipe, arm.set, self.seed)[:12]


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

    @model_validator(mode="before")
    @classmethod
    def _named_once(cls, plan: dict[str, Any]) -> dict[str, Any]:
        """Any table may be `like` one under `[usual]`, with keys laid over it."""

        def whole(table: Any) -> Any:
            if not isinstance(table, dict):
                return table
            own = {key: whole(value) for key, value in table.items() if key != "like"}
            return merge(whole(plan["usual"][table["like"]]), own) if "like" in table else own

        return {"comparisons": list(map(whole, plan["comparisons"]))}

    def jobs(self) -> Iterator[tuple[str, Job]]:
        """Named "title: arm". Every arm has a first seed before any has a second."""
        named = [
            (f"{own.title}: {name}", job)
            for own in self.comparisons
            for name, arm in own.arms.items()
            for job in own.jobs(arm)
        ]
        yield from sorted(named, key=lambda pair: pair[1].seed)
