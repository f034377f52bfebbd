"""Drawing a question's demonstrations, and then its variants."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import count, islice
from typing import TypeVar

from sio.prompts.noise import CustomNoise, Spelling
from sio.prompts.orders import DemonstrationOrder, ItemOrder, OptionOrder
from sio.prompts.question import Question
from sio.prompts.variant import Randomness, Variant, VariantKind
from sio.support.errors import InvalidRow, UserError
from sio.support.seeds import rng_of

KINDS: tuple[type[VariantKind], ...] = (
    DemonstrationOrder,
    OptionOrder,
    Spelling,
    CustomNoise,
    ItemOrder,
)

Seen = TypeVar("Seen", bound=Hashable)


def draw_demonstrations(strata: Sequence[Sequence[Question]], shots: int, seed: object) -> list[Question]:
    """Labels take turns, as in a prompt that someone chose. The question has no say, so nothing leaks."""
    rng = rng_of("demonstrations", seed)
    drawn = [rng.sample(stratum, min(shots, len(stratum))) for stratum in rng.sample(strata, len(strata))]
    chosen = [stratum[turn] for turn in range(shots) for stratum in drawn if turn < len(stratum)][:shots]
    rng.shuffle(chosen)
    return chosen


def default_variant_count(noise: Sequence[str], shots: int, default: int) -> int:
    """Fewer than the default, where the demonstrations have fewer orders."""
    return min(default, max(2, math.factorial(shots))) if set(noise) == {"order"} else default


def distinct_variants(
    first: Variant, noise: Sequence[str], wanted: int, seed: object, as_seen: Callable[[Variant], Seen]
) -> dict[Seen, Variant]:
    """Variants that differ in what the model gets, by what it gets."""
    if set(noise) == {"order"} and wanted > (orders := math.factorial(len(first.order))):
        raise UserError(
            f"{len(first.order)} demonstrations have {orders} order(s), fewer than the "
            f"{wanted} variants asked for. Lower --variants or raise --shots."
        )
    found: dict[Seen, Variant] = {}
    kinds = [made for kind in sorted(KINDS, key=lambda kind: kind.stage) if (made := kind(noise, seed)).asked]
    seen = cache(as_seen)
    for variant in islice(_variants(first, kinds, seed), 20 * wanted + 100):
        found.setdefault(seen(variant), variant)
        if len(found) == wanted:
            return found
    if any(kind.may_run_out for kind in kinds):
        return found
    raise InvalidRow(
        f"{first.question.source.place} has only {len(found)} distinct variants, not {wanted}. "
        "Lower --variants, raise --shots, or add another kind of --noise."
    )


def _variants(first: Variant, kinds: Sequence[VariantKind], seed: object) -> Iterator[Variant]:
    yield first
    for index in count(1):
        variant, rng = first, _randomness(seed, index)
        for kind in kinds:
            variant = kind.vary(variant, rng)
        yield variant


def _randomness(seed: object, index: int) -> Randomness:
    return cache(lambda question: rng_of("noise", seed, index, question.text))
