"""The commands as they are called from a script or a notebook."""

import json
import shutil
import sys
from html.parser import HTMLParser

import pandas as pd
import pytest

import sio
from sio import UserError
from sio.commands.train import Training

import tiny
from conftest import QUICK, review_rows
from scripted import audit, serving

MARKUP = "<img src=x onerror=alert(1)>"
DEMOS = [{"text": f"shown {n}", "label": ("good", "bad")[n % 2]} for n in range(4)]


def test_raw_is_no_chat(base, reviews):
    raw, plain = (
        sio.evaluate(base, data=reviews, limit=1, dry_run=True, **own)
        for own in ({"raw": True}, {"chat": False})
    )
    assert raw == plain and raw.examples[0].endswith("Output:")
    with pytest.raises(UserError, match="the opposite of `chat`"):
        sio.Task.of(raw=True, chat=True)


@pytest.mark.slow
def test_a_tilde_is_home_in_every_path(base, reviews, tmp_path, monkeypatch):
    home, here = tmp_path / "home", tmp_path / "here"
    shutil.copytree(base, home / "base")
    shutil.copy(reviews, home / "rows.jsonl")
    (home / "task.toml").write_text('data = "~/rows.jsonl"\nshots = 3')
    (home / "recipe.toml").write_text('extends = "labelled"\nmodel = "~/base"')
    (home / "prompt.json").write_text(json.dumps([{"role": "user", "content": "<{{ text }}>"}]))
    here.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(here)
    job, settings = {"limit": 2, "controls": False}, QUICK | {"rollout.iterations": 1}
    sio.train(recipe="~/recipe.toml", task="~/task.toml", settings=settings, out="~/run")
    writing = job | {"kind": "generation", "samples": 1, "max_new_tokens": 2}
    sio.evaluate("~/base", task="~/task.toml", out="~/a", **writing)
    sio.evaluate("~/run", base="~/base", responses_from="~/a", out="~/b", **writing)
    sio.compare("~/a", "~/b", out="~/c")
    sio.predict(
        "~/base",
        prompt="~/prompt.json",
        labels="good,bad",
        data="~/rows.jsonl",
        limit=2,
        variants=1,
        out="~/d.csv",
    )
    sio.export("~/run", base="~/base", out="~/e")
    sio.grade("~/rows.jsonl", response="label", target="label", answer="text", out="~/f.jsonl")
    assert {"run", "a", "b", "c", "d.csv", "e", "f.jsonl"} <= {own.name for own in home.iterdir()}
    assert not list(here.iterdir())


def test_predict_takes_a_frame_and_a_loaded_model(base):
    rows = pd.DataFrame([*review_rows(3), {"text": None}, *review_rows(1)]).drop(columns="label")
    job, model = {"data": rows, "demos": DEMOS, "variants": 2}, tiny.model("llama").train()
    found = sio.predict(model, tokenizer=tiny.tokenizer(), **job).to_pandas()
    expected = sio.predict(base, **job).to_pandas()
    assert found["text"].equals(rows["text"]) and list(found["answer"].isna()) == list(rows["text"].isna())
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)
    assert model.training and model.config._attn_implementation == "eager"


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_results_show_users_text_as_text_and_convert(tmp_path, monkeypatch):
    rows = [row | {"text": MARKUP + row["text"]} for row in DEMOS + review_rows(20)]
    job = {"demos": rows[:4], "test_data": rows[4:]}
    last = audit(lambda body: body["messages"][-2]["content"], out=tmp_path / MARKUP, **job)
    right = audit(lambda body: body["messages"][-1]["content"].split()[-1], **job)
    comparison, plan = sio.compare(last, right), audit(str, dry_run=True, **job)
    with serving(lambda body: "good") as url:
        prediction = sio.predict(MARKUP, base_url=url, demos=rows[:4], data=rows[4:])
        named = sio.evaluate(MARKUP, base_url=url, limit=1, **job)
    figures = {"questions": 8, "accuracy": 0.5, "flip_rate": 0.25}
    training = Training(tmp_path, 2, figures, figures | {"flip_rate": 0.0}, [MARKUP])
    for result in (named, comparison, plan, prediction, training):
        page = Page(result)
        assert MARKUP in page.text and "table" in page.tags and "img" not in page.tags
    assert all(len(repr(own)) < 200 for own in (last, comparison, plan, training))
    assert not last.advice.commands  # a shell cannot name these rows

    flips, answers = last.to_pandas().loc["flip_rate"], last.to_pandas("answers")
    assert dict(flips) == dict(last.metrics["flip_rate"]) and len(answers) == 20 * 4
    assert answers["correct"].mean() == pytest.approx(last.metrics["accuracy"].value)
    assert comparison.to_pandas().set_index("metric").loc["flip_rate", "difference"] == -flips["value"] < 0
    assert list(training.to_pandas().loc["flip_rate"]) == [0.25, 0]
    assert plan.to_pandas()["questions"].item() == 20
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "flip_rate" in last._repr_html_()
    with pytest.raises(UserError, match="needs pandas"):
        last.to_pandas()
