"""Token sequences packed into one row, with each shared prefix stored once."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

TokenIds = tuple[int, ...]


class Branch(NamedTuple):
    """Tokens that follow `prefix`, a sequence of the tree's trunk. Without a trunk the prefix is empty."""

    prefix: TokenIds
    tokens: TokenIds


class PrefixTree:
    """A prefix tree in depth-first order. It may grow from a trunk: a tree that was run earlier."""

    def __init__(self, branches: Iterable[Branch], trunk: "PrefixTree | None" = None) -> None:
        self.trunk = trunk
        self.offset: int = len(trunk.tokens) if trunk else 0
        self.tokens: list[int] = []
        self.paths: dict[Branch, np.ndarray] = {}
        """For each branch, the index of the token at each of its positions, prefix included."""
        positions: list[int] = []
        anchors: list[int] = []
        branches = sorted(set(branches))
        ends = np.zeros(self.offset + sum(len(branch.tokens) for branch in branches), np.int64)
        last, path = Branch((), ()), np.zeros(0, np.int64)
        for branch in branches:
            if trunk and branch.prefix != last.prefix:
                last = Branch(branch.prefix, ())
                path = trunk.paths[Branch((), branch.prefix)]
            shared = shared_length(last.tokens, branch.tokens)
            new, start = branch.tokens[shared:], len(branch.prefix) + shared
            path = np.concatenate([path[:start], self.offset + len(self.tokens) + np.arange(len(new))])
            self.paths[branch], last = path, branch
            self.tokens += new
            positions += range(start, len(path))
            anchors += [path[len(branch.prefix) - 1] if branch.prefix else -1] * len(new)
            ends[path[len(branch.prefix) :]] = self.offset + len(self.tokens)
        self.positions: np.ndarray = np.array(positions, np.int64)
        self.anchors: np.ndarray = np.array(anchors, np.int64)
        """For each token, the last token of its prefix in the trunk; -1 if it has none."""
        self.ends: np.ndarray = ends[self.offset : self.offset + len(self.tokens)]
        """For each token, the index after the last of its descendants."""


def packed_size(sequences: Iterable[TokenIds]) -> int:
    """How many tokens the sequences come to, with shared prefixes counted once."""
    return sum(len(b) - shared_length(a, b) for a, b in pairwise([(), *sorted(sequences)]))


def shared_length(a: TokenIds, b: TokenIds) -> int:
    """By bisection, since slices compare far faster than a loop does."""
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])
