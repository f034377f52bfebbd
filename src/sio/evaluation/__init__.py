"""This package turns a model's recorded answers into figures, a verdict and advice.

`Metric` is defined here, and `metrics.METRICS` lists every metric.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sio.evaluation.intervals import TAIL, estimate_difference, estimate_mean
from sio.storage.figures import Change, Estimate
from sio.storage.records import Record


@dataclass(frozen=True)
class Metric:
    """A metric is a mean over the questions that have a value. Those of one cluster are resampled together.

    In each method, `tail` is the chance that the truth lies beyond either end of an interval.
    """

    name: str
    title: str
    better: Literal["higher", "lower", None]
    value: Callable[[Record], float | None] = lambda record: None
    """Gives one question's value. A subclass that overrides `values` needs none."""
    needs_target: bool = False
    evidence: Callable[[Record], float] | None = None
    """For a metric that compares answers, gives the share of a question's comparisons that could be made."""
    control: bool = False
    """Whether it is shown beside what sampling alone would give."""
    share: bool = True
    """Whether it lies from 0 to 1."""
    uses_comparer: bool = False
    """Whether the errors of a comparer of meanings move it."""

    def values(self, records: Sequence[Record]) -> np.ndarray:
        """Returns each question's value, or NaN where it has none."""
        return np.array(
            [self.value(record) if self.applies_to(record) else None for record in records], float
        )

    def applies_to(self, record: Record) -> bool:
        return record.target is not None or not self.needs_target

    def mean(self, records: Sequence[Record]) -> float | None:
        values = self.values(records)
        return None if np.isnan(values).all() else float(np.nanmean(values))

    def estimate(self, records: Sequence[Record], tail: float = TAIL) -> Estimate:
        return self._estimate(self.values(records), records, tail)

    def change(self, before: Sequence[Record], after: Sequence[Record]) -> Change:
        """Compares two lists of the same questions in the same order, on those that have a value in both.

        If one side has no value at all, the other still shows its own.
        """
        old = self.values(before)
        new = self.values(after)
        differences = new - old
        if not (np.isnan(old).all() or np.isnan(new).all()):
            old[np.isnan(differences)] = new[np.isnan(differences)] = np.nan
        difference = estimate_difference(
            differences, paired_clusters(before, after), 1 if self.share else None
        )
        return self._judged(self._estimate(old, before, TAIL), self._estimate(new, after, TAIL), difference)

    def _judged(self, before: Estimate, after: Estimate, difference: Estimate) -> Change:
        verdict: Literal["better", "worse", "cannot tell", None]
        if self.better is None or difference.low is None or difference.high is None:
            verdict = None
        elif difference.low <= 0 <= difference.high:
            verdict = "cannot tell"
        else:
            has_risen = difference.low > 0
            verdict = "better" if has_risen == (self.better == "higher") else "worse"
        return Change(before=before, after=after, difference=difference, verdict=verdict)

    def _estimate(self, values: np.ndarray, records: Sequence[Record], tail: float) -> Estimate:
        return estimate_mean(values, clusters_of(records), self.share, tail)


def clusters_of(records: Sequence[Record]) -> list[str | None]:
    return [record.cluster for record in records]


def paired_clusters(before: Sequence[Record], after: Sequence[Record]) -> list[str | None]:
    return [old.cluster or new.cluster for old, new in zip(before, after, strict=True)]
