"""Evaluations, predictions and exports that earlier releases wrote. Never write those files again."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import sio
from sio.backends.local import LocalBackend
from sio.evaluation.results import Evaluation
from sio.reports.pages import write_evaluation_report
from sio.support.seeds import digest

from conftest import write_rows
from scripted import asked, serving

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
PREDICTION = {"data": "rows.jsonl", "demos": "demos.jsonl", "variants": 2}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.glob("*/*.json"), *tmp_path.glob("*/*.sql")]:
        path.write_text(path.read_text().replace("$HERE", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def expected(name):
    return json.loads((FORMAT_1 / "expected.json").read_text())[name]


def restore_hidden_file(name, old_url="", url=""):
    """The hidden files are kept as SQL, in which a path or a port can be replaced."""
    script = Path("predictions", f"{name}.sql").read_text().replace(old_url, url)
    with closing(sqlite3.connect(Path("predictions", f".{name}.sio"))) as database:
        database.executescript(script)
    return Path("predictions", name)


def counting(calls):
    return lambda body: calls.append(body) or asked(body).split()[-1]


@pytest.mark.slow
def test_a_stored_run_gives_its_stored_evaluation(stored):
    comparison = sio.compare("evaluation", sio.evaluate("run", limit=3, variants=2))
    assert len(comparison.pairs) == 3
    for old, new in comparison.pairs:
        for was, now in zip(old.variants, new.variants, strict=True):
            assert now.prompt == was.prompt
            assert now.probabilities == pytest.approx(was.probabilities, abs=1e-4)


@pytest.mark.slow
def test_a_stored_evaluation_that_was_cut_short_goes_on(stored):
    whole = Evaluation.load("evaluation")
    # This one knew its model by the files' times, which a checkout does not keep.
    files = [stored / "base" / "model.safetensors", stored / "run" / "checkpoints" / "000002.safetensors"]
    fingerprint = digest(None, [(file.name, file.stat().st_mtime_ns) for file in files])
    settings = stored / "evaluation" / "evaluation.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model_fingerprint": fingerprint}))
    records = stored / "evaluation" / "records.jsonl"
    records.write_text(records.read_text().splitlines(keepends=True)[0])
    (stored / "evaluation" / "metrics.json").unlink()

    resumed = sio.evaluate("run", limit=3, variants=2, dtype="float32", out="evaluation")
    assert resumed.records[0] == whole.records[0]
    assert [record.question for record in resumed.records] == [record.question for record in whole.records]
    assert json.loads(settings.read_text())["format"] == 2
    assert Evaluation.load("evaluation").records == resumed.records


def test_a_stored_evaluation_of_other_weights_is_not_resumed(stored):
    with pytest.raises(sio.UserError, match="model_fingerprint was"):
        sio.evaluate("run", limit=3, variants=2, dtype="float32", out="evaluation")


@pytest.mark.slow
def test_a_stored_evaluation_has_the_figures_for_labels_that_came_later(stored):
    old = Evaluation.load("evaluation")
    change = sio.compare(old, old, old, out="comparison").metrics["balanced_accuracy"]
    assert change.after.n == sum(sum(row.values()) for row in old.confusion.values()) == 3
    write_evaluation_report(stored / "page.html", old)
    assert old.advice is None and "Which labels are confused" in (stored / "page.html").read_text()


def test_a_stored_sampled_evaluation_opens_whole_and_is_not_sampled_again(stored, monkeypatch):
    lines = list(map(json.loads, Path("sampled-evaluation/records.jsonl").read_text().splitlines()))
    old = Evaluation.load("sampled-evaluation")
    for line, record in zip(lines, old.records, strict=True):
        assert record.self_inconsistency == line["self_inconsistency"]
        for was, now in zip(line["variants"], record.variants, strict=True):
            assert (now.responses, now.demonstration_labels) == (was["responses"], was["shown"])

    options = {
        "data": "reviews.jsonl",
        "shots": 2,
        "variants": 2,
        "samples": 2,
        "max_new_tokens": 3,
        "limit": 2,
    }
    monkeypatch.delattr(LocalBackend, "self_inconsistency")
    again = sio.evaluate("base", kind="generation", dtype="float32", out="sampled-evaluation", **options)
    assert again.records == old.records


@pytest.mark.slow
def test_a_half_done_audit_of_a_server_pays_only_for_the_rest(stored):
    calls = []
    settings = Path("half-done-served-evaluation/evaluation.json")
    with serving(counting(calls)) as url:
        settings.write_text(settings.read_text().replace("http://127.0.0.1:28731/v1", url))
        options = {"test_data": "rows.jsonl", "demos": "demos.jsonl", "variants": 2, "controls": False}
        evaluation = sio.evaluate("scripted", base_url=url, out=settings.parent, **options)
    assert len(calls) == 2 * 12 - 7
    assert (evaluation.metrics["flip_rate"].value, evaluation.metrics["flip_rate"].n) == (0, 12)


def test_a_half_done_prediction_on_a_server_pays_only_for_the_rest(stored):
    calls = []
    with serving(counting(calls)) as url:
        out = restore_hidden_file("half-done-served.csv", "http://127.0.0.1:28732/v1", url)
        prediction = sio.predict("scripted", base_url=url, out=out, **PREDICTION)
    assert len(calls) == 2 * 12 - 19 and prediction.answers == ["good", "bad"] * 6


@pytest.mark.parametrize(("name", "left"), [("half-done.csv", 4), ("finished.csv", 0)])
def test_a_local_prediction_asks_only_for_the_rest(stored, monkeypatch, name, left):
    log_probs, questions = LocalBackend.log_probs, []
    monkeypatch.setattr(
        LocalBackend,
        "log_probs",
        lambda self, requests: questions.extend(requests) or log_probs(self, requests),
    )
    out = restore_hidden_file(name)
    sio.predict("base", out=out, dtype="float32", **PREDICTION)
    assert len(questions) == left
    with out.open(encoding="utf-8-sig") as file:
        assert [row["answer"] for row in csv.DictReader(file)] == expected("prediction")


def test_a_stored_export_answers_as_it_did(stored):
    assert sio.predict("export", data="reviews.jsonl", limit=6).answers == expected("export")


def test_a_later_format_is_named(stored):
    (stored / "evaluation" / "metrics.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(sio.UserError, match="Upgrade sio"):
        sio.compare("evaluation", "evaluation")


@pytest.mark.slow
def test_records_without_their_options_order_resume_beside_those_with_it(base, tmp_path):
    rows = [{"question": f"{n}?", "choices": ["red", f"{n}", "none"], "answer": "A"} for n in range(60)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    options = {"data": data, "shots": 0, "noise": "options", "limit": 4, "out": tmp_path / "out"}
    whole = sio.evaluate(base, **options)
    later_fields = {"key": True, "right_item": True, "variants": {"__all__": {"item_order", "picked"}}}
    write_rows(tmp_path / "out" / "records.jsonl", [whole.records[0].model_dump(exclude=later_fields)])
    resumed = sio.evaluate(base, **options)
    assert resumed.metrics["flip_rate"] == whole.metrics["flip_rate"]
    assert resumed.orders.positions[0].chosen.n == 3
