"""No response or target may stall a run. At this size, quadratic work takes many times the limit."""

import random
import time

import pytest

from sio.answers.inference import infer_from_replies
from sio.answers.kinds import ANSWER_KINDS, THOUGHTS
from sio.answers.maths import looks_like_math
from sio.answers.references import ShownItems

PIECES = [
    *" \t\n\r*_`\"'$\\{}[]()<>#.,:;!?/-=^%|10aAB²°\u0301\u0316\uff9e",
    *(
        "ab ",
        "apples ",
        "cm",
        " or ",
        " and ",
        "1,000",
        "1:15",
        "<<",
        ">>",
        "####",
        "A:",
        "```",
        "\u0301\u0316",
    ),
    *(r"\boxed", r"\boxed{", r"\text{", r"\frac", r"\sqrt", r"\pi", r"\[", r"^\circ", "$$", " (both"),
    *("The answer is ", "Final Answer", "Verdict: ", "Response ", "B is better", "if ", "[[", "(A)", "A. "),
    *("<tool_call>", "[TOOL_CALLS]", "<function=", "to=functions.", '{"name": ', '{"name": "f"}', '{"a":'),
    *("[1]", "[2] > ", "1. ", "Passage 2", ", ", "(Doc 1)", "Score: ", "8/10", "Ranking: ", "A>B"),
    *("f(", "f(a=1)", "<function=f>", "<parameter=a>", "</parameter>", "</function>"),
    *(tag for pair in THOUGHTS for tag in pair),
]
SHOWN = ShownItems((1, 0), ("first", "second"))
READERS = [looks_like_math]
for name in ANSWER_KINDS:
    kind = ANSWER_KINDS[name](["A", "B", "tie"])
    READERS += [kind.gold, lambda text, kind=kind: kind.grade(text, None, shown=SHOWN)]
READERS.append(lambda text: infer_from_replies(text, [(text, SHOWN)], [], "text", [], False))


def repetitive(rng, size):
    head, body, tail = ("".join(rng.choices(PIECES, k=rng.randint(least, 3))) for least in (0, 1, 0))
    return head + body * (size // len(body)) + tail


def slowest(text):
    def seconds(read):
        start = time.process_time()
        read(text)
        return time.process_time() - start

    return max(map(seconds, READERS))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "count"), [(60, 300), (450, 200), (60_000, 30)])
def test_random_repeats(size, count):
    rng = random.Random(size)
    for text in (repetitive(rng, size) for _ in range(count)):
        assert slowest(text) < 2, text[:60]


@pytest.mark.slow
@pytest.mark.parametrize("head", ["", "The answer is 1", "Verdict: A", "```"])
@pytest.mark.parametrize("body", [" ", "1", " apples", "\u0301\u0316"])
def test_long_runs(head, body):
    for size in (400, 100_000):
        assert slowest(head + body * (size // len(body)) + "!?") < 2
