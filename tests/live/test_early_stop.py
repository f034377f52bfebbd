"""A vote that stops early gives what the full vote would have."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sio.inference.remedies import Remedy
from sio.storage.records import Record, VariantRecord

VOTE = Remedy("vote")


def record_of(variants):
    return Record(question="", target=None, variants=list(variants), tie_label="tie")


def calls_made(variants, names_positions):
    calls = VOTE.first_calls(len(variants), names_positions)
    while more := VOTE.more_calls(record_of(variants[:calls]), len(variants)):
        calls += more
    return calls


def answer_of(variants):
    return VOTE.apply(record_of(variants)).ballot.answer


@pytest.mark.parametrize("names_positions", [False, True])
@pytest.mark.parametrize("count", [3, 4, 5])
def test_a_vote_stops_exactly_when_the_rest_cannot_change_it(names_positions, count):
    choices = [
        VariantRecord(prompt="", answers=[a], raw_answers=[a] if names_positions else None) for a in "abc"
    ]

    def possible_answers(known):
        endings = itertools.product(choices, repeat=count - len(known))
        return {answer_of([*known, *ending]) for ending in endings}

    for variants in itertools.product(choices, repeat=count):
        calls = calls_made(variants, names_positions)
        assert possible_answers(variants[:calls]) == {answer_of(variants[:calls])}
        assert len(possible_answers(variants[: calls - 1])) > 1


@given(st.lists(st.sampled_from([0.0, 0.1, 0.4, 0.5, 0.75, 1.0]), min_size=2, max_size=8))
def test_a_vote_by_probabilities_is_unchanged_by_stopping(shares):
    variants = [
        VariantRecord(
            prompt="", answers=["a" if share >= 0.5 else "b"], probabilities={"a": share, "b": 1 - share}
        )
        for share in shares
    ]
    assert answer_of(variants[: calls_made(variants, False)]) == answer_of(variants)


def test_a_judge_is_never_trusted_on_one_order():
    sure = VariantRecord(prompt="", answers=["A"], raw_answers=["A"], probabilities={"A": 0.99, "B": 0.01})
    assert Remedy("vote", confidence=0.9).more_calls(record_of([sure]), planned=2) == 1
