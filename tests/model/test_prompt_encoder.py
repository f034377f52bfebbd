"""Prompts and responses as a model sees them."""

from collections import Counter

import pytest

from sio import Task, UserError
from sio.data.dataset import load_task
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource

import tiny
from conftest import write_rows


@pytest.fixture
def make(base, reviews):
    def make_encoder(template=tiny.CHAT_TEMPLATE, **fields):
        source = ModelSource(base)
        source.tokenizer.chat_template = template
        return PromptEncoder(source, load_task(Task(**{"data": reviews, "shots": 3} | fields)))

    return make_encoder


def variants(prompt_encoder, count=2, index=0, draw=0):
    return prompt_encoder.tokenize_question(prompt_encoder.data.test[index], count, 10, draw).prompts


def test_variants_are_every_distinct_order_of_the_same_demonstrations(make):
    prompt_encoder = make()
    prompts = variants(prompt_encoder, 6)
    assert len({variant.text for variant in prompts}) == 6
    assert len({tuple(sorted(variant.text.split("<turn>"))) for variant in prompts}) == 1
    assert prompts[:2] == variants(prompt_encoder, 2) != variants(prompt_encoder, 2, draw=1)
    with pytest.raises(UserError, match="6 order"):
        variants(prompt_encoder, 7)


def test_demonstrations_are_balanced_and_many_shots_list_no_orders(make):
    prompt_encoder = make(shots=30)
    first, *_ = variants(prompt_encoder, 3)
    assert Counter(
        turn for turn in first.text.split("<turn>") if turn.startswith("assistant\n") and "<end>" in turn
    ) == {
        "assistant\ngood<end>\n": 15,
        "assistant\nbad<end>\n": 15,
    }


def test_fixed_demonstrations_come_first_in_the_files_order(make, tmp_path):
    demos = write_rows(tmp_path / "demos.jsonl", [{"text": t, "label": "good"} for t in ("zz", "aa", "mm")])
    first = variants(make(demos=demos, chat=False, instruction=""))[0].text
    assert first.startswith("Input: zz\nOutput: good\n\nInput: aa\nOutput: good\n\nInput: mm\n")


def test_variants_must_differ_after_rendering(make):
    with pytest.raises(UserError, match="only 1 distinct variants"):
        variants(make("{{ messages[0].content }}{{ messages[-1].content }}<end>"))


@pytest.mark.parametrize("chat", [True, False])
def test_one_bos_and_labels_as_the_demonstrations_spell_them(make, chat):
    prompt_encoder = make(chat=chat)
    _, text, ids = variants(prompt_encoder)[0]
    assert ids.count(prompt_encoder.tokenizer.bos_token_id) == 1 and not text.endswith(" ")
    assert [prompt_encoder.tokenizer.decode(label) for label in prompt_encoder.labels] == (
        ["bad<end>", "good<end>"] if chat else [" bad\n\n", " good\n\n"]
    )
    for label in prompt_encoder.labels:
        assert any(ids[start : start + len(label)] == label for start in range(len(ids)))
        assert prompt_encoder.finished(label) and not prompt_encoder.finished(label[:-1])


def test_no_label_is_a_prefix_of_another(make, tmp_path):
    data = write_rows(
        tmp_path / "a.jsonl", [{"text": f"s {n}", "label": ["1", "10"][n % 2]} for n in range(60)]
    )
    short, long = make(data=data, chat=False).labels
    assert short != long[: len(short)]


def test_every_declared_stop_id_and_the_templates_own_end_a_response(make):
    prompt_encoder = make()
    assert prompt_encoder.stop_ids == {
        1,
        prompt_encoder.tokenizer.convert_tokens_to_ids("<end>"),
        *range(330, 352),
    }


@pytest.mark.parametrize(
    "refusal",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}",
        "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}",
    ],
)
def test_the_instruction_survives_a_template_with_no_system_role(make, refusal):
    assert variants(make(refusal + tiny.CHAT_TEMPLATE))[0].text.startswith("<s><turn>user\nLabel the text")


def test_the_date_is_pinned_and_thinking_is_explicit(make):
    template = "{{ strftime_now('%Y-%m-%d') }} {{ enable_thinking }}" + tiny.CHAT_TEMPLATE
    assert variants(make(template))[0].text.startswith("2024-07-26 False")


def test_a_prompt_past_the_context_is_refused_not_cut(make):
    prompt_encoder = make()
    prompt_encoder.context = 40
    with pytest.raises(UserError, match=r"reviews\.jsonl, line \d+ has \d+ tokens .* context is 40"):
        variants(prompt_encoder)
