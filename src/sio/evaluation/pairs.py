"""This module averages over the pairs of a question's variants, in time that is linear in their number.

There may be 5,040 variants, and so 12 million pairs. Equal answers are therefore counted, and not paired off.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, combinations
from statistics import fmean
from typing import NamedTuple, TypeVar

from sio.storage.records import Record, VariantRecord

T = TypeVar("T", bound=Hashable)

_MAX_DISTINCT_VALUES = 64
"""Up to so many distinct values, every pair is measured."""
_SAMPLED_PAIRS = 2048


class PairCounts(NamedTuple):
    """Of some pairs of replies, how many could be compared and how many differ."""

    compared: int
    differing: int

    @property
    def share(self) -> float | None:
        return self.differing / self.compared if self.compared else None


def pairs_within(groups: Iterable[Sequence[Hashable]]) -> PairCounts:
    """Counts the pairs of answers that share a group.

    None is a reply without an answer. It differs from any answer, but two of them neither agree nor differ.
    """
    compared = 0
    differing = 0
    for answers in groups:
        if len(answers) < 2:
            continue
        counts = Counter(answers)
        pairs = math.comb(counts.total(), 2)
        compared += pairs - math.comb(counts[None], 2)
        differing += pairs - sum(math.comb(count, 2) for count in counts.values())
    return PairCounts(compared, differing)


def pairs_between(groups: Sequence[Sequence[Hashable]]) -> PairCounts:
    """Counts the pairs of answers that come from two different groups."""
    pooled = pairs_within([list(chain.from_iterable(groups))])
    within = pairs_within(groups)
    return PairCounts(pooled.compared - within.compared, pooled.differing - within.differing)


def mean_distance(values: Sequence[T], distance: Callable[[T, T], float]) -> float | None:
    """Returns the mean over all pairs of a distance that is zero between equal values.

    With many distinct values it is an unbiased estimate, from seeded pairs in which each value is as common.
    """
    if len(values) < 2:
        return None
    counts = Counter(values)
    if len(counts) <= _MAX_DISTINCT_VALUES:
        total = sum(counts[a] * counts[b] * distance(a, b) for a, b in combinations(counts, 2))
        return total / math.comb(len(values), 2)
    ring = random.Random(0).sample(values, len(values))
    steps = range(1, math.ceil(_SAMPLED_PAIRS / len(ring)) + 1)
    return fmean(distance(value, ring[index - step]) for step in steps for index, value in enumerate(ring))


def complete_samples(variant: VariantRecord, by_sample: Sequence[T]) -> list[T]:
    """Keeps the entries of the replies that were neither cut off nor refused."""
    return [entry for sample, entry in enumerate(by_sample) if variant.is_complete(sample)]


def complete_answers(record: Record) -> list[list[str | None]]:
    """Returns each variant's answers, less those that are unknown because the reply did not finish."""
    return [complete_samples(variant, variant.answers) for variant in record.variants]


def mean_or_none(values: Iterable[float]) -> float | None:
    listed = list(values)
    return sum(listed) / len(listed) if listed else None
