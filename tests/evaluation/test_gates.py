"""A gate must hold with missing evidence counted against it."""

import pytest
from made_records import evaluation_of, record, variant

import sio


def right(count, **fields):
    return [record(target, target, target, **fields) for target in "ab" * (count // 2)]


@pytest.mark.parametrize(
    "gate",
    [
        "accuracy>=0.95",
        "pass_at_1.low>=0.9",
        "macro_f1>=0.95",
        "balanced_accuracy>=0.95",
        "worst_variant_accuracy>=0.95",
        "vote_accuracy>=0.95",
        "unparsable_share<=0.05",
        "disagreement<=0.05",
        "flip_rate.high<=0.1",
        "jaccard_distance<=0.05",
    ],
)
def test_refusing_the_hard_questions_passes_no_gate(gate):
    answered = right(60, form="label")
    assert not evaluation_of(answered, gate).unmet
    (failure,) = evaluation_of(answered + [record("a", "!", "!", form="label")] * 40, gate).unmet
    assert "counted against it" in failure


@pytest.mark.parametrize("gate", ["disagreement<=0.1", "flip_rate<=0.1", "accuracy_difference<=0.1"])
@pytest.mark.parametrize("replies", ["aa!", "aa-", "???"])
def test_a_comparison_that_could_not_be_made_counts_as_a_difference(gate, replies):
    records = [record(target, *target * 3) for target in "ab" * 30] + [record("a", *replies)] * 40
    evaluation = evaluation_of(records, gate)
    assert evaluation.metrics[gate.partition("<")[0]].value == 0 and evaluation.unmet


def test_a_refused_span_earns_no_partial_credit():
    span = variant("a", overlaps=[1.0], contained=[True])
    refused = variant("!", overlaps=[], contained=[])
    gates = ["token_f1>=0.9", "contains_answer>=0.9", "token_f1>=0.5"]
    assert len(evaluation_of([record("a", span, refused)] * 10, gates).unmet) == 2


def test_a_gate_with_room_for_the_refusals_holds_and_one_item_is_nothing_missing():
    records = right(90) + [record("a", "!", "!")] * 2 + [record("a", "a")] * 8
    assert not evaluation_of(records, ["accuracy>=0.95", "disagreement<=0.03"]).unmet


def test_consistency_is_no_evidence_from_a_collapsed_model_unless_targets_bear_it_out():
    def failures(targets):
        return evaluation_of([record(target, "a", "a") for target in targets], "disagreement<=0.05").unmet

    assert "one answer is given 100%" in failures("ab" * 20)[0]
    assert "give some of them targets" in failures([None] * 40)[0]
    assert not failures(["a"] * 10 + [None] * 30)


def test_before_and_after_rest_on_the_same_questions():
    before = evaluation_of(right(60) + [record("a", "b", "b")] * 40)
    after = evaluation_of(right(60) + [record("a", "!", "!")] * 40)
    for change in sio.compare(before, after).metrics.values():
        assert change.before.n == change.after.n == change.difference.n or change.difference.n is None
    accuracy = sio.compare(before, after).metrics["accuracy"]
    assert (accuracy.before.value, accuracy.after.value, accuracy.before.n) == (1, 1, 60)


def test_a_comparisons_gate_counts_new_refusals_and_not_those_that_both_have():
    whole = evaluation_of(right(100))
    refusing = evaluation_of(right(60) + [record(target, "!", "!") for target in "ab" * 20])
    gates = ["accuracy.difference>=-0.01", "disagreement.difference<=0.01"]
    assert len(sio.compare(whole, refusing, require=[*gates, "accuracy>=0.95"]).unmet) == 3
    assert not sio.compare(refusing, refusing, require=gates).unmet
