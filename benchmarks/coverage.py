"""This measures how often the intervals and the verdict are right, on simulated models whose truth is known.

Run it as `python -m benchmarks.coverage [intervals] [comparer] [stopping] [--trials N]`.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from benchmarks import coverage_comparer, coverage_stopping
from sio.evaluation.intervals import estimate_difference, estimate_mean

_CLUSTER_SIZES = {
    "5 clusters of 8": [8] * 5,
    "48 clusters of 8": [8] * 48,
    "20 clusters of 1 to 20": list(range(1, 21)),
}
_CONCENTRATIONS = {"loose": 10, "tight": 0.1}
_MEAN_DIVERGENCE = 0.01


class World(NamedTuple):
    name: str
    truth: float
    draw: Callable[[Generator, float], np.ndarray]
    """Draws a value for each question, from a model with this mean."""
    clusters: list[int] | None = None
    share: bool = True


class Coverage(NamedTuple):
    """Each is a share of the trials."""

    covered: float
    difference_covered: float
    """The difference is between the model and one with half its mean."""
    called_different: float
    """The model was called different from a second one with the same mean."""


def worlds() -> Iterator[World]:
    for count, rate in product((5, 20, 200), (0.005, 0.05, 0.5)):
        sizes = [1] * count
        yield World(f"{count} questions, yes or no, rate {rate}", rate, partial(_shares, sizes, 1, None))
        yield World(f"{count} questions, 4 variants, rate {rate}", rate, partial(_shares, sizes, 4, 1))
    for layout, rate, likeness in product(_CLUSTER_SIZES, (0.02, 0.3), _CONCENTRATIONS):
        sizes = _CLUSTER_SIZES[layout]
        clusters = np.repeat(range(len(sizes)), sizes).tolist()
        draw = partial(_shares, sizes, 1, _CONCENTRATIONS[likeness])
        yield World(f"{layout}, {likeness}, rate {rate}", rate, draw, clusters)
    for count, shape in product((5, 20, 200), (0.2, 2)):
        draw = partial(_divergences, count, shape)
        yield World(f"{count} divergences, gamma of shape {shape}", _MEAN_DIVERGENCE, draw, share=False)


def simulate(world: World, trials: int) -> Coverage:
    rng = np.random.default_rng(0)
    compare = partial(estimate_difference, clusters=world.clusters, reach=1 if world.share else None)
    outcomes = []
    for _ in range(trials):
        values = world.draw(rng, world.truth)
        from_equal = compare(values - world.draw(rng, world.truth))
        from_half = compare(values - world.draw(rng, world.truth / 2))
        alone = estimate_mean(values, world.clusters, world.share)
        outcomes.append(
            Coverage(
                covered=alone.low <= world.truth <= alone.high,
                difference_covered=from_half.low <= world.truth / 2 <= from_half.high,
                called_different=not from_equal.low <= 0 <= from_equal.high,
            )
        )
    return Coverage(*np.mean(outcomes, 0))


def report(trials: int) -> None:
    print(f"{'':48}  covered  difference  called different")
    for world in worlds():
        print(f"{world.name:48}", *(f"{share:9.1%}" for share in simulate(world, trials)), flush=True)


def _shares(
    sizes: list[int], variants: int, concentration: float | None, rng: Generator, rate: float
) -> np.ndarray:
    """Each cluster has a rate of its own. The lower the concentration, the nearer that is to 0 or 1."""
    rates = np.full(len(sizes), rate)
    if concentration is not None:
        rates = rng.beta(concentration * rate, concentration * (1 - rate), len(sizes))
    return rng.binomial(variants, np.repeat(rates, sizes)) / variants


def _divergences(count: int, shape: float, rng: Generator, mean: float) -> np.ndarray:
    return rng.gamma(shape, mean / shape, count)


def main() -> None:
    parts = {"intervals": report, "comparer": coverage_comparer.report, "stopping": coverage_stopping.report}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"Any of {', '.join(parts)}.")
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.trials)


if __name__ == "__main__":
    main()
