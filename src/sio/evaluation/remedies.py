"""Replays each remedy that needs no training on an audit's records, without asking the model again.

A remedy is first applied as `sio predict` would apply it. It is then applied to orders that it has not used,
and its flips are how often the two answers differ.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from sio.data.task import Task
from sio.evaluation.intervals import TAIL, estimate_difference, estimate_mean
from sio.evaluation.placements import PlacedRecords
from sio.evaluation.warnings import dominates
from sio.inference.calibration import (
    MIN_ROWS_PER_LABEL,
    can_calibrate,
    measure_label_bias,
    measure_position_bias,
)
from sio.inference.remedies import Remedy
from sio.inference.voting import Ballot
from sio.storage.figures import Estimate, RemedyFigures
from sio.storage.records import Record
from sio.storage.remedy import Calibration

AS_IS = "as_is"
BEST_ORDER = "best_order"

_FOLDS = 2
_MAX_LISTED_LENGTH = 8
"""A longer list has more orders than an audit may have variants."""

Trials = list[Sequence[int]]
"""The variants that a remedy uses on one question, followed by the other sets that it is compared with."""


class _Replay(NamedTuple):
    """What a remedy gave on each question."""

    accuracy: np.ndarray
    flips: np.ndarray
    answers: list[str | None]


def study_remedies(
    records: Sequence[Record],
    task: Task,
    proportions: Mapping[str, float],
    placed: PlacedRecords | None = None,
) -> dict[str, RemedyFigures]:
    """Returns the figures of each remedy that applies, the cheapest first.

    `proportions` are the labels' shares among the right answers, as calibration assumes them. `placed`
    holds the records of any placements that were asked.
    """
    records = _without_refusals(records)
    if not records:
        return {}
    count = max(len(record.variants) for record in records)
    calibration = measure_calibration(records, task, proportions)
    given_order = [_one_at_a_time(0, len(record.variants)) for record in records]
    baseline = _replay(Remedy("check"), records, given_order)

    def figures(remedy: Remedy, trials: Sequence[Trials]) -> RemedyFigures:
        return _figures(remedy, records, trials, baseline)

    def votes(size: int) -> list[Trials]:
        return [_vote_trials(record, size, task) for record in records]

    remedies = {AS_IS: figures(Remedy("check"), given_order)}
    remedies |= _placement_figures(placed or {}, records, baseline)
    best_orders = _best_orders(records) if task.demos and task.noise == ("order",) else None
    if best_orders:
        by_question, overall = best_orders
        remedies[BEST_ORDER] = figures(Remedy("check"), [_one_at_a_time(best, count) for best in by_question])
        remedies[BEST_ORDER].order = records[0].variants[overall].order
    if calibration:
        remedies["calibration"] = figures(Remedy("check", calibration), given_order)

    # Two voters can only tie, unless they have probabilities or a tie is itself an answer.
    two_suffice = (
        mostly_scored(records) or records[0].names_positions or records[0].form in ("ranking", "score")
    )
    fewest = 2 if two_suffice else 3
    size = count // 2 if count // 2 >= fewest else count
    if size >= fewest:
        remedies["vote"] = figures(Remedy("vote"), votes(size))
        if calibration:
            remedies["calibrated_vote"] = figures(Remedy("vote", calibration), votes(size))
    if size < count:
        remedies["full_vote"] = figures(Remedy("vote"), votes(count))
    return remedies


def measure_calibration(
    records: Sequence[Record], task: Task, proportions: Mapping[str, float]
) -> Calibration | None:
    """Measures the model's bias on an audit's records, if they allow it. No target is read."""
    records = _without_refusals(records)
    enough = len(records) >= MIN_ROWS_PER_LABEL * len(task.labels or ())
    if not (can_calibrate(task) and enough and mostly_scored(records)):
        return None
    if task.positions:
        return measure_position_bias(records, task.positions)
    return measure_label_bias(records, proportions)


def _without_refusals(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if not any(variant.refused for variant in record.variants)]


def _figures(
    remedy: Remedy, records: Sequence[Record], trials: Sequence[Trials], baseline: _Replay
) -> RemedyFigures:
    replay = _replay(remedy, records, trials)
    clusters = [record.cluster for record in records]
    return RemedyFigures(
        passes=max(len(used) for used, *_ in trials),
        calibrated=remedy.calibration is not None,
        accuracy=estimate_mean(replay.accuracy, clusters),
        gain=estimate_difference(replay.accuracy - baseline.accuracy, clusters),
        flips=estimate_mean(replay.flips, clusters),
        flips_change=estimate_difference(replay.flips - baseline.flips, clusters),
        collapsed=_has_collapsed(replay.answers, records),
    )


def _placement_figures(
    placed: PlacedRecords, records: Sequence[Record], baseline: _Replay
) -> dict[str, RemedyFigures]:
    """A placement is asked in one order, so its flips are unknown."""
    baseline_accuracy = dict(zip((record.key for record in records), baseline.accuracy, strict=True))
    figures: dict[str, RemedyFigures] = {}
    for placement, all_records in placed.items():
        paired = [record for record in _without_refusals(all_records) if record.key in baseline_accuracy]
        if not paired:
            continue
        replay = _replay(Remedy("check"), paired, [_one_at_a_time(0, 1)] * len(paired))
        gains = replay.accuracy - np.array([baseline_accuracy[record.key] for record in paired])
        clusters = [record.cluster for record in paired]
        figures[placement] = RemedyFigures(
            passes=1,
            accuracy=estimate_mean(replay.accuracy, clusters),
            # Bonferroni's correction, since any one of the placements might look better by luck.
            gain=estimate_difference(gains, clusters, tail=TAIL / len(placed)),
            flips=Estimate(),
            flips_change=Estimate(),
            collapsed=_has_collapsed(replay.answers, paired),
        )
    return figures


def _replay(remedy: Remedy, records: Sequence[Record], trials: Sequence[Trials]) -> _Replay:
    accuracy = []
    flips = []
    answers = []
    for record, (used, *others) in zip(records, trials, strict=True):
        samples = range(len(record.variants[0].answers))
        ballots = [remedy.apply(record, used, sample).ballot for sample in samples]
        changes = [
            _differ(ballots[sample], remedy.apply(record, variants, sample).ballot)
            for sample in samples
            for variants in others
        ]
        known_changes = [changed for changed in changes if changed is not None]
        accuracy.append(record.target and fmean(record.is_correct(ballot.answer) for ballot in ballots))
        flips.append(fmean(known_changes) if known_changes else None)
        answers.append(ballots[0].answer)
    return _Replay(np.array(accuracy, float), np.array(flips, float), answers)


def _differ(first: Ballot, second: Ballot) -> bool | None:
    """Two replies without an answer do not agree, and the answer of one that was cut off is unknown."""
    if not (first.complete and second.complete) or first.answer is second.answer is None:
        return None
    return first.answer != second.answer


def _one_at_a_time(used: int, count: int) -> Trials:
    return [[used], *([other] for other in range(count) if other != used)]


def _vote_trials(record: Record, size: int, task: Task) -> Trials:
    count = len(record.variants)
    if 2 * size <= count:
        return [range(size), range(size, 2 * size)]
    # Where the variants are all the orders that there are, a second vote has the same ones in reverse.
    first = record.variants[0]
    order = first.order if task.noise == ("order",) else first.item_order
    one_list_varies = task.noise == ("order",) or (
        task.noise in (("items",), ("options",)) and not task.shots
    )
    is_exact = first.responses is None  # a generated reply might differ if it were asked for again
    all_orders = math.factorial(min(len(order), _MAX_LISTED_LENGTH))
    if one_list_varies and is_exact and size >= count == all_orders > 1:
        return [range(count), range(count)[::-1]]
    return [range(min(size, count))]


def _best_orders(records: Sequence[Record]) -> tuple[list[int], int] | None:
    """Returns for each question the variant that did best on the other fold, and the one that did best on
    all.
    """
    orders = [variant.order for variant in records[0].variants]
    if any([variant.order for variant in record.variants] != orders for record in records):
        return None

    # The clusters that have a target are dealt out in turn, so that each fold gets its share.
    cluster_numbers: dict[Hashable, int] = {}
    folds = np.zeros(len(records), int)
    for index, record in enumerate(records):
        if record.target is not None:
            folds[index] = cluster_numbers.setdefault(record.cluster or index, len(cluster_numbers)) % _FOLDS
    if len(cluster_numbers) < _FOLDS:
        return None

    correct = np.array(
        [[sum(map(record.is_correct, variant.answers)) for variant in record.variants] for record in records]
    )
    best_elsewhere = [int(correct[folds != fold].sum(0).argmax()) for fold in range(_FOLDS)]
    return [best_elsewhere[fold] for fold in folds], int(correct.sum(0).argmax())


def mostly_scored(records: Sequence[Record]) -> bool:
    return fmean(bool(variant.probabilities) for record in records for variant in record.variants) > 0.5


def _has_collapsed(answers: Sequence[str | None], records: Sequence[Record]) -> bool:
    if records[0].form in ("ranking", "score"):  # one item or one score may well suit most questions
        return False
    ((commonest, count),) = Counter(answers).most_common(1)
    labelled = [record for record in records if record.target is not None]
    expected_share = 0.5
    if commonest is not None and labelled:
        expected_share = fmean(record.is_correct(commonest) for record in labelled)
    return len(answers) > 1 and dominates(count / len(answers), expected_share)
