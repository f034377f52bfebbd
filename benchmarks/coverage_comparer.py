"""This simulates audits of sentences, with a comparer that errs, and counts how often each verdict is given.

The models word every answer anew. Their records go through the real grouping and the real verdict.
"""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

from sio.answers.kinds import make_answer_kind
from sio.evaluation.metrics import DISAGREEMENT
from sio.evaluation.sampling_noise import disagreement_control
from sio.evaluation.verdict import sensitivity
from sio.inference.meanings import merge_equivalent_answers
from sio.meaning import Comparer, GradedText, LocalComparer, TextPair
from sio.prompts.question import Question
from sio.storage.evaluation import ComparerInfo
from sio.storage.records import Record, VariantRecord

QUESTIONS = 200
SWAYED_SHARE = 0.25

FALSE_RATE = LocalComparer.false_difference_rate
MISSED_RATE = LocalComparer.missed_difference_rate
MEASURED_PAIRS = LocalComparer.measured_pairs

ERROR_PATTERNS = ("pair", "wording", "style", "question")
"""Errors fall on single pairs; on every pair with an odd wording; on the pairs between two styles of wording,
which is just how a changed fact looks; or on every pair of a question."""

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_REPLIES_IN_POPULATION = 7200
_DATA = SimpleNamespace(task=SimpleNamespace(answer="meaning"), answer_kind=make_answer_kind("meaning"))


class ComparerScenario(NamedTuple):
    variants: int
    errors: str
    rewords_repeats: bool
    """Whether the same prompt gets a new wording too. At temperature 0 it often does not."""


class SimulatedComparer(Comparer):
    """It reads the fact that a text opens with, and errs at the measured rates in one of the patterns."""

    name = "simulated"

    def __init__(self, errors: str, rng: random.Random) -> None:
        super().__init__()
        self.errors = errors
        self.luck: dict[object, float] = defaultdict(rng.random)

    def _compare(self, pairs: Sequence[TextPair]) -> list[bool]:
        verdicts = []
        for pair in pairs:
            agree = pair.first.split()[0] == pair.second.split()[0]
            verdicts.append(agree != self._errs(pair, FALSE_RATE if agree else MISSED_RATE))
        return verdicts

    def _errs(self, pair: TextPair, rate: float) -> bool:
        first, second = (self.luck[pair.question, text] for text in (pair.first, pair.second))
        if self.errors == "wording":
            return min(first, second) < 1 - math.sqrt(1 - rate)
        if self.errors == "pair":
            return self.luck[pair] < rate
        # This is spread evenly over the questions, so that even a small population has the stated rate.
        luck_of_question = int(pair.question) * _GOLDEN_RATIO % 1
        if self.errors == "style":
            return luck_of_question < 2 * rate and (first < 0.5) != (second < 0.5)
        return luck_of_question < rate

    def _grade(self, answers: Sequence[GradedText]) -> list[bool]:
        raise NotImplementedError("The simulated questions have no targets.")


def simulated_records(scenario: ComparerScenario, swayed_share: float, count: int) -> list[Record]:
    """On a swayed question, every other variant gives another fact."""
    records = []
    for number in range(count):
        is_swayed = number < swayed_share * count
        variants = []
        for index in range(scenario.variants):
            text = f"{'red' if is_swayed and index % 2 else 'blue'} in wording {index}"
            variants.append(VariantRecord(prompt="", answers=[text], full_answers=[text]))
        repeats = [list(variants[0].answers) for _ in variants[1:]]
        if scenario.rewords_repeats:
            repeats = [[f"blue once more {index}"] for index in range(len(repeats))]
        records.append(
            Record(question=str(number), target=None, form="meaning", variants=variants, repeats=repeats)
        )
    comparer = SimulatedComparer(scenario.errors, random.Random(0))
    merge_equivalent_answers(_DATA, [Question(record.question) for record in records], records, comparer)
    return records


def share_called_sensitive(population: Sequence[Record], trials: int) -> float:
    """Each trial draws its questions from the population, and measures the comparer's error rate anew."""
    rng = random.Random(0)
    called = 0
    for _ in range(trials):
        records = rng.choices(population, k=QUESTIONS)
        comparer = ComparerInfo(
            name=SimulatedComparer.name,
            false_difference_rate=sum(rng.random() < FALSE_RATE for _ in range(MEASURED_PAIRS))
            / MEASURED_PAIRS,
            missed_difference_rate=MISSED_RATE,
            measured_pairs=MEASURED_PAIRS,
        )
        control = disagreement_control(records, comparer)
        if control.exceeded:  # otherwise there is no finding, and the interval need not be taken
            metrics = {DISAGREEMENT.name: DISAGREEMENT.estimate(records)}
            called += sensitivity(metrics, {DISAGREEMENT.name: control}) == "sensitive"
    return called / trials


def report(trials: int, variant_counts: Sequence[int] = (2, 4, 12)) -> None:
    print(f"False differences {FALSE_RATE:.1%} on {MEASURED_PAIRS} pairs, and missed ones {MISSED_RATE:.1%}.")
    print(f"{'Called order-sensitive':56}    blind   swayed")
    for settings in product(variant_counts, ERROR_PATTERNS, (False, True)):
        scenario = ComparerScenario(*settings)
        count = _REPLIES_IN_POPULATION // scenario.variants
        blind = simulated_records(scenario, 0, count)
        swayed = simulated_records(scenario, 1, int(SWAYED_SHARE * count))
        populations = (blind, swayed + blind[len(swayed) :])
        repeats = "reworded" if scenario.rewords_repeats else "identical"
        name = f"{scenario.variants} variants, errors by {scenario.errors}, repeats {repeats}"
        shares = (share_called_sensitive(population, trials) for population in populations)
        print(f"{name:56}", *(f"{share:8.1%}" for share in shares), flush=True)
