"""What each remedy that needs no training would give, replayed on an audit's records.

A remedy is run as `sio predict` runs it, with one response to each prompt. It is then run again on orders
that it has not used, and its flips are how often the two runs differ.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sio.data.task import Task
from sio.evaluation.intervals import estimate_difference, estimate_mean
from sio.evaluation.warnings import dominates
from sio.inference.calibration import for_labels, shift_to
from sio.storage.evaluation import RemedyFigures
from sio.storage.records import Record, VariantRecord

AS_IS, BEST_ORDER = "as_is", "best_order"
_FOLDS = 2
_UNSEEN = 1e-6
"""The probability of a label that is not among a server's likeliest tokens."""


class _Ballot(NamedTuple):
    """One response."""

    answer: str | None
    shares: Mapping[str, float]
    cut_off: bool = False


_Ballots = list[list[_Ballot]]
"""A question's, by sample and then by variant."""
_Runs = list[Sequence[int]]
"""The variants that a remedy uses, and then those of each other run."""


def study_remedies(
    records: Sequence[Record], task: Task, mix: Mapping[str, float]
) -> dict[str, RemedyFigures]:
    """The cheapest first. `mix` is each label's weight among the right answers, as calibration assumes it."""
    records = [record for record in records if not any(variant.refused for variant in record.variants)]
    if not records:
        return {}
    plain, count = list(map(_ballots, records)), max(len(record.variants) for record in records)
    scored = _mostly_scored(records)
    can_calibrate = (
        scored and task.answer == "label" and not task.thinking and len(records) >= 2 * len(mix) > 0
    )
    calibrated = _calibrated(records, plain, task, mix) if can_calibrate else None
    alone = [_singly(0, len(record.variants)) for record in records]
    baseline = _replay(records, plain, alone)

    def remedy(
        ballots: Sequence[_Ballots], runs: Sequence[_Runs], order: list[int] | None = None
    ) -> RemedyFigures:
        found = baseline if ballots is plain and runs is alone else _replay(records, ballots, runs)
        clusters = [record.cluster for record in records]
        return RemedyFigures(
            passes=max(len(own[0]) for own in runs),
            calibrated=ballots is calibrated,
            order=order,
            accuracy=estimate_mean(found.right, clusters),
            gain=estimate_difference(found.right - baseline.right, clusters),
            flips=estimate_mean(found.flips, clusters),
            flips_change=estimate_difference(found.flips - baseline.flips, clusters),
            collapsed=_collapsed(found.answers, records),
        )

    def votes(size: int) -> list[_Runs]:
        return [_together(record, size, task) for record in records]

    remedies = {AS_IS: remedy(plain, alone)}
    if task.demos and task.noise == ("order",) and (best := _best_orders(records)):
        picks, overall = best
        runs = [_singly(pick, count) for pick in picks]
        remedies[BEST_ORDER] = remedy(plain, runs, records[0].variants[overall].order)
    if calibrated:
        remedies["calibration"] = remedy(calibrated, alone)
    # Without probabilities, two voters can only tie.
    fewest = 2 if scored else 3
    half = count // 2 if count // 2 >= fewest else count
    if half >= fewest:
        remedies["vote"] = remedy(plain, votes(half))
        if calibrated:
            remedies["calibrated_vote"] = remedy(calibrated, votes(half))
    if half < count:
        remedies["full_vote"] = remedy(plain, votes(count))
    return remedies


class _Replayed(NamedTuple):
    right: np.ndarray
    flips: np.ndarray
    answers: list[str | None]


def _replay(records: Sequence[Record], ballots: Sequence[_Ballots], runs: Sequence[_Runs]) -> _Replayed:
    right, flips, answers = [], [], []
    for record, samples, own_runs in zip(records, ballots, runs, strict=True):
        given = [[_pooled([sample[index] for index in run]) for run in own_runs] for sample in samples]
        # Giving no answer is not agreement, and what was cut off is unknown.
        changed = [
            first.answer != other.answer
            for first, *others in given
            for other in others
            if (first.answer or other.answer) and not (first.cut_off or other.cut_off)
        ]
        right.append(record.target and fmean(first.answer == record.target for first, *_ in given))
        flips.append(fmean(changed) if changed else None)
        answers.append(given[0][0].answer)
    return _Replayed(np.array(right, float), np.array(flips, float), answers)


def _pooled(ballots: Sequence[_Ballot]) -> _Ballot:
    """The answer with the highest mean probability, or the most votes. A tie goes to the earlier."""
    if len(ballots) == 1:
        return ballots[0]
    totals = defaultdict[str, float](float)
    for answer, share in (pair for ballot in ballots for pair in ballot.shares.items()):
        totals[answer] += share
    if not totals:
        return _Ballot(None, {}, any(ballot.cut_off for ballot in ballots))
    return _Ballot(max(totals, key=totals.__getitem__), totals)


def _singly(used: int, count: int) -> _Runs:
    return [[used], *([other] for other in range(count) if other != used)]


def _together(record: Record, size: int, task: Task) -> _Runs:
    """Where the variants are all the orders that there are, a second vote has the same ones in reverse."""
    count, first = len(record.variants), record.variants[0]
    if 2 * size <= count:
        return [range(size), range(size, 2 * size)]
    listed = first.order if task.noise == ("order",) else first.item_order
    one_list = task.noise == ("order",) or (task.noise in (("items",), ("options",)) and not task.shots)
    exact = first.responses is None  # a response might differ if it were asked for again
    if one_list and exact and size >= count == math.factorial(min(len(listed), 8)) > 1:
        return [range(count), range(count)[::-1]]
    return [range(min(size, count))]


def _best_orders(records: Sequence[Record]) -> tuple[list[int], int] | None:
    """For each question, the variant that did best on the other fold; and the one that did best on all."""
    orders = [variant.order for variant in records[0].variants]
    if any([variant.order for variant in record.variants] != orders for record in records):
        return None
    numbers: dict[Hashable, int] = {}
    names = (record.cluster or index for index, record in enumerate(records))
    labelled = np.array([record.target is not None for record in records])
    # Dealt apart, so that each fold has its share of the questions with a target.
    folds = np.array(
        [
            numbers.setdefault(n, len(numbers)) % _FOLDS if has else 0
            for n, has in zip(names, labelled, strict=True)
        ]
    )
    if len(numbers) < _FOLDS:
        return None
    right = np.array([[v.answers.count(r.target) for v in r.variants] for r in records]) * labelled[:, None]
    chosen = [int(right[folds != fold].sum(0).argmax()) for fold in range(_FOLDS)]
    return [chosen[fold] for fold in folds], int(right.sum(0).argmax())


def _ballots(record: Record) -> _Ballots:
    def ballot(variant: VariantRecord, sample: int) -> _Ballot:
        if (answer := variant.answers[sample]) is None:
            return _Ballot(None, {}, bool(variant.cut_off and variant.cut_off[sample]))
        return _Ballot(answer, variant.probabilities or {answer: 1.0})

    return [[ballot(v, sample) for v in record.variants] for sample in range(len(record.variants[0].answers))]


def _mostly_scored(records: Sequence[Record]) -> bool:
    return fmean(bool(variant.probabilities) for record in records for variant in record.variants) > 0.5


def _calibrated(
    records: Sequence[Record], plain: Sequence[_Ballots], task: Task, mix: Mapping[str, float]
) -> list[_Ballots]:
    """Each variant's answers are brought to `mix`. No target is read."""
    spoken = [[_as_spoken(variant, task) for variant in record.variants] for record in records]
    peers = defaultdict(list)
    for variants in spoken:
        for number, (meant, log_probs) in enumerate(variants):
            if meant and np.isfinite(log_probs).all():  # items that are the same text have one probability
                peers[number, len(meant)].append(log_probs)
    shares = [mix[label] / sum(mix.values()) for label in task.labels or ()]
    shifts = {key: shift_to(np.array(own), for_labels(key[1], shares)) for key, own in peers.items()}

    def ballot(number: int, meant: list[str], log_probs: np.ndarray, was: _Ballot) -> _Ballot:
        if was.answer is None or not meant:
            return was
        shares = softmax(log_probs + shifts.get((number, len(meant)), 0))
        return _Ballot(meant[shares.argmax()], dict(zip(meant, shares.tolist(), strict=True)))

    return [
        [[ballot(number, *variants[number], was) for number, was in enumerate(sample)] for sample in samples]
        for variants, samples in zip(spoken, plain, strict=True)
    ]


def _as_spoken(variant: VariantRecord, task: Task) -> tuple[list[str], np.ndarray]:
    """What each label means here, and its log-prob. A judge's bias is in what it says."""
    if not variant.probabilities:
        return [], np.empty(0)
    positions = task.positions or ()
    meanings = {said: positions[item] for said, item in zip(positions, variant.item_order, strict=False)}
    meant = [meanings.get(label, label) for label in task.labels or () if label in variant.probabilities]
    shares = np.array([variant.probabilities[label] for label in meant])
    if variant.responses is not None:
        shares = np.maximum(shares * (variant.label_mass or 1), _UNSEEN)
    with np.errstate(divide="ignore"):
        return meant, np.log(shares / shares.sum())


def _collapsed(answers: Sequence[str | None], records: Sequence[Record]) -> bool:
    ((answer, count),) = Counter(answers).most_common(1)
    targets = [record.target for record in records if record.target is not None]
    due = targets.count(answer) / len(targets) if answer is not None and targets else 0.5
    return len(answers) > 1 and dominates(count / len(answers), due)
