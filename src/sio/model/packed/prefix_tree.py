"""Packs token sequences into one row, in which each shared prefix is stored once.

The sequences ABC, ABD and AE form a tree. Its tokens are stored in depth-first order:

    index      0  1  2  3  4
    tokens     A  B  C  D  E
    positions  0  1  2  2  1      where the token stands in its sequences
    ends       5  4  3  4  5      the index after the token's last descendant

The path of ABD is [0, 1, 3]. If each token keeps its position and attends only to its ancestors, a model
computes the same hidden states for this row as for the three sequences run one by one.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

TokenIds = tuple[int, ...]

NO_ANCHOR = -1


class Branch(NamedTuple):
    """One sequence of a tree: a `prefix` that the trunk already holds, and the `tokens` that follow it.

    In a tree without a trunk, the prefix is empty.
    """

    prefix: TokenIds
    tokens: TokenIds


class PrefixTree:
    """A prefix tree in depth-first order.

    A tree may continue a *trunk*: another tree that was run earlier, and whose keys and values are cached.
    Indices then count the trunk's tokens first.

    Attributes:
        offset: The number of tokens in the trunk, which is the index of this tree's first token.
        tokens: The T token ids of this tree, without the trunk's.
        positions: [T], each token's position in its sequences.
        ends: [T], the index after each token's last descendant.
        anchors: [T], the index of each token's last ancestor in the trunk, or `NO_ANCHOR`.
        paths: For each branch, the index of the token at each of its positions, prefix included.
    """

    def __init__(self, branches: Iterable[Branch], trunk: "PrefixTree | None" = None) -> None:
        self.trunk = trunk
        self.offset: int = len(trunk.tokens) if trunk else 0
        self.tokens: list[int] = []
        self.paths: dict[Branch, np.ndarray] = {}
        positions: list[int] = []
        anchors: list[int] = []

        # Sorted order is depth-first order, and no earlier branch shares more with one than its predecessor.
        branches = sorted(set(branches))
        ends = np.zeros(self.offset + sum(len(branch.tokens) for branch in branches), np.int64)
        previous = Branch((), ())
        path = np.zeros(0, np.int64)
        for branch in branches:
            if trunk and branch.prefix != previous.prefix:
                previous = Branch(branch.prefix, ())
                path = trunk.paths[Branch((), branch.prefix)]
            shared = shared_length(previous.tokens, branch.tokens)
            fork_position = len(branch.prefix) + shared
            new_tokens = branch.tokens[shared:]
            new_indices = self.offset + len(self.tokens) + np.arange(len(new_tokens))
            path = np.concatenate([path[:fork_position], new_indices])
            anchor = path[len(branch.prefix) - 1] if branch.prefix else NO_ANCHOR

            self.paths[branch] = path
            self.tokens += new_tokens
            positions += range(fork_position, len(path))
            anchors += [anchor] * len(new_tokens)
            # The new tokens are the last descendants so far of every token on their path.
            ends[path[len(branch.prefix) :]] = self.offset + len(self.tokens)
            previous = branch

        self.positions: np.ndarray = np.array(positions, np.int64)
        self.anchors: np.ndarray = np.array(anchors, np.int64)
        self.ends: np.ndarray = ends[self.offset : self.offset + len(self.tokens)]


def packed_size(sequences: Iterable[TokenIds]) -> int:
    """Returns how many tokens the sequences' prefix tree has, without building it."""
    neighbours = pairwise([(), *sorted(sequences)])
    return sum(len(sequence) - shared_length(previous, sequence) for previous, sequence in neighbours)


def families(prompts: Sequence[TokenIds]) -> list[range]:
    """Splits sorted prompts into runs in which each shares at least half of its tokens with the first.

    Questions that follow the same demonstrations in the same order make such a run.
    """
    starts = [0]
    for index, prompt in enumerate(prompts):
        if 2 * shared_length(prompts[starts[-1]], prompt) < len(prompt):
            starts.append(index)
    return [range(start, stop) for start, stop in pairwise([*starts, len(prompts)])]


def shared_length(a: TokenIds, b: TokenIds) -> int:
    """Returns the length of the common prefix. It bisects, since slices compare far faster than a loop."""
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect_left(lengths, True, key=lambda length: a[:length] != b[:length])
