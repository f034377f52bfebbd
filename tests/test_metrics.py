import random

import pytest

from sio.evaluation.control import sampling_controls
from sio.evaluation.guards import collapsed, warnings_for
from sio.evaluation.intervals import change, estimate, estimate_all
from sio.evaluation.records import Record, VariantRecord


def record(target, *answers):
    return Record(
        question="q", target=target, variants=[VariantRecord(prompt="", answers=list(a)) for a in answers]
    )


def values(records):
    return {name: found.value for name, found in estimate_all(records).items()}


def test_the_papers_table_2():
    before, after = values([record("2", [None, None], "24")]), values([record("2", "22", "22")])
    assert (before["jaccard_distance"], before["accuracy_difference"], before["accuracy"]) == (1, 1, 0.5)
    assert (after["jaccard_distance"], after["accuracy_difference"], after["accuracy"]) == (0, 0, 1)


def test_each_metric_by_hand():
    records = [
        record("a", "ab", "ba", "bb"),
        record("a", "aa", "aa", ["a", None]),
        record("a", *[[None, None]] * 3),
    ]
    found = values(records)
    assert found.pop("self_inconsistency") is None
    assert {name: value for name, value in found.items() if value is not None} == pytest.approx(
        {
            "accuracy": (2 / 3 + 1 + 0) / 3,
            "pass_at_1": (2 + 5 + 0) / 18,
            "worst_variant_accuracy": 1 / 3,
            "flip_rate": 1 / 3,
            "accuracy_difference": (2 / 3) / 3,
            "jaccard_distance": (1 / 3) / 3,
            "top_answer_share": 5 / 9,
        }
    )


def test_questions_without_targets_get_the_metrics_that_need_none():
    found = values([record(None, "a", "b"), record(None, [None], [None])])
    assert (found["accuracy"], found["worst_variant_accuracy"], found["flip_rate"]) == (None, None, 0.5)
    assert values([record(None, "a", "b"), record("a", "a", "a")])["accuracy"] == 1


def flips(rng, rate, count):
    return [record("a", "a", "b" if rng.random() < rate else "a") for _ in range(count)]


@pytest.mark.parametrize(("rate", "count"), [(0.3, 60), (0.03, 40)])
def test_intervals_cover_at_their_stated_rate(rate, count):
    rng = random.Random(0)
    intervals = [estimate("flip_rate", flips(rng, rate, count)) for _ in range(200)]
    assert sum(found.low <= rate <= found.high for found in intervals) / 200 >= 0.92


def test_verdicts_are_paired_and_rarely_given_for_noise():
    rng = random.Random(0)
    verdicts = [change("flip_rate", flips(rng, 0.3, 60), flips(rng, 0.3, 60)).verdict for _ in range(100)]
    assert verdicts.count("cannot tell") >= 92
    before = flips(rng, 0.5, 60)
    mended = sorted(range(60), key=lambda index: not before[index].flipped)[:6]
    after = [record("a", "a", "a") if index in mended else old for index, old in enumerate(before)]
    found = change("flip_rate", before, after)
    assert found.verdict == "better" and found.after.high > found.before.low
    assert change("accuracy", after, before).verdict == "worse"


def sampled(rng, weights_by_variant, questions=40):
    return [
        record("a", *(rng.choices("abc", weights, k=4) for weights in weights_by_variant))
        for _ in range(questions)
    ]


def test_an_invariant_sampler_has_flips_and_is_rarely_called_sensitive():
    rng = random.Random(0)
    controls = [sampling_controls(sampled(rng, [[3, 2, 1]] * 2))["flip_rate"] for _ in range(100)]
    assert min(control.value for control in controls) > 0.2
    assert sum(control.exceeded for control in controls) <= 5
    assert all(c.exceeded for c in sampling_controls(sampled(rng, [[8, 1, 1], [1, 8, 1]])).values())


def test_collapse_is_one_answer_past_what_the_targets_call_for():
    balanced = [record("ab"[n % 2], "a", "a") for n in range(40)]
    assert collapsed(balanced) and collapsed([record(None, "a", "a")] * 40)
    assert warnings_for(balanced, estimate_all(balanced))[0].startswith("Collapse")
    assert not collapsed([record(t, t, t) for t in "a" * 38 + "bb"])


def test_targets_that_are_all_one_value_are_called_out():
    records = [record("a", "a", "b")] * 5
    assert any("Every target is 'a'" in warning for warning in warnings_for(records, estimate_all(records)))
