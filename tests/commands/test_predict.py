"""Whole predictions: with a tiny model against an audit of it, and with a server whose truth is known."""

import csv
import json
import math
import os
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest

import sio
from sio import UserError
from sio.backends.local import LocalBackend
from sio.inference.runner import Runner
from sio.model.packed.backbone import Backbone

import tiny
from conftest import QUICK, review_rows, write_rows
from scripted import asked, serving

ADDED = ["answer", "confidence", "agreement", "review"]
SHOWN = [("so fine", "good"), ("awful", "bad"), ("lovely", "good"), ("a mess", "bad")]
PROMPT = [{"role": "system", "content": "Say good or bad."}]
PROMPT += [
    {"role": r, "content": c} for pair in SHOWN for r, c in zip(("user", "assistant"), pair, strict=True)
]


def with_odds(good):
    """A server's choice, from the probability of `good`."""
    tops = [{"token": "good", "logprob": math.log(good)}, {"token": "bad", "logprob": math.log(1 - good)}]
    top = max(tops, key=lambda own: own["logprob"])
    logprobs = {"content": [top | {"top_logprobs": tops}]}
    return {"message": {"content": top["token"]}, "finish_reason": "stop", "logprobs": logprobs}


def last_word(body):
    return asked(body).split()[-1]


def served(script, **options):
    with serving(script) as url:
        return sio.predict("served", base_url=url, **{"prompt": PROMPT} | options)


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", review_rows(30))


def test_an_answer_is_the_mean_of_what_an_audit_measures(base, rows):
    audit = sio.evaluate(base, prompt=PROMPT, test_data=rows, controls=False)
    records = {record.question: record for record in audit.records}
    prediction = sio.predict(base, prompt=PROMPT, data=rows)
    assert len(prediction) == 30 and list(prediction.rows[0]) == ["text", "label", *ADDED]
    for row in prediction:
        variants = records[row["text"]].variants
        mean = {label: np.mean([v.probabilities[label] for v in variants]) for label in ("good", "bad")}
        assert row["answer"] == max(mean, key=mean.get)
        assert row["confidence"] == pytest.approx(max(mean.values()), abs=1e-4)
        assert row["agreement"] == np.mean([v.answers == [row["answer"]] for v in variants])
    assert prediction.accuracy.value == np.mean([row["answer"] == row["label"] for row in prediction])
    once = sio.predict(base, prompt=PROMPT, data=rows, variants=1)
    assert once.answers == [records[row["text"]].variants[0].top_answer for row in once]


@pytest.mark.parametrize("family", ["llama", "gemma3", "bloom"])
@pytest.mark.parametrize("task", [{}, {"kind": "generation", "answer": "text", "max_new_tokens": 4}])
def test_reading_the_demonstrations_once_changes_nothing(family, task, tmp_path, monkeypatch):
    base = tiny.save(tmp_path / "base", family)
    own = [row | {"system_prompt": "Be brief." if n == 3 else ""} for n, row in enumerate(review_rows(6))]
    demos = write_rows(tmp_path / "demos.jsonl", [{"text": text, "label": label} for text, label in SHOWN])
    options = {"demos": demos, "data": write_rows(tmp_path / "rows.jsonl", own), "variants": 3} | task
    run, variants = Runner.run, []

    def recording(*arguments):
        records = run(*arguments)
        variants.extend(variant for record in records for variant in record.variants)
        return records

    monkeypatch.setattr(Runner, "run", recording)
    sio.predict(base, batch_tokens=60, **options)
    monkeypatch.setattr(LocalBackend, "_shared_prefixes", lambda *_: None)
    sio.predict(base, **options)
    assert len(variants) == 2 * 18
    for fast, slow in zip(variants[:18], variants[18:], strict=True):
        assert fast.responses == slow.responses
        scores = [
            variant.confidences or np.log(list(variant.probabilities.values())) for variant in (fast, slow)
        ]
        np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("task", [{}, {"kind": "generation", "answer": "text", "max_new_tokens": 2}])
def test_the_demonstrations_are_read_once_however_many_batches(base, reviews, task, monkeypatch):
    packed, mark, seen = Backbone.packed, tiny.tokenizer().convert_tokens_to_ids("#"), []
    monkeypatch.setattr(
        Backbone,
        "packed",
        lambda own, ids, *rest, **named: seen.append(ids) or packed(own, ids, *rest, **named),
    )
    prompt = [*PROMPT[:3], {"role": "user", "content": "a#b"}, PROMPT[4]]
    sio.predict(base, prompt=prompt, data=reviews, limit=70, **task)
    assert sum(list(tokens).count(mark) for tokens in seen if len(tokens) > 64) == 2  # in each of two orders


def test_a_run_and_its_export_bring_their_prompt_and_take_one_pass(run, reviews, tmp_path):
    new = write_rows(tmp_path / "new.jsonl", [{"body": f"it is {n}", "team": "x", "at": n} for n in range(9)])
    sio.export(run, out=tmp_path / "model")
    plans = [sio.predict(m, data=new, input="body", dry_run=True) for m in (run, tmp_path / "model")]
    assert plans[0].examples == plans[1].examples and plans[0].prompts == plans[1].prompts == 9
    assert plans[0].examples[0].count("<turn>user") == 4 and "it is 0<end>" in plans[0].examples[0]
    ours, theirs = (sio.predict(m, data=new, input="body", variants=3) for m in (run, tmp_path / "model"))
    assert ours.answers == theirs.answers and ours.accuracy is None
    assert [r["confidence"] for r in ours] == pytest.approx([r["confidence"] for r in theirs], abs=1e-4)

    sent = []
    served(
        lambda body: sent.append(body) or "good", prompt=None, task=tmp_path / "model", data=reviews, limit=1
    )
    assert [len(body["messages"]) for body in sent] == [8]
    own = sio.predict(run)
    assert len(own) == 200 > own.accuracy.n and any("trained on" in warning for warning in own.warnings)


def test_demonstrations_may_be_drawn_from_the_rows_which_are_all_still_answered(reviews):
    prediction = served(last_word, prompt=None, data=reviews, shots=3, variants=1)
    assert prediction.answers == [row["label"] for row in review_rows()]
    assert (prediction.accuracy.value, prediction.accuracy.n) == (1, 197)


def test_labels_alone_need_no_target_and_have_one_order(tmp_path):
    own = [{"text": f"{n} is {label}", "team": "a", "day": "mon"} for n, label in enumerate(["bad", "good"])]
    data = write_rows(tmp_path / "rows.jsonl", own)
    assert served(last_word, prompt=None, data=data, labels="good,bad", shots=0).answers == ["bad", "good"]


def test_a_row_with_too_few_variants_is_answered_with_those_that_it_has():
    options = {"labels": "good,bad", "shots": 0, "noise": "case"}
    assert served(last_word, prompt=None, data=[{"text": "1 good"}], **options).answers == ["good"]


def test_a_run_says_when_its_demonstrations_are_gone_and_an_export_runs_no_code(base, reviews, tmp_path):
    data, settings = write_rows(tmp_path / "rows.jsonl", review_rows(60)), QUICK | {"rollout.iterations": 1}
    run = sio.train(base, data=data, shots=2, settings=settings, out=tmp_path / "run").folder
    file = sio.export(run, out=tmp_path / "model", include_prompt=True).folder / "sio.json"
    assert any("shown or trained on" in each for each in sio.predict(file.parent, data=data).warnings)
    data.unlink()
    with pytest.raises(UserError, match=r"demonstrations come from .*rows.jsonl, which is gone"):
        sio.predict(run, data=reviews)
    assert len(sio.predict(run, data=reviews, prompt=PROMPT, limit=2)) == 2
    stored = json.loads(file.read_text())
    for field, value in (("answer", f"{tmp_path}/rule.py:read"), ("data", str(reviews))):
        (tmp_path / "rule.py").write_text("raise SystemExit")
        tasks = [own | {"task": own["task"] | {field: value}} for own in stored["tasks"]]
        file.write_text(json.dumps(stored | {"tasks": tasks}))
        with pytest.raises(UserError, match="which no export does"):
            sio.predict(file.parent, data=reviews)


def test_every_row_is_written_in_order_whatever_is_wrong_with_it(base, tmp_path):
    lines = [
        {"id": 1, "text": "good", "Answer": "mine"},
        {"id": 2, "text": " "},
        {},
        {"id": 4, "text": "x " * 3000},
    ]
    lines += [
        {"id": 5, "text": "half \ud83d"},
        7,
        {"id": 7, "text": "good", "label": "?", "original_answer": 0},
    ]
    data = write_rows(tmp_path / "rows.jsonl", lines)
    data.write_text(data.read_text() + '{"id": 8, "text\n' + json.dumps({"id": 9, "text": "bad"}))
    out = tmp_path / "out.jsonl"
    prediction = sio.predict(base, prompt=PROMPT, data=data, labels="good,bad", target="label", out=out)
    found = list(map(json.loads, out.read_text().splitlines()))
    assert found == prediction.rows and [row.get("id") for row in found] == [
        1,
        2,
        None,
        4,
        5,
        None,
        7,
        None,
        9,
    ]
    assert [row["answer"] is not None for row in found] == [1, 0, 0, 0, 0, 0, 1, 0, 1]
    causes = ["no input", "is empty", "context", "half a character", "not an object", "not valid JSON"]
    for row, cause in zip((row for row in found if row["answer"] is None), causes, strict=True):
        assert cause in row["problem"] and row["review"] and row["confidence"] == 0
    assert found[7]["Unnamed: 0"] == '{"id": 8, "text' and found[4]["text"] == "half \ud83d"
    assert (found[0]["original_original_Answer"], found[6]["original_answer"]) == ("mine", 0)
    assert [found[0][name] for name in ADDED] == [found[6][name] for name in ADDED]
    assert all(
        words in " ".join(prediction.warnings) for words in ("6 of 9", "'?' is not among", "names were")
    )
    with pytest.raises(UserError, match=r"No row can be answered.*context"):
        sio.predict(base, prompt=PROMPT, data=write_rows(data, lines[3:4]))


def test_an_earlier_prediction_is_never_taken_for_the_truth(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": row["text"]} for row in review_rows(5)])
    served(lambda body: "bad", data=data, out=tmp_path / "first.csv")
    second = served(lambda body: "good", data=tmp_path / "first.csv")
    assert second.accuracy is None and {(r["original_answer"], r["answer"]) for r in second} == {
        ("bad", "good")
    }


def test_a_judge_is_asked_in_both_orders_and_its_answer_is_in_the_order_given(tmp_path):
    pairs = [("right", "wrong", "A"), ("wrong", "right", "B"), ("this", "that", "A")]
    own = [{"question": f"Which {n}?", "a": a, "b": b, "winner": w} for n, (a, b, w) in enumerate(pairs)]
    options = {"data": write_rows(tmp_path / "rows.jsonl", own), "reorder": "a,b", "positions": "A,B"}
    prediction = served(
        lambda body: "B" if "B. right" in asked(body) else "A", prompt=None, review=0.34, **options
    )
    assert [tuple(row[name] for name in ADDED) for row in prediction] == [
        ("A", 0.666667, 1, False),
        ("B", 0.666667, 1, False),
        (None, 0, 0, True),
    ]


def test_free_answers_are_voted_on_and_keep_their_spelling(tmp_path):
    def first_passage(body):
        return asked(body).split("\n")[0].removeprefix("[1] ")

    lists = [["Rome", "The Hague", "the hague."], ["Oslo"], []]
    own = [{"question": f"Where {n}?", "passages": p, "answers": ["Hague"]} for n, p in enumerate(lists)]
    data = write_rows(tmp_path / "rows.jsonl", own)
    prediction = served(
        first_passage, prompt=None, data=data, reorder="passages", answer="span", remedy="vote"
    )
    assert prediction.answers[0] in lists[0][1:] and prediction.answers[1:] == ["Oslo", None]
    assert [row["agreement"] for row in prediction] == pytest.approx([2 / 3, 1, 0], abs=1e-5)
    assert (prediction.accuracy.value, prediction.accuracy.n) == (0.5, 2)
    with pytest.raises(UserError, match="--calibrate needs labels"):
        served(first_passage, prompt=None, data=data, reorder="passages", answer="span", calibrate=True)


@pytest.mark.slow
def test_calibration_takes_out_a_bias_and_costs_no_second_asking(reviews, tmp_path):
    calls, options = [], {"data": reviews, "limit": 40, "variants": 2, "out": tmp_path / "out.csv"}
    with serving(
        lambda body: calls.append(1) or with_odds({"good": 0.99, "bad": 0.8}[last_word(body)])
    ) as url:
        biased = sio.predict("served", base_url=url, prompt=PROMPT, **options)
        fair = sio.predict("served", base_url=url, prompt=PROMPT, calibrate=True, reuse=True, **options)
    assert set(biased.answers) == {"good"} and any("100% of the answers" in w for w in biased.warnings)
    assert fair.accuracy.value == 1 and len(calls) == 80
    bad = sum(row["label"] == "bad" for row in fair)
    assert any("estimates" in w and f"bad {(bad + 0.5) / 41:.0%}" in w for w in fair.warnings)
    numbers = [int(row["text"].split()[0]) for row in read(options["out"])]
    assert numbers == sorted(numbers) != list(range(40))
    with pytest.raises(UserError, match="the server gives none"):
        served(last_word, data=reviews, calibrate=True, variants=1)


@pytest.mark.slow
@pytest.mark.parametrize("mix", [None, "bad=10%"])
def test_calibration_keeps_a_true_skew(mix):
    rows = [{"text": f"{n} it is {w}", "label": w} for n, w in enumerate((["good"] * 9 + ["bad"]) * 10)]

    def script(body):
        noise = int(re.findall(r"(\d+) it is", str(body["messages"][-1]))[0]) % 7 / 40
        return with_odds({"good": 0.8, "bad": 0.55}[last_word(body)] + noise)

    assert served(script, data=rows, calibrate=True, class_mix=mix, variants=1).accuracy.value == 1
    assert served(script, data=rows, calibrate=True, class_mix="even", variants=1).accuracy.value < 0.7


def test_review_takes_the_doubtful_rows_and_reports_what_that_buys(cli, tmp_path):
    own = [{"text": f"row {n}", "label": "bad" if n in (0, 1, 2, 15) else "good"} for n in range(20)]
    data, prompt, out = (
        write_rows(tmp_path / "rows.jsonl", own),
        tmp_path / "prompt.json",
        tmp_path / "out.csv",
    )
    prompt.write_text(json.dumps(PROMPT))
    with serving(lambda body: with_odds(0.55 + 0.02 * int(last_word(body)))) as url:
        flags = [
            "--model=served",
            f"--base-url={url}",
            f"--data={data}",
            f"--prompt={prompt}",
            "--variants=1",
        ]
        code, said = cli("predict", *flags, f"--out={out}")
    assert code == 0 and [row["review"] for row in read(out)] == ["true"] * 4 + ["false"] * 16
    assert "labelled rows: 80.0%" in said
    assert any(line.split()[:2] == ["20%", "93.8%"] and "75.0%" in line for line in said.splitlines())
    assert cli("predict", *flags)[0] == 2


@pytest.mark.slow
def test_a_kill_costs_only_the_requests_under_way(tmp_path):
    own = review_rows(100)
    data, out = write_rows(tmp_path / "rows.jsonl", own + own[:20]), tmp_path / "out.csv"
    calls, reached, killed = [], threading.Event(), threading.Event()

    def script(body):
        calls.append(json.dumps(body["messages"]))
        if len(calls) == 151:
            reached.set()
            killed.wait()
        return last_word(body)

    with serving(script) as url:
        options = {"base_url": url, "prompt": PROMPT, "data": str(data), "out": str(out), "variants": 2}
        code = f"import sio; sio.predict('served', concurrency=1, **{options!r})"
        with subprocess.Popen([sys.executable, "-c", code]) as victim:
            try:
                assert reached.wait(300)
                with pytest.raises(UserError, match="Another sio process"):
                    sio.predict("served", **options)
            finally:
                victim.kill()
                killed.set()
        assert not out.exists()
        for model, changes in (("other", {}), ("served", {"prompt": PROMPT[:-2]}), ("served", {"seed": 1})):
            with pytest.raises(UserError, match="holds another"):
                sio.predict(model, **options | changes)
        sio.predict("served", **options)
        sio.predict("served", reuse=True, **options)
    assert Counter(Counter(calls).values()) == {1: 199, 2: 1}
    assert [row["answer"] for row in read(out)] == [row["label"] for row in own + own[:20]]


def test_a_local_prediction_resumes(base, reviews, tmp_path, monkeypatch):
    options = {"prompt": PROMPT, "data": reviews, "variants": 1, "limit": 24, "batch_tokens": 256}
    log_probs, sizes = LocalBackend.log_probs, []
    expected = sio.predict(base, **options)

    def interrupted(backend, groups):
        sizes.append(len(groups))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return log_probs(backend, groups)

    monkeypatch.setattr(LocalBackend, "log_probs", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sio.predict(base, out=tmp_path / "out.csv", **options)
    assert sio.predict(base, out=tmp_path / "out.csv", **options).rows == expected.rows
    assert sum(sizes) - sizes[1] == 24


def test_no_file_of_the_users_is_replaced_unasked(rows, tmp_path):
    before, out = rows.read_text(), tmp_path / "out.csv"
    os.link(rows, tmp_path / "link.jsonl")
    with serving(last_word) as url:

        def predict(**changes):
            return sio.predict(
                "served", **{"base_url": url, "prompt": PROMPT, "data": rows, "out": out} | changes
            )

        for same in (rows, tmp_path / "link.jsonl"):
            with pytest.raises(UserError, match="being read"):
                predict(out=same, overwrite=True)
        with pytest.raises(UserError, match=r"sio writes \.csv"):
            predict(out=tmp_path / "out.txt")
        out.write_text("mine")
        with pytest.raises(UserError, match="not as sio wrote it"):
            predict()
        assert not list(tmp_path.glob(".*"))
        predict(overwrite=True)
        with pytest.raises(UserError, match="holds another job: data was"):
            predict(data=shutil.copy(rows, tmp_path / "other.jsonl"))
        out.write_text(edited := out.read_text().replace("false", "seen"))
        with pytest.raises(UserError, match="not as sio wrote it"):
            predict()
    assert rows.read_text() == before and out.read_text() == edited
