"""The comparer's own errors are not findings."""

import pytest
from made_records import evaluation_of, record, variant

import sio
from benchmarks.coverage_comparer import (
    ERROR_PATTERNS,
    SWAYED_SHARE,
    ComparerScenario,
    share_called_sensitive,
    simulated_records,
)
from sio.evaluation.advice import advise
from sio.storage.evaluation import ComparerInfo

MEASURED = ComparerInfo(name="c", false_difference_rate=0.1, missed_difference_rate=0.25, measured_pairs=500)


def sentences(differing, count=400, compared_share=1.0):
    def question(number):
        second = "other" if number < differing * count else f"fact {number}"
        return record(None, [f"fact {number}"], [second], form="meaning", compared_share=compared_share)

    return list(map(question, range(count)))


@pytest.mark.parametrize("comparer", [MEASURED, ComparerInfo(name="a judge")])
def test_differences_that_the_comparer_could_have_made_are_no_finding(comparer):
    evaluation = evaluation_of(sentences(0.1), comparer=comparer)
    assert evaluation.verdict.finding == "unknown"
    assert "10% of agreeing pairs different" in evaluation.verdict.explanation
    assert ("assumed" in evaluation.verdict.explanation) == (comparer.measured_pairs is None)
    advice = advise({}, evaluation.records, evaluation.metrics, evaluation.controls)
    assert advice.remedy == "nothing" and "comparer's errors" in advice.reason
    assert evaluation_of(sentences(0.25), comparer=comparer).verdict.finding == "sensitive"


def test_nothing_is_allowed_for_pairs_that_the_comparer_did_not_decide():
    evaluation = evaluation_of(sentences(0.1, compared_share=0), comparer=MEASURED)
    assert evaluation.verdict.finding == "sensitive" and not evaluation.controls


def test_many_questions_do_not_make_up_for_an_error_rate_that_is_uncertain():
    records = sentences(0.15, count=1000)
    barely_measured = MEASURED.model_copy(update={"measured_pairs": 50})
    assert evaluation_of(records, comparer=MEASURED).verdict.finding == "sensitive"
    assert evaluation_of(records, comparer=barely_measured).verdict.finding == "unknown"


def test_errors_that_the_samples_already_show_are_not_allowed_for_twice():
    def question(wordings):
        variants = [variant("aa", full_answers=list(pair)) for pair in wordings]
        return record(None, *variants, form="meaning", repeats=[["a", "a"]])

    for wordings, allowance in [(["wx", "yz"], 0), (["ww", "yy"], 0.1)]:
        control = evaluation_of([question(wordings)] * 5, comparer=MEASURED).controls["disagreement"]
        assert control.comparer.allowance == pytest.approx(allowance)


def test_a_gate_gets_no_discount_for_false_differences_and_must_allow_for_missed_ones():
    gates = ["disagreement<=0.05", "disagreement<=0.12", "disagreement<=0.14"]
    too_high, too_close = evaluation_of(sentences(0.1), gates, MEASURED).unmet
    assert "calls 10% of agreeing answers different" in too_high and "may have missed" in too_close


def test_learning_to_repeat_a_wording_is_not_called_better():
    verbatim = evaluation_of(sentences(0, compared_share=0), comparer=MEASURED)
    for differing, verdict in [(0.1, "cannot tell"), (0.3, "better")]:
        changes = sio.compare(evaluation_of(sentences(differing), comparer=MEASURED), verbatim).metrics
        assert changes["disagreement"].verdict == changes["flip_rate"].verdict == verdict


@pytest.mark.slow
def test_a_model_that_only_rewords_is_seldom_called_sensitive():
    # So few trials cannot bound each scenario's share alone, so they are pooled.
    shares = []
    for variants, errors in zip((2, 4, 12, 6), ERROR_PATTERNS, strict=True):
        population = simulated_records(
            ComparerScenario(variants, errors, rewords_repeats=False), 0, count=600
        )
        shares.append(share_called_sensitive(population, trials=34))
    assert sum(shares) / len(shares) <= 0.06


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", [ComparerScenario(2, "question", True), ComparerScenario(12, "pair", False)]
)
def test_a_fact_that_changes_on_a_quarter_of_the_questions_is_found(scenario):
    population = simulated_records(scenario, SWAYED_SHARE, count=600)
    assert share_called_sensitive(population, trials=30) >= 0.9
