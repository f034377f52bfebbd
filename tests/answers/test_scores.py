import pytest

from sio.answers.kinds import ScoreKind

KIND = ScoreKind()


@pytest.mark.parametrize(
    "response",
    [
        "8",
        "**8.0**",
        "8/10",
        "It names 2 of 3 causes. Rating: [[8]]",
        "It gets 3 out of 4 steps right.\nScore: 8/10",
        "**Score:** 8",
        "Score (1-10): 8",
        "## Score\n8\n\nIt names 2 causes.",
        '{"reasoning": "Clarity score: 3", "score": 8}',
        "{'rating': '8'}",
        "Feedback: a score of 5 needs more. [RESULT] 8",
        "<score>8</score>",
        "Overall score: 8\nClarity score: 6",
        "Clarity: 6/10\nDepth: 9/10\nOverall: 8/10",
        "I would rate this answer an 8 out of 10.",
        "I'd give it 8.",
        "It deserves a score of 8, since 2 facts are missing.",
        "There are 2 slips.\n\n8",
        "8\nThere are 2 slips.",
        r"So \boxed{8}",
        "<think>Score: 3</think>Score: 8",
    ],
)
def test_every_form_is_one_score(response):
    assert KIND.grade(response, KIND.gold("8.0")[0])[:2] == ("8", True)


@pytest.mark.parametrize(
    "response", ["", "It has 2 slips.", "Score: 7-8", "Score: 7 or 8", "Score: N/A", "On 3/4/2019"]
)
def test_no_score(response):
    assert KIND.extract(response) is None


def test_signs_and_decimals_count():
    texts = ("Score: -1", "Score: 7.50/10", "Score: .5", "Score: 100", "Score: 0.0", "Score: 8 - 2 slips")
    assert [KIND.extract(text) for text in texts] == ["-1", "7.5", "0.5", "100", "0", "8"]


def test_scores_combine_by_their_mean():
    assert [KIND.combine(scores) for scores in (["7", "8"], ["1", "1", "2"], ["8"], [])] == [
        "7.5",
        "1.3333",
        "8",
        None,
    ]
    assert KIND.extract(KIND.write("7.5")) == "7.5"
