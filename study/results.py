"""The store of finished jobs is one file with a line for each. It holds no text of the data."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from sio.support.files import append_jsonl, read_jsonl
from study.plan import StudyJob


class JobScores(BaseModel):
    values: dict[str, list[float | None]]
    """Each metric's value on each question. A figure that is known only as a whole has a single value."""
    f1_parts: list[tuple[float | None, float | None]] | None = None
    """Each question's part of the numerator and of the denominator of macro-F1, which is not a plain mean."""
    clusters: list[str | None] | None = None
    """For each question, the name that it shares with those that are not independent of it."""
    unit: Literal["question", "draw"] = "question"
    """With `draw`, each value is the mean over the questions that shared a draw of demonstrations."""
    collapsed: bool = False


class JobResult(BaseModel):
    job: StudyJob
    scores: JobScores
    training_tokens: int | None = None
    """Tokens through the model in training, the teacher's included. One with a gradient counts twice."""
    settings: dict[str, Any] | None = None
    """The settings that it trained with, defaults included."""
    notes: list[str] = Field(default_factory=list)
    """The names of the plan's notes that say how it was measured."""


class ResultStore:
    """Several processes may share a store, since each only appends to it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, JobResult]:
        """Returns the results by their jobs' keys. A later line replaces an earlier one of the same job."""
        if not self.path.exists():
            return {}
        results = [JobResult.model_validate(row) for _, row in read_jsonl(self.path)]
        return {result.job.key: result for result in results}

    def add(self, result: JobResult) -> None:
        append_jsonl(self.path, [result.model_dump(mode="json", exclude_defaults=True)])
