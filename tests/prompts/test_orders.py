import random
import tracemalloc
from collections import Counter

import pytest

from sio.prompts.drawing import distinct_variants
from sio.prompts.orders import shuffled
from sio.prompts.question import Question, format_options
from sio.prompts.variant import PromptFormat, Variant

FRAME = PromptFormat(None, None, "turns", True, False, ())


def listed(items, target=None, positions=""):
    def arrange(order):
        return " | ".join(items[index] for index in order)

    right = positions.index(target) if target and target in positions else None
    fields = {"items": tuple(items), "arrange": arrange, "positions": tuple(positions), "right_item": right}
    return Question(arrange(range(len(items))), target, target, **fields)


def variants(question, count, noise=("items",), demonstrations=()):
    first = Variant.of(FRAME, demonstrations, question)
    return list(distinct_variants(first, noise, count, 0, Variant.text).values())


@pytest.mark.parametrize("size", [2, 3, 4, 5, 8, 30])
def test_the_given_order_comes_first_and_each_item_stands_in_each_position_once(size):
    orders = [
        variant.question.item_order for variant in variants(listed([f"i{n}" for n in range(size)]), 2 * size)
    ]
    assert orders[0] == tuple(range(size)) and len(set(orders)) == (2 if size == 2 else 2 * size)
    for start in range(0, len(orders), size):
        assert all(
            sorted(column) == list(range(size)) for column in zip(*orders[start : start + size], strict=True)
        )


@pytest.mark.parametrize(("items", "count"), [("a", 1), ("aa", 1), ("aab", 3), ("abc", 6)])
def test_a_short_list_has_the_variants_that_it_has(items, count):
    assert len(variants(listed(items), 24)) == count


def test_an_answer_means_the_item_that_stands_there():
    question = listed(["x", "y", "z"], "B", "ABC")
    for shown in (variant.question for variant in variants(question, 6)):
        assert shown.text.split(" | ")["ABC".index(shown.to_shown("B"))] == "y"
        assert [shown.to_given(shown.to_shown(name)) for name in ("A", "B", "C", "tie")] == [
            "A",
            "B",
            "C",
            "tie",
        ]


def test_repeated_items_are_one_answer():
    for shown in (variant.question for variant in variants(listed("xyx", "C", "ABC"), 3)):
        assert Counter(map(shown.to_given, "ABC")) == {"C": 2, "B": 1}


def test_a_demonstrations_answer_follows_its_own_items_under_every_kind_together():
    demos = [listed([f"good one {n}", f"poor one {n}"], "A", "AB") for n in range(3)]
    drawn = variants(listed(["some text", "more text"], "A", "AB"), 8, ("items", "order", "case"), demos)
    for shown in (shown for variant in drawn for shown in variant.demonstrations):
        assert shown.text.lower().split(" | ")["AB".index(shown.response)].startswith("good")
    assert {shown.response for variant in drawn for shown in variant.demonstrations} == {"A", "B"}
    assert len({variant.order for variant in drawn}) == 6 and any(v.text() != v.text().lower() for v in drawn)


def test_a_shuffled_question_is_the_same_question():
    question = listed(["w", "x", "y", "z"], "B", "ABCD")
    for moved in (shuffled(question, random.Random(seed)) for seed in range(12)):
        assert moved.key == question.key and moved.text == moved.arrange(range(4)) == " | ".join(moved.items)
        assert (
            moved.items["ABCD".index(moved.target)] == moved.items[moved.right_item] == "x"
            and moved.solution == moved.target
        )


@pytest.mark.parametrize("lettered", [False, True])
@pytest.mark.parametrize(
    ("options", "orders"),
    [
        ("p;q;r;None of the above", {"pqr", "prq", "qpr", "qrp", "rpq", "rqp"}),
        ("p;q;All of the above.;r", {"pqr", "qpr"}),
        ("p;q;r;s;Both A and B", {"pqrs", "pqsr"}),
        ("p;q;r;(a) and (c);s", {"pqrs", "psrq"}),
        ("p;q;r;Only options 2 and 3 are correct", {"pqr"}),
        ("p;q;r;Both A and B;None of the above", {"pqr"}),
    ],
)
def test_options_that_speak_of_others_keep_their_meaning(options, orders, lettered):
    texts = options.split(";")
    question = (
        listed(texts, "A", "ABCDE"[: len(texts)])
        if lettered
        else Question(format_options(texts), options=tuple(texts))
    )
    drawn = [
        [texts[i] for i in variant.question.item_order]
        for variant in variants(question, 24, ["items" if lettered else "options"])
    ]
    assert {"".join(text for text in shown if len(text) == 1) for shown in drawn} == orders
    assert all(shown[place] == text for shown in drawn for place, text in enumerate(texts) if len(text) > 1)


@pytest.mark.parametrize("option", ["1 and 2", "a dog", "above the clouds", "Vitamin A", "B"])
def test_an_ordinary_option_moves(option):
    assert len(variants(listed(["p", "q", option], "A", "ABC"), 6)) == 6


def test_a_rows_own_system_text_and_history_reach_its_prompt():
    history = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"})
    variant = Variant.of(
        FRAME,
        [Question("D", "d", "d", system="Be slow.")],
        Question("Q", system="Be brief.", history=history),
    )
    assert [turn["content"] for turn in variant.messages()] == [
        "Be brief.",
        "Be slow.\n\nD",
        "d",
        "Hi",
        "Hello",
        "Q",
    ]
    assert variant.text().endswith("Output: d\n\nInput: Hi\nOutput: Hello\n\nInput: Q\nOutput:")


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["order", "items"])
def test_memory_grows_in_proportion_to_the_number_of_variants(noise):
    question = listed("abcdefg")
    demonstrations = [Question(f"D{n}", "d", "d") for n in range(7)] if noise == "order" else []

    def peak_bytes(count):
        tracemalloc.start()
        try:
            assert len(variants(question, count, [noise], demonstrations)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(5040) < 2 * 8 * peak_bytes(5040 // 8)
