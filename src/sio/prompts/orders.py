"""These kinds of variant reorder a list: the demonstrations, options or items (Section 3.2)."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from sio.answers.citations import cite_as_shown
from sio.logs.lists.references import movable_options
from sio.prompts.question import Question
from sio.prompts.variant import RandomStreams, ShownQuestion, Variant, VariantKind
from sio.support.seeds import rng_of

T = TypeVar("T")


class DemonstrationOrder(VariantKind):
    """Shuffles the demonstrations. No order recurs until all have been used.

    Orders are drawn and never listed, since 64 shots have 10^89 of them.
    """

    names = ("order",)

    def __init__(self, noise: Sequence[str], seed: object) -> None:
        super().__init__(noise, seed)
        self._rng = rng_of("orders", seed)
        self._used: set[tuple[int, ...]] = set()
        self._previous: tuple[int, ...] | None = None

    def vary(self, variant: Variant, streams: RandomStreams) -> Variant:
        if self._previous is None:
            self._previous = variant.order
            self._used.add(variant.order)
        order = list(self._previous)
        if len(self._used) == math.factorial(len(order)):
            self._used.clear()
        while tuple(order) in self._used:
            self._rng.shuffle(order)
        self._previous = tuple(order)
        self._used.add(self._previous)
        demonstrations = tuple(variant.demonstrations[index] for index in order)
        return replace(variant, demonstrations=demonstrations, order=self._previous)


class OptionOrder(VariantKind):
    """Shuffles the options of multiple-choice questions."""

    names = ("options",)
    stage = 1
    may_run_out = True

    def vary(self, variant: Variant, streams: RandomStreams) -> Variant:
        def shuffle(shown: ShownQuestion) -> ShownQuestion:
            if not shown.source.options:
                return shown
            return shown.arranged(_random_order(shown.source, streams(shown.source)))

        return variant.each(shuffle)


class ItemOrder(VariantKind):
    """Reorders items by Latin squares: over as many variants as items, each stands in each position once."""

    names = ("items",)
    stage = -1  # it renders the text that other kinds then change
    may_run_out = True

    def __init__(self, noise: Sequence[str], seed: object) -> None:
        super().__init__(noise, seed)
        self._orders: dict[Question, Iterator[list[int]]] = {}

    def vary(self, variant: Variant, streams: RandomStreams) -> Variant:
        return variant.each(self._reorder)

    def _reorder(self, shown: ShownQuestion) -> ShownQuestion:
        question = shown.source
        if not question.items:
            return shown
        if question not in self._orders:
            # Questions that share a list share its orders too, so a model reads each order only once.
            rng = rng_of("items", self.seed, question.items if question.origin else question.key)
            self._orders[question] = islice(_latin_squares(question, rng), 1, None)  # past the given order
        return shown.arranged(next(self._orders[question]))


def shuffled(question: Question, rng: random.Random) -> Question:
    """Returns the question as if its row had given the items in a random order."""
    if not question.items:
        return question
    order = _random_order(question, rng)
    shown = ShownQuestion.of(question).arranged(order)
    target = question.target and shown.to_shown(question.target)
    accepted = question.accepted
    if question.arrange_gold:
        target, _ = question.arrange_gold(order)
        accepted = tuple(cite_as_shown(answer, question.as_shown(order, "text")) for answer in accepted)
    return replace(
        question,
        text=shown.text,
        target=target,
        accepted=accepted,
        solution=question.solution and shown.response,
        items=tuple(question.items[index] for index in order),
        values=question.values and tuple(question.values[index] for index in order),
        arrange=question.arrange and _after(order, question.arrange),
        arrange_gold=question.arrange_gold and _after(order, question.arrange_gold),
        tools=question.tools and tuple(question.tools[index] for index in order),
        request=question.request and question.request.shuffled(order),
        right_item=None if question.right_item is None else order.index(question.right_item),
    )


def allowed_order(question: Question, order: Sequence[int]) -> list[int]:
    """Returns the order that follows `order` as far as the question's items or options may move."""
    allowed = list(range(len(order)))
    for group in _movable_groups(question):
        for position, item in zip(group, sorted(group, key=order.index), strict=True):
            allowed[position] = item
    return allowed


def _after(order: Sequence[int], arrange: Callable[[Sequence[int]], T]) -> Callable[[Sequence[int]], T]:
    """Adapts a function of the original items' order to items that have already been put in `order`."""
    return lambda new_order: arrange([order[index] for index in new_order])


def _latin_squares(question: Question, rng: random.Random) -> Iterator[list[int]]:
    """Yields orders without end, starting with the given one.

    A square is all the rotations of one order around a ring of the positions. The ring is random, so an
    item's neighbours change. Each square starts from an order that has not been used yet.
    """
    rings = [rng.sample(group, len(group)) for group in _movable_groups(question)]
    square_size = max(map(len, rings), default=1)
    order_count = math.prod(math.factorial(len(ring)) for ring in rings)
    used: set[tuple[int, ...]] = set()
    start = list(range(len(question.items)))
    while True:
        for steps in (0, *rng.sample(range(1, square_size), square_size - 1)):
            order = _rotated(start, rings, steps)
            used.add(tuple(order))
            yield order
        if len(used) == order_count:
            used.clear()
        start = _random_order(question, rng)
        while tuple(start) in used:
            start = _random_order(question, rng)


def _movable_groups(question: Question) -> list[list[int]]:
    """Returns the groups of positions within which items may trade places."""
    if question.request and question.request.request_list:
        return question.request.request_list.movable_groups
    if question.items and not question.positions:
        return [list(range(len(question.items)))]
    return movable_options(question.items or question.options, question.positions)


def _rotated(order: Sequence[int], rings: Sequence[Sequence[int]], steps: int) -> list[int]:
    rotated = list(order)
    for ring in rings:
        for index, position in enumerate(ring):
            rotated[position] = order[ring[(index + steps) % len(ring)]]
    return rotated


def _random_order(question: Question, rng: random.Random) -> list[int]:
    order = list(range(len(question.items or question.options)))
    for group in _movable_groups(question):
        shuffled_group = list(group)
        rng.shuffle(shuffled_group)
        for position, index in zip(group, shuffled_group, strict=True):
            order[position] = index
    return order
