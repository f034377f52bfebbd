"""Grouping must survive the comparer's errors."""

import math
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sio.meaning import group_by_meaning


def verdicts_of(facts):
    return {
        (first, second): facts[first] == facts[second] for first, second in combinations(range(len(facts)), 2)
    }


def groups_of(facts):
    return [facts.index(fact) for fact in facts]


@given(st.lists(st.integers(0, 3), max_size=10))
def test_consistent_verdicts_give_their_groups(facts):
    assert group_by_meaning(len(facts), verdicts_of(facts)) == groups_of(facts)


@pytest.mark.parametrize("facts", ["aaa", "aaaa", "aaaaaaaa", "aaab", "baaa", "ababab", "aaabbbb", "abaaaa"])
def test_no_single_wrong_verdict_changes_the_groups(facts):
    for pair, verdict in verdicts_of(facts).items():
        assert group_by_meaning(len(facts), verdicts_of(facts) | {pair: not verdict}) == groups_of(facts)


@pytest.mark.parametrize("facts", ["aabb", "abab", "abba"])
def test_a_wrong_link_does_not_join_two_pairs(facts):
    for pair in verdicts_of(facts):
        assert group_by_meaning(len(facts), verdicts_of(facts) | {pair: True}) == groups_of(facts)


# Four is the worst case: an answer leaves if two of its three verdicts are wrong.
@pytest.mark.parametrize(("count", "most_splits"), [(3, 0.03), (4, 0.11), (5, 0.03)])
def test_independent_errors_of_a_tenth_do_not_add_up(count, most_splits):
    pairs = list(combinations(range(count), 2))
    chance_of_split = 0
    for verdicts in product((True, False), repeat=len(pairs)):
        if any(group_by_meaning(count, dict(zip(pairs, verdicts, strict=True)))):
            chance_of_split += math.prod(0.9 if same else 0.1 for same in verdicts)
    assert chance_of_split < most_splits
