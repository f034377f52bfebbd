import pytest

from sio.answers.kinds import make_answer_kind
from sio.answers.references import ShownItems

KIND = make_answer_kind("verdict", ["A", "B", "tie"])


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
    assert KIND.extract(response) == "B"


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
    assert KIND.extract(response) is None


def test_labels_that_are_words_or_numbers():
    texts = ("The answer is A because it is exact.", "Verdict: A", "Verdict: a tie", "Verdict: Tie.")
    assert [KIND.extract(text) for text in texts] == ["A", "A", "tie", "tie"]
    kind = make_answer_kind("verdict", ["1", "2", "no", "no idea"])
    texts = (
        "Response 2 is better.",
        "Answer: 1.5",
        "Answer: 12",
        "The answer is no longer 1",
        "Verdict: no idea",
    )
    assert [kind.extract(text) for text in texts] == ["2", None, None, None, "no idea"]


def test_the_gold_is_what_the_instruction_asks_for():
    assert KIND.gold("B") == ("B", "Verdict: B") and KIND.gold("C") is None
    assert "Verdict: <label>" in KIND.instruction() and "A, B, tie" in KIND.instruction()


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        ("My final verdict is tie: [[A=B]]", "tie"),
        ("My final verdict is Assistant A is significantly better: [[A>>B]]", "A"),
        ("[[A<B]]", "B"),
        ("Verdict: B > A", "B"),
        ("So [[B>>A]]. Assistant A is better formatted.", "B"),
        ("Neither stands out. [[C]]", "tie"),
        ("It is a tie.", "tie"),
        ("Both outputs are equally good.", "tie"),
        ('{"winner": "draw"}', "tie"),
        ("{'winner': 'B'}", "B"),
        ("model_b", "B"),
        ('{"winner": "model_b"}', "B"),
        ("Fine. [RESULT] B", "B"),
        ("[[A]]\nFor brevity, Response B is better, and I prefer B there.", "A"),
        ("Verdict: A. Both say that the answer is B.", "A"),
        ("Conclusion: Response A is longer, but Response B is better.", "B"),
        ("Output (b) is better as it is exact. Output (a) is wrong.", "B"),
        ("Output (a) is too long.", None),
    ],
)
def test_judges_conventions(response, verdict):
    assert KIND.extract(response) == verdict


def test_a_tie_is_no_win_where_there_is_no_tie_label():
    kind = make_answer_kind("verdict", ["A", "B"])
    assert [kind.extract(text) for text in ("[[A=B]]", "A is better. [[C]]", "A is better. [[tie]]")] == [
        None
    ] * 3


def test_a_label_may_be_written_without_its_noun():
    kind = make_answer_kind("verdict", ["Output (a)", "Output (b)"])
    assert {kind.extract(text) for text in ("So Output (b) is better.", "[[B]]")} == {"Output (b)"}


def test_letters_go_back_to_their_items():
    swapped = ShownItems((1, 0), ("yes", "no"), ("A", "B"))
    assert KIND.grade("[[A]]", "B", shown=swapped)[:2] == ("B", True)
    assert (KIND.write("B", swapped), KIND.write("tie", swapped)) == ("Verdict: A", "Verdict: tie")
    twins = ShownItems((1, 0), ("yes", "yes"), ("A", "B"))
    assert [KIND.grade("[[A]]", target, shown=twins).answer for target in (None, "A", "B")] == ["A", "A", "B"]


def test_an_even_split_is_a_tie():
    assert [KIND.combine(answers) for answers in (["A", "B"], ["A", "B", "B"], [])] == ["tie", "B", None]
    assert make_answer_kind("verdict", ["A", "B"]).combine(["B", "A"]) == "B"
