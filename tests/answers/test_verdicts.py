import pytest

from sio.answers.kinds import make_answer_kind

RULE = make_answer_kind("verdict", ["A", "B", "tie"])


@pytest.mark.parametrize(
    "response",
    [
        "A is vague.\nVerdict: B",
        "**Answer:** (B)",
        "**Verdict**:\n**Response B**",
        "verdict: b",
        "My final verdict is [[B]].",
        '{"winner": "B"}',
        r"So \boxed{\text{B}}",
        "The answer is B.",
        "The correct answer is B. A cat has four legs.",
        "Response B is better",
        "Output (b) is better than Output (a).",
        "Response A is better formatted, but Response B is better overall.",
        "Response B is better in every way.",
        "B. A cat",
        "(B)",
        "All in all I lean to (B) here.",
        "A long look shows it.\n\nB",
        "B\nA cat has four legs.",
        "Verdict: A\nOn reflection, no.\nVerdict: B",
        "Verdict: B\nResponse A is better formatted, though.",
        "Verdict: B, and A is wrong.",
        "Verdict: B. The answer is a matter of taste.",
        "Answer: A careful reading shows that B is correct.",
        "Answer A: vague.\nAnswer B: exact.\nI prefer Answer B.",
        "Let me see if it holds. Verdict: B",
    ],
)
def test_verdicts(response):
    assert RULE.extract(response) == "B"


@pytest.mark.parametrize(
    "response",
    [
        "",
        "A good answer is hard to find.",
        "The answer is a good one.",
        "Verdict: A or B",
        "Verdict: A/B",
        "Verdict: (A), or maybe (B)",
        "The answer is B, but it could be A.",
        "Neither A nor B is better.",
        "I cannot say whether Response A is better.",
        "Response A is better in style. Response B is better in substance.",
        "Verdict: A\nVerdict: unclear",
        "The answer is not B.",
        "A. cat\nB. dog",
        "Verdict: C",
    ],
)
def test_no_verdict(response):
    assert RULE.extract(response) is None


def test_labels_that_are_words_or_numbers():
    said = ("The answer is A because it is exact.", "Verdict: A", "Verdict: a tie", "Verdict: Tie.")
    assert [RULE.extract(text) for text in said] == ["A", "A", "tie", "tie"]
    rule = make_answer_kind("verdict", ["1", "2", "no", "no idea"])
    said = (
        "Response 2 is better.",
        "Answer: 1.5",
        "Answer: 12",
        "The answer is no longer 1",
        "Verdict: no idea",
    )
    assert [rule.extract(text) for text in said] == ["2", None, None, None, "no idea"]


def test_the_gold_is_what_the_instruction_asks_for():
    assert RULE.gold("B") == ("B", "Verdict: B") and RULE.gold("C") is None
    assert "Verdict: <label>" in RULE.instruction() and "A, B, tie" in RULE.instruction()
