"""All that a run carries forward, weights and optimiser apart. It is stored as JSON."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from sio.support import processes
from sio.training.groups import TrainingGroup, restore_group
from sio.training.validation import Result


class Underway(BaseModel):
    """An iteration whose rollout is done."""

    groups: list[list[list[dict[str, Any]]]]
    """By process, then by batch. After the first step they hold the old policy's log-probs."""
    statistics: dict[str, float]
    steps_taken: int = 0

    def own_groups(self) -> list[list[TrainingGroup]]:
        """As they were shared out; or anew, if the number of processes has changed."""
        if len(self.groups) == processes.count():
            (batches,) = processes.shard(self.groups)
        else:
            whole = [[group for own in batch for group in own] for batch in zip(*self.groups, strict=True)]
            batches = [list(processes.shard(batch)) for batch in whole]
        return [list(map(restore_group, batch)) for batch in batches]


class State(BaseModel):
    iteration: int = 0
    """How many are finished."""
    steps: int = 0
    log: list[dict[str, Any]] = []
    replay: dict[str, list[tuple[int, ...]]] = {}
    validation_texts: dict[str, list[tuple[int, ...]]] = {}
    underway: Underway | None = None

    @property
    def validations(self) -> list[Result]:
        return [line for line in self.log if line["event"] == "validation"]


def gather_groups(batches: Sequence[Sequence[TrainingGroup]]) -> list[list[list[dict[str, Any]]]]:
    return processes.gather([[[group.stored() for group in batch] for batch in batches]])
