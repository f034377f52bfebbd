from concurrent.futures import ThreadPoolExecutor

import pytest

from sio.answers import checker
from sio.answers.kinds import (
    ANSWER_KINDS,
    THOUGHTS,
    AnswerKind,
    Grade,
    JsonKind,
    LabelKind,
    MathKind,
    make_answer_kind,
)
from sio.answers.references import ShownItems
from sio.support.functions import function_name

MATH = MathKind()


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
        ("The answer is 12 because every basket holds exactly three apples and there are four!", "12"),
        ("The answer is 64, which is the sum.", "64"),
        ("The answer is 64 (8 * 8 = 64).", "64"),
        ("The answer is 64 - the sum of 60 and 4.", "64"),
        ("The answer is 5. This answer is correct.", "5"),
        ("The answer is 12, as each holds 3 or 4.", "12"),
        ("The answer is 42!", "42"),
        ("The answer is 12 for 3 baskets.", "12"),
        (r"**Answer**: $\frac{3}{4}$ of the pie", "3/4"),
        ("The answer is $5!$.", "120"),
        ("The answer is **41**.", "41"),
        ("The answer is __41__ apples.", "41"),
        ("**The answer is 41**, since 40 + 1 = 41.", "41"),
        ("The answer is `2*3`.", "6"),
        ("**41**", "41"),
        ("**Final Answer**: 41", "41"),
        ("**Final Answer:**\n41", "41"),
        ("### Final Answer\r\n\r\n$$\n\\frac{1}{2}\n$$", "0.5"),
        ("**Answer:** Janet makes **$1,800** every day.", "1800"),
        ("The answer to the question is \\(41\\) apples.", "41"),
        ("<answer>41</answer>", "41"),
        ("Final Answer: The final answer is $18$. I hope it is correct.", "18"),
        ("So they need 8 plates. #### 8", "8"),
        (r"\boxed{40\textnormal{ miles}}", "40"),
        (r"\boxed{5\,\mathrm{m}}", "5"),
        (r"\boxed{5cm}", "5"),
        (r"\boxed{3rd}", "3"),
        (r"\boxed{2\pi\text{ cm}}", r"2\pi"),
        (r"\boxed{25^\circ\text{C}}", "25"),
        (r"\boxed{5}", r"5 \text{ cm}"),
        (r"\boxed{5 centimetres}", r"5 \text{ cm}"),
        (r"\boxed{8 \text{ square inches}}", r"8 \mbox{ in}^2"),
        (r"\boxed{60 mph}", "60 miles per hour"),
        (r"\boxed{18 dollars a day}", "18 dollars"),
        (r"\boxed{5 in total}", "5 cm"),
        (r"\boxed{4:30 \text{ p.m.}}", "04:30 PM"),
        (r"\boxed{1:15}", r"\frac{1}{15}"),
        (r"\boxed{2:6}", "1:3"),
        (r"\boxed{6, 9}", r"6 \text{ and } 9"),
        (r"\boxed{100 \text{ and } 1}", r"\{1,100\}"),
        (r"\boxed{-12, -2}", r"-2 \text{ or } -12"),
        (r"\boxed{3 xy}", "3yx"),
        (r"\boxed{2^{-80}}", r"\frac{1}{2^{80}}"),
        (r"\boxed{(0.1, 2)}", r"(\frac{1}{10}, 2)"),
        (r"\boxed{\sqrt{3+2\sqrt2}}", r"1+\sqrt2"),
        (r"\boxed{\begin{pmatrix}0.5\\1\end{pmatrix}}", r"\begin{pmatrix}1/2\\1\end{pmatrix}"),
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
        (r"\boxed{\frac{1}{2^{79}}}", r"\frac{1}{2^{80}}"),
        (r"\boxed{\frac{1}{302!}}", r"\frac{1}{300!}"),
        (r"\boxed{1.5 \times 10^{-30}}", r"2.5 \times 10^{-30}"),
        (r"\boxed{(1, 2^{-79})}", "(1, 2^{-80})"),
        (r"\boxed{\frac{x}{2^{79}}}", r"\frac{x}{2^{80}}"),
        (r"\boxed{1 + 2^{-79}}", "1 + 2^{-80}"),
        (r"\boxed{0.0}", r"\frac{\pi}{10^{30}}"),
        (r"\boxed{1:15}", "2:30"),
        (r"\boxed{12:06}", "2"),
        (r"\boxed{4:30 am}", "4:30 pm"),
        (r"\boxed{5 \text{ km}}", r"5 \text{ cm}"),
        (r"\boxed{5 \text{ cm}}", r"5 \text{ cm}^2"),
        (r"\boxed{5 \text{ m/s}}", r"5 \text{ m}"),
        ("The answer is 5 hours.", "5 minutes"),
        (r"\boxed{3 xy}", "3"),
        (r"\boxed{3 abc}", "3"),
        (r"\boxed{3t}", "3"),
        (r"\boxed{3\mathrm{i}}", "3"),
        (r"\boxed{4 ab}", "4 cd"),
        (r"\boxed{2 and a half}", "2"),
        (r"\boxed{5 squared}", "5"),
        (r"\boxed{x<1 \text{ or } x>3}", r"x<1 \text{ and } x>3"),
        ("The answer is 3 or 4, I am not sure.", "3"),
        ("The answer is 3, or maybe 4.", "3"),
        ("The answer is 3 (or 4).", "3"),
        ("The answer is 3. It could also be 4.", "3"),
        ("The answer is **3** or **4**.", "3"),
        ("The answer is 3, 4, and 5.", "3"),
        ("The answer is not 3.", "3"),
        ("Answer: April 5", "Answer: March 5"),
        ("The answer is less than 3.", "3"),
        ("The answer is between 3 and 4.", "3"),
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


@pytest.mark.slow
def test_the_checker_is_bounded_off_the_main_thread_and_recovers(monkeypatch):
    assert checker.verify("y+1", "1+y")
    monkeypatch.setattr(checker, "TIMEOUT_SECONDS", 0.5)
    with ThreadPoolExecutor() as pool:
        grade = pool.submit(graded, r"\boxed{9^{9^{9^9}}}", "7").result()
    assert (grade.correct, grade.checker_failed) == (False, True)
    monkeypatch.undo()
    assert checker.verify("z+1", "1+z")


def test_an_escape_for_half_a_character_leaves_an_answer_that_can_be_stored():
    assert JsonKind().extract(r'{"a": "x\ud83d"}').encode() == b'{"a": "x?"}'


def test_the_other_kinds():
    labels = LabelKind(["good", "not good"])
    assert [labels.extract(text) for text in ("**Not  good.**\nBecause", "good or not good")] == [
        "not good",
        None,
    ]
    assert AnswerKind().extract(" New  YORK. ") == "new york"
    assert JsonKind().extract('```json\n{"b": 1.0, "a": [2]}\n```') == JsonKind().extract('{"a":[2],"b":1}')
    assert JsonKind().extract("{oops") is None


def test_a_unit_tells_answers_apart_only_when_it_is_the_mistake():
    answers = [graded(rf"\boxed{{{written}}}", "5 cm").answer for written in ("6", "6 cm", "5 km")]
    assert answers == ["6", "6", r"5\text{ km}"]
    assert MATH.gold(r"21\text{ dogs}")[0] == "21"


@pytest.mark.parametrize(
    ("cell", "solution"),
    [
        (
            "Worked answer: 1 + 2 = 3. The answer is 3.",
            "Worked answer: 1 + 2 = 3.\nThe answer is \\boxed{3}.",
        ),
        ("One more.\nThus, the answer is **3**, as shown.", "One more.\nThe answer is \\boxed{3}."),
        ("1 + 2 = 3. The answer is 3.", "1 + 2 = 3\nThe answer is \\boxed{3}."),
        (
            "1 + 0.5 = 1.5. 1.5 * 2 = 3. The answer is 3.",
            "1 + 0.5 = 1.5\n1.5 * 2 = 3\nThe answer is \\boxed{3}.",
        ),
        ("1 + 1 = 2\n2 + 1 = 3. The answer is 3.", "1 + 1 = 2\n2 + 1 = 3\nThe answer is \\boxed{3}."),
        ("1 + 2 = 3, so the final answer is 3.", "1 + 2 = 3\nThe answer is \\boxed{3}."),
        (
            "He eats 2. That leaves 3, and so the answer is 3.",
            "He eats 2. That leaves 3\nThe answer is \\boxed{3}.",
        ),
        ("Therefore, the answer is 3.", "The answer is \\boxed{3}."),
    ],
)
def test_worked_answers(cell, solution):
    assert MATH.gold(cell) == ("3", solution)


@pytest.mark.parametrize(("opener", "ender"), THOUGHTS)
def test_only_what_follows_a_thought_is_graded(opener, ender):
    assert AnswerKind().grade(f"{opener}Rome?{ender}Paris", "paris").correct
    assert AnswerKind().grade(f"Rome?{ender}Paris", "paris", thinking=True).correct
    assert AnswerKind().grade(f"{opener}Paris", "paris").answer is None


def test_only_the_final_channel_is_graded():
    thought = "<|channel|>analysis<|message|>Rome?<|end|><|start|>assistant"
    assert AnswerKind().grade(f"{thought}<|channel|>final<|message|>Paris<|return|>", "paris").correct


def test_an_accepted_answer_counts_as_the_target():
    assert AnswerKind().grade("NYC", "new york", accepted=["nyc"])[:2] == ("new york", True)
    assert AnswerKind().grade("Rome", "new york", accepted=["nyc"])[:2] == ("rome", False)
    assert MATH.grade(r"\boxed{1+x}", "7", accepted=["x+1"])[:2] == ("7", True)


def test_spans():
    span = ANSWER_KINDS["span"]()
    graded = span.grade("The  Eiffel Tower!", span.gold("eiffel tower")[0])
    assert graded == Grade("eiffel tower", correct=True, formatted=True, overlap=1)
    assert span.grade("a red red tower", "gate", accepted=["red tower of london"]).overlap == 4 / 7
    assert [span.grade(text, "gate").overlap for text in ("", "<think>gate")] == [0, 0]
    assert span.grade("gate", None).overlap is None and AnswerKind().grade("gate", "gate").overlap is None
    for bare in ("The", "A", "?"):
        matches = [text for text in ("The", "A", "?", "") if span.grade(text, span.gold(bare)[0]).correct]
        assert matches == [bare]


def test_a_letter_may_bring_its_punctuation_and_its_option():
    kind = LabelKind(["A", "B"])
    assert {kind.extract(text) for text in ("B.", "B)", "(B)", "B. A cat", "**B.** cat", "(b) cat")} == {"B"}
    assert {kind.extract(text) for text in ("A cat", "(A) or (B)", "A.B.", "C. cat")} == {None}
    assert [LabelKind(["TT", "Tt", "tt"]).extract(text) for text in ("TT", "Tt.")] == ["TT", "Tt"]


def test_a_fence_inside_a_json_string():
    value = '{"reply": "Run:\\n```sh\\nls\\n```"}'
    assert JsonKind().extract(value) == JsonKind().extract(f"Here:\n```json\n{value}\n```") == value


def test_the_commonest_answer_wins_and_then_the_earliest():
    assert [AnswerKind().combine(list(answers)) for answers in ("abb", "ba", "")] == ["b", "b", None]


@pytest.mark.parametrize(
    "function",
    [
        lambda response, order: "AB"[order["AB".index(response)]],
        lambda response, *, shown: shown.to_given(response),
        lambda response: response,
        lambda response, strict=False: None if strict else response,
    ],
)
def test_a_users_function_may_take_the_order(function):
    kind = make_answer_kind(function_name(function))
    swapped = ShownItems((1, 0), ("yes", "no"), ("A", "B"))
    assert kind.grade("A", kind.gold("B")[0], shown=swapped)[:2] == ("B", True)
