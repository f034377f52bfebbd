"""An export's own scripts, which know nothing of sio. tests/with_vllm runs them on real servers."""

import json
import runpy
import subprocess
import sys

import pytest

import sio

import tiny
from conftest import QUICK, review_rows, write_rows
from scripted import serving

SHORT = QUICK | {"rollout.iterations": 1, "validation.questions": 2, "optimizer.learning_rate": 0.02}
LABELS = {"good": 'it is "good"', "bad": "it is"}  # one begins the other
SHOWN = [("{question} one", "good"), ("two", "bad"), ("three", "good")]
PROMPT = [
    {"role": r, "content": c} for pair in SHOWN for r, c in zip(("user", "assistant"), pair, strict=True)
]
SYSTEM = [{"role": "system", "content": text} for text in ("You work for {{ Team }}.", "Write {{ json }}.")]
TASKS = {
    "drawn": {"shots": 3},
    "plain text": {"shots": 2, "chat": False},
    "several columns": {"shots": 2, "input": "text,team", "layout": "block"},
    "own prompt": {
        "prompt": [*SYSTEM, *PROMPT, {"role": "user", "content": "{{ team }} wrote {x}: {{ text }}\n"}]
    },
    # After a step of fine-tuning the random model never stops, and sio reads no answer from a cut-off reply.
    "free text": {"shots": 2, "answer": "text", "recipe": "sio"},
}


@pytest.fixture
def script(monkeypatch):
    def load(folder, name):
        monkeypatch.syspath_prepend(folder)
        try:
            return runpy.run_path(str(folder / name))
        finally:
            del sys.modules["prompt_format"]

    return load


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", TASKS)
def test_the_scripts_ask_as_sio_does_and_keep_to_the_labels(name, script, tmp_path):
    task, out = TASKS[name], tmp_path / "model"
    labels = LABELS if name != "own prompt" else {label: label for label in LABELS}
    rows = [row | {"label": labels[row["label"]], "team": "{text}"} for row in review_rows(60)]
    data, few = write_rows(tmp_path / "rows.jsonl", rows), write_rows(tmp_path / "few.jsonl", rows[:3])
    base = tiny.save(tmp_path / "base", stop_ids=[1, *range(300, 352)] if name == "free text" else None)
    settings = SHORT | {"rollout.max_new_tokens": 4, "validation.max_new_tokens": 4}
    run = sio.train(base, data=data, settings=settings, out=tmp_path / "run", **task).folder
    sio.export(run, out=out, adapter=name == "drawn", include_prompt=name in ("plain text", "free text"))

    local, (expected,) = script(out, "run_transformers.py"), sio.predict(run, data=few, dry_run=True).examples
    prompt = local["filled"](rows[0])
    if name != "plain text":
        prompt = local["tokenizer"].apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    assert prompt == expected
    answers = [local["answer"](row) for row in rows[:3]]
    if name == "free text":
        assert answers == [own or "" for own in sio.predict(run, data=few).answers] and any(answers)
        assert not (out / "labels.gbnf").exists()
        return
    assert set(answers) <= set(labels.values())
    assert local["answer"](rows[0] | {"choices": ["hello"]}) == "hello"

    sent, ask = [], script(out, "run_server.py")["answer"]
    reply = {"message": {"content": labels["bad"]}, "text": f" {labels['bad']}"}
    with serving(lambda body: sent.append(body) or reply) as url:
        assert ask(rows[0], url) == labels["bad"]
        with pytest.raises(ValueError, match="did not keep to the labels"):
            ask(rows[0] | {"choices": ["hello"]}, url)
    lead = " " * (name == "plain text")
    assert sorted(sent[0]["structured_outputs"]["choice"]) == sorted(lead + own for own in labels.values())
    assert sent[0]["grammar"] == "root ::= " + " | ".join(
        map(json.dumps, sent[0]["structured_outputs"]["choice"])
    )
    if name == "plain text":
        assert sent[0]["grammar"] == (out / "labels.gbnf").read_text().strip()
    assert sent[0].get("messages", sent[0].get("prompt")) == local["filled"](rows[0])
    assert ("\n\n" if lead else "<end>") in sent[0]["stop"]


@pytest.mark.slow
def test_the_scripts_give_no_answer_for_a_reply_that_was_cut_off(base, reviews, script, tmp_path, capsys):
    settings = SHORT | {"validation.max_new_tokens": 4}
    run = sio.train(
        base, data=reviews, shots=2, answer="text", settings=settings, out=tmp_path / "run"
    ).folder
    sio.export(run, out=tmp_path / "model")

    local = script(tmp_path / "model", "run_transformers.py")
    local["TASK"]["max_new_tokens"] = 2
    assert local["answer"]("A fine film.") == ""
    assert "cut off at max_new_tokens, which is 2." in capsys.readouterr().err

    ask = script(tmp_path / "model", "run_server.py")["answer"]
    for finish_reason, answer in [("length", ""), ("stop", "It is 12")]:
        reply = {"message": {"content": "It is 12"}, "finish_reason": finish_reason}
        with serving(lambda body, reply=reply: reply) as url:
            assert ask("A fine film.", url) == answer


@pytest.mark.slow
def test_an_included_prompt_holds_no_path_and_says_when_its_demonstrations_are_gone(base, reviews, tmp_path):
    rows = [{"text": text, "label": label, "customer": "secret"} for text, label in SHOWN]
    demos = write_rows(tmp_path / "demos.jsonl", rows)
    data = write_rows(tmp_path / "rows.jsonl", review_rows(60))
    run = sio.train(base, data=data, demos=demos, settings=SHORT, out=tmp_path / "run").folder
    data.unlink()
    assert not any(
        "lacks" in warning
        for warning in sio.export(run, out=tmp_path / "whole", include_prompt=True).warnings
    )
    messages = json.loads((tmp_path / "whole" / "prompt_format.json").read_text())["tasks"][0]["messages"]
    assert messages[1:-1] == PROMPT
    for name in ("prompt_format.json", "sio.json", "README.md"):
        assert all(own not in (tmp_path / "whole" / name).read_text() for own in (str(tmp_path), "secret"))

    demos.unlink()
    assert sio.predict(tmp_path / "whole", data=reviews, limit=2).accuracy.n == 2
    assert any("lacks its 3 demonstrations" in own for own in sio.export(run, out=tmp_path / "bare").warnings)
    with pytest.raises(sio.UserError, match="holds no prompt"):
        sio.predict(tmp_path / "bare", data=reviews)
    assert len(sio.predict(tmp_path / "bare", data=reviews, prompt=PROMPT, limit=2)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("fixed", ["prompt", "demos"])
def test_fixed_demonstrations_go_from_a_run_without_labels_to_an_audit_and_a_server(base, tmp_path, fixed):
    data = write_rows(tmp_path / "tickets.jsonl", [{"text": row["text"]} for row in review_rows(60)])
    demos = write_rows(
        tmp_path / "demos.jsonl", [{"text": text, "label": label} for text, label in SHOWN[1:]]
    )
    task = {"prompt": PROMPT[2:]} if fixed == "prompt" else {"demos": demos}
    run = sio.train(
        base, recipe="sio", no_labels=True, data=data, settings=SHORT, out=tmp_path / "run", **task
    )
    model = sio.export(run.folder, out=tmp_path / "model").folder
    expected = sio.evaluate(run.folder, dry_run=True)
    demos.unlink()

    renamed = data.rename(tmp_path / "other.jsonl")
    assert sio.evaluate(model, data=renamed, dry_run=True).examples == expected.examples
    assert len(sio.evaluate(model, data=renamed, out=tmp_path / "audit").records) == expected.questions
    with serving(lambda body: {"message": {"content": "good"}}) as url:
        command = [sys.executable, "model/run_server.py", url]
        assert subprocess.check_output(command, input="it is fine\n", text=True, cwd=tmp_path) == "good\n"
