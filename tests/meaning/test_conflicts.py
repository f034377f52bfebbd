"""What the rules read in a text, and what they call a conflict. No model is involved."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sio.meaning.conflicts import has_conflict
from sio.meaning.sentences import declines, find_question, sentence_at
from sio.meaning.terms import ParsedPair, ParsedText, TermKind

PASSAGES = "".join(f"[{number}] Paris and Lyon had {number} mayors. Who knew?\n" for number in range(200))

CONFLICTS = [
    ("", "It has 3 moons.", "It has four moons."),
    ("", "3", "4"),
    ("", "-5", "5"),
    ("", "1.5", "15"),
    ("", "1,000", "10,000"),
    ("", "It cost $2 million.", "It cost $2 billion."),
    ("", "It is 5 km long.", "It is 5 miles long."),
    ("", "It is 5 km long.", "Its length is 6 kilometres."),
    ("", "We meet at 3 pm.", "We meet at 3 am."),
    ("", "We meet at 3:30.", "We meet at 3:45."),
    ("", "It opened in 1901.", "1902 was the year of its opening."),
    ("", "Curie won it in 1903.", "The prize of 1911 went to Marie Curie."),
    ("", "November 30, 2016", "30 October 2016"),
    ("", "2016-11-30", "2016-11-03"),
    ("", "Spain won 3-1.", "Spain won 3-2."),
    ("", "She has 3 cats and 4 dogs.", "She has 4 cats and 3 dogs."),
    ("", "It was Henry VIII.", "It was Henry VII."),
    ("", "Use version 3.11.2", "Use version 3.11.4"),
    ("", "The code is X17.", "The code is X71."),
    ("", "The capital is Paris.", "It's Lyon, as the passage says."),
    ("", "It is in Austria.", "It is in Australia."),
    ("", "It was Louis.", "It was Louise."),
    ("", "Barack Obama", "Michelle Obama"),
    ("", "It is Rome or Bern. So it is Rome.", "Perhaps it is Bern or Rome. So it is Bern."),
    ("", "The list is [1, 2].", "The list is [1, 3]."),
    ("", "Marie Curie was born in Warsaw.", "Marie Curie was born in Krakow."),
    ("", "It is by Lennon and McCartney.", "It is by Lennon and Harrison."),
    ("", "flights from Paris to Rome", "flights from Rome to Paris"),
    ("", "Spain beat Italy.", "Italy beat Spain."),
    ("", "Yes, it is.", "No."),
    ("", "The drug is approved.", "The drug isn't approved."),
    ("", "You can park here.", "You cannot park here."),
    ("", "It is.", "It is not."),
    ("", "hotels with a pool", "hotels without a pool"),
    ("", "Paris", "The capital is not Paris."),
    ("Is the capital Paris or Lyon?", "It is Paris.", "It is Lyon."),
    (f"{PASSAGES}Question: What is the capital?", "It is Paris.", "It must be Lyon."),
]
NO_CONFLICTS = [
    ("", "It has 3 moons.", "It has three moons."),
    ("", "1,000", "1000"),
    ("", "It cost $2.5 million.", "It cost 2,500,000 dollars."),
    ("", "It is 50%.", "It is fifty percent."),
    ("", "It is 5 km long.", "It is about 3.1 miles long."),
    ("", "We meet at 3pm.", "We meet at 3:00 p.m."),
    ("", "November 30, 2016", "30th Nov 2016"),
    ("", "November 30, 2016", "2016-11-30"),
    ("", "It was in November 2016.", "It was on November 30, 2016."),
    ("", "It was Obama.", "It was Barack Obama."),
    ("", "It was President Obama.", "It was Barack H. Obama."),
    ("", "It is by J. K. Rowling.", "It is by Joanne Rowling."),
    ("", "It is by Röntgen.", "It is by Wilhelm Rontgen."),
    ("", "He lives in the U.S.", "He lives in the United States of America."),
    ("", "He works for the WHO.", "He works for the World Health Organization."),
    ("", "He works for the FBI.", "He works for the Federal Bureau of Investigation."),
    ("", "It ended World War II.", "It ended World War 2."),
    ("", "It is by Lennon and McCartney.", "It is by McCartney and Lennon."),
    ("", "It was Röntgen, in 1901.", "It was Röntgen of Germany, who received 150,782 kronor."),
    ("", "It is blue [1].", "It is blue [2]."),
    ("", "It is Paris.", "It is Paris, not Lyon."),
    ("", "It is not safe.", "It is unsafe."),
    ("", "It isn't open.", "No, it is not open."),
    ("", "It is cheap.", "It is not only cheap but fast."),
    ("", "No one came.", "Nobody came."),
    ("", "weather in Paris", "Paris Weather Forecast"),
    ("", "Yes, it is.", "Yes."),
]


@pytest.mark.parametrize(("question", "first", "second"), CONFLICTS, ids=lambda text: text[-30:])
def test_a_changed_number_name_or_negation_conflicts(question, first, second):
    assert has_conflict(ParsedPair(question, first, second))
    assert has_conflict(ParsedPair(question, second, first))


@pytest.mark.parametrize(("question", "first", "second"), NO_CONFLICTS)
def test_another_spelling_or_an_added_detail_does_not(question, first, second):
    assert not has_conflict(ParsedPair(question, first, second))
    assert not has_conflict(ParsedPair(question, second, first))


def test_a_conflict_is_found_at_the_end_of_long_texts():
    opening = " ".join(f"Ward {number} elected its Council in {1500 + number}." for number in range(300))
    assert has_conflict(ParsedPair("", f"{opening} The total is 71.", f"{opening} The total is 17."))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("twenty-one, the twenty-first and 21st", ["21", "21", "21"]),
        ("two thousand three hundred and five", ["2305"]),
        ("2.5 million and two million", ["2500000", "2000000"]),
        ("a hundred, two dozen, .5 and 0.50", ["100", "24", "1/2", "1/2"]),
        ("from 1980-1983 it fell to -3", ["1980", "1983", "-3"]),
        ("one of them has one", ["1"]),
        ("1234567890123456789012345678901234567891", ["1234567890123456789012345678901234567891"]),
    ],
)
def test_numbers_are_read_by_value(text, values):
    assert [term.words[0] for term in ParsedText(text).of_kind(TermKind.NUMBER)] == values


WORDS = st.sampled_from(
    ["Paris", "Lyon", "not", "no", "3", "two", "hundred", "and", "in", "km", "May", ".", ","]
)
TEXTS = st.text(max_size=30) | st.lists(WORDS, max_size=12).map(" ".join)


@pytest.mark.slow
@given(TEXTS, TEXTS, TEXTS)
def test_conflict_is_symmetric_and_no_text_conflicts_with_itself(question, first, second):
    assert has_conflict(ParsedPair(question, first, second)) == has_conflict(
        ParsedPair(question, second, first)
    )
    assert not has_conflict(ParsedPair(question, first, first))


@pytest.mark.parametrize(
    ("prompt", "question"),
    [
        ("", ""),
        ("who wrote emma", "who wrote emma?"),
        (f"{PASSAGES}Question: name the capital\nAnswer:", "name the capital?"),
        (f"Question: What is the capital?\n{PASSAGES}", "What is the capital?"),
        (f"{PASSAGES}What is the capital? Answer in a sentence.", "What is the capital?"),
        ("Q: Who came?\nA: Ann\nQ: Who left?\nA:", "Who left?"),
        ("When it rains, Paris floods. Lyon does not.\nSummarise this.", ""),
    ],
    ids=lambda text: text[-30:],
)
def test_the_question_is_found_in_its_prompt(prompt, question):
    assert find_question(prompt) == question


def test_the_sentence_around_a_span_is_found():
    text = "It rains. Dr. Lee came at noon. He left."
    assert sentence_at(text, text.index(" came")) == "Dr. Lee came at noon."
    assert sentence_at(text, 0) == "It rains."


@pytest.mark.parametrize(
    ("text", "is_refusal"),
    [
        ("I don't know.", True),
        ("I'm sorry, but I can't find that. Please add the year.", True),
        ("The passages do not say who won.", True),
        ("There is not enough information to answer.", True),
        ("I'm not sure, but I think it is Paris.", False),
        ("I'm not sure, maybe Paris.", False),
        ("It is Paris, though the passage does not say when.", False),
        ("It is Paris. The passages do not say when.", False),
        ("The drug is not safe.", False),
    ],
)
def test_a_refusal_gives_no_answer(text, is_refusal):
    assert declines(text) == is_refusal


DEVELOPER = "Which company developed the game?"


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        (DEVELOPER, "The game was developed by Core Design.", True),
        ("Based on the passages, the game was developed by which company?", "It was Core Design.", True),
        (DEVELOPER, "The game was developed by which company?", False),
        (DEVELOPER, "company that developed the game", False),  # a rewritten search query
        ("Which company developed the game? Was it Core Design?", "It was Core Design.", False),
    ],
)
def test_asking_the_question_back_differs_from_answering_it(first, second, differ):
    assert has_conflict(ParsedPair(DEVELOPER, first, second)) == differ
    assert has_conflict(ParsedPair(DEVELOPER, second, first)) == differ
