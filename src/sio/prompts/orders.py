"""The kinds of variant that reorder a list (Section 3.2)."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from sio.prompts.variant import Randomness, Shown, Variant, VariantKind
from sio.support.seeds import rng_of


class DemonstrationOrder(VariantKind):
    """No order recurs until all have come. They are drawn, never listed: 64 shots have 10^89."""

    names = ("order",)

    def __init__(self, noise: Sequence[str], seed: object) -> None:
        super().__init__(noise, seed)
        self._rng = rng_of("orders", seed)
        self._seen: dict[tuple[int, ...], None] = {}

    def vary(self, variant: Variant, rng: Randomness) -> Variant:
        self._seen = self._seen or {variant.order: None}
        order = list(next(reversed(self._seen)))
        if len(self._seen) == math.factorial(len(order)):
            self._seen.clear()
        while tuple(order) in self._seen:
            self._rng.shuffle(order)
        self._seen[tuple(order)] = None
        shown = tuple(variant.demonstrations[index] for index in order)
        return replace(variant, demonstrations=shown, order=tuple(order))


class OptionOrder(VariantKind):
    names, stage = ("options",), 1

    def vary(self, variant: Variant, rng: Randomness) -> Variant:
        return variant.each(lambda shown: _shuffled(shown, rng(shown.source)))


def _shuffled(shown: Shown, rng: random.Random) -> Shown:
    order = list(shown.item_order)
    rng.shuffle(order)
    return replace(shown, item_order=tuple(order))
