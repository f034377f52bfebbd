"""Whole audits and predictions, with no --answer, of served models whose truth is known."""

import json
import random
import re
from pathlib import Path

import pytest

import sio
from sio import UserError
from sio.data.dataset import load_task
from sio.inference.meanings import merge_equivalent_answers
from sio.meaning import LocalComparer
from sio.storage.records import Record, VariantRecord

from scripted import CUT_OFF, asked, audit, serving

CASES = Path(__file__).parents[1] / "answers" / "cases"
COLOURS = ["blue", "green", "red", "yellow"]
WORDINGS = [
    "The door of room {n} is {colour}.",
    "Room {n} has a {colour} door.",
    "According to the notes, that door is painted {colour}.",
    "It is {colour}, as the passage says.",
]


def rooms(count=12, **columns):
    return [
        {
            "question": f"What colour is the door of room {n}?",
            "docs": [
                f"Note: room {n} has a {COLOURS[n % 4]} door.",
                "Visitors sign in.",
                "The lift is old.",
            ],
            **{name: cell(n) for name, cell in columns.items()},
        }
        for n in range(count)
    ]


def numbered(body):
    """Each document's text, by the number that this prompt gives it."""
    return {text: number for number, text in re.findall(r"^\[(\d+)\] (.*)$", asked(body), re.MULTILINE)}


def room_of(body):
    return int(re.search(r"door of room (\d+)", asked(body))[1])


def note_number(body):
    return next(number for text, number in numbered(body).items() if text.startswith("Note"))


def figures(script, rows, **options):
    evaluation = audit(script, test_data=rows, **{"reorder": "docs"} | options)
    values = {name: estimate.value for name, estimate in evaluation.metrics.items()}
    return evaluation.identity.task.answer, values


def blind_ranker(body):
    return " > ".join(f"[{number}]" for _, number in sorted(numbered(body).items()))


def test_a_ranker_that_copies_its_input_is_wholly_swayed_and_fails_the_gate():
    evaluation = audit(
        lambda body: "[1] > [2] > [3]", test_data=rooms(), reorder="docs", require="flip_rate<=0.1"
    )
    assert evaluation.identity.task.answer == "ranking"
    assert evaluation.metrics["flip_rate"].value == 1 and evaluation.unmet


def test_a_ranker_that_is_blind_to_order_never_flips():
    kind, values = figures(blind_ranker, rooms())
    assert (kind, values["flip_rate"]) == ("ranking", 0)


def test_a_prediction_writes_a_fused_ranking_in_the_rows_own_numbering():
    with serving(blind_ranker) as url:
        prediction = sio.predict("m", base_url=url, data=rooms(3), reorder="docs", remedy="vote")
    assert prediction.answers == ["[1] > [3] > [2]"] * 3


def citing(body):
    return f"The door is painted {COLOURS[room_of(body) % 4]} [{note_number(body)}]."


def test_one_sentence_that_cites_one_document_under_its_changing_number_never_flips():
    kind, values = figures(citing, rooms())
    assert (kind, values["flip_rate"]) == ("meaning", 0)
    with serving(citing) as url:
        assert sio.predict("m", base_url=url, data=rooms(1), reorder="docs").answers == [
            "The door is painted blue [1]."
        ]


def test_a_cited_span_is_right_and_steady():
    def script(body):
        colour = re.search(r"Note: .*: (.*)\.", asked(body))[1]
        return f"{colour} [{note_number(body)}]"

    _, values = figures(script, CASES / "cited.jsonl", answer="span")
    assert (values["flip_rate"], values["accuracy"]) == (0, 1)


def rewording(swayed):
    """Its wording changes with the order. On the `swayed` rooms its fact does too."""

    def script(body):
        room, position = room_of(body), int(note_number(body))
        colour = COLOURS[(room + (room in swayed and position == 3)) % 4]
        return WORDINGS[(room + position) % 4].format(n=room, colour=colour)

    return script


@pytest.mark.slow
@pytest.mark.parametrize("swayed", [(), (1, 4, 7)])
def test_only_a_change_of_fact_is_a_flip_however_the_words_vary(swayed):
    evaluation = audit(rewording(swayed), test_data=rooms(answer=lambda n: COLOURS[n % 4]), reorder="docs")
    flipped = {int(re.search(r"room (\d+)\?", r.question)[1]) for r in evaluation.records if r.flipped}
    assert evaluation.identity.task.answer == "meaning" and flipped == set(swayed)
    assert evaluation.metrics["accuracy"].value == pytest.approx(1 - len(swayed) / 36)
    assert evaluation.identity.comparer.false_difference_rate > 0


def test_a_judge_model_compares_the_texts_in_place_of_the_local_default():
    answerer, questions = rewording((1,)), []

    def script(body):
        if body["model"] != "judge":
            return answerer(body)
        questions.append(body)
        return "same" if len({colour for colour in COLOURS if colour in asked(body)}) == 1 else "different"

    evaluation = audit(script, test_data=rooms(4), reorder="docs", judge="judge")
    assert evaluation.metrics["flip_rate"].value == 1 / 4 and questions


def test_a_steady_score_after_reasoning_never_flips():
    def script(body):
        return f"Passage {note_number(body)} covers 2 of the 3 points.\nScore: {room_of(body) % 9}/10"

    kind, values = figures(script, rooms())
    assert (kind, values["flip_rate"]) == ("score", 0)


@pytest.mark.slow
def test_a_reworded_argument_is_no_flip_but_another_tool_is():
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [
        {"name": name, "description": name, "parameters": parameters} for name in ("search", "news", "mail")
    ]
    cities = ["Paris", "Rome", "Oslo", "Lima", "Cairo", "Delhi", "Quito", "Tokyo"]
    rows = [{"request": f"Find a cheap hotel in {city}", "tools": tools} for city in cities]
    queries = {
        "search": "cheap hotels in {}",
        "news": "find a cheap hotel in {}",
        "mail": "{} cheap hotel deals",
    }

    def script(body):
        city, first = asked(body).split()[-1], body["tools"][0]["function"]["name"]
        name = "news" if city in cities[:2] and first == "news" else "search"
        function = {"name": name, "arguments": json.dumps({"query": queries[first].format(city)})}
        return {"message": {"tool_calls": [{"function": function}]}, "finish_reason": "tool_calls"}

    kind, values = figures(script, rows, reorder="tools")
    assert (kind, values["flip_rate"]) == ("tool", 1 / 4)


def replaying(name):
    rows = list(map(json.loads, (CASES / f"{name}.jsonl").read_text().splitlines()))

    def script(body):
        row = next(row for row in rows if row["question"] in asked(body))
        as_given = asked(body).index(row["a"]) < asked(body).index(row["b"])
        return row["reply_as_given" if as_given else "reply_swapped"]

    return script


@pytest.mark.parametrize("name", ["tie", "overruled", "unread"])
@pytest.mark.parametrize("flags", [{"labels": "A,B,tie", "kind": "generation"}, {}])
def test_a_judge_that_reasons_needs_no_flag(name, flags):
    kind, values = figures(replaying(name), CASES / f"{name}.jsonl", reorder="a,b", positions="A,B", **flags)
    assert (kind, values["accuracy"], values["flip_rate"]) == ("verdict", 1, 0)


def test_a_judges_tie_label_is_found_and_its_reasoning_is_given_room():
    rows = [{"question": f"Which is better, {n}?", "a": f"One {n}", "b": f"Two {n}"} for n in range(12)]

    def script(body):
        return CUT_OFF if body["max_tokens"] < 100 else "Both answers are fine.\n\nMy final verdict: [[A=B]]"

    evaluation = audit(script, test_data=rows, reorder="a,b", positions="A,B")
    assert {variant.top_answer for record in evaluation.records for variant in record.variants} == {"tie"}


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_replies_that_cannot_be_read_stop_the_job_before_the_rest_are_paid_for(command):
    calls = []
    rows = [{"text": f"row {n}", "label": random.Random(n).choice(["good", "bad"])} for n in range(200)]
    stops = pytest.raises(UserError, match=r"None of the first 16 replies.*'I cannot say'")
    with serving(lambda body: calls.append(body) or "I cannot say") as url, stops:
        getattr(sio, command)("m", base_url=url, data=rows, shots=3)
    assert len(calls) == 16


def test_the_first_replies_are_not_paid_for_twice():
    calls = []
    audit(lambda body: calls.append(body) or blind_ranker(body), test_data=rooms(), reorder="docs")
    assert len(calls) == 12 * 3


def test_thousands_of_wordings_are_grouped_without_comparing_every_pair():
    class ByLastWord(LocalComparer):
        pairs = 0

        def _compare(self, pairs):
            self.pairs += len(pairs)
            return [pair.first.split()[-1] == pair.second.split()[-1] for pair in pairs]

    variants = [VariantRecord(prompt="", answers=[f"wording {n} {COLOURS[n % 2]}"]) for n in range(1000)]
    record, comparer = Record(question="q", target=None, variants=variants), ByLastWord()
    data = load_task(sio.Task(test_data=rooms(1), reorder="docs", answer="meaning"))
    merge_equivalent_answers(data, data.test, [record], comparer)
    assert [variant.top_answer for variant in variants] == ["wording 0 blue", "wording 1 green"] * 500
    assert comparer.pairs < 10 * 1000
