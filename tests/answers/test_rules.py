from concurrent.futures import ThreadPoolExecutor

import pytest

import sio
from sio.answers import checker
from sio.answers.rules import JsonRule, LabelRule, MathRule, Rule
from sio.support.files import read_jsonl

from conftest import write_rows

MATH = MathRule()


def graded(response, gold):
    return MATH.grade(response, MATH.gold(gold)[0])


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"\boxed{2,125}", "2125"),
        (r"\boxed{18.}", "18"),
        (r"\boxed{18.00}", "#### 18"),
        (r"\boxed{\$18}", "18"),
        (r"\boxed{25}", "025"),
        (r"\boxed{10,\!080}", "10080"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        (r"\boxed{-\dfrac12}", "-1/2"),
        (r"\boxed{1\frac{1}{2}}", "1.5"),
        (r"\boxed{5\text{ cm}^2}", "5"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{3}. No. \boxed{7}", "7"),
        ("So 3 + 4.\nThe answer is 7.", "7"),
        ("3 + 4 = 7\nA: 7", "7"),
        ("<think>\\boxed{3}</think>\n\\boxed{7}", "7"),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}"),
        (r"\boxed{x = 7}", "7"),
        (r"\boxed{\text{Evelyn}}", "Evelyn"),
    ],
)
def test_right_answers_share_the_golds_key(response, gold):
    grade = graded(response, gold)
    assert (grade.correct, grade.answer) == (True, MATH.gold(gold)[0])


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"\boxed{2}", r"2\sqrt{3}"),
        ("I guess 3, 5, 6, 7", "7"),
        (r"\boxed{3, 5, 6, 7}", "7"),
        ("The answer is 7 or 8", "7"),
        (r"\boxed{7}. No. \boxed{3", "7"),
        (r"\boxed{5\text{ million}}", "5"),
        (r"\boxed{0.0000002}", "0.0000001"),
        (r"\boxed{0.333333}", r"\frac{1}{3}"),
        (r"\boxed{1,2}", "12"),
        (r"\boxed{1/0}", "1"),
        (r"<think>maybe \boxed{7}, but", "7"),
    ],
)
def test_wrong_answers(response, gold):
    assert not graded(response, gold).correct


def test_a_thought_that_the_template_opened_must_close():
    assert MATH.grade(r"maybe \boxed{7}", "7", thinking=True).answer is None


def test_gold_solutions_are_rewritten_into_the_rewarded_format():
    answer, solution = MATH.gold("She has 48/2 = <<48/2=24>>24.\n\nSo 1,000.\n#### 1,000")
    assert (answer, solution) == ("1000", "She has 48/2 = 24.\nSo 1,000.\nThe answer is \\boxed{1,000}.")
    assert MATH.grade(solution, answer).formatted and not MATH.grade("A: 1000", answer).formatted


def test_the_checker_is_bounded_off_the_main_thread_and_recovers(monkeypatch):
    assert checker.verify("y+1", "1+y")
    monkeypatch.setattr(checker, "SECONDS", 0.5)
    with ThreadPoolExecutor() as pool:
        grade = pool.submit(graded, r"\boxed{9^{9^{9^9}}}", "7").result()
    assert (grade.correct, grade.checker_failed) == (False, True)
    monkeypatch.undo()
    assert checker.verify("z+1", "1+z")


def test_the_other_rules():
    labels = LabelRule(["good", "not good"])
    assert [labels.extract(text) for text in ("**Not  good.**\nBecause", "good or not good")] == [
        "not good",
        None,
    ]
    assert Rule().extract(" New  YORK. ") == "new york"
    assert JsonRule().extract('```json\n{"b": 1.0, "a": [2]}\n```') == JsonRule().extract('{"a":[2],"b":1}')
    assert JsonRule().extract("{oops") is None


def test_grade_writes_each_row_back(tmp_path):
    rows = [
        {"model": {"said": said}, "gold": "#### 7"} for said in ("A: 7", "A: 8", "no idea", r"\boxed{7.0}")
    ]
    result = sio.grade(
        write_rows(tmp_path / "a.jsonl", rows), response="model.said", target="gold", out=tmp_path / "b"
    )
    assert (result.share_correct, result.unparsable) == (0.5, 1)
    assert read_jsonl(tmp_path / "b")[1][1] == rows[1] | {"extracted": "8", "correct": False}
