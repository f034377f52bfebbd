"""This module finds what order does: the effect of each position, and the best and worst orders."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from sio.evaluation import clusters_of
from sio.evaluation.intervals import estimate_difference, estimate_mean
from sio.evaluation.kind_metrics import MAX_POSITIONS
from sio.evaluation.metrics import vote_accuracy
from sio.evaluation.pairs import mean_or_none
from sio.storage.figures import Estimate, OrderFigures, Orders, Position
from sio.storage.records import Record

_MAX_COUNTED_SHOTS = 20
"""More demonstrations have so many orders that drawing without replacement makes no difference."""


def study_orders(records: Sequence[Record], fixed: bool) -> Orders:
    """Studies the demonstrations' order. Where they are `fixed`, it also scores single orders."""
    effects = _position_effects(records)
    orders = [variant.order for variant in records[0].variants]
    labelled = [
        record
        for record in records
        if record.target is not None and len(record.not_refused) == len(record.variants)
    ]
    share_orders = all([variant.order for variant in record.variants] == orders for record in labelled)
    if not (fixed and share_orders and len(labelled) >= 2):
        return Orders(pull=effects)

    # If it were scored where it was chosen, the best of many orders would look good by luck alone.
    held_out = labelled[1::2]
    choosing = _accuracy_by_variant(labelled[::2]).mean(0)
    scoring = _accuracy_by_variant(held_out)
    clusters = clusters_of(held_out)

    def figures(order: list[int], prompts: int, accuracy: np.ndarray) -> OrderFigures:
        return OrderFigures(
            order=order,
            prompts=prompts,
            accuracy=estimate_mean(accuracy, clusters),
            gain=estimate_difference(accuracy - scoring[:, 0], clusters),
        )

    chosen = {"yours": 0, "best": int(choosing.argmax()), "worst": int(choosing.argmin())}
    scored = {name: figures(orders[index], 1, scoring[:, index]) for name, index in chosen.items()}
    scored["vote"] = figures([], len(orders), np.array([vote_accuracy(record) for record in held_out], float))
    accuracies = scoring.mean(0)
    spread = (min(accuracies), max(accuracies))
    return Orders(pull=effects, questions=len(held_out), scored=scored, spread=spread)


def study_positions(records: Sequence[Record]) -> list[Position]:
    """Studies the items' positions, if an answer shows which item it chose or the right item is known."""
    clusters = clusters_of(records)
    longest = max(len(record.variants[0].item_order) for record in records)
    positions = []
    for position in range(min(MAX_POSITIONS, longest)):
        chosen, fair = np.array([_chosen_at(record, position) for record in records], float).T
        positions.append(
            Position(
                chosen=estimate_mean(chosen, clusters),
                fair_share=None if np.isnan(fair).all() else np.nanmean(fair),
                excess=estimate_difference(chosen - fair, clusters),
                accuracy=estimate_mean([_accuracy_at(record, position) for record in records], clusters),
            )
        )
    return positions if any(position.chosen.n or position.accuracy.n for position in positions) else []


def _accuracy_by_variant(records: Sequence[Record]) -> np.ndarray:
    """Returns a [questions, variants] array."""
    rows = []
    for record in records:
        rows.append([fmean(record.is_correct(answer) for answer in v.answers) for v in record.variants])
    return np.array(rows)


def _chosen_at(record: Record, position: int) -> tuple[float | None, float | None]:
    """Returns the share of a question's choices that fell on this position, and its fair share.

    The fair share is what it would get if each item that was chosen had been chosen in every order.
    """
    picks = [(v.picked, v.item_order[v.picked]) for v in record.variants if v.picked is not None]
    if not picks or len(record.variants[0].item_order) <= max(1, position):
        return None, None
    times_here = Counter(variant.item_order[position] for variant in record.not_refused)
    share = fmean(picked == position for picked, _ in picks)
    fair_share = fmean(times_here[item] for _, item in picks) / times_here.total()
    return share, fair_share


def _accuracy_at(record: Record, position: int) -> float | None:
    """Returns the accuracy of the variants that have the right item at this position."""
    if record.target is None or position >= len(record.variants[0].item_order):
        return None
    variants = [variant for variant in record.variants if variant.item_order[position] == record.right_item]
    return mean_or_none(record.is_correct(answer) for variant in variants for answer in variant.not_refused)


def _position_effects(records: Sequence[Record]) -> list[Estimate]:
    if not all(len(variant.demonstration_labels) > 1 for record in records for variant in record.variants):
        return []
    effects = np.array([_effects_within_question(record) for record in records])
    return [estimate_difference(column, clusters_of(records)) for column in effects.T]


def _effects_within_question(record: Record) -> np.ndarray:
    """Returns how much more often each position's label is the answer than it is in the other orders.

    A model that is blind to order gives exactly zero, whichever labels it favours.
    """
    answered = [variant for variant in record.variants if variant.top_answer is not None]
    shots = len(record.variants[0].demonstration_labels)
    if len(answered) < 2:
        return np.full(shots, np.nan)
    labels_shown = np.array([variant.demonstration_labels for variant in answered])
    answers = [variant.top_answer for variant in answered]
    copied = (labels_shown == np.array(answers)[:, None]).sum(0)
    by_chance = np.vectorize(Counter(answers).__getitem__)(labels_shown).sum(0) / len(answered)
    without_replacement = 1 - 1 / math.factorial(min(shots, _MAX_COUNTED_SHOTS))
    return (copied - by_chance) / (len(answered) - 1) * without_replacement
