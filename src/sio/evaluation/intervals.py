"""This module gives 95% intervals for a mean over questions.

They are a Bayesian bootstrap over clusters, with one more cluster that stands for what was not seen: the
lowest possible for the lower end, and the highest for the upper (Gaffke's bound). On yes-or-no values that
is the Clopper-Pearson interval, and on their paired differences the exact sign test.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import scipy  # it loads each submodule on first use, which keeps the start quick

from sio.storage.figures import Estimate

TAIL = 0.025
"""The chance that the truth lies beyond either end of a 95% interval."""

_BINS = 512
_MAX_CLUSTERS = 1000
_MIN_DRAWS = 4000
_MAX_DRAWS = 20_000
_WEIGHTS_TO_DRAW = 2**17

# These are set so that skewed divergences are covered in `benchmarks/coverage.py`. See `_assumed_bound`.
_FEW_VALUES = 20
_FEW_DIFFERENCES = 5

Values = np.ndarray | Sequence[float | None]
"""One for each question. NaN or None marks a question without a value."""
Clusters = Sequence[Hashable | None] | None
"""One for each value. None is a cluster of its own."""


def estimate_mean(
    values: Values, clusters: Clusters = None, share: bool = True, tail: float = TAIL
) -> Estimate:
    """Estimates the mean of shares, which lie from 0 to 1, or of other values, which lie from 0 up."""
    array = np.asarray(values, float)
    highest = 1 if share else _assumed_bound(array, _FEW_VALUES)
    return _estimate(array, clusters, 0, highest, tail)


def estimate_difference(
    differences: Values, clusters: Clusters = None, reach: float | None = 1, tail: float = TAIL
) -> Estimate:
    """Estimates the mean of paired differences. `reach` bounds their size, if anything does."""
    array = np.asarray(differences, float)
    reach = _assumed_bound(array, _FEW_DIFFERENCES) if reach is None else reach
    return _estimate(array, clusters, -reach, reach, tail)


def estimate_ratio(
    parts: np.ndarray, clusters: Clusters, less: np.ndarray | None = None, tail: float = TAIL
) -> Estimate:
    """Estimates a share in which questions weigh unequally, or its paired difference from another.

    `parts` and `less` hold each question's part of the numerator and of the denominator, or NaN.
    """
    columns = parts if less is None else np.hstack([parts, less])
    is_missing = np.isnan(columns).any(1)
    if is_missing.all():
        return Estimate()
    columns = np.where(is_missing[:, None], np.nan, columns)
    totals = np.stack([_cluster_totals(column, clusters)[0] for column in columns.T], 1)
    signs = np.array([1] if less is None else [1, -1])

    rng = np.random.default_rng(0)
    denominators = totals[:, 1::2]
    unseen = rng.standard_exponential((_MIN_DRAWS, 1)) * (denominators**2).sum(0) / denominators.sum(0)
    if len(totals) > _MAX_CLUSTERS:  # clusters that are joined at random are still independent
        starts = np.arange(_MAX_CLUSTERS) * len(totals) // _MAX_CLUSTERS
        totals = np.add.reduceat(rng.permutation(totals), starts)
    seen = rng.standard_exponential((_MIN_DRAWS, len(totals))) @ totals

    def draws(unseen_shares: np.ndarray) -> np.ndarray:
        return (seen[:, ::2] + unseen_shares * unseen) / (seen[:, 1::2] + unseen) @ signs

    value = float(totals[:, ::2].sum(0) / totals[:, 1::2].sum(0) @ signs)
    low = float(np.quantile(draws(signs < 0), tail))
    high = float(np.quantile(draws(signs > 0), 1 - tail))
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=int((~is_missing).sum()))


def standard_error(values: Values, clusters: Clusters) -> float:
    sums, sizes = _cluster_totals(np.asarray(values, float), clusters)
    return float(np.linalg.norm(sums - sizes * sums.sum() / sizes.sum()) / sizes.sum())


def clopper_pearson(successes: float, trials: int, tail: float = TAIL) -> tuple[float, float]:
    """Returns the exact interval of a binomial proportion."""
    low = scipy.special.betaincinv(successes, trials - successes + 1, tail) if successes else 0
    high = scipy.special.betaincinv(successes + 1, trials - successes, 1 - tail) if successes < trials else 1
    return float(low), float(high)


def _estimate(values: np.ndarray, clusters: Clusters, lowest: float, highest: float, tail: float) -> Estimate:
    sums, sizes = _cluster_totals(values, clusters)
    if not len(sums):
        return Estimate()
    count = int(sizes.sum())
    total = float(sums.sum())
    is_binomial = (lowest, highest) == (0, 1) and len(sums) == count and np.isin(sums, (0, 1)).all()
    if is_binomial:
        low, high = clopper_pearson(total, count, tail)
    else:
        low, high = _bootstrap(sums, sizes, lowest, highest, tail)
    mean = total / count
    return Estimate(value=mean, low=min(low, mean), high=max(high, mean), n=count)


def _bootstrap(
    sums: np.ndarray, sizes: np.ndarray, lowest: float, highest: float, tail: float
) -> tuple[float, float]:
    # Clusters with like totals are weighted as one group, so the cost does not grow with their number.
    bins = np.round(sums / (np.abs(sums).max() or 1) * _BINS)
    _, groups, counts = np.unique(sizes * 4 * _BINS + bins, return_inverse=True, return_counts=True)
    group_means = np.stack([np.bincount(groups, totals) / counts for totals in (sums, sizes)], 1)

    rng = np.random.default_rng(0)
    draws = int(np.clip(_WEIGHTS_TO_DRAW // len(counts), _MIN_DRAWS, _MAX_DRAWS))
    if tail < TAIL / 2:  # few draws fall so far out
        draws = _MAX_DRAWS
    seen_sum, seen_size = (rng.standard_gamma(counts, (draws, len(counts))) @ group_means).T
    unseen_size = rng.standard_exponential(draws) * (sizes @ sizes / sizes.sum())
    low, high = ((seen_sum + end * unseen_size) / (seen_size + unseen_size) for end in (lowest, highest))
    return float(np.quantile(low, tail)), float(np.quantile(high, 1 - tail))


def _cluster_totals(values: np.ndarray, clusters: Clusters) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cluster's sum and size, over the questions that have a value."""
    known = np.flatnonzero(~np.isnan(values))
    if clusters is None or all(name is None for name in clusters):
        return values[known], np.ones(len(known))
    numbers: dict[Hashable, int] = {}
    # A name is wrapped in a tuple, so that it cannot equal the index of a question without a cluster.
    names = (index if clusters[index] is None else (clusters[index],) for index in known.tolist())
    members = np.array([numbers.setdefault(name, len(numbers)) for name in names], int)
    return np.bincount(members, values[known]), np.bincount(members).astype(float)


def _assumed_bound(values: np.ndarray, few: int) -> float:
    """Bounds values that have no useful bound: the largest seen, and further past it the fewer were seen."""
    sizes = np.abs(values[~np.isnan(values)])
    return float(sizes.max(initial=0)) * (1 + few / max(1, len(sizes))) ** 2
