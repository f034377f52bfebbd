"""Token sequences packed into one row, with each shared prefix stored once."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Ids = tuple[int, ...]


class Branch(NamedTuple):
    """Tokens that follow `prefix`, a sequence of the forest's trunk. Without a trunk the prefix is empty."""

    prefix: Ids
    tokens: Ids


class Block(NamedTuple):
    """What a run of consecutive queries attends to."""

    keys: np.ndarray  # [K] indices into the trunk's tokens followed by the forest's own
    visible: np.ndarray  # [Q, K]


class Forest:
    """A prefix tree in depth-first order. It may grow from a trunk: a forest that was run earlier."""

    def __init__(self, branches: Iterable[Branch], trunk: "Forest | None" = None) -> None:
        self.offset: int = len(trunk.tokens) if trunk else 0
        self.tokens: list[int] = []
        self.paths: dict[Branch, np.ndarray] = {}
        """For each branch, the index of the token at each of its positions, prefix included."""
        positions: list[int] = []
        owners: list[int] = []
        last, path = Branch((), ()), np.zeros(0, np.int64)
        for owner, branch in enumerate(sorted(set(branches))):
            if trunk and branch.prefix != last.prefix:
                last = Branch(branch.prefix, ())
                path = trunk.paths[Branch((), branch.prefix)]
            shared = shared_length(last.tokens, branch.tokens)
            new, start = branch.tokens[shared:], len(branch.prefix) + shared
            path = np.concatenate([path[:start], self.offset + len(self.tokens) + np.arange(len(new))])
            self.paths[branch], last = path, branch
            self.tokens += new
            positions += range(start, len(path))
            owners += [owner] * len(new)
        self.positions: np.ndarray = np.array(positions, np.int64)
        self._owners = np.array(owners, np.int64)
        self._key_positions: np.ndarray = (
            np.concatenate([trunk.positions, self.positions]) if trunk else self.positions
        )

    def blocks(self, size: int, window: int | None) -> Iterator[Block]:
        """Each `size` queries with only the keys that one of them sees, so cost grows with depth alone."""
        paths = list(self.paths.values())
        for start in range(0, len(self.tokens), size):
            owners, owner_of_query = np.unique(self._owners[start : start + size], return_inverse=True)
            keys = np.unique(np.concatenate([paths[owner] for owner in owners]))
            on_path = np.stack([np.isin(keys, paths[owner], assume_unique=True) for owner in owners])
            distance = self.positions[start : start + size, None] - self._key_positions[keys]
            visible = on_path[owner_of_query] & (distance >= 0)
            if window is not None:
                visible &= distance < window
            seen = visible.any(0)
            yield Block(keys[seen], visible[:, seen])


def packed_size(sequences: Iterable[Ids]) -> int:
    """How many tokens the sequences come to, with shared prefixes counted once."""
    return sum(len(b) - shared_length(a, b) for a, b in pairwise([(), *sorted(sequences)]))


def shared_length(a: Ids, b: Ids) -> int:
    """By bisection, since slices compare far faster than a loop does."""
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])
