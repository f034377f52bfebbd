"""Turns verdicts on pairs of answers into groups of answers that agree.

Pairwise verdicts need not be consistent. Joining every linked pair would let one wrong link merge two groups,
and asking for every link would let one missing link split a group. Both errors grow with the number of
answers. Here groups are joined by a vote of all the pairs between them (average linkage), which more answers
make more reliable.
"""

from collections.abc import Mapping
from itertools import combinations

import numpy as np


def group_by_meaning(count: int, same: Mapping[tuple[int, int], bool]) -> list[int]:
    """Returns each answer's group, named by the index of its earliest member.

    `same` holds a verdict for each pair of indices `(i, j)` with `i < j`. Two groups are joined if at least
    half of the pairs between them agree.

    >>> group_by_meaning(3, {(0, 1): False, (0, 2): True, (1, 2): False})
    [0, 1, 0]
    """
    agree = np.eye(count, dtype=bool)
    for first, second in combinations(range(count), 2):
        agree[first, second] = agree[second, first] = same[first, second]
    # Among equally linked groups, those that also agree about the other answers go first. Otherwise a wrong
    # link could be taken before the right ones.
    alike = (agree[:, None] == agree[None]).sum(axis=2)

    groups = np.arange(count)
    while (joined := _closest_groups(groups, agree, alike)) is not None:
        earlier, later = joined
        groups[groups == later] = earlier
    return groups.tolist()


def _closest_groups(groups: np.ndarray, agree: np.ndarray, alike: np.ndarray) -> tuple[int, int] | None:
    """The two groups with the largest share of agreeing pairs, or None if no two have half."""
    names = np.unique(groups)
    members = (names[:, None] == groups).astype(float)
    sizes = members.sum(axis=1)
    pairs = np.outer(sizes, sizes)
    agreement = np.triu(members @ agree @ members.T / pairs, k=1)
    if agreement.max(initial=0) < 1 / 2:
        return None
    likeness = np.where(agreement == agreement.max(), members @ alike @ members.T / pairs, -1)
    earlier, later = np.unravel_index(likeness.argmax(), likeness.shape)
    return names[earlier], names[later]
