"""How often the intervals hold the truth, on simulated questions: python -m benchmarks.coverage [TRIALS]"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from sio.evaluation.intervals import estimate_difference, estimate_mean


class World(NamedTuple):
    name: str
    truth: float
    draw: Callable[[Generator, float], np.ndarray]
    """A value for each question, from a model with this mean."""
    clusters: list[int] | None = None
    share: bool = True


class Outcome(NamedTuple):
    covered: float
    difference_covered: float
    """Between the model and one with half its mean."""
    called_different: float
    """From a second model of the same mean."""


def worlds() -> Iterator[World]:
    for n, rate in product((5, 20, 200), (0.005, 0.05, 0.5)):
        yield World(f"{n} questions, yes or no, rate {rate}", rate, partial(_shares, [1] * n, 1, None))
        yield World(f"{n} questions, 4 variants, rate {rate}", rate, partial(_shares, [1] * n, 4, 1))
    sizes = {
        "5 clusters of 8": [8] * 5,
        "48 clusters of 8": [8] * 48,
        "20 clusters of 1 to 20": list(range(1, 21)),
    }
    for (name, own), rate, (likeness, spread) in product(
        sizes.items(), (0.02, 0.3), {"loose": 10, "tight": 0.1}.items()
    ):
        clusters = np.repeat(range(len(own)), own).tolist()
        yield World(f"{name}, {likeness}, rate {rate}", rate, partial(_shares, own, 1, spread), clusters)
    for n, shape in product((5, 20, 200), (0.2, 2)):
        yield World(
            f"{n} divergences, gamma of shape {shape}", 0.01, partial(_divergences, n, shape), share=False
        )


def simulate(world: World, trials: int) -> Outcome:
    rng, found = np.random.default_rng(0), []
    compare = partial(estimate_difference, clusters=world.clusters, reach=1 if world.share else None)
    for _ in range(trials):
        own, equal, half = (world.draw(rng, mean) for mean in (world.truth, world.truth, world.truth / 2))
        alone, apart, alike = (
            estimate_mean(own, world.clusters, world.share),
            compare(own - half),
            compare(own - equal),
        )
        holds = (alone.low <= world.truth <= alone.high, apart.low <= world.truth / 2 <= apart.high)
        found.append((*holds, not alike.low <= 0 <= alike.high))
    return Outcome(*np.mean(found, 0))


def _shares(sizes: list[int], variants: int, spread: float | None, rng: Generator, rate: float) -> np.ndarray:
    """Each cluster has a rate of its own. The lower `spread`, the nearer that is to 0 or 1."""
    rates = (
        np.full(len(sizes), rate)
        if spread is None
        else rng.beta(spread * rate, spread * (1 - rate), len(sizes))
    )
    return rng.binomial(variants, np.repeat(rates, sizes)) / variants


def _divergences(n: int, shape: float, rng: Generator, mean: float) -> np.ndarray:
    return rng.gamma(shape, mean / shape, n)


if __name__ == "__main__":
    print(f"{'':48}  covered  difference  called different")
    for world in worlds():
        outcome = simulate(world, int(sys.argv[1]) if sys.argv[1:] else 1000)
        print(f"{world.name:48}", *(f"{share:9.1%}" for share in outcome), flush=True)
