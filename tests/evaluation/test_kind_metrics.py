"""Each kind of answer gets its own figures, on models whose truth is known."""

import json
import re

import pytest
from made_records import evaluation_of, record, variant

from sio.evaluation.results import Evaluation
from sio.evaluation.warnings import collapse

from scripted import asked, audit

ROWS = [
    {"question": f"Where is {n}?", "docs": [f"{letter} {n}" for letter in "abcd"], "relevance": [3, 2, 1, 0]}
    for n in range(10)
]


def values(evaluation, *names):
    return [evaluation.metrics[name].value for name in names]


def numbers_by_text(body):
    documents = re.findall(r"^\[(\d+)\] (.*)$", asked(body), re.MULTILINE)
    return [number for number, _ in sorted(documents, key=lambda document: document[1])]


def blind_ranker(body):
    return " > ".join(f"[{number}]" for number in numbers_by_text(body))


def without_relevance():
    return [{"question": row["question"], "docs": row["docs"]} for row in ROWS]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_ranker_that_is_blind_to_order_has_not_collapsed_onto_a_good_first_item(labelled):
    task = {"test_data": ROWS, "target": "relevance"} if labelled else {"test_data": without_relevance()}
    evaluation = audit(blind_ranker, **task, reorder="docs", answer="ranking", require="disagreement<=0")
    assert values(evaluation, "disagreement", "kendall_distance", "top_k_overlap") == [0, 0, 1]
    assert values(evaluation, "input_copy_rate", "top_answer_share") == [0.25, 0.25]
    assert values(evaluation, "input_order_agreement") == [
        pytest.approx(0.5, abs=0.05)
    ]  # the orders are random
    assert values(evaluation, "ndcg") == [pytest.approx(1) if labelled else None]
    assert evaluation.verdict.collapse is None and not evaluation.unmet
    assert not any("Every target" in warning for warning in evaluation.warnings)


@pytest.mark.parametrize("reply", ["[1] > [2] > [3] > [4]", "[1] > [2]"])
def test_a_ranker_that_copies_its_input_is_named_as_such(reply):
    evaluation = audit(lambda body: reply, test_data=without_relevance(), reorder="docs", answer="ranking")
    assert values(evaluation, "disagreement", "input_copy_rate", "input_order_agreement") == [1, 1, 1]
    assert evaluation.verdict.finding == "sensitive"
    assert evaluation.verdict.collapse == "the ranking copies the order of the input 100% of the time"


def test_rankings_that_differ_below_the_top_by_hand():
    rankings = {(0, 1, 2, 3): 1.0, (0, 1, 3, 2): 0.8}
    variants = [
        variant(["[1]"], item_order=[3, 2, 1, 0], rankings=[list(ranking)], ndcgs=[gain])
        for ranking, gain in rankings.items()
    ]
    evaluation = evaluation_of([record("[1]", *variants, "?", "!", form="ranking")])
    assert values(evaluation, "kendall_distance", "top_k_overlap", "ndcg") == pytest.approx(
        [1 / 6, 2 / 3, 0.6]
    )


def test_a_score_that_rises_when_one_item_comes_first():
    def scorer(body):
        return f"It is fair.\nScore: {9 if numbers_by_text(body)[0] == '1' else 5}"

    evaluation = audit(scorer, test_data=without_relevance(), reorder="docs", answer="score")
    assert values(evaluation, "disagreement", "score_range") == [0.5, 4]
    assert [shift.value for shift in evaluation.score_shifts] == [3, -1, -1, -1]


def test_a_steady_score_has_collapsed_only_if_the_targets_say_so():
    assert collapse([record(None, "5", "5", form="score")] * 20) is None
    assert collapse([record(target, "5", "5", form="score") for target in "12345" * 4])


def test_an_answer_that_is_right_in_other_words_is_no_collapse():
    assert collapse([record("yes", ["It is."], ["It is."], accepted=["It is."])] * 20) is None
    assert collapse([record("yes", ["It is."], ["It is."])] * 20)


def test_tools_that_trade_places_are_told_from_arguments_that_change():
    def call(name, city="Oslo"):
        return [json.dumps({"arguments": {"city": city}, "name": name})]

    swapped = record(None, call("weather"), call("forecast"), call("weather"), form="tool")
    declined = record(None, call("weather"), ["no tool"], call("weather"), form="tool")
    reworded = record(None, call("weather"), call("weather", "Rome"), call("weather"), form="tool")
    evaluation = evaluation_of([swapped, swapped, declined, reworded])
    assert values(evaluation, "flip_rate", "tool_flip_rate") == [1, 0.75]
    assert [(swap.tools, swap.questions, swap.share.value) for swap in evaluation.tool_swaps] == [
        (("forecast", "weather"), 2, 0.5),
        (("no tool", "weather"), 1, 0.25),
    ]


def test_wording_and_citations_flip_apart_from_meaning():
    def sentence(wording, cited):
        return variant(["Blue."], full_answers=[wording], citations=[cited])

    first = sentence("Blue.", [0])
    seconds = [sentence("It is blue.", [0]), sentence("It is blue.", [1]), sentence("Blue.", [0])]
    uncited = record(None, sentence("Blue.", []), sentence("Blue.", []), form="meaning")
    evaluation = evaluation_of(
        [*(record(None, first, second, form="meaning") for second in seconds), uncited]
    )
    assert values(evaluation, "flip_rate", "wording_flip_rate", "citation_flip_rate") == [0, 0.5, 1 / 3]


def test_a_stored_evaluation_gains_the_metrics_that_it_lacks(tmp_path):
    options = {"reorder": "docs", "answer": "ranking", "controls": True, "out": tmp_path}
    evaluation = audit(blind_ranker, test_data=without_relevance(), **options)
    stored = json.loads((tmp_path / "metrics.json").read_text())
    del stored["verdict"], stored["controls"]["disagreement"]
    stored["metrics"] = {"flip_rate": {"value": 0.123}}
    (tmp_path / "metrics.json").write_text(json.dumps(stored))
    loaded = Evaluation.load(tmp_path)
    assert loaded.metrics["flip_rate"].value == 0.123
    assert loaded.metrics["kendall_distance"] == evaluation.metrics["kendall_distance"]
    assert (loaded.controls, loaded.verdict) == (evaluation.controls, evaluation.verdict)
