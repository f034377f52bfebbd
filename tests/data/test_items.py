"""Lists to reorder: passages, facts, responses to judge, lettered options and tools."""

import csv
import json
import pickle
import random
from pathlib import Path

import pytest

from sio import Task, UserError
from sio.data.dataset import load_task
from sio.data.questions.items import MAX_ITEMS
from sio.data.task_files import build_task
from sio.prompts.orders import shuffled
from sio.prompts.question import Question
from sio.prompts.variant import ShownQuestion

from conftest import write_rows

EXAMPLES = Path(__file__).parents[2] / "examples" / "tasks"
SPLITS = ("demonstration", "train", "validation", "test")
JUDGE = {"reorder": "response_a,response_b", "positions": "A,B"}


@pytest.fixture
def load(tmp_path):
    def load(rows, **fields):
        data = load_task(Task(test_data=write_rows(tmp_path / "rows.jsonl", rows), **fields))
        again = load_task(Task.parse(data.task.model_dump(mode="json")))  # as a run folder does
        assert (again.task, again.test) == (data.task, data.test)
        return data

    return load


def passages(count=20):
    return [
        {
            "question": f"Who has key {n}?",
            "passages": [f"Door {n} is red.", f"Ann{n} has the key.", "It rains."][: 2 + n % 2],
            "answer": f"Ann{n}",
            "answers": [f"Ann{n}", f"the Miss {n}"],
        }
        for n in range(count)
    ]


def pairs(label=lambda n: "AB"[n % 2], count=20):
    return [
        {"instruction": f"Do {n // 4}", "response_a": f"a {n}", "response_b": f"b {n}", "label": label(n)}
        for n in range(count)
    ]


def tool(name):
    return {"name": name, "description": f"Does {name}", "parameters": {"type": "object", "properties": {}}}


def test_defaults_follow_reorder_and_override_nothing(tmp_path):
    def chosen(task):
        return task.shots, task.noise

    flags = Task.of(reorder="a")
    assert chosen(Task()) == (8, ("order",))
    assert chosen(flags) == chosen(Task.parse(flags.model_dump())) == (0, ("items",))
    assert chosen(build_task(Task(data="x"), flags)) == chosen(Task().replace(reorder="a")) == (0, ("items",))
    assert chosen(build_task(Task(shots=8), flags)) == (8, ("items",))
    (tmp_path / "task.toml").write_text('shots = 3\nnoise = "case"')
    assert chosen(build_task(tmp_path / "task.toml", flags)) == (3, ("case",))


def test_passages(load):
    data = load(passages(), reorder="passages")
    task = data.task
    question = data.test[1]
    assert (task.input, task.target, task.answer, task.kind) == (
        ("question",),
        "answers",
        "span",
        "generation",
    )
    assert "examples" not in task.instruction
    assert question.text == "[1] Door 1 is red.\n[2] Ann1 has the key.\n[3] It rains.\n\nWho has key 1?"
    assert (
        question.arrange(range(3)) == pickle.loads(pickle.dumps(question)).arrange(range(3)) == question.text
    )
    assert question.arrange([2, 0, 1]).startswith("[1] It rains.\n[2] Door 1 is red.\n[3] Ann1")
    assert (question.target, question.solution, question.accepted) == ("ann1", "Ann1", ("miss 1",))
    assert question.right_item == 1 and question.inputs == ("Who has key 1?", list(question.items))


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_list_in_a_spreadsheets_cell(load, tmp_path, spell):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [[row["question"], spell(row["passages"]), spell(row["answers"])] for row in passages()]
        csv.writer(file).writerows([["question", "passages", "answers"], *rows])
    read = load_task(Task(test_data=tmp_path / "a.csv", reorder="passages"))
    assert read.test == load(passages(), reorder="passages").test


def test_the_right_items_column_and_a_column_that_repeats_the_items_are_never_shown(load):
    rows = [
        {"text": " ".join(row["passages"]), "ask": row["question"], "passages": row["passages"], "gold": 0}
        for row in passages()
    ]
    data = load(rows, reorder="passages")
    assert (data.task.input, data.task.target, data.task.right_item) == (("ask",), None, "gold")
    assert {(q.right_item, q.target) for q in data.test} == {(0, None)}
    with pytest.raises(UserError, match="gives the answer away"):
        load(rows, reorder="passages", right_item="gold", template="{{ passages }} {{ gold }}")


def test_objects_show_their_fields_but_not_the_answer(load):
    docs = [
        {"title": "T", "text": "One", "is_gold": True},
        {"title": "U", "text": "Two", "has_answer": False},
    ]
    data = load([{"question": "Which?", "docs": docs}], reorder="docs")
    assert data.test[0].text == "[1] title: T\ntext: One\n\n[2] title: U\ntext: Two\n\nWhich?"
    assert json.loads(data.test[0].items[0]) == {"title": "T", "text": "One"}
    assert "has_answer, is_gold" in data.warnings[0]
    template = "{% for doc in docs %}{{ doc.title }};{% endfor %}"
    assert load([{"docs": docs}], reorder="docs", template=template).test[0].arrange([1, 0]) == "U;T;"


def test_columns_trade_places_in_a_template(load):
    data = load(pairs(), **JUDGE, template="{{ instruction }}: {{ response_a }} or {{ row['response_b'] }}")
    assert data.test[1].arrange([1, 0]) == "Do 0: b 1 or a 1"
    with pytest.raises(UserError, match="does not use 'response_b'"):
        load(pairs(), **JUDGE, template="{{ response_a }} response_b")


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: "ab"[n % 2],
        lambda n: n % 2,
        lambda n: n % 2 + 1,
        lambda n: f"{'ab'[n % 2]} {n}",
        lambda n: f"response_{'ab'[n % 2]}",
        lambda n: f"model_{'ab'[n % 2]}",
    ],
)
def test_a_target_names_a_position_in_any_spelling(load, spell):
    data = load(pairs(lambda n: "tie" if n == 4 else spell(n)), **JUDGE)
    assert (data.task.labels, data.task.kind, data.task.answer) == (("A", "B", "tie"), "choice", "label")
    assert [(q.target, q.right_item) for q in data.test[2:5]] == [("A", 0), ("B", 1), ("tie", None)]
    assert data.test[0].text == "Do 0\n\nA. a 0\nB. b 0"


def test_labels_name_integer_verdicts(load):
    data = load(pairs(lambda n: n % 3), **JUDGE, labels="tie,A,B")
    assert [q.target for q in data.test[:3]] == ["tie", "A", "B"]
    assert data.answer_kind_for(data.test[0]).labels == ("A", "B", "tie")


def test_a_judge_that_reasons_ends_with_a_verdict(load):
    data = load(pairs(), **JUDGE, kind="generation", labels="tie")
    question = data.test[1]
    assert data.task.answer == "verdict" and data.answer_kind_for(question).labels == ("A", "B", "tie")
    assert data.answer_kind_for(question).grade(question.solution, "B").correct


def test_a_row_uses_as_many_positions_as_it_has_items(load):
    rows = [{"question": f"q {n}", "choices": ["x", "x", "y"][: n + 1], "answer": "A"} for n in range(3)]
    data = load(
        [*rows, {"question": "q", "choices": [], "answer": "A"}], reorder="choices", positions="A,B,C"
    )
    assert [data.answer_kind_for(q).labels for q in data.test] == [("A",), ("A", "B"), ("A", "B", "C")]
    assert data.warnings == ["Rows with an empty list were left out: 1, the first at rows.jsonl, line 4."]
    with pytest.raises(UserError, match="line 3 has 3 items, and --positions names 2"):
        load(rows, reorder="choices", positions="A,B")


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        (
            pairs(lambda n: "C" if n in (4, 6) else "A"),
            JUDGE,
            "line 5: 'C' names none of the row's positions",
        ),
        (pairs(lambda n: "oops" if n == 4 else "A"), JUDGE, "line 5: 'oops' names none"),
        (pairs(lambda n: ["left", "right"][n % 2]), JUDGE, "line 1: 'left' names none"),
        (pairs(lambda n: 1), JUDGE, "positions from 0 or positions from 1"),
        (pairs(), {"reorder": JUDGE["reorder"]}, "--positions"),
        (pairs(), {"reorder": "response_a", "labels": "A,B"}, "line 1: response_a must hold a list"),
        (pairs(), {"noise": "items", "shots": 0}, "--noise items needs .* --reorder"),
        (pairs(), {"positions": "A,B", "shots": 0}, "--positions needs .* --reorder"),
        (pairs(), JUDGE | {"input": "response_a"}, "both the input and reordered"),
        (pairs(), JUDGE | {"shots": 2}, "where the demonstrations come from"),
        ([{"text": "q", "facts": ["x"] * (MAX_ITEMS + 1)}], {"reorder": "facts"}, "line 1 .* over the limit"),
        ([{"text": "q", "facts": []}], {"reorder": "facts"}, "No row can be used"),
    ],
)
def test_what_cannot_be_reordered_says_why(load, rows, fields, message):
    with pytest.raises(UserError, match=message):
        load(rows, **fields)


def test_a_pair_in_the_other_order_is_the_same_question(load):
    (row,) = pairs(count=1)
    swapped = row | {"response_a": row["response_b"], "response_b": row["response_a"]}
    agreeing = load([row, swapped | {"label": "B"}], **JUDGE)
    assert len(agreeing.test) == 1 and not agreeing.warnings
    assert "another target" in load([row, swapped], **JUDGE).warnings[0]


def test_a_cluster_falls_in_one_split_and_no_row_is_set_aside_for_no_shots(tmp_path):
    rows = pairs(count=200)
    task = Task(data=write_rows(tmp_path / "a.jsonl", rows), cluster="instruction", **JUDGE)
    data = load_task(task)
    clusters = [{q.cluster for q in getattr(data, split)} for split in SPLITS]
    assert not data.demonstration and all(clusters[1:]) and sum(map(len, clusters)) == 50
    data = load_task(task.replace(test_data=write_rows(tmp_path / "b.jsonl", rows[:1])))
    assert len(data.train + data.validation) == 196 and "cluster that is tested on" in data.warnings[0]


def test_demonstrations_have_items_of_their_own(load, tmp_path):
    data = load(pairs()[2:], **JUDGE, demos=write_rows(tmp_path / "demos.jsonl", pairs(count=2)))
    assert data.task.shots == 2 and [q.items for q in data.demonstration] == [("a 0", "b 0"), ("a 1", "b 1")]


@pytest.mark.parametrize("wrap", [lambda bare: bare, lambda bare: {"type": "function", "function": bare}])
def test_tools_are_known_by_their_shape(load, wrap):
    call = {"name": "b", "arguments": {"x": 1}}
    rows = [
        {"query": "Go", "tools": [wrap(tool(n)) for n in names], "call": call} for names in ("ab", "ba", "bc")
    ]
    data = load(rows, reorder="tools")
    first, other = data.test
    assert (data.task.answer, data.task.kind, data.task.instruction) == ("tool", "generation", "")
    assert (first.text, first.arrange([1, 0]), first.items) == ("Go", "Go", ("a", "b"))
    assert first.tools[1] == {"type": "function", "function": tool("b")}
    assert (first.right_item, other.right_item, json.loads(first.target)) == (1, 0, call)


@pytest.mark.parametrize("name", ["passages", "facts", "judge", "lettered", "tools"])
def test_an_example_task_file_reads_its_columns(name, tmp_path):
    rows = {
        "passages": passages(),
        "facts": [
            {"question": f"Who {n}?", "facts": ["x", "y"], "answer": "cat" * (1 + n % 2)} for n in range(8)
        ],
        "judge": pairs(),
        "lettered": [
            {"question_stem": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}
        ],
    }
    flags = {"test_data": write_rows(tmp_path / "a.jsonl", rows[name])} if name in rows else {}
    data = load_task(build_task(EXAMPLES / f"{name}.toml", Task(**flags)).replace(data=None))
    assert data.test and not data.warnings and all(q.target and len(q.items) > 1 for q in data.test)


def test_a_key_tells_apart_system_texts_and_histories():
    history = ({"role": "user", "content": "Hi"},)
    questions = {Question("Q"), Question("Q", system="S"), Question("Q", history=history)}
    assert len({question.key for question in questions}) == 3


def test_a_gold_response_cites_the_same_passage_in_every_order(load):
    row = {
        "question": "Who?",
        "passages": ["It rains.", "Ann has it.", "It is red."],
        "answer": "Ann does [2].",
    }
    (question,) = load([row], reorder="passages", answer="meaning").test
    assert ShownQuestion.of(question).arranged([1, 2, 0]).response == "Ann does [1]."
    for seed in range(6):
        moved = shuffled(question, random.Random(seed))
        assert moved.target == moved.solution == f"Ann does [{moved.items.index('Ann has it.') + 1}]."
