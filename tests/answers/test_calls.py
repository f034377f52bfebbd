import json

import pytest

from sio.answers.kinds import ANSWER_KINDS, called_tool

TOOL = ANSWER_KINDS["tool"]()
CALL = '{"name": "weather", "arguments": {"days": 2.0, "city": "Oslo"}}'
ARGUMENTS = '{"city": "Oslo", "days": 2}'
ANSWER = f'{{"arguments": {ARGUMENTS}, "name": "weather"}}'
OPENAI = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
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
