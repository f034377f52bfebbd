"""Finished jobs, a line each. They hold no text of the data."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sio.support.files import read_jsonl, write_jsonl
from sio.support.settings import merge
from study.plan import Job
from study.scores import Scores


class Cost(BaseModel):
    dtype: str
    """Of training, which takes the hardware's default. Exams are always in float32."""
    steps: int
    teraflop: float
    seconds: int


class Result(BaseModel):
    job: Job
    settings: dict[str, Any]
    """Those of its training, defaults included."""
    cost: Cost | None
    scores: dict[str, Scores]

    @property
    def own(self) -> Scores:
        return self.scores["model"]

    @property
    def is_current(self) -> bool:
        """False once a default that it trained with has changed. A setting added since is no change."""
        return merge(today := self.job.settings(), self.settings) == today


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        stored = [Result.model_validate(row) for _, row in read_jsonl(path)] if path.exists() else []
        self._by_key = {result.job.key: result for result in stored}
        self._current = {result.job.key for result in stored if result.is_current}

    def get(self, job: Job) -> Result | None:
        return self._by_key[key] if (key := job.key) in self._current else None

    def add(self, result: Result) -> None:
        self._by_key[result.job.key] = result
        self._current.add(result.job.key)
        write_jsonl(self.path, (result.model_dump(mode="json") for result in self._by_key.values()))
