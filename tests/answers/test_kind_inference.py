import pytest

from sio.answers.inference import infer_from_replies
from sio.answers.references import NO_ITEMS, ShownItems

PASSAGES = ShownItems((1, 0, 2), ("The door is blue.", "It ended in a tie, or a draw.", "Rank them all."))
PAIR = ShownItems((0, 1), PASSAGES.items[:2], ("A", "B"))
UNNAMED_PAIR = ShownItems((0, 1), PASSAGES.items[:2])


def infer(reply, instruction="", shown=PASSAGES, targets=(), current="text", labels=(), has_tools=False):
    prompt = "\n".join([instruction, *shown.items])
    replies = [(text, shown) for text in ([reply] if isinstance(reply, str) else reply)]
    return infer_from_replies(prompt, replies, targets, current, labels, has_tools)


@pytest.mark.parametrize(
    ("reply", "options", "name"),
    [
        ("[1] > [2] > [3]", {}, "ranking"),
        ("[2] > [1]", {"shown": UNNAMED_PAIR}, "ranking"),
        ("2, 1, 3", {}, "ranking"),
        ("2 > 1", {}, "ranking"),
        ('{"ranking": [2, 1]}', {}, "ranking"),
        ("1. Passage 2: apt\n2. Passage 1: less so", {"instruction": "Rank the passages."}, "ranking"),
        ("[2, 1, 3]", {"current": "json", "targets": ["[0, 1, 0]"]}, "ranking"),
        ("[2] > [1] > [3]", {"current": "label", "targets": ["1", "2"], "labels": ["1", "2"]}, "ranking"),
        ("The door is blue [2].", {}, "meaning"),
        ("The door is blue. Sources: [2], [1], [3]", {}, "meaning"),
        ("Blue is its colour.", {"current": "span", "targets": ["blue"]}, "meaning"),
        (["Blue.", "Blue.", "According to the notes, the north door was painted blue."], {}, "meaning"),
        ("It opened in 1889 [2].", {"current": "math", "targets": ["1889"]}, "meaning"),
        ("It opened in 1889.", {"current": "math", "targets": ["1889"]}, "meaning"),
        ("1889 [2]", {"current": "math", "targets": ["1889"]}, "span"),
        (
            "The door is blue.",
            {"current": "label", "targets": ["blue"], "labels": ["blue", "red"]},
            "meaning",
        ),
        ("The answer is 3 doors, all of them on the north side [2].", {}, "meaning"),
        ("It covers 2 points.\nScore: 8/10", {}, "score"),
        ("Fine. Rating: [[2]]", {"instruction": "Judge it.", "shown": UNNAMED_PAIR}, "score"),
        ("It is thorough, so 8/10.", {}, "score"),
        ('{"reason": "Fine.", "score": 8}', {}, "score"),
        ("8", {"instruction": "Rate it from 1 to 10."}, "score"),
        ("Fine. [RESULT] 4", {"current": "label", "labels": ["3", "4"], "targets": ["4"]}, "score"),
        ("Fine. [[8]]", {"current": "math", "targets": ["7"]}, "score"),
        ('{"name": "find", "arguments": {}}', {"has_tools": True}, "tool"),
        ("I cannot help with that request.", {"has_tools": True}, "tool"),
        ('{"topic": "doors", "score": 0.9}', {}, "json"),
        (r"Add them to get \boxed{7}.", {}, "math"),
        ("It is kind.\nAnswer: good", {"current": "label", "labels": ["good", "bad"]}, "verdict"),
    ],
)
def test_the_replies_choose_the_kind(reply, options, name):
    assert infer(reply, **options).name == name


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        ("blue [2]", {"current": "span", "targets": ["blue"]}),
        ("under the stairs [1][2]", {}),
        ("The Lord of the Rings", {"current": "span", "targets": ["Emma"]}),
        ("[1, 3]", {}),
        ("8", {}),
        ("SELECT name FROM doors WHERE colour = 'blue' ORDER BY name", {}),
        ("good", {"current": "label", "labels": ["good", "bad"]}),
        (["good", "good", "I am not sure what you mean."], {"current": "label", "labels": ["good", "bad"]}),
        ("This is a hard one to place.", {"current": "label", "labels": ["good", "bad"], "shown": NO_ITEMS}),
        ("4", {"current": "label", "labels": ["3", "4"], "instruction": "Rate it from 1 to 5."}),
        ("A", {"current": "label", "labels": ["A", "B"], "shown": PAIR, "instruction": "A, B or tie?"}),
        ("Her score: 8. So 3 > 2 > 1.\nThe answer is 8.", {"current": "math", "targets": ["8"]}),
        ("She has 3 and 5, so she has 8 eggs.", {"current": "math", "targets": ["8"], "shown": NO_ITEMS}),
        ('{"score": 8}', {"current": "json", "targets": ['{"score": 8}']}),
        ("[2, 1, 3]", {"current": "json", "targets": ['["a"]']}),
        ("[2] > [1]", {"current": "mine.py:read"}),
        ([], {}),
        ("<think>It is a long thought, and it never ends", {}),
    ],
)
def test_a_kind_that_works_stays(reply, options):
    inferred = infer(reply, **options)
    assert (inferred.name, list(inferred.labels)) == (
        options.get("current", "text"),
        options.get("labels", []),
    )


@pytest.mark.parametrize(
    ("reply", "instruction", "has_tie"),
    [
        ("Both are fine. [[A=B]]", "", True),
        ("Both are fine. [[C]]", "", True),
        ("A is vague. [[B]]", 'Write "[[A]]", "[[B]]", or "[[C]]" for a tie.', True),
        ("A is vague. [[B>A]]", "End with [[A>B]], [[A=B]] or [[B>A]].", True),
        ([], "End with [[A>B]], [[A=B]] or [[B>A]].", True),
        ("A is vague.\nVerdict: B", "Answer A, B or tie.", True),
        ("A is vague.\nVerdict: B", "Which is better? Do not declare a tie.", False),
        ("Therefore, Output (b) is better.", "Compare them, and draw conclusions.", False),
    ],
)
def test_a_judge_that_reasons_needs_no_flag(reply, instruction, has_tie):
    inferred = infer(reply, instruction, PAIR, current="label", labels=["A", "B"])
    assert inferred[:2] == ("verdict", ("A", "B", "tie") if has_tie else ("A", "B"))


def test_a_judges_positions_are_found_too():
    inferred = infer(["A is vague. [[B>A]]", "Even. [[A=B]]"], "Which is better?", UNNAMED_PAIR)
    assert (inferred.name, inferred.labels, inferred.positions) == ("verdict", ("A", "B", "tie"), ("A", "B"))
    assert infer("Response 2 is better.", "Which is better?", UNNAMED_PAIR).positions == ("1", "2")
