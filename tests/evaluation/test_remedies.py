"""Remedies and advice, on simulated models whose faults are known."""

from itertools import permutations

import numpy as np
import pytest
from scipy.special import softmax

from sio import Task
from sio.evaluation.advice import advise
from sio.evaluation.metrics import METRICS
from sio.evaluation.remedies import study_remedies
from sio.evaluation.sampling_noise import sampling_controls
from sio.storage.records import Record, VariantRecord

TASK = Task(labels="a,b", answer="label", demos="demos.csv", shots=4)
ORDERS = list(map(list, permutations(range(4))))


def simulated(bias, jitter=0.0, skill=1.5, count=200, share=0.5, seed=0):
    """The log-odds of `a` are the question's own, plus each order's bias, plus noise."""
    rng, records = np.random.default_rng(seed), []
    for n in range(count):
        target = "ab"[rng.random() > share]
        odds = (
            skill * (1 if target == "a" else -1) + rng.normal() + bias + jitter * rng.normal(size=len(bias))
        )
        variants = [
            VariantRecord(
                prompt="",
                answers=["ab"[int(own < 0)]],
                order=order,
                probabilities=dict(zip("ab", softmax([own, 0]).tolist(), strict=True)),
            )
            for own, order in zip(odds, ORDERS, strict=False)
        ]
        records.append(Record(question=str(n), target=target, form="label", variants=variants))
    return records


def studied(records, task=TASK, **options):
    remedies = study_remedies(records, task, dict.fromkeys(task.labels or (), 1))
    metrics = {name: METRICS[name].estimate(records) for name in ("disagreement", "accuracy")}
    return remedies, advise(remedies, records, metrics, sampling_controls(records), **options)


def unlabelled(records):
    return [record.model_copy(update={"target": None}) for record in records]


def answered(target, *answers, **more):
    variants = [
        VariantRecord(prompt="", answers=[answer], responses=[""], order=order)
        for answer, order in zip(answers, ORDERS, strict=False)
    ]
    return Record(question="q", target=target, variants=variants, **more)


def test_label_bias_calls_for_calibration():
    remedies, advice = studied(simulated(np.array([3, -3, 2.5, 4]), jitter=0.3))
    own = remedies["calibration"]
    assert (advice.remedy, own.passes) == ("calibration", 1) and own.gain.low > 0.2
    assert 0 < own.flips.value < 0.1 < remedies["as_is"].flips.value


@pytest.mark.slow
def test_noise_calls_for_a_vote_whose_flips_are_measured():
    remedies, advice = studied(simulated(np.zeros(16), jitter=3))
    assert remedies[advice.remedy].passes == 8 and not remedies[advice.remedy].calibrated
    assert 0.05 < remedies["vote"].flips.value < remedies["as_is"].flips.value
    assert remedies["full_vote"].flips.value is None and remedies["full_vote"].passes == 16


def test_calibration_reads_no_targets_and_is_not_advised_where_the_mix_is_skewed():
    records = simulated(np.zeros(4), share=0.95, skill=2.5)
    (remedies, advice), (blind, _) = studied(records), studied(unlabelled(records))
    assert remedies["calibration"].gain.high < -0.2 and advice.remedy == "nothing"
    assert blind["calibration"].flips == remedies["calibration"].flips and "best_order" not in blind


def test_without_targets_calibration_is_never_advised_for_its_steadiness():
    remedies, advice = studied(unlabelled(simulated(np.array([3, -3, 2.5, -4]))))
    assert (
        remedies["calibration"].flips.value == 0
        and not remedies.get(advice.remedy, remedies["as_is"]).calibrated
    )


def test_the_best_order_is_scored_on_questions_that_did_not_choose_it():
    lucky = [answered("a", *"bab"), answered("a", *"bba"), answered("b", *"aba"), answered("b", *"aab")] * 10
    assert studied(lucky)[0]["best_order"].accuracy.value == 0
    twins = [
        answered("a", *own, cluster=str(n)) for n, own in enumerate(["bab", "bba"] * 5) for _ in range(2)
    ]
    assert studied(twins)[0]["best_order"].accuracy.value == 0
    remedies, advice = studied([answered(t, "x", "y", t) for t in "ab" * 10])
    assert (advice.remedy, remedies["best_order"].order, remedies["best_order"].flips.value) == (
        "best_order",
        ORDERS[2],
        1,
    )


@pytest.mark.slow
def test_the_best_of_many_equal_orders_is_seldom_advised():
    rng = np.random.default_rng(0)

    def audit():
        return [
            answered(t, *np.where(rng.random(12) < 0.5, t, rng.integers(99, size=12).astype(str)))
            for t in "ab" * 20
        ]

    assert sum(studied(audit())[0]["best_order"].gain.low > 0 for _ in range(30)) <= 2


def test_a_remedy_that_collapses_is_not_advised():
    remedies, advice = studied([answered("ab"[n % 2], "ab"[n // 2 % 2], *"aaaaa") for n in range(1000)])
    assert remedies["vote"].flips.value == 0 and remedies["vote"].collapsed and advice.remedy == "training"


@pytest.mark.parametrize(
    ("records", "remedy", "words"),
    [
        ([answered(t, t, t) for t in "ab" * 30], "nothing", "few answers flip"),
        ([answered(t, t, t) for t in "ab" * 3], "nothing", "too few questions"),
        ([answered(t, None, None) for t in "ab" * 30], "nothing", "lack answers"),
        ([answered(t, "a", "a") for t in "ab" * 30], "training", "collapsed"),
        ([answered(None, "a", "a")] * 60, "nothing", "by eye"),
        ([answered(t, "a", "b") for t in "ab" * 30], "training", "no cheaper remedy"),
        ([answered(t, "a", "b", repeats=[["b"]]) for t in "ab" * 30], "nothing", "--temperature 0"),
    ],
    ids=range(7),
)
def test_where_nothing_cheap_helps(records, remedy, words):
    remedies, advice = studied(records)
    assert advice.remedy == remedy and words in advice.reason and set(remedies) <= {"as_is", "best_order"}


def test_a_judge_is_calibrated_on_the_position_that_it_names():
    def judged(n):
        target, variants = "AB"[n % 2], []
        for order in ([0, 1], [1, 0]):
            first, second = ("AB"[item] for item in order)
            share = 0.9 if first == target else 0.6
            shares = {first: share, second: 1 - share}
            variants.append(VariantRecord(prompt="", answers=[first], item_order=order, probabilities=shares))
        return Record(question=str(n), target=target, form="label", variants=variants)

    task = Task(reorder="x,y", positions="A,B", labels="A,B", answer="label")
    remedies, advice = studied(list(map(judged, range(40))), task)
    assert {name: (own.accuracy.value, own.flips.value, own.passes) for name, own in remedies.items()} == {
        "as_is": (0.5, 1, 1),
        "calibration": (1, 0, 1),
        "vote": (1, 0, 2),
        "calibrated_vote": (1, 0, 2),
    }
    assert advice.remedy == "calibration"


@pytest.mark.slow
def test_without_targets_nothing_that_changes_an_answer_is_advised():
    records = simulated(np.zeros(16), jitter=3)
    assert studied(records)[1].remedy == "vote"
    advice = studied(unlabelled(records))[1]
    assert advice.remedy == "check" and "Label a hundred rows" in advice.reason


@pytest.mark.parametrize(("items", "remedy"), [(2, "vote"), (3, "check")])
def test_without_targets_a_judges_two_items_may_still_be_swapped(items, remedy):
    def judged(choose):
        variants = []
        for order in permutations(range(items)):
            item = choose(order)
            answers = {"answers": ["ABC"[item]], "raw_answers": ["ABC"[order.index(item)]]}
            variants.append(VariantRecord(prompt="", responses=[""], item_order=list(order), **answers))
        return Record(question="q", target=None, variants=variants, tie_label="tie")

    records = [judged(min), judged(max), judged(lambda order: order[0])] * 20
    task = Task(reorder="x,y", positions="A,B", labels="A,B,tie", answer="label")
    assert studied(records, task)[1].remedy == remedy


@pytest.mark.parametrize(("second", "remedy"), [("b", "check"), ("a", "nothing")])
def test_training_is_advised_only_to_those_who_have_the_weights(second, remedy):
    records = [answered(target, "a", second) for target in "ab" * 30]
    assert studied(records)[1].remedy == "training"
    advice = studied(records, has_weights=False)[1]
    assert advice.remedy == remedy and "train" not in advice.reason.lower()
