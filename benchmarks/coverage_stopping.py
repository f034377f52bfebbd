"""This measures whether an interval still holds the truth when the audit stops early, and what that costs."""

import math
import random
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from sio.evaluation.gates import parse_requirements
from sio.evaluation.intervals import clopper_pearson
from sio.evaluation.metrics import DISAGREEMENT
from sio.evaluation.stopping import next_look, should_stop, tail_after_stopping
from sio.storage.records import Record, VariantRecord

MARGIN = 0.05
_BATCH = 25
_NEGLIGIBLE_CHANCE = 1e-7


class Stopped(NamedTuple):
    covered: float
    """The share of audits whose interval holds the true disagreement."""
    questions: float
    """How many they asked, on average."""


def simulate_stopping(swayed_share: float, variants: int, trials: int, total: int = 2000) -> Stopped:
    """On a swayed question, one of the variants gives another answer than the rest."""
    steady = _record("a" * variants)
    swayed = _record("b" + "a" * (variants - 1))
    truth = swayed_share * 2 / variants
    rule = (MARGIN, (), total)
    outcomes = []
    for trial in range(trials):
        rng = random.Random(trial)
        records: list[Record] = []
        while len(records) < total and not (records and should_stop(records, *rule)):
            records += [swayed if rng.random() < swayed_share else steady for _ in range(_BATCH)]
        estimate = DISAGREEMENT.estimate(records, tail_after_stopping(records, *rule))
        outcomes.append(Stopped(estimate.low <= truth <= estimate.high, len(records)))
    return Stopped(*map(fmean, zip(*outcomes, strict=True)))


def exact_stopping(rates: np.ndarray, margin: float = MARGIN) -> list[Stopped]:
    """Works the same out exactly for two variants, with a look at the margin after every single question."""
    tail = tail_after_stopping([], margin, (), total=10**6)
    covered = np.zeros(len(rates))
    questions = np.zeros(len(rates))
    chance_of_flips = np.ones((1, len(rates)))  # by the number of flips so far, in audits that still go on
    while chance_of_flips.any():
        count = len(chance_of_flips)
        steady = np.pad(chance_of_flips * (1 - rates), ((0, 1), (0, 0)))
        chance_of_flips = steady + np.pad(chance_of_flips * rates, ((1, 0), (0, 0)))
        for flips in np.flatnonzero(chance_of_flips.any(1)):
            low, high = clopper_pearson(flips, count, tail)
            if (high - low) / 2 <= margin:
                covered += chance_of_flips[flips] * ((low <= rates) & (rates <= high))
                questions += chance_of_flips[flips] * count
                chance_of_flips[flips] = 0
    return [Stopped(*pair) for pair in zip(covered, questions, strict=True)]


def exact_gate(rates: np.ndarray, gate: str, total: int) -> list[Stopped]:
    """Works out exactly, for two variants, what comes of stopping once a gate is decided."""
    steady = _record("aa")
    swayed = _record("ab")
    # The answers vary from question to question, so that the model does not count as collapsed.
    steady_ones = [steady, _record("bb")] * total
    rule = (None, parse_requirements(gate), total)
    covered = np.zeros(len(rates))
    questions = np.zeros(len(rates))
    chance_of_flips = np.ones((1, len(rates)))
    count = 0
    while count < total:
        added = min(total, next_look(count)) - count
        count += added
        new_flips = binom.pmf(np.arange(added + 1)[:, None], added, rates)
        columns = [np.convolve(*pair) for pair in zip(chance_of_flips.T, new_flips.T, strict=True)]
        chance_of_flips = np.stack(columns, 1)
        for flips in np.flatnonzero(chance_of_flips.max(1) > _NEGLIGIBLE_CHANCE):
            records = [swayed] * flips + steady_ones[: count - flips]
            if count == total or should_stop(records, *rule):
                estimate = DISAGREEMENT.estimate(records, tail_after_stopping(records, *rule))
                covered += chance_of_flips[flips] * ((estimate.low <= rates) & (rates <= estimate.high))
                questions += chance_of_flips[flips] * count
                chance_of_flips[flips] = 0
    return [Stopped(*pair) for pair in zip(covered, questions, strict=True)]


def report(trials: int) -> None:
    def show(name: str, outcome: Stopped) -> None:
        print(f"{name:64} {outcome.covered:8.1%} {math.ceil(outcome.questions):10}", flush=True)

    print(f"{'':64}  covered  questions")
    rates = np.arange(1001) / 2000
    exact = dict(zip(rates, exact_stopping(rates), strict=True))
    worst = min(exact, key=lambda rate: exact[rate].covered)
    for rate in (0, 0.05, 0.1, 0.25, 0.5, worst):
        show(f"Margin {MARGIN}, 2 variants, disagreement {rate}, exactly", exact[rate])
    for disagreement in (0.05, 0.1, 0.25):
        outcome = simulate_stopping(2 * disagreement, 4, trials)
        show(f"Margin {MARGIN}, 4 variants, disagreement {disagreement}", outcome)
    gate = "disagreement<=0.1"
    exact = dict(zip(rates, exact_gate(rates, gate, total=800), strict=True))
    worst = min(exact, key=lambda rate: exact[rate].covered)
    for rate in (0.02, 0.1, 0.25, worst):
        show(f"Gate {gate} on 800 questions, disagreement {rate}, exactly", exact[rate])


def _record(answers: str) -> Record:
    variants = [VariantRecord(prompt="", answers=[answer]) for answer in answers]
    return Record(question="", target=None, variants=variants)
