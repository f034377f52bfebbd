"""Logs with a local model: audits, predictions and training."""

import json

import pytest
from logged import agent_request, judge_record, rag_request, write_log

import sio
from sio.data.dataset import load_task
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource
from sio.prompts.orders import shuffled
from sio.prompts.variant import Variant
from sio.storage.run import Run
from sio.support.seeds import rng_of

from conftest import QUICK

SHORT_RESPONSES = {"rollout.max_new_tokens": 4, "validation.max_new_tokens": 4}
TEMPLATE_WITH_TOOLS = (
    "{% for tool in tools or [] %}T:{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.role }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}C:{{ call.function.arguments.door }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def with_image(request):
    request["messages"][1]["content"] = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    return request


@pytest.mark.parametrize("takes_tools", [True, False])
def test_tool_turns_reach_the_model(base, tmp_path, takes_tools):
    request = agent_request(7)
    request["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"door": 7}'
    data = load_task(sio.Task(requests=write_log(tmp_path / "log.jsonl", [request])))
    [question] = [*data.train, *data.validation, *data.test]
    source = ModelSource(str(base))
    if takes_tools:
        source.tokenizer.chat_template = TEMPLATE_WITH_TOOLS
    text = PromptEncoder(source, data).render(Variant.of(data.task.frame, (), question))
    expected = ["T:open_door", "C:7", "tool:It is open."]
    if not takes_tools:
        expected = ['"name": "lock_door"', '"arguments": {"door": 7}', "<tool_response>It is open."]
    assert all(part in text for part in expected)


def test_a_shuffled_request_keeps_its_key_and_its_right_answer(tmp_path):
    data = load_task(sio.Task(requests=write_log(tmp_path / "log.jsonl", map(judge_record, range(10)))))
    for question in data.train:
        moved = shuffled(question, rng_of(question.key))
        text = Variant.of(data.task.frame, (), moved).messages()[-1]["content"]
        assert moved.key == question.key and f"Assistant {moved.target}'s Answer]\nIt is" in text


def test_a_local_model_scores_lettered_options(base, tmp_path):
    def record(number):
        question = f"Is {number} good?\nA. good\nB. bad\nC. None of the above"
        return {"messages": [{"role": "user", "content": question}], "target": "bad"}

    evaluation = sio.evaluate(base, requests=write_log(tmp_path / "log.jsonl", map(record, range(3))))
    for result in evaluation.records:
        assert result.target == "B" and list(result.variants[0].probabilities) == ["A", "B", "C"]
        assert [variant.item_order for variant in result.variants] == [[0, 1, 2], [1, 0, 2]]


@pytest.mark.slow
def test_a_run_on_a_log_is_audited_on_the_requests_that_it_did_not_see(base, tmp_path):
    requests = [rag_request(number, max_tokens=4) for number in range(40)]
    log = write_log(tmp_path / "log.jsonl", [*requests, with_image(rag_request(40))])
    run = sio.train(
        base, requests=log, no_labels=True, settings=QUICK | SHORT_RESPONSES, out=tmp_path / "run"
    )
    trained_on = set(Run(run.folder).manifest.trained_on)

    before = sio.evaluate(base, requests=log, answer="text", margin=0)
    after = sio.evaluate(run.folder)
    keys = {record.key for record in before.records}
    assert len(keys) == 40 and {record.key for record in after.records} == keys - trained_on != keys
    assert any("Left out 1 of 41 requests" in warning and "image" in warning for warning in before.warnings)
    assert not any("may leak" in warning for warning in after.warnings)
    assert before.metrics["self_inconsistency"].value > 0

    sio.predict(run.folder, requests=log, out=tmp_path / "answers.jsonl")
    rows = list(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()))
    assert len(rows) == 41 and "image" in rows[-1]["problem"]

    export = sio.export(run.folder, out=tmp_path / "model").folder
    assert not any("log.jsonl" in file.read_text() for file in tmp_path.glob("model*/*.json"))
    assert "log.jsonl" not in (tmp_path / "model.prompt_format.json").read_text()
    assert len(sio.evaluate(export, requests=log).records) == len(after.records)

    write_log(log, map(rag_request, range(100, 140)))
    with pytest.raises(sio.UserError, match="name it yourself: --requests"):
        sio.evaluate(run.folder)
