"""A task under other labels, which a model can only learn from the demonstrations in front of it."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from sio.errors import UserError
from sio.tasks.answers import LabelRule
from sio.tasks.dataset import TaskData
from sio.tasks.questions import Question

_WORDS = (
    "apple river stone cloud table horse paper glass bread chair metal ocean train house plant water "
    "green window garden silver forest winter island bridge"
)


def relabel(
    data: TaskData, questions: Sequence[Question], how: Literal["shuffle", "rename"], rng: random.Random
) -> TaskData:
    """With `questions` as its training split. The new labels are listed in an order that tells nothing."""
    old = data.task.labels or ()
    words = _WORDS.split()
    if how == "rename" and len(old) > len(words):
        raise UserError(f"rollout.relabel can rename {len(words)} labels, and the task has {len(old)}.")
    listed = tuple(rng.sample(words, len(old))) if how == "rename" else old
    new: dict[str | None, str] = dict(zip(old, rng.sample(listed, len(old)), strict=True))

    def relabelled(own: Sequence[Question]) -> list[Question]:
        return [replace(q, target=new.get(q.target), solution=new.get(q.target)) for q in own]

    rule = LabelRule(listed)
    task = data.task.replace(labels=listed, instruction=rule.instruction()) if how == "rename" else data.task
    return TaskData(task, rule, relabelled(data.demonstration), relabelled(questions), [], [], [])
