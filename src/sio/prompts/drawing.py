"""Draws a question's demonstrations, and then the variants of its prompt."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import count, islice
from typing import TypeVar

from sio.prompts.noise import CustomNoise, SpellingNoise
from sio.prompts.orders import DemonstrationOrder, ItemOrder, OptionOrder
from sio.prompts.question import Question
from sio.prompts.variant import RandomStreams, Variant, VariantKind
from sio.support.errors import InvalidRow, UserError
from sio.support.seeds import rng_of

KINDS: tuple[type[VariantKind], ...] = (
    DemonstrationOrder,
    OptionOrder,
    SpellingNoise,
    CustomNoise,
    ItemOrder,
)

# Draws may repeat one another, so more are made than there are variants to find.
_DRAWS_PER_VARIANT = 20
_EXTRA_DRAWS = 100

Rendered = TypeVar("Rendered", bound=Hashable)
"""A variant in the form that a model gets it, such as text or token ids."""


def draw_demonstrations(strata: Sequence[Sequence[Question]], shots: int, seed: object) -> list[Question]:
    """Draws from each label's stratum in turn, so that the labels are balanced.

    The draw does not depend on the question, so it cannot leak the answer.
    """
    rng = rng_of("demonstrations", seed)
    shuffled_strata = rng.sample(strata, len(strata))
    samples = [rng.sample(stratum, min(shots, len(stratum))) for stratum in shuffled_strata]
    interleaved = []
    for turn in range(shots):
        interleaved += [sample[turn] for sample in samples if turn < len(sample)]
    chosen = interleaved[:shots]
    rng.shuffle(chosen)
    return chosen


def default_variant_count(noise: Sequence[str], shots: int, default: int) -> int:
    """Returns `default`, or fewer if the demonstrations do not have that many orders."""
    if set(noise) != {"order"}:
        return default
    return min(default, max(2, math.factorial(shots)))


def distinct_variants(
    first: Variant, noise: Sequence[str], wanted: int, seed: object, render: Callable[[Variant], Rendered]
) -> dict[Rendered, Variant]:
    """Returns `wanted` variants that differ once they are rendered, keyed by their rendering.

    `first` is the first of them. A short list of items or options gives as many variants as it has orders.
    """
    order_count = math.factorial(len(first.order))
    if set(noise) == {"order"} and wanted > order_count:
        raise UserError(
            f"{len(first.order)} demonstrations have {order_count} order(s), fewer than the "
            f"{wanted} variants asked for. Lower --variants or raise --shots."
        )
    all_kinds = [kind(noise, seed) for kind in sorted(KINDS, key=lambda kind: kind.stage)]
    kinds = [kind for kind in all_kinds if kind.requested]
    render_once = cache(render)
    variants: dict[Rendered, Variant] = {}
    for variant in islice(_draw_variants(first, kinds, seed), _DRAWS_PER_VARIANT * wanted + _EXTRA_DRAWS):
        variants.setdefault(render_once(variant), variant)
        if len(variants) == wanted:
            return variants
    if any(kind.may_run_out for kind in kinds):
        return variants
    raise InvalidRow(
        f"{first.question.source.place} has only {len(variants)} distinct variants, not {wanted}. "
        "Lower --variants, raise --shots, or add another kind of --noise."
    )


def _draw_variants(first: Variant, kinds: Sequence[VariantKind], seed: object) -> Iterator[Variant]:
    yield first
    for index in count(1):
        streams = _random_streams(seed, index)
        variant = first
        for kind in kinds:
            variant = kind.vary(variant, streams)
        yield variant


def _random_streams(seed: object, index: int) -> RandomStreams:
    return cache(lambda question: rng_of("noise", seed, index, question.text))
