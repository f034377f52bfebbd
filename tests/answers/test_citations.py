import json
from itertools import permutations

import pytest

from sio.answers.citations import cite_as_shown, read_citations
from sio.answers.kinds import AnswerKind, JsonKind, LabelKind, MathKind, MeaningKind, SpanKind
from sio.answers.references import ShownItems

ITEMS = ("The door is blue.", "It runs on Source 2.", "Visitors sign in. [1]")
SHOWN = ShownItems((2, 0, 1), ITEMS)  # [1] is item 2, [2] is item 0 and [3] is item 1


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("It is blue [2].", (0,)),
        ("It is blue[2].", (0,)),
        ("It is blue. [2]", (0,)),
        ("It is blue [1, 2].", (0, 2)),
        ("It is blue [2][1].", (0, 2)),
        ("It is blue [1], [2].", (0, 2)),
        ("It is blue [1-3].", (0, 1, 2)),
        ("It is blue [^2].", (0,)),
        ("It is blue [[2]].", (0,)),
        ("It is blue【2†source】.", (0,)),
        ("It is blue (Doc 2).", (0,)),
        ("It is blue [doc2].", (0,)),
        ("It is blue [Source 1, Source 2].", (0, 2)),
        ("It is blue (see passages 1 and 2).", (0, 2)),
        ("It is blue (Source: [2]).", (0,)),
        ("It is blue (Source: Passage 2).", (0,)),
        ("It is blue ([2]).", (0,)),
        ("It is blue, according to Passage 2.", (0,)),
        ("It is blue, as stated in document [2].", (0,)),
        ("According to [2], it is blue.", (0,)),
        ("According to the second passage, it is blue.", (0,)),
        ("Based on passages 1 and 2, it is blue.", (0, 2)),
        ("In passage 2, it is blue.", (0,)),
        ("Passage 2 says that it is blue.", (0,)),
        ("Passage 2 says it is blue.", (0,)),
        ("[2] It is blue.", (0,)),
        ("It is blue.\n\nSources: [1], [2]", (0, 2)),
        ("It is blue.\n\n**Source:** Passage 2", (0,)),
        ("It is blue. Source: Passage 2.", (0,)),
        ("It is blue. See [2].", (0,)),
        ("It is blue.", ()),
    ],
)
def test_a_citation_is_taken_out_of_the_claim(text, items):
    for kind in (AnswerKind(), SpanKind(), MeaningKind()):
        grade = kind.grade(text, kind.gold("It is blue.")[0], shown=SHOWN)
        assert (grade.correct, grade.citations) == (True, items)


@pytest.mark.parametrize(
    ("text", "claim"),
    [
        ("[2]", "[1]"),
        ("Passage 2", "Passage 1"),
        ("The best is [2].", "The best is [1]."),
        ("Most relevant: [2]", "Most relevant: [1]"),
        ("[2] is the most useful.", "[1] is the most useful."),
        ("Passage 2 contradicts passage 1.", "Passage 1 contradicts passage 3."),
        ("Use passages 1 and 2.", "Use passages 1 and 3."),
        ("[2] > [1] > [3]", "[1] > [3] > [2]"),
        ("[1-2]", "[1, 3]"),
        ("The last passage", "passage 2"),
    ],
)
def test_a_reference_that_is_the_claim_is_renumbered(text, claim):
    assert read_citations(text, SHOWN).claim == claim


@pytest.mark.parametrize(
    "text",
    [
        "It opened in [2019].",
        "It has 2 doors (2).",
        "See [4] and [0].",
        "Use x[2] or `items[1]`.",
        "In fact 2 people came.",
        "They document 2,000 cases.",
        "Section 2.1 of the source 2.5 release",
        "Source 2",  # an item's own words
    ],
)
def test_other_numbers_are_left_alone(text):
    assert read_citations(text, SHOWN) == (text, text, ())


def test_only_the_citation_goes():
    assert read_citations("According to passage 2, 3 people came.", SHOWN).claim == "3 people came."
    assert read_citations("3 [2]", SHOWN).claim == "3"


def test_without_a_list_nothing_is_a_citation():
    assert AnswerKind().grade("blue [2]", None)[::6] == ("blue [2]", None)
    assert MathKind().grade(r"\boxed{[1, 2]}", None, shown=SHOWN).answer == "[1,2]"


def test_items_with_equal_text_are_one_citation():
    shown = ShownItems((0, 1, 2), ("same", "other", "same"))
    assert read_citations("blue [3]", shown).items == read_citations("blue [1]", shown).items == (0,)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_what_is_written_for_an_order_reads_back(order):
    shown = ShownItems(order, ITEMS)
    text = "It is blue [1], says passage 3 [1, 2]."
    assert read_citations(cite_as_shown(text, shown), shown).renumbered == text
    for kind, cell in ((AnswerKind(), "Blue [1]"), (JsonKind(), '{"a": "blue [1]", "sources": [1, 3]}')):
        target, _ = kind.gold(cell)
        assert kind.grade(kind.write(target, shown), target, shown=shown).correct


def test_citations_in_json_are_renumbered():
    reply = {
        "answer": "blue [2]",
        "citations": [1, 2],
        "source": 2,
        "doors": 2,
        "documents": 2,
        "size": [1, 2],
    }
    grade = JsonKind().grade(json.dumps(reply), None, shown=SHOWN)
    assert json.loads(grade.answer) == reply | {"answer": "blue [1]", "citations": [1, 3], "source": 1}
    assert grade.citations == (0, 2)


def test_a_label_may_be_cited():
    assert LabelKind(["yes", "no"]).grade("Yes [2].", "yes", shown=SHOWN).correct


def test_only_sentences_that_differ_are_left_to_compare():
    kind = MeaningKind()
    assert kind.grade("It is  Blue [2].", None, shown=SHOWN).answer == "It is Blue."
    assert kind.texts_to_compare("It is blue.", "it is blue") == []
    assert kind.texts_to_compare("It is blue.", "Blue.") == [("It is blue.", "Blue.")]
    assert AnswerKind().texts_to_compare("blue", "red") is None
