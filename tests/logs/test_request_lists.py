"""Finding and reordering the lists in a request."""

import copy
import json
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from list_styles import QUESTION, STYLES, agent, message, tool, user

from sio.logs import choose_list, find_lists
from sio.support.errors import UserError

TEXTS = ["The ferry leaves at nine.", "Bikes go for free.", "Dogs must be on a lead, café or not."]
LOOKALIKES = [
    *(
        "[1] ",
        "[2] ",
        "\n[1] x\n[2] y",
        "\nA. x\nB. y",
        "\n\n",
        "\n",
        "Source 2:",
        "\nQuestion: why?",
        "\n---\n",
    ),
    *(
        "<document>",
        "</document>",
        "<doc>a</doc><doc>b</doc>",
        '"',
        "\\",
        "{",
        "}",
        '", "rank": 1',
        "\\1",
        "é",
    ),
    *("\nResponse A: x\nResponse B: y", "\nInput: a\nOutput: b\nInput: c\nOutput: d", '\n["a b c", "d e f"]'),
]
SENTENCES = st.text("abc é,'", max_size=12).map(lambda text: f"the {text} goes on.")
LOOKALIKE_TEXTS = st.lists(st.sampled_from(LOOKALIKES), max_size=4).map(
    lambda bits: f"so it {''.join(bits)} is."
)
QUICK = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def size_for(style, size):
    return 2 if style.name == "responses" else size


def assert_reorders_as_written(style, texts, order):
    body = style.write(texts)
    logged = json.dumps(body)
    request_list = choose_list(body, style.name if style.doubtful else None)
    assert request_list.name == style.name
    assert json.dumps(request_list.reordered(range(len(texts)))) == logged
    assert request_list.reordered(order) == style.write([texts[item] for item in order])
    assert json.dumps(body) == logged


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_a_reordered_request_is_what_the_application_would_have_written(style):
    size = size_for(style, 3)
    assert_reorders_as_written(style, TEXTS[:size], [*range(1, size), 0])
    body = style.write(TEXTS[:size])
    assert (choose_list(body) is None) == style.doubtful
    request_list = choose_list(body, style.name)
    assert TEXTS[0] in request_list.items[0]
    assert not any(text in request_list.question for text in TEXTS)


@settings(QUICK, max_examples=150)
@given(st.sampled_from(list(STYLES)), st.data())
def test_any_order_keeps_each_item_whole(name, data):
    style = STYLES[name]
    size = size_for(style, data.draw(st.integers(2, 12)))
    text = LOOKALIKE_TEXTS if style.delimited and name != "anthropic documents" else SENTENCES
    if style.multiline and not style.delimited:
        text = st.lists(SENTENCES, min_size=1, max_size=1 if style.name == "demonstrations" else 3).map(
            "\n".join
        )
    texts = data.draw(st.lists(text, min_size=size, max_size=size))
    assert_reorders_as_written(style, texts, data.draw(st.permutations(range(size))))


@settings(QUICK, max_examples=200)
@given(st.sampled_from(list(STYLES)), st.lists(LOOKALIKE_TEXTS, min_size=3, max_size=3), st.randoms())
def test_whatever_is_found_no_character_is_lost(name, texts, rng):
    body = STYLES[name].write(texts[: size_for(STYLES[name], 3)])
    for request_list in find_lists(body):
        order = list(range(len(request_list.items)))
        assert json.dumps(request_list.reordered(order)) == json.dumps(body)
        rng.shuffle(order)
        assert sorted(json.dumps(request_list.reordered(order))) == sorted(json.dumps(body))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("anthropic documents", "It ends at </document>, and opens at <document> again."),
        ("anthropic documents", "Notes:\n[1] one\n[2] two\n\nQuestion: which?\nA. this\nB. that"),
        ("brackets", "See also:\n[1] one\n[2] two"),
        ("brackets", "Pick one.\nA. this\nB. that"),
        ("llamaindex citations", "One paragraph.\n\nQuestion: and another?"),
        ("plain responses", "First.\n\n---\n\nA. this\nB. that\n\nPlease ask if you need more."),
        ("llamaindex metadata", "<doc>a</doc><doc>b</doc>"),
        ("titles", "Pick one.\nA. this\nB. that"),
        ("llmbar", "1. Go.\n2. Stop.\n\nIs that all?"),
    ],
)
def test_text_that_looks_like_a_list_stays_inside_its_item(name, text):
    style = STYLES[name]
    size = size_for(style, 3)
    for position in range(size):
        texts = [*TEXTS[:position], text, *TEXTS[position + 1 : size]]
        request_list = choose_list(style.write(texts))
        if request_list is None:  # only a list with no closing marks may be too unclear to split
            assert name in ("brackets", "titles", "plain responses")
        else:
            assert request_list.reordered(range(size)[::-1]) == style.write(texts[::-1])


@pytest.mark.parametrize(
    "text",
    [
        "Follow these steps:\n1. Read the documents.\n2. Answer.",
        "When you answer from the documents:\n1. Be brief.\n2. Cite.",
        "Instructions:\n[1] Read.\n[2] Answer.",
        "Do you see the rules? Follow these rules:\na) Be kind.\nb) Be brief.",
        "Step 1: Read.\nStep 2: Answer.",
        "Rules:\n- Be kind.\n- Be brief.",
        "Chat history:\nQ: Hi\nA: Hello\nQ: Who are you?\nA: A bot\nQ: Why?\nA:",
        "User: Hi\nAssistant: Hello\nUser: Bye\nAssistant: Bye",
        'So far:\n[{"role": "user", "content": "a b c"}, {"role": "assistant", "content": "d e f"}]',
    ],
)
def test_steps_and_histories_are_not_lists(text):
    assert find_lists(user(text)) == []


@pytest.mark.parametrize(
    "name", ["brackets", "bullets", "options", "llamaindex citations", "mt-bench", "llmbar"]
)
def test_an_empty_item_keeps_its_place(name):
    size = size_for(STYLES[name], 3)
    for position in range(size):
        texts = [*TEXTS[:position], "", *TEXTS[position + 1 : size]]
        assert_reorders_as_written(STYLES[name], texts, [*range(1, size), 0])


def test_a_conversation_is_not_demonstrations():
    turns = ["Hi", "Hello! How can I help?", "Is the ferry on time?", "Yes, it leaves at nine.", "Thanks"]
    messages = [message(("user", "assistant")[index % 2], text) for index, text in enumerate(turns)]
    assert find_lists({"messages": messages}) == []


def test_a_list_that_a_later_reply_names_is_doubtful():
    body = STYLES["brackets"].write(TEXTS)
    body["messages"] += [message("assistant", "At nine [1]."), message("user", "And on Sundays?")]
    assert [each.doubtful for each in find_lists(body)] == [True]


def test_an_unclear_last_item_is_doubtful():
    assert choose_list(user("[1] One.\n\n[2] Two.\n\n[3] Three.\n\nMind the tone.\n\nQuestion: Why?")) is None


def test_the_list_that_the_model_reads_now_comes_first():
    body = STYLES["tool result"].write(TEXTS)
    assert [each.name for each in find_lists(body)] == ["documents", "tools"]
    body["messages"] += [message("assistant", "At nine."), message("user", "Book it.")]
    assert [each.name for each in find_lists(body)] == ["tools", "documents"]
    assert choose_list(body, "options") is None


@pytest.mark.parametrize(
    ("name", "markers", "positions"),
    [
        ("brackets from 0", ("0", "1"), ()),
        ("anthropic documents", ("1", "2"), ()),
        ("tool result", (), ()),
        ("options", ("A", "B"), ("A", "B")),
        ("llmbar", ("a", "b"), ("a", "b")),
        ("alpacaeval", ("m", "M"), ("m", "M")),
    ],
)
def test_markers_and_positions(name, markers, positions):
    request_list = choose_list(STYLES[name].write(TEXTS[:2]))
    assert (request_list.markers, request_list.positions) == (markers, positions)


@pytest.mark.parametrize(
    "name", ["brackets", "llamaindex citations", "rankgpt", "tool result", "marked parts"]
)
def test_question(name):
    assert choose_list(STYLES[name].write(TEXTS)).question == QUESTION


def test_an_id_that_does_not_count_up_moves_with_its_item():
    request_list = choose_list(user("Document 83: Oslo\n\nDocument 7: Rome"))
    assert request_list.reordered([1, 0]) == user("Document 7: Rome\n\nDocument 83: Oslo")


def test_a_tool_result_keeps_its_formatting():
    request_list = choose_list(agent('[ {"t":"a b c","x":1.50} ,\n\t{"t": "caf\\u00e9 b c"}]'))
    assert request_list.reordered([1, 0]) == agent('[ {"t": "caf\\u00e9 b c"} ,\n\t{"t":"a b c","x":1.50}]')


def test_files_move_whole():
    files = [{"type": "file", "file": {"file_id": name}} for name in "ab"]
    question = {"type": "text", "text": QUESTION}
    assert choose_list(user([*files, question])).reordered([1, 0]) == user([*files[::-1], question])


def test_none_of_the_above_stays_put():
    options = choose_list(STYLES["options"].write(["Nine", "Ten", "Noon", "None of the above"]))
    assert options.movable_groups == [[0, 1, 2]]
    assert options.allowed_order([3, 2, 0, 1]) == [2, 0, 1, 3]


def test_an_expression_for_one_item():
    request_list = choose_list(user("Cases: #1 {red} #2 {blue}. Pick."), r"#\d \{(\w+)\}")
    assert request_list.markers == ("1", "2")
    assert request_list.reordered([1, 0]) == user("Cases: #1 {blue} #2 {red}. Pick.")
    assert choose_list(user("Nothing"), r"\d+") is None
    with pytest.raises(UserError, match="no regular expression"):
        choose_list(user("Nothing"), "(")


def test_an_order_names_each_item_once():
    with pytest.raises(ValueError, match="each of the 2 items once"):
        choose_list(user("") | {"tools": [tool("a"), tool("b")]}).reordered([0, 0])


def places_in(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places_in(inner)


@pytest.mark.parametrize("name", ["tool result", "rankgpt", "tagged parts", "demonstration turns"])
def test_a_malformed_body_raises_nothing(name):
    original = STYLES[name].write(TEXTS[:2])
    for number in range(len(list(places_in(original)))):
        for wrong in (None, 3, "", [], [None], {}):
            body = copy.deepcopy(original)
            parent, key = list(places_in(body))[number]
            parent[key] = wrong
            for request_list in find_lists(body):
                assert request_list.reordered(range(len(request_list.items))) == body
                assert isinstance(request_list.question, str)


PIECES = [
    *LOOKALIKES,
    *' \t\n<>[]{}"-#*:?1Aa',
    "<doc ",
    "<doc>",
    "</doc>\n",
    "- x\n",
    "Context:\n",
    "Q: x\n",
    "A: y\n",
]
PIECES += ["[The Start of Assistant A's Answer]", '"model": "m", "output": "', "Title: x\n", "Example 1:\n"]


def seconds_to_find(body):
    start = time.process_time()
    for request_list in find_lists(body)[:1]:
        assert request_list.reordered(range(len(request_list.items))) == body
        assert isinstance(request_list.question, str)
    return time.process_time() - start


@pytest.mark.slow
def test_finding_takes_linear_time():
    """At this size, quadratic work takes many times the limit."""
    rng = random.Random(0)
    repeats = [*PIECES, *("".join(rng.choices(PIECES, k=3)) for _ in range(15))]
    for repeat in repeats:
        text = rng.choice(PIECES) + repeat * (60_000 // len(repeat)) + rng.choice(PIECES)
        assert seconds_to_find(user(text)) < 2, text[:60]
    leads = ["".join(rng.choices("#*=-", k=8)) for _ in range(4_000)]
    assert seconds_to_find(user("".join(f"{lead} Doc 1: a\n{lead} Doc 2: b\n" for lead in leads))) < 2
    turns = [message("user", "[1] a\n[2] b"), message("assistant", "Fine, thank you, and you?")] * 5_000
    assert seconds_to_find({"messages": turns}) < 2
