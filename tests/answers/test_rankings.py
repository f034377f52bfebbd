import math
from itertools import combinations, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sio.answers.kinds import RankingKind
from sio.answers.rank_measures import kendall_distance
from sio.answers.references import ShownItems

KIND = RankingKind()
ITEMS = ("cat", "dog", "eel")
SHOWN = ShownItems((2, 0, 1), ITEMS)


@pytest.mark.parametrize(
    "response",
    [
        "[2] > [1] > [3]",
        "[2]>[1]>[3].",
        "**[2]** > **[1]** > **[3]**",
        "2 > 1 > 3",
        "2, 1, 3",
        "2 1 3",
        "2\n1\n3",
        "[2], [1], [3]",
        "[2][1][3]",
        "[2, 1, 3]",
        "B > A > C",
        "B, A, C",
        "[B] > [A] > [C]",
        "Passage 2 > Passage 1 > Passage 3",
        "[2] > [1] = [3]",
        "[2] > [2] > [7] > [1] > [3] > [1]",
        "1. [2] > [1] > [3]",
        "1. [2] 2. [1] 3. [3]",
        "1. [2]\n2. [1]\n3. [3]",
        "1. **Passage 2**: beats [3].\n2. Passage 1 - has 2 facts\n3. Passage 3",
        "- Doc 2\n- Doc 1\n- Doc 3",
        "From best to worst: 2, 1, 3",
        "The ranking is [2], [1], and [3].",
        "Clearly [3] > [1] in length. All told:\n[2] > [1] > [3]",
        "1. [1] is vague.\n2. [2] is exact.\n3. [3] is not.\n\nFinal ranking: [2] > [1] > [3]",
        "[2] > [1] > [3]\n\nPassage 2 is best, since 5 > 3.",
        "<think>[1] > [2] > [3]</think><answer>[2] > [1] > [3]</answer>",
        '{"ranking": [2, 1, 3], "reason": "[1] > [3]"}',
        '{"ranking": "[2] > [1] > [3]"}',
        '```json\n["[2]", "doc 1", "3"]\n```',
        'Here it is: {"ranking": [2, 1, 3]}',
        '[{"id": 1, "score": 0.5}, {"id": 2, "score": 0.9}, {"id": 3, "score": 0.1}]',
        '{"results": [{"rank": 2, "index": 1}, {"rank": 1, "index": 2}, {"rank": 3, "index": 3}]}',
        '["cat", "eel", "dog"]',
        "[1, 0, 2]",
    ],
)
def test_every_form_is_one_ranking(response):
    grade = KIND.grade(response, None, shown=SHOWN)
    assert (grade.ranking, grade.answer) == ((0, 2, 1), "[1] > [3] > [2]")


@pytest.mark.parametrize(
    "response", ["", "[] > []", "[7] > [9]", "I cannot rank 2 of them.", "[1] < [2]", "{}"]
)
def test_no_ranking(response):
    grade = KIND.grade(response, "[1] > [2]", shown=SHOWN)
    assert (grade.answer, grade.correct, grade.ndcg) == (None, False, 0)


def test_a_ranking_may_be_partial():
    assert [KIND.grade(text, None, shown=SHOWN).ranking for text in ("[3]", "[3] > [1]")] == [(1,), (1, 2)]


def test_a_ranker_that_copies_its_input_changes_its_top_item():
    grades = [
        KIND.grade("[1] > [2] > [3]", None, shown=ShownItems(order, ITEMS))
        for order in permutations(range(3))
    ]
    assert [grade.ranking for grade in grades] == list(permutations(range(3)))
    assert {KIND.outcome(grade.answer) for grade in grades} == {"[1]", "[2]", "[3]"}


def test_items_with_equal_text_are_interchangeable():
    shown = ShownItems((2, 1, 0), ("cat", "dog", "cat"))
    assert KIND.grade("[1] > [3] > [2]", None, shown=shown).ranking == (0, 2, 1)


def test_the_top_item_must_be_a_best_one():
    target, response = KIND.gold("[0, 2, 2, 1]")
    assert response == "[2] > [3] > [4] > [1]"
    assert [KIND.grade(f"[{top}] > [1]", target).correct for top in (2, 3, 4)] == [True, True, False]
    ideal = 2 + 2 / math.log2(3) + 1 / 2
    assert KIND.grade("[4] > [1] > [2]", target).ndcg == pytest.approx((1 + 2 / 2) / ideal)
    assert KIND.grade("[2] > [3] > [1]", "[2] > [1] > [3]")[:2] == ("[2] > [3] > [1]", True)


@pytest.mark.parametrize(
    ("cells", "column", "best_first"),
    [
        (["[3, 1, 2]"], "", "[3] > [1] > [2]"),
        (["[3, 1, 2]"], "relevance", "[1] > [3] > [2]"),
        (["[3, 1, 2]", "[1, 1, 2]"], "", "[1] > [3] > [2]"),
        (["[2, 0, 1]"], "", "[1] > [3] > [2]"),
        (["[2, 0, 1]"], "ranking", "[3] > [1] > [2]"),
        (["[false, true]"], "", "[2] > [1]"),
        (["[0.2, 0.9]"], "", "[2] > [1]"),
        (["2", "0"], "", "[3]"),
    ],
)
def test_a_column_is_all_rankings_or_all_grades(cells, column, best_first):
    assert KIND.gold(KIND.read_targets(cells, column)[0])[1] == best_first


@pytest.mark.parametrize("positions", [(), ("A", "B", "C")])
@pytest.mark.parametrize("cell", ["[3] > [1] > [2]", "[1, 0, 2]"])
def test_the_gold_ranking_is_right_under_every_order(cell, positions):
    target, _ = KIND.gold(cell)
    for order in permutations(range(3)):
        shown = ShownItems(order, ITEMS, positions)
        grade = KIND.grade(KIND.write(target, shown), target, shown=shown)
        assert (grade.ranking, grade.correct, grade.ndcg) == ((2, 0, 1), True, 1)


def test_borda():
    assert KIND.combine(["[1] > [2] > [3]", "[2] > [3] > [1]", "[2]"]) == "[2] > [1] > [3]"
    assert KIND.combine(["[2] > [1]", "[1] > [2]"]) == "[2] > [1]"
    assert KIND.combine([]) is None


RANKINGS = st.lists(st.integers(0, 6), unique=True, min_size=1)


@given(RANKINGS, RANKINGS)
def test_kendall_distance_counts_pairs(first, second):
    def preference(ranking, a, b):
        rank_a, rank_b = (ranking.index(item) if item in ranking else math.inf for item in (a, b))
        return (rank_a < rank_b) - (rank_a > rank_b)

    pairs = list(combinations({*first, *second}, 2))
    total = sum(abs(preference(first, *pair) - preference(second, *pair)) / 2 for pair in pairs)
    assert kendall_distance(first, second) == pytest.approx(total / max(len(pairs), 1))
