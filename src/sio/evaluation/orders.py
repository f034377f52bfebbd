"""What order does: the effect of each position, for demonstrations and for items, and the best orders."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from sio.evaluation.intervals import estimate_difference, estimate_mean
from sio.evaluation.metrics import vote_accuracy
from sio.storage.figures import Estimate, OrderFigures, Orders, Position
from sio.storage.records import Record

_MOST_POSITIONS = 50


def study_orders(records: Sequence[Record], fixed: bool) -> Orders:
    pull = _position_effects(records)
    labelled = [r for r in records if r.target is not None and len(r.not_refused) == len(r.variants)]
    orders = [variant.order for variant in records[0].variants]
    if not fixed or len(labelled) < 2 or any([v.order for v in r.variants] != orders for r in labelled):
        return Orders(pull=pull)
    right = np.array([[fmean(r.is_correct(a) for a in v.answers) for v in r.variants] for r in labelled])
    # Scored where it was chosen, the best of many orders would look good by luck alone.
    choosing, scoring = right[::2].mean(0), right[1::2]
    clusters = [record.cluster for record in labelled[1::2]]

    def score(order: list[int], values: np.ndarray) -> OrderFigures:
        return OrderFigures(
            order=order,
            prompts=1 if order else len(orders),
            accuracy=estimate_mean(values, clusters),
            gain=estimate_difference(values - scoring[:, 0], clusters),
        )

    picks = {"yours": 0, "best": int(choosing.argmax()), "worst": int(choosing.argmin())}
    scored = {name: score(orders[index], scoring[:, index]) for name, index in picks.items()}
    scored["vote"] = score([], np.array([vote_accuracy(record) for record in labelled[1::2]], float))
    accuracies = scoring.mean(0)
    return Orders(pull=pull, questions=len(scoring), scored=scored, spread=(min(accuracies), max(accuracies)))


def study_positions(records: Sequence[Record]) -> list[Position]:
    """Empty unless an answer shows which item it chose, or the right item is known."""
    clusters, positions = [record.cluster for record in records], []
    for place in range(min(_MOST_POSITIONS, max(len(record.variants[0].item_order) for record in records))):
        chosen, fair = np.array([_chosen_at(record, place) for record in records], float).T
        positions.append(
            Position(
                chosen=estimate_mean(chosen, clusters),
                fair_share=None if np.isnan(fair).all() else np.nanmean(fair),
                excess=estimate_difference(chosen - fair, clusters),
                accuracy=estimate_mean([_accuracy_at(record, place) for record in records], clusters),
            )
        )
    return positions if any(own.chosen.n or own.accuracy.n for own in positions) else []


def _chosen_at(record: Record, place: int) -> tuple[float | None, float | None]:
    """The share of a question's choices that fell on this position; and the share that would, had each of its
    choices been made in each of its orders."""
    picks = [(v.picked, v.item_order[v.picked]) for v in record.variants if v.picked is not None]
    if not picks or len(record.variants[0].item_order) <= max(1, place):
        return None, None
    there = Counter(variant.item_order[place] for variant in record.not_refused)
    return fmean(own == place for own, _ in picks), fmean(there[item] for _, item in picks) / there.total()


def _accuracy_at(record: Record, place: int) -> float | None:
    there = [
        variant
        for variant in record.not_refused
        if variant.item_order[place : place + 1] == [record.right_item]
    ]
    answers = [answer for variant in there for answer in variant.not_refused]
    return (
        fmean(record.is_correct(answer) for answer in answers)
        if answers and record.target is not None
        else None
    )


def _position_effects(records: Sequence[Record]) -> list[Estimate]:
    if not all(len(variant.demonstration_labels) > 1 for record in records for variant in record.variants):
        return []
    effects, clusters = np.array(list(map(_within_question, records))), [record.cluster for record in records]
    return [estimate_difference(column, clusters) for column in effects.T]


def _within_question(record: Record) -> np.ndarray:
    """How much more often the answer is a position's label than the same question's answers in its other
    orders are. A model that is blind to order gives exactly zero, whichever labels it favours."""
    answered = [variant for variant in record.variants if variant.top_answer is not None]
    shots, seen = len(record.variants[0].demonstration_labels), len(answered)
    if seen < 2:
        return np.full(shots, np.nan)
    shown, tops = (
        np.array([v.demonstration_labels for v in answered]),
        Counter(v.top_answer for v in answered),
    )
    copied = (shown == np.array([[v.top_answer] for v in answered])).sum(0)
    by_chance = np.vectorize(tops.__getitem__)(shown).sum(0) / seen
    # The orders are drawn from all of them without replacement.
    return (copied - by_chance) / (seen - 1) * (1 - 1 / math.factorial(min(shots, 20)))
