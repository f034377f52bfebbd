"""Says which keys each query of a prefix tree may attend to, in a few integers for each token.

A token attends to itself and its ancestors. In depth-first order, a token's descendants follow it without a
gap, so the test is two comparisons:

    key <= query < ends[key]

A key in the trunk has an end that counts only the trunk's tokens. There the query's *anchor*, its last
ancestor in the trunk, takes the query's place in the test. Dense masks are made from these integers on the
device, a block at a time, so no [T, T] mask ever exists.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sio.model.packed.prefix_tree import PrefixTree

_NO_WINDOW = 2**30
"""A sliding window that is wider than any sequence."""


class TreeMask(NamedTuple):
    """The queries are a tree's tokens. The keys are its trunk's tokens, followed by the tree's."""

    # Each of these is [queries].
    indices: Tensor  # the query's index among the keys
    anchors: Tensor
    window_starts: Tensor  # the first position in the query's sliding window
    # Each of these is [keys].
    ends: Tensor  # zero for the trunk's keys
    trunk_ends: Tensor  # zero for the tree's keys
    positions: Tensor

    @classmethod
    def of(cls, tree: PrefixTree, window: int | None) -> Self:
        trunk = tree.trunk or PrefixTree(())
        columns = {
            "indices": tree.offset + np.arange(len(tree.tokens)),
            "anchors": tree.anchors,
            "window_starts": tree.positions + 1 - (window or _NO_WINDOW),
            "ends": np.pad(tree.ends, (tree.offset, 0)),
            "trunk_ends": np.pad(trunk.ends, (0, len(tree.tokens))),
            "positions": np.concatenate([trunk.positions, tree.positions]),
        }
        return cls(**{name: torch.from_numpy(column).int() for name, column in columns.items()})

    def to(self, device: torch.device) -> Self:
        return type(self)(*(column.to(device) for column in self))

    def select_queries(self, span: slice) -> Self:
        return self._replace(
            indices=self.indices[span], anchors=self.anchors[span], window_starts=self.window_starts[span]
        )

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns whether each query may attend to each key. The two index tensors are broadcast."""
        index = self.indices[query]
        anchor = self.anchors[query]
        ancestor_in_tree = (key <= index) & (index < self.ends[key])
        ancestor_in_trunk = (key <= anchor) & (anchor < self.trunk_ends[key])
        in_window = self.positions[key] >= self.window_starts[query]
        return (ancestor_in_tree | ancestor_in_trunk) & in_window

    def keys_for(self, queries: slice) -> Tensor:
        """Returns the indices of the keys that a run of queries needs.

        Other branches are left out, so a block's cost grows with the tree's depth and not with its size.
        """
        keys = torch.arange(len(self.ends))
        indices = self.indices[queries]
        anchors = self.anchors[queries].unique()[:, None]
        ancestor_in_tree = (keys <= indices[-1]) & (indices[0] < self.ends)
        ancestor_in_trunk = ((keys <= anchors) & (anchors < self.trunk_ends)).any(0)
        in_window = self.positions >= self.window_starts[queries].min()
        return keys[(ancestor_in_tree | ancestor_in_trunk) & in_window]

    def tiles(self, size: int) -> tuple[Tensor, Tensor]:
        """Cuts a padded mask into square tiles, and judges each from its smallest and largest values.

        Returns two boolean tensors, [query tiles, key tiles]. The first is true where some query may attend
        to some key; a kernel skips the other tiles. The second is true where every query surely attends to
        every key; a kernel needs no mask there.
        """
        index, anchor, window_start = (
            column.view(-1, 1, size).aminmax(dim=-1)
            for column in (self.indices, self.anchors, self.window_starts)
        )
        end, trunk_end, position = (
            column.view(1, -1, size).aminmax(dim=-1)
            for column in (self.ends, self.trunk_ends, self.positions)
        )
        first_key = torch.arange(0, len(self.ends), size)
        last_key = first_key + size - 1

        some_in_tree = (first_key <= index.max) & (index.min < end.max)
        some_in_trunk = (first_key <= anchor.max) & (anchor.min < trunk_end.max)
        some_allowed = (some_in_tree | some_in_trunk) & (position.max >= window_start.min)

        all_in_tree = (last_key <= index.min) & (index.max < end.min)
        all_in_trunk = (last_key <= anchor.min) & (anchor.max < trunk_end.min)
        all_allowed = (all_in_tree | all_in_trunk) & (position.min >= window_start.max)
        return some_allowed, all_allowed

    def padded(self, size: int) -> Self:
        """Pads to whole tiles. Added queries repeat the last one, and no query attends to an added key."""
        added_queries = -len(self.indices) % size
        added_keys = -len(self.ends) % size
        query_columns = [
            torch.cat([column, column[-1:].expand(added_queries)])
            for column in (self.indices, self.anchors, self.window_starts)
        ]
        key_columns = [
            pad(column, (0, added_keys)) for column in (self.ends, self.trunk_ends, self.positions)
        ]
        return type(self)(*query_columns, *key_columns)
