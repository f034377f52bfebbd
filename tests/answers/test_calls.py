import json

import pytest

from sio.answers.kinds import ANSWER_KINDS, called_tool
from sio.answers.references import ShownItems

TOOL = ANSWER_KINDS["tool"]()
CALL = '{"name": "weather", "arguments": {"days": 2.0, "city": "Oslo"}}'
ARGUMENTS = '{"city": "Oslo", "days": 2}'
ANSWER = f'{{"arguments": {ARGUMENTS}, "name": "weather"}}'
OPENAI = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
PYTHON = "weather(days=2, city='Oslo')"
XML = "<parameter=days>\n2\n</parameter>\n<parameter=city>\nOslo\n</parameter>\n"
OTHER = '{"name": "alarm"}'


@pytest.mark.parametrize(
    "response",
    [
        CALL,
        f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>",
        f"<tool_call>[{CALL}]</tool_call>",
        f"[TOOL_CALLS][{CALL}]",
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
        f"<|python_tag|>{CALL.replace('arguments', 'parameters')}<|eom_id|>",
        f"<function=weather>{ARGUMENTS}</function>",
        f"Sure:\n```json\n{CALL}\n```",
        json.dumps([OPENAI]),
        f'{{"type": "tool_use", "name": "weather", "input": {ARGUMENTS}}}',
        f'{{"functionCall": {{"name": "weather", "args": {ARGUMENTS}}}}}',
        f"<tool_call>\n<function=weather>\n{XML}</function>\n</tool_call>",
        "<tool_call>weather\n<arg_key>days</arg_key><arg_value>2</arg_value>"
        "<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value></tool_call>",
        PYTHON,
        f"[{PYTHON}]",
        f"Let me look.\n[{PYTHON}]",
        f"<|python_tag|>{PYTHON}<|eom_id|>",
        f"Sure:\n```tool_code\n{PYTHON}\n```",
        json.dumps({"role": "assistant", "tool_calls": [OPENAI]}),
        f"<think>{OTHER}</think>{CALL}",
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    ],
)
def test_every_form_of_a_call_is_one_answer(response):
    assert TOOL.grade(response, None).answer == ANSWER


def test_the_order_of_calls_does_not_count():
    answer = TOOL.extract(f"<tool_call>{CALL}</tool_call><tool_call>{OTHER}</tool_call>")
    assert answer == TOOL.extract(f"[{OTHER}, {CALL}]") == TOOL.extract(f"{CALL}; {OTHER}")
    assert [call["name"] for call in json.loads(answer)] == ["weather", "alarm"]
    assert [called_tool(text) for text in (answer, "alarm", "no tool")] == ["weather", "alarm", None]


@pytest.mark.parametrize(
    "response", ["It is sunny.", "", "[]", '{"name": "Ada", "born": 1815}', 'Try {"a": b}.']
)
def test_calling_nothing_is_an_answer(response):
    assert TOOL.grade(response, TOOL.gold("no tool")[0])[:2] == ("no tool", True)


@pytest.mark.parametrize(
    "response",
    [
        CALL[:-1],
        PYTHON[:-1],
        "weather('Oslo')",
        f"<tool_call>\n<function=weather>\n{XML}",
        CALL.replace('"', "'"),
        "<tool_call>weather(city)</tool_call>",
        f"<tool_call>{CALL}</tool_call><tool_call>",
        '{"arguments": {}}',
        '{"name": "weather", "arguments": "Oslo"}',
        '{"name": "weather", "arguments": [1]}',
    ],
)
def test_a_malformed_call_is_unparsable(response):
    assert TOOL.extract(response) is None


def test_a_bare_name_accepts_any_arguments():
    target, solution = TOOL.gold("weather")
    assert TOOL.grade(CALL, target)[:2] == TOOL.grade(solution, target)[:2] == ("weather", True)
    assert not any(TOOL.grade(text, target).correct for text in (OTHER, "weather", f"[{CALL}, {OTHER}]"))
    assert not TOOL.grade(CALL.replace("Oslo", "Rome"), TOOL.gold(CALL)[0]).correct


@pytest.mark.parametrize(
    "response",
    [
        'The record: {"name": "Maya"}',
        '{"name": "Maya", "function": "manager"}',
        '{"name": "GPT-2", "parameters": 1500}',
        "Paris (the capital)",
        'Run this:\n```python\nprint("hi")\n```',
    ],
)
def test_what_only_looks_like_a_call(response):
    assert TOOL.extract(response) == "no tool"


def test_a_name_alone_calls_a_tool_that_is_offered():
    answer = TOOL.grade(OTHER, None, shown=ShownItems((0,), ("alarm",))).answer
    assert called_tool(answer) == "alarm"


def test_xml_does_not_tell_numbers_from_strings():
    target, _ = TOOL.gold('{"name": "post", "arguments": {"zip": "12345", "days": 2}}')
    xml = "<function=post><parameter=zip>12345</parameter><parameter=days>2</parameter></function>"
    assert TOOL.grade(xml, target).correct
    assert not TOOL.grade("post(zip=12345, days=2)", target).correct


ACCEPTED = [
    {"book": {"floor": [2, 3], "note": ["", "Quiet"]}},
    {"book": {"floor": [2], "hours": [{"from": [9], "to": ["", 17]}, ""]}},
]


@pytest.mark.parametrize(
    ("response", "is_right"),
    [
        ("[book(floor=2), book(floor=3)]", True),
        ("[book(floor=2, hours={'from': 9}), book(floor=2.0, note='quiet')]", True),
        ("[book(floor=3), book(floor=3)]", False),
        ("[book(floor=2), book(floor=2, hours={'to': 17})]", False),
        ("[book(floor=2), book(floor=2, size=4)]", False),
        ("[book(floor=2), book(floor='2')]", False),
        ("[book(floor=2), book()]", False),
        ("[book(floor=2)]", False),
        ("I cannot book rooms.", False),
    ],
)
def test_accepted_values_and_optional_arguments(response, is_right):
    target, solution = TOOL.gold(json.dumps(ACCEPTED))
    assert TOOL.grade(response, target).correct == is_right
    assert TOOL.grade(solution, target).correct and called_tool(target) == "book"


@pytest.mark.parametrize(
    "cell",
    [repr(json.loads(CALL)), f'{{"weather": {ARGUMENTS}}}', json.dumps([PYTHON]), '["weather"]', PYTHON],
)
def test_other_forms_of_a_target(cell):
    assert TOOL.grade(CALL, TOOL.gold(cell)[0]).correct


@pytest.mark.parametrize(
    "cell",
    [
        '{"tool": "weather", "city": "Oslo"}',
        "[1, 2]",
        "weather(Oslo)",
        "<call>weather</call>",
        "get_a, get_b",
    ],
)
def test_an_unreadable_target_is_never_no_tool(cell):
    assert TOOL.gold(cell) is None


@pytest.mark.parametrize(
    "cell", ["[]", "None", "Sorry, I cannot.", '{"role": "assistant", "content": "Hi."}']
)
def test_a_target_may_call_nothing(cell):
    assert TOOL.gold(cell)[0] == "no tool"


def to_compare(first, second):
    return TOOL.texts_to_compare(TOOL.extract(first), TOOL.extract(second))


def test_free_text_arguments_are_left_to_compare():
    pairs = to_compare("find(query='cheap flights', top=3)", "find(query='low fares', top=3)")
    assert pairs == [("cheap flights", "low fares")]
    pairs = to_compare("[f(q='about cats'), f(q='on dogs')]", "[f(q='about dogs'), f(q='on dogs')]")
    assert pairs == [("about cats", "about dogs")]
    assert to_compare("f(q='a b')", "f(q='a b')") == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("find(query='cheap flights')", "search(query='cheap flights')"),
        ("find(query='cheap flights', top=3)", "find(query='low fares', top=4)"),
        ("find(query='order-17')", "find(query='order-18')"),
        ("find(query='SELECT a FROM b')", "find(query='SELECT b FROM a')"),
        ("find(city='New York City')", "find(city='Salt Lake City')"),
        ("find(state='in progress')", "find(state='on hold')"),
        ("find(when='next monday at 3 pm')", "find(when='next friday at 3 pm')"),
        ("find(fileName='my old notes')", "find(fileName='my older notes')"),
        ("find(query='cheap flights')", "Sorry."),
    ],
)
def test_any_other_difference_is_sure(first, second):
    assert to_compare(first, second) is None
