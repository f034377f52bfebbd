"""What the order of the demonstrations does: each position's effect, and which orders do best."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from sio.evaluation.intervals import of_difference, of_mean
from sio.folders.evaluation import Estimate, Orders, Scored
from sio.folders.records import Record


def study_orders(records: Sequence[Record], fixed: bool) -> Orders:
    pull = _position_effects(records)
    labelled = [record for record in records if record.target is not None]
    orders = [variant.order for variant in records[0].variants]
    if not fixed or len(labelled) < 2 or any([v.order for v in r.variants] != orders for r in labelled):
        return Orders(pull=pull)
    right = np.array([[fmean(a == r.target for a in v.answers) for v in r.variants] for r in labelled])
    # Scored where it was chosen, the best of many orders would look good by luck alone.
    choosing, scoring = right[::2].mean(0), right[1::2]
    clusters = [record.cluster for record in labelled[1::2]]

    def score(order: list[int], values: np.ndarray) -> Scored:
        return Scored(
            order=order,
            prompts=1 if order else len(orders),
            accuracy=of_mean(values, clusters),
            gain=of_difference(values - scoring[:, 0], clusters),
        )

    picks = {"yours": 0, "best": int(choosing.argmax()), "worst": int(choosing.argmin())}
    scored = {name: score(orders[index], scoring[:, index]) for name, index in picks.items()}
    scored["vote"] = score([], np.array([record.vote == record.target for record in labelled[1::2]], float))
    accuracies = scoring.mean(0)
    return Orders(pull=pull, questions=len(scoring), scored=scored, spread=(min(accuracies), max(accuracies)))


def _position_effects(records: Sequence[Record]) -> list[Estimate]:
    if not all(len(variant.shown) > 1 for record in records for variant in record.variants):
        return []
    effects, clusters = np.array(list(map(_within_question, records))), [record.cluster for record in records]
    return [of_difference(column, clusters) for column in effects.T]


def _within_question(record: Record) -> np.ndarray:
    """How much more often the answer is a position's label than the same question's answers in its other
    orders are. A model that is blind to order gives exactly zero, whichever labels it favours."""
    answered = [variant for variant in record.variants if variant.top_answer is not None]
    shots, seen = len(record.variants[0].shown), len(answered)
    if seen < 2:
        return np.full(shots, np.nan)
    shown, tops = np.array([v.shown for v in answered]), Counter(v.top_answer for v in answered)
    copied = (shown == np.array([[v.top_answer] for v in answered])).sum(0)
    by_chance = np.vectorize(tops.__getitem__)(shown).sum(0) / seen
    # The orders are drawn from all of them without replacement.
    return (copied - by_chance) / (seen - 1) * (1 - 1 / math.factorial(min(shots, 20)))
