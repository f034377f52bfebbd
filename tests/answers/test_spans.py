import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sio.answers import spans
from sio.answers.kinds import SpanKind


def is_right(response, target):
    return SpanKind().grade(response, SpanKind().gold(target)[0]).correct


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1.5 mg", "15 mg"),
        ("1.5 mg", "-1.5 mg"),
        ("1,5 mg", "15 mg"),
        (".5", "5"),
        ("-$5", "$5"),
        ("1/2", "12"),
        ("3:30", "330"),
        ("10-15", "1015"),
        ("1e-5", "1e5"),
        ("<5", ">5"),
        ("$15", "15%"),
        ("$15", "€15"),
        ("C++", "C"),
        ("C++", "C#"),
        ("A+", "A-"),
        ("type O-", "type O"),
        ("18+", "18"),
    ],
)
def test_signs_and_points_count(first, second):
    assert not is_right(first, second) and not is_right(second, first)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1.5 mg.", "(1.5 mg)"),
        ("1,000,000", "1000000"),
        ("\N{MINUS SIGN}3", "-3"),
        (".5", "0.5"),
        ("- 5", "+5"),
        ("1939\N{EN DASH}1945", "1939-1945"),
        ("10 - 15", "10-15"),
        ("15 %", "15%"),
        ("15", "15%"),
        ("$15", "15"),
        ("**C++**.", "c++"),
        ("COVID-19", "covid19"),
        ("the U.S.", "US"),
        ("May 4, 2019", "May 4 2019"),
    ],
)
def test_other_punctuation_does_not(first, second):
    assert is_right(first, second) and is_right(second, first)


def test_a_number_is_not_found_inside_another():
    assert spans.contains(spans.canonical("It costs $15."), "15")
    assert not spans.contains(spans.canonical("Take 1.5 mg."), "5 mg")


@settings(max_examples=500, derandomize=True)
@given(st.lists(st.sampled_from([*"ac1 .,-+#$%<'", "the", "000", "€"]), max_size=8).map("".join))
def test_the_canonical_form_only_adds_punctuation_to_squads(text):
    """Stored runs hold a digest of SQuAD's form, which can therefore be had from the canonical one."""
    if any(map(str.isalnum, text)):
        assert spans.normalise(spans.canonical(text)) == spans.normalise(text)
