"""Putting questions to a model, and what its answers show. `metrics.METRICS` lists the metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sio.evaluation.intervals import estimate_difference, estimate_mean
from sio.storage.figures import Change, Estimate
from sio.storage.records import Record


@dataclass(frozen=True)
class Metric:
    """A mean over the questions that have a value, with questions of one cluster resampled together."""

    name: str
    title: str
    better: Literal["higher", "lower", None]
    value: Callable[[Record], float | None]
    needs_target: bool = False
    compares_answers: bool = False
    """Then a question without answers has no value, and a gate needs most questions to have one."""
    control: bool = False
    """Whether it is shown beside what sampling alone would give."""
    share: bool = True
    """Whether it lies from 0 to 1."""

    def values(self, records: Sequence[Record]) -> np.ndarray:
        return np.array(
            [None if self.needs_target and r.target is None else self.value(r) for r in records], float
        )

    def mean(self, records: Sequence[Record]) -> float | None:
        values = self.values(records)
        return None if np.isnan(values).all() else float(np.nanmean(values))

    def estimate(self, records: Sequence[Record]) -> Estimate:
        return self._estimate(self.values(records), records)

    def change(self, before: Sequence[Record], after: Sequence[Record]) -> Change:
        """The two lists hold the same questions in the same order."""
        old, new = self.values(before), self.values(after)
        clusters = [a.cluster or b.cluster for a, b in zip(before, after, strict=True)]
        found = estimate_difference(new - old, clusters, 1 if self.share else None)
        return self._judged(self._estimate(old, before), self._estimate(new, after), found)

    def _judged(self, before: Estimate, after: Estimate, found: Estimate) -> Change:
        verdict: Literal["better", "worse", "cannot tell", None] = None
        if self.better and found.low is not None and found.high is not None:
            improved = (found.low > 0) == (self.better == "higher")
            verdict = "cannot tell" if found.low <= 0 <= found.high else "better" if improved else "worse"
        return Change(before=before, after=after, difference=found, verdict=verdict)

    def _estimate(self, values: np.ndarray, records: Sequence[Record]) -> Estimate:
        return estimate_mean(values, [record.cluster for record in records], self.share)
