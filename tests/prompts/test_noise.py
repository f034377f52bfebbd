import random

from hypothesis import given
from hypothesis import strategies as st

from sio.prompts.noise import add_noise

MEANING = [
    "1,250.75",
    "twenty",
    "$3",
    r"$x + \text{some words} y$",
    r"\[ area = width \cdot height \]",
    r"\frac{top part}{bottom part}",
    r"\begin{cases} yes and more \end{cases}",
    "`call this now`",
    "```\nfor item in items\n```",
    "[asy] draw the line [/asy]",
    "https://example.com/some/path",
    "snake_case_name",
    "ABC",
    "card arrival",
]
WORDS = ["the", "Quick", "brown", "foxes,", "jumped."]
texts = st.lists(st.sampled_from(MEANING + WORDS * 3), min_size=1, max_size=30)


@given(texts, st.sampled_from([["case"], ["space"], ["case", "space"]]), st.integers(0, 999))
def test_noise_changes_nothing_that_carries_meaning(pieces, kinds, seed):
    text = " ".join(pieces)
    noisy = add_noise(text, kinds, ["card arrival"], random.Random(seed))
    assert all(noisy.count(piece) >= pieces.count(piece) for piece in MEANING)
    assert noisy.replace(" ", "").lower() == text.replace(" ", "").lower()
    assert "space" in kinds or noisy.lower() == text.lower()
    assert "case" in kinds or noisy.replace(" ", "") == text.replace(" ", "")


def test_words_between_two_prices_get_noise():
    text = "$5 " + "buys some apples " * 20 + "and $6"
    assert len({add_noise(text, [kind], [], random.Random(0)) for kind in ("order", "case", "space")}) == 3
