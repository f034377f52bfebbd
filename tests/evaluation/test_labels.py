import random

import numpy as np
import pytest

from sio.evaluation.intervals import estimate_mean
from sio.evaluation.labels import confusion, f1_bias, study_answers
from sio.evaluation.metrics import METRICS
from sio.storage.records import Record, VariantRecord

F1, BALANCED = METRICS["macro_f1"], METRICS["balanced_accuracy"]


def record(target, answers, cluster=None):
    variants = [VariantRecord(prompt="", answers=[answer]) for answer in answers]
    return Record(question="q", target=target, form="label", cluster=cluster, variants=variants)


def plainly(records):
    pairs = [(r.target, v.answers[0]) for r in records for v in r.variants if r.target]
    targets, answers = zip(*pairs, strict=True)
    hits = {label: pairs.count((label, label)) for label in {*targets, *answers} - {None}}
    f1 = [2 * count / (targets.count(label) + answers.count(label)) for label, count in hits.items()]
    return np.mean(f1), np.mean([hits[label] / targets.count(label) for label in set(targets)])


@pytest.mark.parametrize("seed", range(4))
def test_means_over_labels_match_their_definitions(seed):
    rng = random.Random(seed)
    records = [record(rng.choice([*"aaabbcd", None]), rng.choices([*"aabce", None], k=3)) for _ in range(15)]
    assert [metric.mean(records) for metric in (F1, BALANCED)] == pytest.approx(plainly(records))
    assert [metric.estimate(records).value for metric in (F1, BALANCED)] == pytest.approx(plainly(records))
    known = [own for own in records if own.target]
    without = np.mean([plainly(known[:n] + known[n + 1 :])[0] for n in range(len(known))])
    assert f1_bias(records) == pytest.approx((len(known) - 1) * (without - plainly(known)[0]))


def test_one_answer_for_a_skewed_set_is_accurate_and_not_balanced():
    lazy, able = ([record(t, [said or t] * 2) for t in "a" * 180 + "b" * 20] for said in ("a", None))
    assert (METRICS["accuracy"].mean(lazy), BALANCED.mean(lazy)) == pytest.approx((0.9, 0.5))
    change = F1.change(lazy, able)
    assert (change.difference.value, change.verdict) == (pytest.approx(1 - 9 / 19), "better")
    assert F1.change(able, able).verdict == "cannot tell" and F1.estimate(able).low < 0.95


def test_each_labels_figures_by_hand():
    records = [record("a", "aa"), record("a", ["b", None]), record("b", "bb"), record(None, "bb")]
    assert confusion(records) == {"a": {"a": 1, "b": 0.5, "": 0.5}, "b": {"b": 1}}
    found = study_answers(records, "bac")
    assert {name: own.share.value for name, own in found.items()} == {
        "b": 5 / 8,
        "a": 1 / 4,
        "c": 0,
        "": 1 / 8,
    }
    b = found["b"]
    assert (b.target_share, b.recall.value, b.precision, b.f1) == pytest.approx((1 / 3, 1, 2 / 3, 0.8))
    assert (found["a"].recall.value, found["c"].precision, found["c"].f1) == (0.5, None, None)


def test_with_even_labels_the_interval_is_that_of_accuracy_and_copies_do_not_narrow_it():
    records = [record("ab"[n % 2], ["ab"[(n + (n < 10)) % 2]], str(n)) for n in range(40)]
    exact = estimate_mean([n >= 10 for n in range(40)])
    for own in (records, records * 10):
        found = BALANCED.estimate(own)
        assert (found.value, found.low, found.high) == pytest.approx((0.75, exact.low, exact.high), abs=0.01)


def test_macro_f1s_interval_holds_with_few_questions_for_each_label():
    rng, labels = random.Random(0), [str(n) for n in range(30)]

    def drawn(target):
        return record(target, [target if rng.random() < 0.5 else rng.choice(labels)])

    found = [F1.estimate(list(map(drawn, rng.choices(labels, k=80)))) for _ in range(60)]
    assert sum(own.low <= 0.5 + 0.5 / 30 <= own.high for own in found) >= 54


def test_many_questions_keep_their_value_and_a_narrow_interval():
    records = [record("a", "a"), record("b", "a"), record("b", "b"), record("a", "a")] * 600
    found = BALANCED.estimate(records)
    assert (found.value, found.n) == (pytest.approx(0.75), 2400) and 0.03 < found.high - found.low < 0.04
