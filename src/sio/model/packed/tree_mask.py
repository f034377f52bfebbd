"""Which keys each query sees, in a few integers a token. Masks are made from these on the device.

In depth-first order a token's descendants follow it without a gap. So a key is an ancestor of a query if the
query lies between the key and the key's end. For a key of the trunk, the query's anchor stands in for it.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sio.model.packed.prefix_tree import PrefixTree

_NO_WINDOW = 2**30


class TreeMask(NamedTuple):
    """Keys are the trunk's tokens and then the tree's own."""

    # By query:
    places: Tensor
    anchors: Tensor
    earliest: Tensor  # the first position in its window
    # By key. Of its two ends, one is zero:
    ends: Tensor
    trunk_ends: Tensor
    positions: Tensor

    @classmethod
    def of(cls, tree: PrefixTree, window: int | None) -> Self:
        trunk = tree.trunk or PrefixTree(())
        columns = (
            tree.offset + np.arange(len(tree.tokens)),
            tree.anchors,
            tree.positions + 1 - (window or _NO_WINDOW),
            np.pad(tree.ends, (tree.offset, 0)),
            np.pad(trunk.ends, (0, len(tree.tokens))),
            np.concatenate([trunk.positions, tree.positions]),
        )
        return cls(*(torch.from_numpy(column).int() for column in columns))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(column.to(device) for column in self))

    def of_queries(self, span: slice) -> Self:
        return self._replace(
            places=self.places[span], anchors=self.anchors[span], earliest=self.earliest[span]
        )

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        place, anchor = self.places[query], self.anchors[query]
        own = (key <= place) & (place < self.ends[key])
        in_trunk = (key <= anchor) & (anchor < self.trunk_ends[key])
        return (own | in_trunk) & (self.positions[key] >= self.earliest[query])

    def keys_for(self, queries: slice) -> Tensor:
        """The keys that a run of queries may see, so that its cost grows with depth alone."""
        keys, places = torch.arange(len(self.ends)), self.places[queries]
        anchors = self.anchors[queries].unique()[:, None]
        own = (keys <= places[-1]) & (places[0] < self.ends)
        in_trunk = ((keys <= anchors) & (anchors < self.trunk_ends)).any(0)
        return keys[(own | in_trunk) & (self.positions >= self.earliest[queries].min())]

    def tiles(self, size: int) -> tuple[Tensor, Tensor]:
        """[query tiles, key tiles] twice: where a query may see a key, and where all surely see all."""
        place, anchor, earliest = (own.view(-1, 1, size).aminmax(dim=-1) for own in self[:3])
        end, trunk_end, position = (own.view(1, -1, size).aminmax(dim=-1) for own in self[3:])
        first = torch.arange(0, len(self.ends), size)
        last = first + size - 1
        some = (first <= place.max) & (place.min < end.max) | (first <= anchor.max) & (
            anchor.min < trunk_end.max
        )
        every = (last <= place.min) & (place.max < end.min) | (last <= anchor.min) & (
            anchor.max < trunk_end.min
        )
        return some & (position.max >= earliest.min), every & (position.min >= earliest.max)

    def padded(self, size: int) -> Self:
        """To whole tiles. Added queries repeat the last, and no query sees an added key."""
        by_query = (torch.cat([own, own[-1:].expand(-len(own) % size)]) for own in self[:3])
        by_key = (torch.nn.functional.pad(own, (0, -len(own) % size)) for own in self[3:])
        return type(self)(*by_query, *by_key)
