"""Means over pairs of variants are right, and their cost is linear."""

import random
import tracemalloc
from itertools import combinations, permutations, product
from statistics import fmean

import pytest
from made_records import evaluation_of, record, variant

from sio import Task
from sio.evaluation.metrics import METRICS, accuracy_difference, disagreement, jaccard_distance
from sio.evaluation.orders import study_orders, study_positions
from sio.evaluation.pairs import mean_distance
from sio.evaluation.remedies import study_remedies
from sio.storage.records import VariantRecord


def mean(values):
    return fmean(values) if values else None


@pytest.mark.parametrize("seed", range(30))
def test_counting_matches_going_through_every_pair(seed):
    rng = random.Random(seed)
    samples = rng.randint(1, 3)
    replies = ["".join(rng.choices("aabc?-!", k=samples)) for _ in range(rng.randint(1, 6))]
    reply_pairs = [pair for first, second in combinations(replies, 2) for pair in product(first, second)]
    known = [(a, b) for a, b in reply_pairs if not {a, b} & {"-", "!"} and (a, b) != ("?", "?")]
    sets = [set(letters) - set("?-!") for letters in replies if set(letters) - set("-!")]
    set_pairs = [(a, b) for a, b in combinations(sets, 2) if a or b]
    expected = [
        mean([a != b for a, b in known]),
        mean([1 - len(a & b) / len(a | b) for a, b in set_pairs]),
        mean([("a" in a) != ("a" in b) for a, b in set_pairs]),
    ]
    measures = (disagreement, jaccard_distance, accuracy_difference)
    assert [measure(record("a", *replies)) for measure in measures] == pytest.approx(expected)


@pytest.mark.parametrize(("variants", "samples"), [(2, 1), (4, 1), (12, 1), (4, 8)])
def test_disagreement_does_not_grow_with_the_variants_or_the_samples(variants, samples):
    rng = random.Random(0)
    replies = ([rng.choices("ab", (9, 1))[0] * samples for _ in range(variants)] for _ in range(1500))
    records = [record(None, *letters) for letters in replies]
    assert METRICS["disagreement"].mean(records) == pytest.approx(2 * 0.9 * 0.1, abs=0.02)


def test_a_sampler_that_is_blind_to_order_is_not_called_sensitive_for_its_cut_offs():
    rng = random.Random(0)

    def samples():
        return rng.choices("ab-", (3, 1, 2), k=4)

    records = [record(None, samples(), samples(), repeats=[variant(samples()).answers]) for _ in range(300)]
    evaluation = evaluation_of(records)
    assert evaluation.verdict.finding == "sampling"
    assert evaluation.controls["disagreement"].value == pytest.approx(2 * 0.75 * 0.25, abs=0.04)


def test_a_model_is_not_called_steady_on_the_few_questions_that_it_answers():
    answered = [record(target, target, target) for target in "ab" * 40]
    assert evaluation_of(answered).verdict.finding == "steady"
    verdict = evaluation_of(answered + [record("a", "-", "-")] * 100).verdict
    assert verdict.finding == "unknown" and "Only 80 of the 180" in verdict.explanation


def test_many_distinct_values_are_paired_a_linear_number_of_times():
    pairs = []

    def distance(a, b):
        pairs.append((a, b))
        return abs(a - b) / 5040

    assert mean_distance(range(5040), distance) == pytest.approx(1 / 3, abs=0.01)
    assert len(pairs) == 5040


@pytest.mark.slow
def test_memory_and_reads_are_linear_in_the_variants(monkeypatch):
    reads = []
    top_answer = VariantRecord.top_answer.fget
    monkeypatch.setattr(VariantRecord, "top_answer", property(lambda v: reads.append(0) or top_answer(v)))

    def cost(count):
        orders = [list(order) for order in permutations(range(7))][:count]
        variants = [
            variant([f"answer {index}"], order=order, item_order=order, rankings=[order], picked=0)
            for index, order in enumerate(orders)
        ]
        records = [record("answer 0", *variants)] * 2
        reads.clear()
        tracemalloc.start()
        for metric in METRICS.values():
            metric.values(records)
        study_remedies(records, Task(demos="demos.csv", shots=7), {})
        study_orders(records, fixed=True)
        study_positions(records)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak, len(reads)

    for small, large in zip(cost(252), cost(1260), strict=True):
        assert large < 7 * small  # a square would be 25 times
