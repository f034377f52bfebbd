"""The paper's four metrics (Section 2.2) and their companions. All but one are means over questions."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array

from sio.folders.records import Record

Statistic = Callable[[np.ndarray], np.ndarray]
"""From how often each question counts, [resamples, questions], to a value for each resample."""


def accuracy(record: Record) -> float:
    """pass@m, averaged over variants."""
    return fmean(_passes(record))


def accuracy_difference(record: Record) -> float:
    return fmean(a != b for a, b in combinations(_passes(record), 2))


def jaccard_distance(record: Record) -> float:
    sets = [set(variant.answers) - {None} for variant in record.variants]
    return fmean(1 - len(a & b) / len(a | b) if a | b else 0.0 for a, b in combinations(sets, 2))


def pass_at_1(record: Record) -> float:
    return fmean(answer == record.target for variant in record.variants for answer in variant.answers)


def worst_variant_accuracy(record: Record) -> float:
    return all(variant.top_answer == record.target for variant in record.variants)


def unparsable_share(record: Record) -> float | None:
    if record.variants[0].responses is None:
        return None
    return fmean(answer is None for variant in record.variants for answer in variant.answers)


def cut_off_share(record: Record) -> float | None:
    flags = [flag for variant in record.variants for flag in variant.cut_off or ()]
    return fmean(flags) if flags else None


def label_mass(record: Record) -> float | None:
    masses = [variant.label_mass for variant in record.variants if variant.label_mass is not None]
    return fmean(masses) if masses else None


def _passes(record: Record) -> list[bool]:
    return [record.target in variant.answers for variant in record.variants]


def _mean_of(
    value: Callable[[Record], float | None], needs_target: bool = False
) -> Callable[[Sequence[Record]], Statistic | None]:
    def statistic(records: Sequence[Record]) -> Statistic | None:
        values = np.array([None if needs_target and r.target is None else value(r) for r in records], float)
        known = ~np.isnan(values)
        if not known.any():
            return None
        return lambda counts: counts[:, known] @ values[known] / counts[:, known].sum(1)

    return statistic


def top_answer_share(records: Sequence[Record]) -> Statistic:
    """The commonest top answer's share of all questions and variants. Near 1, the model has collapsed."""
    columns: dict[str | None, int] = {}
    cells = Counter(
        (row, columns.setdefault(variant.top_answer, len(columns)))
        for row, record in enumerate(records)
        for variant in record.variants
    )
    tally = coo_array((list(cells.values()), tuple(zip(*cells, strict=True)))).tocsr()
    return lambda counts: (counts @ tally).max(1) / (counts @ tally.sum(1))


class Metric(NamedTuple):
    title: str
    better: int  # 1 if higher is better, -1 if lower, 0 if neither
    statistic: Callable[[Sequence[Record]], Statistic | None]
    binomial: bool = True  # a share of questions, which an exact interval can bound when all agree


METRICS = {
    "accuracy": Metric("Accuracy (pass@m)", 1, _mean_of(accuracy, needs_target=True)),
    "pass_at_1": Metric("pass@1", 1, _mean_of(pass_at_1, needs_target=True)),
    "worst_variant_accuracy": Metric("Worst-variant accuracy", 1, _mean_of(worst_variant_accuracy, True)),
    "vote_accuracy": Metric(
        "Accuracy of a vote over variants", 1, _mean_of(lambda r: r.vote == r.target, True)
    ),
    "flip_rate": Metric("Flip rate", -1, _mean_of(lambda record: record.flipped)),
    "accuracy_difference": Metric("Accuracy difference", -1, _mean_of(accuracy_difference, True)),
    "jaccard_distance": Metric("Jaccard distance", -1, _mean_of(jaccard_distance)),
    "self_inconsistency": Metric("Self-Inconsistency", -1, _mean_of(lambda r: r.self_inconsistency), False),
    "own_self_inconsistency": Metric(
        "... on its own responses", -1, _mean_of(lambda r: r.own_self_inconsistency), False
    ),
    "numeric_floor": Metric("... its numeric floor", 0, _mean_of(lambda r: r.numeric_floor), False),
    "demonstration_reliance": Metric(
        "Reliance on demonstrations", 0, _mean_of(lambda r: r.demonstration_reliance), False
    ),
    "top_answer_share": Metric("Top answer's share", 0, top_answer_share),
    "label_mass": Metric("Probability on the labels", 1, _mean_of(label_mass), False),
    "unparsable_share": Metric("Unparsable responses", -1, _mean_of(unparsable_share)),
    "cut_off_share": Metric("Cut-off responses", -1, _mean_of(cut_off_share)),
}
