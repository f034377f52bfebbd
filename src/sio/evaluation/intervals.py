"""95% intervals, by resampling questions."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from sio.evaluation.metrics import METRICS, Statistic
from sio.folders.records import Record

_RESAMPLES, _AT_ONCE = 2000, 100
_TAIL = 0.025
_TOO_FEW = 5  # questions for a verdict: five all move one way by chance one time in sixteen


class Estimate(BaseModel):
    """All None when the metric cannot be had."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class Change(BaseModel):
    before: Estimate
    after: Estimate
    difference: Estimate
    """After less before, with both taken on the same resampled questions."""
    verdict: Literal["better", "worse", "cannot tell"] | None


def estimate(name: str, records: Sequence[Record]) -> Estimate:
    statistic = METRICS[name].statistic(records)
    if statistic is None:
        return Estimate()
    value, low, high = _bootstrap(statistic, len(records))
    if METRICS[name].binomial:
        return _widened(value, low, high, len(records))
    return Estimate(value=value, low=low, high=high)


def estimate_share(values: Sequence[float]) -> Estimate:
    """For one value from 0 to 1 a question."""
    return _widened(
        *_bootstrap(lambda counts: counts @ np.array(values) / len(values), len(values)), len(values)
    )


def estimate_mean(values: Sequence[float]) -> Estimate:
    """For one value a question."""
    value, low, high = _bootstrap(lambda counts: counts @ np.array(values) / len(values), len(values))
    return Estimate(value=value, low=low, high=high) if len(values) > _TOO_FEW else Estimate(value=value)


def estimate_all(records: Sequence[Record]) -> dict[str, Estimate]:
    return {name: estimate(name, records) for name in METRICS}


def change(name: str, before: Sequence[Record], after: Sequence[Record]) -> Change:
    """The two lists hold the same questions in the same order."""
    metric = METRICS[name]
    old, new = metric.statistic(before), metric.statistic(after)
    ends = {"before": estimate(name, before), "after": estimate(name, after)}
    if old is None or new is None:
        return Change(**ends, difference=Estimate(), verdict=None)
    value, low, high = _bootstrap(lambda counts: new(counts) - old(counts), len(before))
    direction = (low > 0) - (high < 0) if len(before) > _TOO_FEW else 0
    verdicts: dict[int, Literal["better", "worse", "cannot tell"]] = {
        1: "better",
        -1: "worse",
        0: "cannot tell",
    }
    verdict = verdicts[direction * metric.better] if metric.better else None
    return Change(**ends, difference=Estimate(value=value, low=low, high=high), verdict=verdict)


def _widened(value: float, low: float, high: float, questions: int) -> Estimate:
    """No flips in 20 questions does not show a rate of zero, yet every resample would say so."""
    unseen = 1 - _TAIL ** (1 / questions)
    return Estimate(
        value=value, low=min(low, value * (1 - unseen)), high=max(high, value + (1 - value) * unseen)
    )


def _bootstrap(statistic: Statistic, questions: int) -> tuple[float, float, float]:
    rng = np.random.default_rng(0)
    even = np.full(questions, 1 / questions)
    with np.errstate(invalid="ignore"):  # a resample may hold no question with a target
        draws = [statistic(rng.multinomial(questions, even, _AT_ONCE)) for _ in range(_RESAMPLES // _AT_ONCE)]
    low, high = np.nanquantile(np.concatenate(draws), [_TAIL, 1 - _TAIL])
    value = float(statistic(np.ones((1, questions)))[0])
    return value, min(float(low), value), max(float(high), value)
