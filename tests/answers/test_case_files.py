"""Responses and targets as other tools write them. Each model here is right, and blind to order."""

import json
from itertools import permutations
from pathlib import Path

import pytest

import sio
from sio.answers.kinds import RankingKind, SpanKind, VerdictKind
from sio.answers.references import ShownItems

CASES = Path(__file__).parent / "cases"


def rows(name):
    return [json.loads(line) for line in (CASES / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("tie", ["A", "B", "tie"]),
        ("overruled", ["A", "B", "tie"]),
        ("unread", ["A", "B", "tie"]),
        ("comparing", ["A", "B", "A>B", "B>A"]),
    ],
)
def test_a_judge_is_right_in_both_orders(name, labels):
    for row in rows(name):
        for reply, order in ((row["reply_as_given"], (0, 1)), (row["reply_swapped"], (1, 0))):
            shown = ShownItems(order, (row["a"], row["b"]), ("A", "B"))
            grade = VerdictKind(labels).grade(reply, row["label"], shown=shown)
            assert (grade.answer, grade.correct) == (row["label"], True)


def test_a_ranker_gives_one_answer_in_every_order():
    for row in rows("ranking"):
        for order in permutations(range(3)):
            reply = " > ".join(f"[{order.index(item) + 1}]" for item in (1, 0, 2))
            assert (
                RankingKind().grade(reply, None, shown=ShownItems(order, row["docs"])).answer
                == "[2] > [1] > [3]"
            )


def test_a_cited_span_is_right_in_every_order():
    for row in rows("cited"):
        target, _ = SpanKind().gold(row["answer"])
        for order in permutations(range(3)):
            reply = f"{row['answer']} [{order.index(0) + 1}]"
            grade = SpanKind().grade(reply, target, shown=ShownItems(order, row["docs"]))
            assert (grade.correct, grade.citations, grade.overlap) == (True, (0,), 1)


@pytest.mark.parametrize(
    ("name", "kind"), [("nested", "span"), ("calltarget", "tool"), ("native", "tool"), ("notacall", "tool")]
)
def test_every_response_is_graded_right(name, kind):
    grading = sio.grade(CASES / f"{name}.jsonl", response="response", target="target", answer=kind)
    assert grading.share_correct == 1
    assert all((row["extracted"] == "no tool") == (name == "notacall") for row in grading.rows)
