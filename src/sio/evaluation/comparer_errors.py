"""This module allows for the errors of the comparer that decides whether two texts mean the same.

A model that is blind to order, but words its answer anew each time, seems to disagree with itself as often as
the comparer calls agreeing texts different. The sampling control does not show this if the model repeats its
wording for the same prompt. So that much disagreement is allowed for, and is not a finding.
"""

import math
from collections.abc import Sequence

from sio.evaluation.intervals import clopper_pearson
from sio.evaluation.pairs import complete_samples, pairs_between, pairs_within
from sio.storage.evaluation import ComparerInfo
from sio.storage.figures import ComparerError, Estimate
from sio.storage.records import Record

# A comparer that has not been measured, such as a `--judge`, is taken to err this often.
ASSUMED_FALSE_DIFFERENCE_RATE = 0.10
ASSUMED_MISSED_DIFFERENCE_RATE = 0.25


def comparer_error(records: Sequence[Record], comparer: ComparerInfo | None) -> ComparerError | None:
    """Returns what the comparer's errors could do to these records, or None if it decided nothing."""
    compared = [record for record in records if len(record.variants) > 1]
    shares = [compared_share(record) for record in compared]
    if comparer is None or not any(shares):
        return None
    false_rate = comparer.false_difference_rate
    missed_rate = comparer.missed_difference_rate
    if false_rate is None:
        false_rate = ASSUMED_FALSE_DIFFERENCE_RATE
    exposure = sum(map(uncontrolled_share, compared)) / len(compared)
    return ComparerError(
        name=comparer.name,
        false_difference_rate=false_rate,
        missed_difference_rate=ASSUMED_MISSED_DIFFERENCE_RATE if missed_rate is None else missed_rate,
        measured_pairs=comparer.measured_pairs,
        compared_share=sum(shares) / len(shares),
        allowance=false_rate * max(0.0, exposure),
    )


def compared_share(record: Record) -> float:
    """Returns the share of the pairs of replies from two variants that the comparer had to decide."""
    if not _has_several_wordings_per_variant(record):
        return record.compared_share
    return pairs_between(_wordings(record)).share or 0.0


def uncontrolled_share(record: Record) -> float:
    """Returns the compared share less the sampling control's, since the control has the same errors."""
    if record.repeats and _has_several_wordings_per_variant(record):
        return compared_share(record) - (pairs_within(_wordings(record)).share or 0.0)
    return compared_share(record) - record.repeats_compared_share


def with_uncertain_rate(excess: Estimate, error: ComparerError, tail: float) -> Estimate:
    """Widens the interval of what is left after the allowance, since the error rate is an estimate too.

    The two estimates are independent, so their margins add in quadrature (the MOVER method).
    """
    rate = error.false_difference_rate
    if excess.value is None or excess.low is None or excess.high is None or error.measured_pairs is None:
        return excess
    lowest_rate, highest_rate = clopper_pearson(rate * error.measured_pairs, error.measured_pairs, tail)
    exposure = error.allowance / rate if rate else error.compared_share
    below = math.hypot(excess.value - excess.low, exposure * (highest_rate - rate))
    above = math.hypot(excess.high - excess.value, exposure * (rate - lowest_rate))
    return Estimate(value=excess.value, low=excess.value - below, high=excess.value + above, n=excess.n)


def with_missed_differences(share: float, error: ComparerError | None) -> float:
    """Returns the most that a share of differing answers may be, given that the comparer misses some."""
    if error is None:
        return share
    missed = share * error.missed_difference_rate / (1 - error.missed_difference_rate)
    return min(1.0, share + min(missed, error.compared_share))


def describe_error(error: ComparerError) -> str:
    source = "is assumed to call"
    if error.measured_pairs is not None:
        source = f"was measured on {error.measured_pairs} agreeing pairs, and calls"
    return (
        f"{error.compared_share:.0%} of the pairs of answers were compared by meaning. The comparer {source} "
        f"{error.false_difference_rate:.0%} of agreeing pairs different, and "
        f"{error.missed_difference_rate:.0%} of differing pairs the same."
    )


def _has_several_wordings_per_variant(record: Record) -> bool:
    """`Record.compared_share` is of the variants' top answers, which is too few where there are samples."""
    if len(record.variants[0].answers) == 1:
        return False
    return record.form == "meaning" or record.compared_share > 0


def _wordings(record: Record) -> list[list[str]]:
    by_variant = [complete_samples(v, v.full_answers or v.answers) for v in record.variants]
    return [[text for text in texts if text is not None] for texts in by_variant]
