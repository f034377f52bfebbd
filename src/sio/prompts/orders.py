"""The kinds of variant that reorder a list (Section 3.2)."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from sio.prompts.question import Question
from sio.prompts.references import movable
from sio.prompts.variant import Randomness, ShownQuestion, Variant, VariantKind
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
    names, stage, may_run_out = ("options",), 1, True

    def vary(self, variant: Variant, rng: Randomness) -> Variant:
        return variant.each(
            lambda s: s.arranged(_shuffle(s.source, rng(s.source))) if s.source.options else s
        )


class ItemOrder(VariantKind):
    """Latin squares: over as many variants as items, each item stands in each position once."""

    names, stage, may_run_out = ("items",), -1, True  # it renders the text that other kinds then change

    def __init__(self, noise: Sequence[str], seed: object) -> None:
        super().__init__(noise, seed)
        self._orders: dict[Question, Iterator[list[int]]] = {}

    def vary(self, variant: Variant, rng: Randomness) -> Variant:
        return variant.each(
            lambda shown: shown.arranged(self._next(shown.source)) if shown.source.items else shown
        )

    def _next(self, question: Question) -> list[int]:
        if question not in self._orders:
            # Questions that share a list share its orders too, and so the cost of reading each.
            rng = rng_of("items", self.seed, question.items if question.origin else question.key)
            self._orders[question] = islice(_latin_squares(question, rng), 1, None)
        return next(self._orders[question])


def shuffled(question: Question, rng: random.Random) -> Question:
    """The question as if its row gave the items in a random order."""
    if not question.items:
        return question
    order, arrange = _shuffle(question, rng), question.arrange
    shown = ShownQuestion.of(question).arranged(order)
    return replace(
        question,
        text=shown.text,
        target=question.target and shown.to_shown(question.target),
        solution=question.solution and shown.response,
        items=tuple(question.items[index] for index in order),
        values=question.values and tuple(question.values[index] for index in order),
        arrange=arrange and (lambda again: arrange([order[index] for index in again])),
        tools=question.tools and tuple(question.tools[index] for index in order),
        right_item=None if question.right_item is None else order.index(question.right_item),
    )


def _latin_squares(question: Question, rng: random.Random) -> Iterator[list[int]]:
    """A square turns one order round a ring of the positions. The ring is random, so neighbours change."""
    rings = [rng.sample(block, len(block)) for block in movable(question)]
    size = max(map(len, rings), default=1)
    start, seen = list(range(len(question.items))), set[tuple[int, ...]]()
    while True:
        for turn in (0, *rng.sample(range(1, size), size - 1)):
            order = list(start)
            for ring in rings:
                for index, place in enumerate(ring):
                    order[place] = start[ring[(index + turn) % len(ring)]]
            seen.add(tuple(order))
            yield order
        if len(seen) == math.prod(math.factorial(len(ring)) for ring in rings):
            seen.clear()
        while tuple(start := _shuffle(question, rng)) in seen:
            pass


def _shuffle(question: Question, rng: random.Random) -> list[int]:
    order = list(range(len(question.items or question.options)))
    for block in movable(question):
        moved = list(block)
        rng.shuffle(moved)
        for place, index in zip(block, moved, strict=True):
            order[place] = index
    return order
