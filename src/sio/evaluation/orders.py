"""What the order of the demonstrations does: which positions pull the answer, and which orders do best."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from sio.evaluation.intervals import Estimate, estimate_mean, estimate_share
from sio.folders.records import Record


class Scored(BaseModel):
    order: list[int]
    """Rows of the demonstrations' file, from 0. Empty for the vote."""
    prompts: int
    """The cost of one question."""
    accuracy: Estimate
    gain: Estimate
    """Over the user's own order, question by question."""


class Orders(BaseModel):
    pull: list[Estimate] = []
    """For each position: how much more often the answer is its label than the average position's."""
    # Where every question has the same demonstrations:
    questions: int = 0
    """How many the orders were scored on. As many others chose the best and the worst."""
    scored: dict[str, Scored] = {}
    spread: tuple[float, float] | None = None
    """The lowest and highest accuracy of any order."""


def study_orders(records: Sequence[Record], fixed: bool) -> Orders:
    pull = _pull(records)
    labelled = [record for record in records if record.target is not None]
    orders = [variant.order for variant in records[0].variants]
    if not fixed or len(labelled) < 2 or any([v.order for v in r.variants] != orders for r in labelled):
        return Orders(pull=pull)
    right = np.array([[fmean(a == r.target for a in v.answers) for v in r.variants] for r in labelled])
    # Scored where it was chosen, the best of many orders would look good by luck alone.
    choosing, scoring = right[::2].mean(0), right[1::2]

    def score(order: list[int], values: np.ndarray) -> Scored:
        return Scored(
            order=order,
            prompts=1 if order else len(orders),
            accuracy=estimate_share(values.tolist()),
            gain=estimate_mean((values - scoring[:, 0]).tolist()),
        )

    picks = {"yours": 0, "best": int(choosing.argmax()), "worst": int(choosing.argmin())}
    scored = {name: score(orders[index], scoring[:, index]) for name, index in picks.items()}
    scored["vote"] = score([], np.array([record.vote == record.target for record in labelled[1::2]], float))
    accuracies = scoring.mean(0)
    return Orders(pull=pull, questions=len(scoring), scored=scored, spread=(min(accuracies), max(accuracies)))


def _pull(records: Sequence[Record]) -> list[Estimate]:
    if not all(len(variant.shown) > 1 for record in records for variant in record.variants):
        return []
    copied = np.array(
        [np.mean([[v.top_answer == label for label in v.shown] for v in r.variants], 0) for r in records]
    )
    return [estimate_mean(column.tolist()) for column in (copied - copied.mean(1, keepdims=True)).T]
