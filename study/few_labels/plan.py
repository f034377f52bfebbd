"""What the study runs, as `plan.toml` says it, and the rows that each job gets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sio.data.dataset import load_task
from sio.data.task import Task, anchored
from sio.prompts.question import Question, sample
from sio.support.settings import Settings


class Rows(NamedTuple):
    labels: tuple[str, ...]
    examples: list[Question]
    pool: list[Question]
    test: list[Question]


class Source(Settings):
    task: dict[str, Any]
    """Fields of `sio.Task`, with paths inside the data folder."""
    mix: tuple[float, ...] | None = None
    """To thin the rows out to, label by label."""
    tuning: bool = False


class Plan(Settings):
    model: str
    pool: int
    test: int
    draws: int
    arms: tuple[str, ...]
    tasks: dict[str, Source]

    def jobs(self) -> Iterator[tuple[str, int, str]]:
        """Task, draw of examples, and arm. Every task has a first draw before any has a second."""
        return ((task, draw, arm) for draw in range(self.draws) for task in self.tasks for arm in self.arms)

    def rows(self, name: str, draw: int, folder: Path) -> Rows:
        """Two examples a class, or four of each of two. The test rows are the same in every draw."""
        source = self.tasks[name]
        data = load_task(Task.parse(anchored(source.task, folder) | {"shots": 0}))
        labels = data.task.labels or ()
        rows = sample([*data.demonstration, *data.train, *data.validation, *data.test], None, "rows")
        by_label = [[own for own in rows if own.target == label] for label in labels]
        if source.mix:
            most = min(len(own) / share for own, share in zip(by_label, source.mix, strict=True))
            kept = (own[: int(most * share)] for own, share in zip(by_label, source.mix, strict=True))
            # In the first order, all that is left of a thinned class would stand at the front.
            rows = sample((question for own in kept for question in own), None, "thinned")
        test, rest = rows[: self.test], sample(rows[self.test :], None, draw)
        each = 4 if len(labels) == 2 else 2
        examples = [q for label in labels for q in [own for own in rest if own.target == label][:each]]
        pool = [question for question in rest if question not in examples][: self.pool]
        return Rows(labels, sample(examples, None, "order", draw), pool, test)
