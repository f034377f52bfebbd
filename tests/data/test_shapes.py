"""Files of the kinds that people bring, and the shapes that the field keeps rows in."""

import tracemalloc
from pathlib import Path

import pytest

from sio import Task, UserError
from sio.data.dataset import load_task

from conftest import write_rows

CASES = Path(__file__).parent / "cases"
TEAMS, MOODS = ("billing", "shipping", "technical"), ("bad", "good")


def read(source, **fields):
    data = load_task(Task(data=CASES / source, **{"shots": 0} | fields))
    again = load_task(Task.parse(data.task.model_dump(mode="json")))
    assert (again.task, again.fingerprint()) == (data.task, data.fingerprint())
    questions = [*data.demonstration, *data.train, *data.validation, *data.test]
    return data, sorted(questions, key=lambda question: int(question.place.split()[-1]))


def turns(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("source", "count", "labels", "warning"),
    [
        ("months", 90, TEAMS, None),
        ("glue-folder", 52, MOODS, "test.tsv has no targets, so dev.tsv is tested on"),
        ("two-quotes.tsv", 30, TEAMS, None),
        ("email-semicolon.csv", 30, TEAMS, None),
        ("one-column.csv", 4, None, None),
        ("title-two-cells.csv", 30, TEAMS, "from line 2"),
        ("headerless-math.csv", 30, None, "no header"),
        ("no-header-mmlu.csv", 60, None, "no header"),
        ("formatted-far-cell.xlsx", 60, TEAMS, None),
        ("sharegpt.jsonl", 60, MOODS, None),
        ("content-parts.jsonl", 60, MOODS, None),
        ("target-scores.jsonl", 60, MOODS, None),
        ("wrapped-one-line.json", 60, MOODS, None),
        ("mixed-floats.csv", 30, ("0", "1"), "bare integers"),
        ("spam-column.csv", 30, ("ham", "spam"), None),
        ("stray-labels.csv", 32, TEAMS, "'billing.' at stray-labels.csv, line 32"),
        ("stray-label.jsonl", 59, ("(A)", "(B)"), "line 8"),
        ("one-long-label.csv", 30, TEAMS, "line 32"),
        ("options-differ-by-case.jsonl", 40, None, None),
        ("prose-answers.jsonl", 1, None, None),
    ],
)
def test_every_row_and_label_is_read(source, count, labels, warning):
    data, questions = read(source)
    assert (len(questions), data.task.labels) == (count, labels)
    assert len(data.warnings) == (1 if warning else 0)
    assert all(warning in message for message in data.warnings)


@pytest.mark.parametrize(
    ("source", "text", "target"),
    [
        ("email-semicolon.csv", "Hello,\nMy invoice has problem number 0 today\nThanks, again", "billing"),
        ("headerless-math.csv", "What is 0 plus 3?", "3"),
        ("no-header-mmlu.csv", "Which is item 0 on the list?\n- kettle\n- lamp\n- chair\n- desk", "kettle"),
        ("option-columns.csv", "Which is item 0 on the list?\n- kettle\n- lamp\n- chair\n- desk", "kettle"),
        (
            "passage-question.csv",
            "passage: Passage 0 says the sky is green today\nquestion: Is claim 0 true?",
            "yes",
        ),
        ("sharegpt.jsonl", "The kettle works well", "good"),
        ("content-parts.jsonl", "The kettle works well", "good"),
        ("target-scores.jsonl", "The kettle works well", "good"),
        ("worked-answers.jsonl", "Mia has 0 pens and gets 2 more. How many now?", "2"),
    ],
)
def test_the_first_question(source, text, target):
    first = read(source)[1][0]
    assert (first.text, first.target) == (text, target)


def test_a_folders_test_file_is_tested_on():
    assert [question.place.split(",")[0] for question in read("months")[0].test] == ["test.csv"] * 30


def test_an_encoding():
    with pytest.raises(UserError, match="--encoding"):
        read("cp1252.csv")
    assert [q.text.endswith("café \N{EN DASH} “ok”") for q in read("cp1252.csv", encoding="cp1252")[1]] == [
        True
    ] * 60
    with pytest.raises(UserError, match="no text encoding"):
        Task.of(encoding="zip")


@pytest.mark.slow
def test_a_far_cell_costs_no_memory():
    import openpyxl  # noqa: F401

    tracemalloc.start()
    load_task(Task(data=CASES / "formatted-far-cell.xlsx"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20


def test_labels_count_from_1_where_no_target_is_0():
    with pytest.raises(UserError, match="line 5: '4' is not among the labels"):
        read("one-based.csv", labels=TEAMS)
    assert [q.target for q in read("one-based.csv", labels=[*TEAMS, "refund"])[1][:3]] == list(TEAMS)


def test_options_may_differ_in_case_alone():
    question = read("options-differ-by-case.jsonl")[1][5]
    assert (question.options, question.target) == (("TT", "Tt", "tt"), "tt")


def test_a_row_brings_its_system_text_and_history():
    first, second, *_ = read("alpaca-system-history.jsonl")[1]
    assert (first.system, second.system) == ("Reply in German.", "Reply in French.")
    assert list(first.history) == turns("I bought a kettle.", "Noted.")


def test_a_column_that_names_a_system_is_no_system_text(tmp_path):
    rows = [{"text": f"s {n}", "system": ["CRM", "Web shop"][n % 2], "label": "ab"[n % 2]} for n in range(20)]
    assert {question.system for question in read(write_rows(tmp_path / "a.jsonl", rows))[1]} == {None}


def test_any_listed_answer_is_right(tmp_path):
    data, (first, *_) = read("answer-lists.jsonl")
    assert first.solution == "the kettle" and "JSON" not in data.task.instruction
    assert all(
        data.answer_kind.grade(reply, first.target, accepted=first.accepted).correct
        for reply in ("kettle", "The kettle")
    )
    squad = [{"question": "Who?", "answers": {"text": ["Ann", "Miss Lee"], "answer_start": [0, 9]}}]
    assert read(write_rows(tmp_path / "a.jsonl", squad))[1][0].accepted == ("miss lee",)


def test_a_demonstration_keeps_its_working():
    assert read("worked-answers.jsonl")[1][0].solution.startswith("Worked answer: 0 + 2 = 2.")


def test_in_plain_text_no_solution_has_a_blank_line():
    data, (first, *_) = read("blank-line-targets.jsonl", chat=False)
    assert "\n\n" not in first.solution and data.answer_kind.grade(first.solution, first.target).correct


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("Hi", "Hello", "Q", "R")},
        {"prompt": turns("Hi", "Hello", "Q"), "completion": turns("", "R")[1:]},
        {"prompt": turns("Hi", "Hello", "Q"), "completion": "R"},
        {"input": turns("Hi", "Hello", "Q"), "ideal": "R"},
        {"question": "Q", "answer": "R", "history": turns("Hi", "Hello")},
    ],
)
def test_a_conversation_asks_its_last_question(tmp_path, row):
    (question,) = read(write_rows(tmp_path / "a.jsonl", [row]))[1]
    assert (question.text, question.solution, list(question.history)) == ("Q", "R", turns("Hi", "Hello"))


def test_an_image_is_named_and_not_dropped(tmp_path):
    parts = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    with pytest.raises(UserError, match="line 1 has a part of type 'image_url'"):
        read(write_rows(tmp_path / "a.jsonl", [{"messages": turns(parts, "A cat")}]))


def test_scored_answers_that_differ_by_row_are_options(tmp_path):
    rows = [{"input": f"q {n}", "target_scores": {str(n): 0, str(n + 1): 1}} for n in range(3)]
    questions = read(write_rows(tmp_path / "a.jsonl", rows))[1]
    assert [(q.options, q.target) for q in questions] == [
        ((str(n), str(n + 1)), str(n + 1)) for n in range(3)
    ]
