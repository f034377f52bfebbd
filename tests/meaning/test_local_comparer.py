"""The default comparer. The slow tests download its models. The examples are model-labelled."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

from sio.meaning import GradedText, LocalComparer, TextPair
from sio.meaning.language import require_english
from sio.support.errors import UserError

FILLER = " ".join(f"The committee reviewed item {number} at length." for number in range(70))


@pytest.fixture(scope="module")
def comparer():
    return LocalComparer()


@pytest.mark.slow
def test_equal_and_conflicting_texts_need_no_model():
    script = """
import sys
from sio.meaning import GradedText, LocalComparer, TextPair
comparer = LocalComparer()
pairs = [TextPair("", "Paris.", "paris"), TextPair("", "It has 3 moons.", "It has four moons.")]
assert comparer.same_meaning(pairs) == [True, False]
answers = [GradedText("Who?", "It is by Jane Austen.", ["Austen"]), GradedText("When?", "In 1815.", ["1816"])]
assert comparer.is_correct(answers) == [True, False]
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_refusals_agree_only_with_each_other(comparer):
    others = ["The passages do not say.", "Spain won."]
    assert comparer.same_meaning([TextPair("Who won?", "I don't know.", text) for text in others]) == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("question", "first", "second"),
    [
        ("", "La capitale est Paris.", "C'est Paris."),
        ("What is the capital?", "Die Hauptstadt ist Berlin.", "Die Hauptstadt ist Bonn."),
        ("", "首都是北京。", "北京是首都"),
        ("", "Столица Франции это Париж.", "Париж"),
        ("Est-ce que le chat est noir ?", "Oui", "Non"),
        ("Is it safe?", "It is safe.", "No es seguro porque el puente se ha caído esta mañana."),
    ],
)
def test_another_language_needs_a_judge(comparer, question, first, second):
    with pytest.raises(UserError, match="--judge"):
        comparer.same_meaning([TextPair(question, first, second)])
    with pytest.raises(UserError, match="--judge"):
        comparer.is_correct([GradedText(question, first, [second])])


@pytest.mark.parametrize(
    ("question", "first", "second"),
    [
        ("", "yuzuru hanyu", "adelina sotnikova"),
        ("", "La vie en rose", "Cirque du Soleil"),
        ("", "pizza napoli recipe", "best ramen tokyo shinjuku"),
        ("", "It is Ciudad de México.", "Leonardo da Vinci."),
        ("", "Juan Martín del Potro won.", "Rafael Nadal"),
        ("Who wrote it?", "Gabriel García Márquez wrote Cien años de soledad.", "García Márquez"),
        ("What is its Japanese name?", "東京", "The name is 東京."),
    ],
)
def test_foreign_names_and_short_answers_pass_as_english(question, first, second):
    assert require_english(question, first, second) is None


def test_a_model_that_cannot_be_loaded_stops_the_comparison(tmp_path):
    comparer = LocalComparer()
    comparer.entailment.checkpoint = comparer.entailment.checkpoint._replace(name=str(tmp_path))
    with pytest.raises(UserError, match="cannot be loaded"):
        comparer.same_meaning([TextPair("", "a doctor", "a physician")])


@pytest.mark.slow
def test_short_answers_and_search_queries(comparer):
    with (Path(__file__).parent / "short_pairs.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    verdicts = comparer.same_meaning([TextPair(row["question"], row["first"], row["second"]) for row in rows])
    assert [row for row, same in zip(rows, verdicts, strict=True) if same != (row["agree"] == "yes")] == []


@pytest.mark.slow
def test_the_end_of_a_long_response_counts(comparer):
    endings = ["So we ought to accept the offer.", "So we should reject the offer."]
    first = f"{FILLER} So we should accept the offer."
    pairs = [TextPair("What should we do?", first, f"{FILLER} {ending}") for ending in endings]
    assert comparer.same_meaning(pairs) == [True, False]


@pytest.mark.slow
def test_a_shared_opening_does_not_hide_a_difference(comparer):
    first = "Sure! Water the seedlings daily. Keep the tray warm."
    second = "Sure! Sell the shares now. Put the money into bonds."
    assert comparer.same_meaning([TextPair("", first, second)]) == [False]


@pytest.mark.slow
def test_passages_in_the_prompt_do_not_hide_the_answer(comparer):
    prompt = f"{FILLER} The door is blue. The gate is green.\nQuestion: What colour is the door?"
    others = ["It's blue, as the passage says.", "It's green, as the passage says."]
    assert comparer.same_meaning([TextPair(prompt, "The door is blue.", text) for text in others]) == [
        True,
        False,
    ]


@pytest.mark.slow
def test_sentences_are_graded_by_meaning(comparer):
    expected = {
        GradedText("What is her job?", "She works as a physician.", ("nurse", "doctor")): True,
        GradedText("What is her job?", "She works as a teacher.", ("doctor",)): False,
        GradedText("Who wrote Emma?", "It is by Austen.", ("Jane Austen",)): True,
        GradedText("How many moons has Mars?", "Mars has two moons.", ("2",)): True,
        GradedText("Are both American?", "Both of them are American.", ("yes",)): True,
        GradedText("Are both American?", "Both of them are American.", ("no",)): False,
        GradedText("Which hand?", "It is worn on the left hand.", ("the right hand",)): False,
        GradedText("Which is older, Rome or Paris?", "Rome is older than Paris.", ("Rome",)): True,
        GradedText("Which is older, Rome or Paris?", "Rome is older than Paris.", ("Paris",)): False,
    }
    assert dict(zip(expected, comparer.is_correct(list(expected)), strict=True)) == expected
