"""This module says when an audit has asked enough questions, and keeps its intervals valid if it stops.

The questions must come in a random order. An ordinary interval that is looked at again and again will sooner
or later miss, so the 5% that may be missed is shared out between the looks, as in a group-sequential trial:

- Gates are looked at after 50, 100, 200, ... questions, and each look has a smaller share than the last.
- The margin may be looked at any time. It depends on an interval's width and not on where it lies, which
  costs far less: `benchmarks/coverage.py` measures how much.

No rule depends on how many questions there are in all, so a long log costs no more than a short one.
"""

from collections.abc import Sequence

from sio.evaluation.gates import Requirement, unmet, worst_case
from sio.evaluation.intervals import TAIL
from sio.evaluation.metrics import DISAGREEMENT
from sio.storage.evaluation import ComparerInfo
from sio.storage.records import Record

FIRST_LOOK = 50

_TAIL_FOR_GATES = 0.008
"""The part of each tail that all the looks at the gates share."""
_SPENT_AT_EACH_LOOK = 0.25
"""The share of what is left of it that one look takes."""
_MARGIN_DISCOUNT = 0.75
"""What stopping at a margin leaves of a tail. At 0.8, the exact coverage of some rates is just under 95%."""


def should_stop(
    records: Sequence[Record],
    margin: float | None,
    requirements: Sequence[Requirement],
    total: int,
    comparer: ComparerInfo | None = None,
) -> str | None:
    """Returns why no more questions need be asked, or None to go on.

    Args:
        records: Those so far. Gates are looked at only when their number is one that `next_look` gives.
        margin: The half-width of the interval of `disagreement` that is narrow enough, or None.
        requirements: The gates.
        total: How many questions there are in all.
        comparer: What compares meanings, if anything does.
    """
    if len(records) >= total:
        return None
    asked = f"after {len(records)} of {total} questions"
    if _gates_are_decided(records, requirements, comparer):
        return f"Every gate was decided {asked}."
    if margin is None:
        return None
    estimate = DISAGREEMENT.estimate(records, _final_tail(margin, requirements))
    if estimate.low is None or estimate.high is None or (estimate.high - estimate.low) / 2 > margin:
        return None
    return f"The margin of {margin:g} was reached {asked}."


def next_look(count: int) -> int:
    """Returns the next number of questions, above `count`, at which the gates are looked at."""
    look = FIRST_LOOK
    while look <= count:
        look *= 2
    return look


def tail_after_stopping(
    records: Sequence[Record],
    margin: float | None,
    requirements: Sequence[Requirement],
    total: int,
    comparer: ComparerInfo | None = None,
) -> float:
    """Returns the `tail` for `Evaluation.of`, for an audit that `should_stop` watched.

    It is needed even if the audit ran to its end, or to a cap on its calls.
    """
    if len(records) < total and _gates_are_decided(records, requirements, comparer):
        return _tail_of_look(len(records))
    could_stop_at_gates = total > FIRST_LOOK
    return _final_tail(margin, requirements if could_stop_at_gates else ())


def _final_tail(margin: float | None, requirements: Sequence[Requirement]) -> float:
    tail = TAIL - _TAIL_FOR_GATES if requirements else TAIL
    return tail if margin is None else tail * _MARGIN_DISCOUNT


def _tail_of_look(count: int) -> float:
    earlier_looks = (count // FIRST_LOOK).bit_length() - 1
    return _TAIL_FOR_GATES * _SPENT_AT_EACH_LOOK * (1 - _SPENT_AT_EACH_LOOK) ** earlier_looks


def _gates_are_decided(
    records: Sequence[Record], requirements: Sequence[Requirement], comparer: ComparerInfo | None
) -> bool:
    if not requirements or len(records) != next_look(len(records) - 1):
        return False
    tail = _tail_of_look(len(records))
    return all(_is_decided(requirement, records, comparer, tail) for requirement in requirements)


def _is_decided(
    requirement: Requirement, records: Sequence[Record], comparer: ComparerInfo | None, tail: float
) -> bool:
    """A gate is decided if it would hold at both ends of its interval, or its figure is beyond it at both."""
    metric = requirement.metric
    reported = metric.estimate(records, tail)
    at_both_ends = [requirement._replace(end=end) for end in ("low", "high")]
    if not unmet(at_both_ends, {metric.name: reported}, records, comparer, tail):
        return True
    worst = reported
    if requirement.asks_for_better:
        metric, worst_records = worst_case(metric, records)
        worst = metric.estimate(worst_records, tail)
    return worst.value is not None and not (requirement.allows(worst.low) or requirement.allows(worst.high))
