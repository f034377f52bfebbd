"""Maps between the positions that a model sees and the items that stand in them.

A model refers to an item by its position: `[2]`, `Passage 2`, or a judge's `B`. Answers from different orders
can be compared only in item space, where each item keeps the number that it has in the order given.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

_COMPARISON = re.compile(r"(\w+)( ?(?:>>?|<<?|=) ?)(\w+)")
_MIRRORED = str.maketrans("<>", "><")


@dataclass(frozen=True)
class ShownItems:
    """A question's list, as one prompt shows it.

    >>> shown = ShownItems(order=(1, 0), items=("first", "second"), positions=("A", "B"))
    >>> shown.to_given("A")
    'B'
    """

    order: Sequence[int]
    """`order[p]` is the index, in the order given, of the item that stands at position `p`."""
    items: Sequence[str]
    """The items' texts, in the order given."""
    positions: Sequence[str] = ()
    """The label of each position, if answers name one. Otherwise positions are numbered from 1."""

    def position_named(self, name: str) -> int | None:
        """Returns the position that a label or a number from 1 refers to, if there is one."""
        if name in self.positions:
            return self.positions.index(name)
        if name.isdecimal() and len(name) <= len(str(len(self.order))) and 1 <= int(name) <= len(self.order):
            return int(name) - 1
        return None

    def item_at(self, position: int) -> int:
        """Returns the item at a position. Items with equal text count as the first of them."""
        return self.copies_of(self.order[position])[0]

    def copies_of(self, item: int) -> Sequence[int]:
        """Returns every item whose text equals this item's, itself included."""
        return self._items_by_text[self.items[item]] if item < len(self.items) else [item]

    def to_given(self, label: str, target: str | None = None, labels: Collection[str] = ()) -> str:
        """Translates a position's label into the label that its item has in the order given.

        Items with equal text are one answer, which is `target` if that is among them. A comparison such as
        `A>B` is translated too, and spelled as in `labels`. Any other label, such as a tie, is unchanged.
        """
        if label not in self.positions:
            return self._translate_comparison(label, labels, self.order)
        copies = self.copies_of(self.order[self.positions.index(label)])
        names = [self.positions[item] for item in copies]
        return target if target in names else names[0]

    def to_shown(self, label: str, labels: Collection[str] = ()) -> str:
        """Returns the label that a model must write under this order to mean `label`."""
        if label not in self.positions:
            return self._translate_comparison(label, labels, self.position_of)
        return self.positions[self.position_of[self.positions.index(label)]]

    @cached_property
    def position_of(self) -> Sequence[int]:
        """The inverse of `order`: `position_of[i]` is where item `i` stands."""
        return sorted(range(len(self.order)), key=self.order.__getitem__)

    @cached_property
    def _items_by_text(self) -> dict[str, list[int]]:
        items: dict[str, list[int]] = {}
        for index, text in enumerate(self.items):
            items.setdefault(text, []).append(index)
        return items

    def _translate_comparison(self, label: str, labels: Collection[str], mapping: Sequence[int]) -> str:
        comparison = _COMPARISON.fullmatch(label)
        if not comparison or not {comparison[1], comparison[3]} <= set(self.positions):
            return label
        left, right = (self.positions[mapping[self.positions.index(name)]] for name in comparison.group(1, 3))
        sign = comparison[2]
        mirrored = right + sign.translate(_MIRRORED) + left
        return mirrored if mirrored in labels and left + sign + right not in labels else left + sign + right


NO_ITEMS = ShownItems((), ())
"""What a prompt with no list shows."""
