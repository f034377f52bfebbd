"""95% intervals for a mean over questions.

They are a Bayesian bootstrap over clusters, with one more cluster that stands for what was not seen: the
lowest possible for the lower end, and the highest for the upper (Gaffke's bound). On yes-or-no values that
is the Clopper-Pearson interval, and on their paired differences the exact sign test.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import betaincinv

from sio.storage.figures import Estimate

TAIL = 0.025
_BINS, _MOST_CLUSTERS = 512, 1000

Values = np.ndarray | Sequence[float | None]
Clusters = Sequence[Hashable | None] | None
"""One for each value. None is a cluster of its own."""


def estimate_mean(
    values: Values, clusters: Clusters = None, share: bool = True, tail: float = TAIL
) -> Estimate:
    """NaN or None marks a question without a value. Shares lie from 0 to 1, and other values from 0 up."""
    own = np.asarray(values, float)
    return _estimate(own, clusters, 0, 1 if share else _reach(own, few=20), tail)


def estimate_difference(differences: Values, clusters: Clusters = None, reach: float | None = 1) -> Estimate:
    """`reach` bounds a difference either way, if anything does."""
    own = np.asarray(differences, float)
    reach = _reach(own, few=5) if reach is None else reach
    return _estimate(own, clusters, -reach, reach, TAIL)


def estimate_ratio(parts: np.ndarray, clusters: Clusters, less: np.ndarray | None = None) -> Estimate:
    """A share in which questions weigh unequally, or its paired difference from another.

    `parts` and `less` hold each question's part of the numerator and of the denominator, or NaN.
    """
    columns = parts if less is None else np.hstack([parts, less])
    columns = np.where(np.isnan(columns).any(1, keepdims=True), np.nan, columns)
    if not (n := int((~np.isnan(columns[:, 0])).sum())):
        return Estimate()
    totals = np.stack([_totals(column, clusters)[0] for column in columns.T], 1)
    rng, draws = np.random.default_rng(0), 4000
    unseen = rng.standard_exponential((draws, 1)) * (totals[:, 1::2] ** 2).sum(0) / totals[:, 1::2].sum(0)
    if len(totals) > _MOST_CLUSTERS:  # joined at random, they are still independent
        totals = np.add.reduceat(
            rng.permutation(totals), np.arange(_MOST_CLUSTERS) * len(totals) // _MOST_CLUSTERS
        )
    seen, signs = (
        rng.standard_exponential((draws, len(totals))) @ totals,
        np.array([1, -1])[: unseen.shape[1]],
    )
    low, high = (
        (seen[:, ::2] + end * unseen) / (seen[:, 1::2] + unseen) @ signs for end in (signs < 0, signs > 0)
    )
    value = float(totals[:, ::2].sum(0) / totals[:, 1::2].sum(0) @ signs)
    ends = float(np.quantile(low, TAIL)), float(np.quantile(high, 1 - TAIL))
    return Estimate(value=value, low=min(ends[0], value), high=max(ends[1], value), n=n)


def standard_error(values: Values, clusters: Clusters) -> float:
    sums, sizes = _totals(np.asarray(values, float), clusters)
    return float(np.linalg.norm(sums - sizes * sums.sum() / sizes.sum()) / sizes.sum())


def _estimate(values: np.ndarray, clusters: Clusters, least: float, most: float, tail: float) -> Estimate:
    sums, sizes = _totals(values, clusters)
    if not len(sums):
        return Estimate()
    n, total = int(sizes.sum()), float(sums.sum())
    if (least, most, len(sums)) == (0, 1, n) and np.isin(sums, (0, 1)).all():
        low = betaincinv(total, n - total + 1, tail) if total else 0
        high = betaincinv(total + 1, n - total, 1 - TAIL) if total < n else 1
    else:
        low, high = _bootstrap(sums, sizes, least, most, tail)
    return Estimate(value=total / n, low=min(low, total / n), high=max(high, total / n), n=n)


def _bootstrap(
    sums: np.ndarray, sizes: np.ndarray, least: float, most: float, tail: float
) -> tuple[float, float]:
    # Like clusters are weighted together, so the cost does not grow with their number.
    bins = np.round(sums / (np.abs(sums).max() or 1) * _BINS)
    _, kind, counts = np.unique(sizes * 4 * _BINS + bins, return_inverse=True, return_counts=True)
    totals = np.stack([np.bincount(kind, own) / counts for own in (sums, sizes)], 1)
    rng, draws = np.random.default_rng(0), int(np.clip(2**17 // len(counts), 4000, 20_000))
    seen, weight = (rng.standard_gamma(counts, (draws, len(counts))) @ totals).T
    unseen = rng.standard_exponential(draws) * (sizes @ sizes / sizes.sum())
    low, high = ((seen + end * unseen) / (weight + unseen) for end in (least, most))
    return float(np.quantile(low, tail)), float(np.quantile(high, 1 - TAIL))


def _totals(values: np.ndarray, clusters: Clusters) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's sum and size, over the questions that have a value."""
    numbers: dict[Hashable, int] = {}
    known = np.flatnonzero(~np.isnan(values))
    if clusters is None or all(name is None for name in clusters):
        return values[known], np.ones(len(known))
    names = (index if clusters[index] is None else (clusters[index],) for index in known.tolist())
    members = np.array([numbers.setdefault(name, len(numbers)) for name in names], int)
    return np.bincount(members, values[known]), np.bincount(members).astype(float)


def _reach(values: np.ndarray, few: int) -> float:
    """A bound for values that have no useful one: the largest seen, and the more past it the fewer were.

    `few` is set so that skewed divergences are covered in `benchmarks/coverage.py`.
    """
    sizes = np.abs(values[~np.isnan(values)])
    return float(sizes.max(initial=0)) * (1 + few / max(1, len(sizes))) ** 2
