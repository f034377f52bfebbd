"""Measures and combines rankings. A ranking lists items, best first, and may leave some out."""

import math
from bisect import bisect_right, insort
from collections.abc import Sequence

NDCG_DEPTH = 10


def kendall_distance(first: Sequence[int], second: Sequence[int]) -> float:
    """Returns the share of pairs that two rankings order differently, among the items that either has.

    An item that a ranking leaves out comes after all that it has. A pair that one ranking leaves out
    altogether counts as half a disagreement.
    """
    items = {*first, *second}
    if len(items) <= 1:
        return 0.0
    first_rank = {item: rank for rank, item in enumerate(first)}
    second_rank = {item: rank for rank, item in enumerate(second)}
    ranks = sorted((first_rank.get(item, len(items)), second_rank.get(item, len(items))) for item in items)

    discordant = 0
    earlier: list[int] = []
    for _, rank in ranks:
        discordant += len(earlier) - bisect_right(earlier, rank)
        insort(earlier, rank)
    undecided = math.comb(len(items) - len(first), 2) + math.comb(len(items) - len(second), 2)
    return (discordant + undecided / 2) / math.comb(len(items), 2)


def borda(rankings: Sequence[Sequence[int]]) -> list[int]:
    """Sorts items by their mean rank. Items that a ranking leaves out share its remaining ranks.

    Ties keep the order of the first ranking.
    """
    total_rank = {item: 0.0 for ranking in rankings for item in ranking}
    for ranking in rankings:
        ranks = {item: rank for rank, item in enumerate(ranking)}
        shared_rank = (len(ranking) + len(total_rank) - 1) / 2
        for item in total_rank:
            total_rank[item] += ranks.get(item, shared_rank)
    return sorted(total_rank, key=total_rank.__getitem__)


def ndcg(ranking: Sequence[int], relevance: Sequence[float]) -> float | None:
    """Returns nDCG@10, with each item's relevance as its gain. None if no item is relevant."""
    ideal = _discounted_gain(sorted(relevance, reverse=True))
    gains = [relevance[item] if item < len(relevance) else 0 for item in ranking]
    return _discounted_gain(gains) / ideal if ideal else None


def _discounted_gain(gains: Sequence[float]) -> float:
    return sum(max(gain, 0) / math.log2(rank + 1) for rank, gain in enumerate(gains[:NDCG_DEPTH], start=1))
