"""Where an answer stands in a turn, how thoughts are read, and how tools are offered and called."""

import json

import pytest

import sio
from sio import Task, UserError
from sio.data.dataset import load_task
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource

import tiny
from conftest import write_rows


def template(turn="{{ m.content }}<end>", opening="", before=""):
    """`turn` is an assistant's, and `opening` ends the generation prompt."""
    return (
        before
        + "{% for m in messages %}<turn>{{ m.role }}{% if m.role == 'assistant' %}"
        + turn
        + "{% else %}"
        ":{{ m.content }}<end>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant" + opening + "{% endif %}"
    )


def thinking(opener, ender, opens=False):
    turn = "{% if m.reasoning_content %}" + opener + "{{ m.reasoning_content }}" + ender + "{% endif %}"
    return template(turn + "{{ m.content }}<end>", opener * opens)


FINAL = "<|channel|>final<|message|>"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n{{ m.content }}<end>"
# A template, the end of the sequence that answers X, and a thought with its ender as the model writes them.
REASONERS = [
    (tiny.ALWAYS_THINKS, "assistant\n<think>\n\n</think>\n\nX<end>", "{}", "</think>"),
    (template(EMPTY_THOUGHT, "<think>\n"), "assistant<think>\n\n</think>\n\nX<end>", "{}", "</think>"),
    (template(opening="[THINK]"), "assistant[THINK][/THINK]X<end>", "{}", "[/THINK]"),
    (template(opening="<seed:think>"), "assistant<seed:think></seed:think>X<end>", "{}", "</seed:think>"),
    (thinking("<|think|>", "<|done|>", opens=True), "assistant<|think|><|done|>X<end>", "{}", "<|done|>"),
    (thinking("<|think|>", "<|done|>"), "assistantX<end>", None, "<|done|>"),
    (
        tiny.CHANNELS,
        "assistant<channel>final<message>X<end>",
        "<channel>notes<message>{}",
        "<channel>final<message>",
    ),
    (
        template(FINAL + "{{ m.content }}<end>"),
        f"assistant{FINAL}X<end>",
        "<|channel|>analysis<|message|>{}",
        FINAL,
    ),
]


@pytest.fixture
def make(base):
    def make_codec(chat_template, special=(), **fields):
        source = ModelSource(base)
        source.tokenizer.chat_template = chat_template
        source.tokenizer.add_tokens(list(special), special_tokens=True)
        return PromptEncoder(source, load_task(Task(**{"shots": 2} | fields)))

    return make_codec


def problem(prompt_encoder):
    return prompt_encoder.tokenize_question(prompt_encoder.data.test[0], 2, 10, 0)


def answer(prompt_encoder, reply):
    text = prompt_encoder.decode(prompt_encoder.encode(reply + "<end>"))
    return prompt_encoder.data.answer_kind.grade(text, None, prompt_encoder.data.task.thinking).answer


@pytest.mark.parametrize(("jinja", "ending"), [case[:2] for case in REASONERS])
def test_labels_and_gold_responses_stand_where_an_answer_does(make, reviews, sums, jinja, ending):
    choice, generation = problem(make(jinja, data=reviews)), problem(make(jinja, data=sums))
    decode = choice.prompt_encoder.tokenizer.decode
    assert decode(choice.ids[0] + choice.labels[0]).endswith(ending.replace("X", "bad"))
    assert decode(choice.labels[0]) == "bad<end>", "or a label's probability would be that of not thinking"
    question, prompt_encoder = generation.question, generation.prompt_encoder
    assert decode(generation.ids[0] + generation.gold()).endswith(ending.replace("X", question.solution))
    assert prompt_encoder.data.answer_kind.grade(
        prompt_encoder.decode(generation.gold()), question.target
    ).correct


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize(("jinja", "thought", "ender"), [(case[0], *case[2:]) for case in REASONERS])
def test_only_what_follows_a_finished_thought_is_graded(make, sums, jinja, thought, ender, asked):
    prompt_encoder, doubt = (
        make(jinja, data=sums, thinking=asked),
        (thought or "<|think|>{}").format(r"\boxed{7}?"),
    )
    assert answer(prompt_encoder, doubt + ender + r"\boxed{4}") == "4"
    assert answer(prompt_encoder, doubt + ender + "No idea.") is None
    if thought or asked:
        assert answer(prompt_encoder, doubt) is None


def test_a_gold_response_with_its_own_thought_gets_no_second(make, sums):
    prompt_encoder = make(tiny.ALWAYS_THINKS, data=sums)
    assert (
        prompt_encoder.tokenizer.decode(prompt_encoder.response("<think>\nSo.</think>4"))
        == "So.</think>4<end>"
    )


@pytest.mark.parametrize(
    ("jinja", "label"),
    [
        (template(EMPTY_THOUGHT, "<think>\n\n</think>\n\n"), "bad<end>"),
        (template(EMPTY_THOUGHT), "bad<end>"),
        (template("<|END_THINKING|>{{ m.content }}<end>", "<|END_THINKING|>"), "bad<end>"),
        (template(" {{ m.content }}<end>"), " bad<end>"),
    ],
)
def test_a_template_that_leaves_no_thought_open_is_used_as_it_is(make, reviews, jinja, label):
    prompt_encoder = make(jinja, data=reviews)
    variant, text, _ = problem(prompt_encoder).prompts[0]
    assert text == prompt_encoder.tokenizer.apply_chat_template(
        variant.messages(), tokenize=False, add_generation_prompt=True
    )
    assert prompt_encoder.tokenizer.decode(prompt_encoder.labels[0]) == label


def test_a_lead_of_plain_text_ends_no_thought(make, sums):
    prompt_encoder = make(template(": {{ m.content }}<end>"), data=sums)
    assert prompt_encoder.decode(prompt_encoder.response("a: b")) == "a: b"


def test_a_thought_that_cannot_be_closed_is_refused(make, reviews):
    with pytest.raises(UserError, match=r"opens a thought with <\|think\|>.*--raw"):
        make(template(opening="<|think|>"), data=reviews)


LISTS_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
CALL = {"name": "add", "arguments": {"text": "é<end>"}}
CALL_JSON = json.dumps(CALL, ensure_ascii=False)


def calling(form, otherwise="{{ m.content }}<end>"):
    turn = "{% for c in m.tool_calls or [] %}" + form + "{% else %}" + otherwise + "{% endfor %}"
    return template(turn, before=LISTS_TOOLS)


TAGGED = calling("<tool_call>\n{{ c.function | tojson }}\n</tool_call><end>")
IN_A_CHANNEL = calling(
    " to=functions.{{ c.function.name }}<|channel|>commentary<|message|>"
    "{{ c.function.arguments | tojson }}<|call|>",
    FINAL + "{{ m.content }}<end>",
)


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    tools = [{"name": name, "description": "Does it.<end>", "parameters": {}} for name in ("add", "drop")]
    rows = [{"question": f"Note {n}.", "tools": tools, "answer": CALL_JSON} for n in range(40)]
    return {"data": write_rows(tmp_path_factory.mktemp("data") / "calls.jsonl", rows), "reorder": "tools"}


@pytest.mark.parametrize(
    ("jinja", "gold", "warning"),
    [
        (TAGGED, f"<tool_call>\n{CALL_JSON}\n</tool_call><end>", None),
        (IN_A_CHANNEL, ' to=functions.add<|channel|>commentary<|message|>{"text": "é<end>"}<|call|>', None),
        (calling("<invoke {{ c.function.name }}><end>"), f"{CALL_JSON}<end>", "may not read"),
        (tiny.CHAT_TEMPLATE, f"<tool_call>{CALL_JSON}</tool_call><end>", "listed as JSON"),
        (None, f" <tool_call>{CALL_JSON}</tool_call>\n\n", "listed as JSON"),
    ],
)
def test_tools_are_offered_in_order_and_called_in_the_templates_form(
    make, calls, caplog, jinja, gold, warning
):
    prompt_encoder = make(jinja, ["<|call|>"], **calls, shots=0)
    prompt_encoder.stop_ids -= set(range(331, 352))
    made = problem(prompt_encoder)
    assert [p.text.index('"add"') < p.text.index('"drop"') for p in made.prompts] == [True, False]
    assert ("answer with <tool_call>" in made.prompts[0].text) == (warning == "listed as JSON")
    warnings = [
        record.message for record in caplog.records if "tool" in record.message and record.levelno > 20
    ]
    assert len(warnings) == bool(warning) and all(warning in message for message in warnings)
    end, turn = prompt_encoder.tokenizer.convert_tokens_to_ids(["<end>", "<turn>"])
    assert made.ids[0].count(end) == max(0, made.ids[0].count(turn) - 1), "a description ends no turn"
    assert prompt_encoder.tokenizer.decode(made.gold()) == gold and prompt_encoder.finished(made.gold())
    assert prompt_encoder.data.answer_kind.grade(
        prompt_encoder.decode(made.gold()), made.question.target
    ).correct


@pytest.mark.parametrize("jinja", [TAGGED, tiny.CHAT_TEMPLATE, None])
def test_demonstrations_call_tools_as_the_gold_response_does(make, calls, jinja):
    made = problem(make(jinja, **calls))
    assert made.prompts[0].text.count(made.prompt_encoder.decode(made.gold())) == 2


def test_a_model_may_keep_a_second_template_for_tools(make, calls):
    text = problem(make({"default": tiny.CHAT_TEMPLATE, "tool_use": TAGGED}, **calls)).prompts[0].text
    assert text.startswith('{"type": "function"')


@pytest.mark.slow
def test_a_tool_task_is_audited(base, calls):
    records = sio.evaluate(base, **calls, limit=2, max_new_tokens=4).records
    assert [len(record.variants) for record in records] == [2, 2]
