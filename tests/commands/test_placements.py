"""Placements, on scripted models whose best placement is known: audited, and then deployed."""

import logging
import re

import openai
import pytest
from logged import COLOURS, Recorded, colour_of, write_log

import sio
from benchmarks.live_servers import proxy_server
from sio.inference.placements import kept_list, placed_order
from sio.live.settings import read_settings
from sio.logs import choose_list
from sio.storage.remedy import SavedRemedy
from sio.support.errors import UserError

from scripted import asked, serving

QUESTIONS = 24
PASSAGES = 5
PLACEMENTS = {"best_last", "best_at_ends", "top_3"}
OPTIONS = {"answer": "span", "variants": 3, "controls": False}


def rank_of(door):
    """The retriever puts the right passage first for three doors in four, and otherwise second."""
    return int(door % 4 == 0)


def passages_for(door):
    doors = [door + offset for offset in range(1, PASSAGES)]
    doors.insert(rank_of(door), door)
    return [f"Door {each} is {colour_of(each)}." for each in doors]


def rows(labelled=True):
    return [
        {"question": f"What colour is door {door}?", "passages": passages_for(door)}
        | ({"answer": colour_of(door)} if labelled else {})
        for door in range(QUESTIONS)
    ]


def request(door):
    listed = "\n".join(f"[{number}] {text}" for number, text in enumerate(passages_for(door), 1))
    content = f"{listed}\n\nQuestion: What colour is door {door}?"
    return {"model": "m", "messages": [{"role": "user", "content": content}], "temperature": 0}


def source(kind, folder, labelled=True):
    if kind == "rows":
        return {"test_data": write_log(folder / "rows.jsonl", rows(labelled)), "reorder": "passages"}
    targets = [{"target": colour_of(door)} if labelled else {} for door in range(QUESTIONS)]
    records = [{"request": request(door)} | target for door, target in enumerate(targets)]
    return {"requests": write_log(folder / "log.jsonl", records)}


def read(body):
    """Returns the door that is asked about, and each passage's number, door and colour."""
    door = re.search(r"is door (\d+)", asked(body))[1]
    return door, re.findall(r"\[(\d)\] Door (\d+) is (\w+)", asked(body))


def reads_the_last(body):
    number, _, colour = read(body)[1][-1]
    return f"{colour} [{number}]"


def is_distracted(body):
    """It finds the right passage among three. In a longer list it takes the one in the middle."""
    door, passages = read(body)
    right = [passage for passage in passages if passage[1] == door]
    number, _, colour = right[0] if len(passages) <= 3 else passages[len(passages) // 2]
    return f"{colour} [{number}]"


def reads_the_first(body):
    number, _, colour = read(body)[1][0]
    return f"{colour} [{number}]"


def check_answers(answers, accuracy):
    """Each answer must cite the passage that has its colour, in the caller's numbering."""
    right = 0
    for door, answer in enumerate(answers):
        colour, number = re.fullmatch(r"(\w+) \[(\d)\]", answer).groups()
        assert colour in COLOURS and colour in passages_for(door)[int(number) - 1]
        right += colour == colour_of(door)
    assert right / QUESTIONS == accuracy


@pytest.mark.parametrize(
    ("count", "order"), [(2, [1, 0]), (4, [1, 3, 2, 0]), (5, [0, 2, 4, 3, 1]), (6, [1, 3, 5, 4, 2, 0])]
)
def test_the_best_at_both_ends_is_the_order_of_long_context_reorder(count, order):
    assert placed_order("best_at_ends", "abcdef"[:count]) == order


def listed(item_format, count):
    documents = [item_format.format(n=n, text=text) for n, text in enumerate(passages_for(1)[:count], 1)]
    content = "Use these documents.\n\n" + "\n".join(documents) + "\n\nQuestion: What colour is door 1?"
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    "item_format",
    [
        "[{n}] {text}",
        "Document {n}: {text}",
        "<doc{n}>{text}</doc{n}>",
        '<document index="{n}">\n{text}\n</document>',
    ],
)
def test_a_request_cut_to_its_top_three_is_as_if_written_with_three(item_format):
    assert kept_list(choose_list(listed(item_format, 5)), "top_3", "span").body == listed(item_format, 3)


def test_a_list_is_not_cut_for_a_ranking_or_where_other_text_would_go_too():
    numbered = choose_list(listed("[{n}] {text}", 5))
    assert kept_list(numbered, "top_3", "ranking") is numbered
    annotated = choose_list(listed("<p>{text}</p> Note {n}", 5), r"<p>.*?</p>")
    assert len(annotated.items) == 5 and kept_list(annotated, "top_3", "span") is annotated


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rows", "log"])
@pytest.mark.parametrize(
    ("script", "placement", "accuracy"), [(reads_the_last, "best_last", 0.75), (is_distracted, "top_3", 1)]
)
def test_the_advised_placement_is_deployed_as_audited(kind, script, placement, accuracy, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    model = Recorded(script)
    task = source(kind, tmp_path)
    remedy = tmp_path / "audit" / "remedy.json"
    with serving(model) as url:
        audit = sio.evaluate("m", base_url=url, out=remedy.parent, **task, **OPTIONS)
        assert f"At most {QUESTIONS} questions: {6 * QUESTIONS} calls" in caplog.text
        assert len(model.bodies) == 6 * QUESTIONS
        assert audit.remedies.keys() >= PLACEMENTS
        assert audit.advice.remedy == SavedRemedy.read(remedy).placement == placement
        assert f"accuracy from 0% to {accuracy:.0%}, in one model call" in audit.advice.reason
        assert audit.remedies[placement].accuracy.value == audit.remedies[placement].gain.value == accuracy
        assert audit.remedies[placement].flips.value is None
        assert "The best passages at both ends" in (remedy.parent / "report.html").read_text()

        with proxy_server(url, read_settings(remedy)) as proxy_url:
            wrapped = sio.wrap(openai.OpenAI(base_url=url, api_key="none"), remedy)
            for client in (wrapped, openai.OpenAI(base_url=proxy_url, api_key="none")):
                model.bodies.clear()
                replies = [client.chat.completions.create(**request(door)) for door in range(QUESTIONS)]
                check_answers([reply.choices[0].message.content for reply in replies], accuracy)
                assert len(model.bodies) == QUESTIONS
                assert not any(reply.sio["review"] for reply in replies)

        model.bodies.clear()
        prediction = sio.predict("m", base_url=url, remedy=remedy, answer="span", **task)
        check_answers(prediction.answers, accuracy)
        assert prediction.accuracy.value == accuracy
        assert len(model.bodies) == QUESTIONS

        if kind == "rows":
            with sio.Predictor("m", base_url=url, remedy=remedy, answer="span", **task) as predictor:
                assert predictor(rows()[1]).answer == prediction.answers[1]
        with pytest.raises(UserError, match="Leave --variants out"):
            sio.predict("m", base_url=url, remedy=remedy, variants=2, **task)


def test_canonical_makes_one_prompt_of_every_order_and_cites_as_each_row_does():
    model = Recorded(reads_the_last)
    orders = [passages_for(1), passages_for(1)[::-1]]
    data = [{"question": "What colour is door 1?", "passages": passages} for passages in orders]
    with serving(model) as url:
        prediction = sio.predict(
            "m", base_url=url, data=data, reorder="passages", answer="span", remedy="canonical"
        )
    [body] = model.bodies
    _, door, colour = read(body)[1][-1]
    numbers = [passages.index(f"Door {door} is {colour}.") + 1 for passages in orders]
    assert prediction.answers == [f"{colour} [{number}]" for number in numbers]


def test_canonical_sorts_demonstrations_and_a_judges_items():
    model = Recorded(lambda body: "A")
    demos = [{"text": f"demo {number}", "label": "AB"[number % 2]} for number in range(4)]
    pairs = [{"question": "Which?", "a": a, "b": b} for a, b in [("tea", "milk"), ("milk", "tea")]]
    with serving(model) as url:
        options = {"base_url": url, "remedy": "canonical"}
        for shown in (demos, demos[::-1]):
            sio.predict("m", data=[{"text": "new"}], demos=shown, labels="A,B", **options)
        assert model.bodies[0]["messages"] == model.bodies[1]["messages"]
        answers = sio.predict("m", data=pairs, reorder="a,b", positions="A,B", **options).answers
    assert sorted(answers) == ["A", "B"] and len(model.bodies) == 3


@pytest.mark.slow
def test_no_placement_is_advised_where_none_helps(tmp_path):
    with serving(reads_the_first) as url:
        audit = sio.evaluate("m", base_url=url, out=tmp_path / "audit", **source("rows", tmp_path), **OPTIONS)
    gains = {name: audit.remedies[name].gain.value for name in PLACEMENTS}
    assert gains == {"best_last": -0.75, "best_at_ends": 0, "top_3": 0}
    assert audit.verdict.finding == "sensitive" and audit.advice.remedy not in PLACEMENTS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "labelled"), [(reads_the_last, False), (lambda body: colour_of(int(read(body)[0])), True)]
)
def test_no_placement_is_asked_without_labels_or_an_effect_of_order(script, labelled, tmp_path):
    model = Recorded(script)
    with serving(model) as url:
        audit = sio.evaluate("m", base_url=url, **source("log", tmp_path, labelled), **OPTIONS)
    assert len(model.bodies) == 3 * QUESTIONS
    assert not PLACEMENTS & {*audit.remedies, audit.advice.remedy}


@pytest.mark.slow
def test_a_cap_on_placements_changes_no_other_figure_and_the_audit_resumes(tmp_path):
    model = Recorded(reads_the_last)
    options = source("rows", tmp_path) | OPTIONS | {"out": tmp_path / "audit"}
    with serving(model) as url:
        without = sio.evaluate("m", base_url=url, max_calls=3 * QUESTIONS, **options)
        assert not PLACEMENTS & without.remedies.keys()
        capped = sio.evaluate("m", base_url=url, max_calls=10, **options)
        assert len(model.bodies) == 3 * QUESTIONS + 9
        assert capped.remedies["best_last"].gain.n == 3 and capped.advice.remedy not in PLACEMENTS
        assert any("before the placements were compared" in warning for warning in capped.warnings)
        whole = sio.evaluate("m", base_url=url, **options)
    assert len(model.bodies) == 6 * QUESTIONS
    assert whole.advice.remedy == "best_last"
    assert (whole.metrics, whole.orders, whole.records) == (without.metrics, without.orders, without.records)


@pytest.mark.slow
@pytest.mark.parametrize("placement", sorted(PLACEMENTS))
def test_a_local_model_is_given_the_placed_passages(base, placement, tmp_path):
    remedy = tmp_path / "remedy.json"
    SavedRemedy(name="check", variants=1, placement=placement, model="m", prompt="").write(remedy)
    [row] = rows(labelled=False)[:1]
    kept = row["passages"][:3] if placement == "top_3" else row["passages"]
    placed = row | {"passages": [kept[index] for index in placed_order(placement, kept)]}
    options = {"reorder": "passages", "answer": "text", "dry_run": True, "max_new_tokens": 4}
    plan = sio.predict(base, data=[row], remedy=remedy, **options)
    by_hand = sio.predict(base, data=[placed], variants=1, **options)
    assert plan.examples == by_hand.examples
