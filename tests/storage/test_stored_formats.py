"""Folders that earlier releases wrote. Never regenerate them: add a folder for each new format."""

import json
import os
import shutil
from pathlib import Path

import pytest

import sio
from sio.evaluation.results import Evaluation
from sio.reports.pages import write_evaluation_report
from sio.storage.run import Run

from conftest import QUICK, write_rows

STORED = sorted((Path(__file__).parents[1] / "stored").iterdir())


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*/*.json"):
        path.write_text(path.read_text().replace("$HERE", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_stored_run_gives_its_stored_evaluation(stored):
    comparison = sio.compare("evaluation", sio.evaluate("run", limit=3, variants=2))
    assert len(comparison.pairs) == 3
    for old, new in comparison.pairs:
        for was, now in zip(old.variants, new.variants, strict=True):
            assert now.prompt == was.prompt
            assert now.probabilities == pytest.approx(was.probabilities, abs=1e-4)


def test_a_stored_evaluation_that_was_cut_short_goes_on(stored):
    whole = Evaluation.load("evaluation")
    settings = stored / "evaluation" / "evaluation.json"
    # The fingerprint reads the weights' file times, which a checkout does not keep.
    settings.write_text(
        json.dumps(
            json.loads(settings.read_text()) | {"model_fingerprint": Run("run").source().dated_fingerprint()}
        )
    )
    records = stored / "evaluation" / "records.jsonl"
    records.write_text(records.read_text().splitlines(keepends=True)[0])
    (stored / "evaluation" / "metrics.json").unlink()
    resumed = sio.evaluate("run", limit=3, variants=2, dtype="float32", out="evaluation")
    assert resumed.records[0] == whole.records[0]
    assert [record.question for record in resumed.records] == [record.question for record in whole.records]


def test_a_stored_evaluation_has_the_figures_for_labels_that_came_later(stored):
    old = Evaluation.load("evaluation")
    change = sio.compare(old, old, old, out="comparison").metrics["balanced_accuracy"]
    assert change.after.n == sum(sum(row.values()) for row in old.confusion.values()) == 3
    write_evaluation_report(stored / "page.html", old)
    assert old.advice is None and "Which labels are confused" in (stored / "page.html").read_text()


def test_a_stored_run_exports_and_resumes_from_its_recipe(stored):
    assert sio.export("run", out="model").gap < 1e-4
    log = (stored / "run" / "metrics.jsonl").read_text()
    assert sio.train(recipe="recipe.toml", out="run").best == 2
    assert (stored / "run" / "metrics.jsonl").read_text() == log


def test_a_later_format_or_a_damaged_checkpoint_is_named(stored):
    (stored / "run" / "checkpoints" / "000002.safetensors").write_bytes(b"\0" * 9)
    with pytest.raises(sio.UserError, match="missing or damaged"):
        sio.export("run", out="model")
    (stored / "evaluation" / "metrics.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(sio.UserError, match="Upgrade sio"):
        sio.compare("evaluation", "evaluation")


def test_a_run_resumes_with_the_columns_that_its_release_inferred(base, tmp_path):
    rows = [{"passage": f"It is about {n}.", "question": f"{n}?", "label": "ab"[n % 2]} for n in range(60)]
    options = {
        "data": write_rows(tmp_path / "a.jsonl", rows),
        "shots": 3,
        "settings": QUICK,
        "out": tmp_path / "run",
    }
    run = sio.train(base, input="question", **options)
    with pytest.raises(sio.UserError, match="input was"):
        sio.train(base, **options)
    manifest = json.loads((run.folder / "run.json").read_text())
    (run.folder / "run.json").write_text(json.dumps(manifest | {"files": None}))
    (run.folder / "report.html").unlink()
    assert sio.train(base, **options) == run


def test_a_run_resumes_if_its_release_misread_a_file_but_not_if_the_file_has_changed(stored, caplog):
    manifest = stored / "run" / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"data_fingerprints": ["misread"]}))
    os.utime(stored / "reviews.jsonl", (2**32, 2**32))
    with pytest.raises(sio.UserError, match="data_fingerprints was"):
        sio.train(recipe="recipe.toml", out="run")
    os.utime(stored / "reviews.jsonl", (1, 1))
    assert sio.train(recipe="recipe.toml", out="run").best == 2 and "read anew" in caplog.text


def test_records_without_their_options_order_resume_beside_those_with_it(base, tmp_path):
    rows = [{"question": f"{n}?", "choices": ["red", f"{n}", "none"], "answer": "A"} for n in range(60)]
    options = {
        "data": write_rows(tmp_path / "a.jsonl", rows),
        "shots": 0,
        "noise": "options",
        "limit": 4,
        "out": tmp_path / "out",
    }
    whole = sio.evaluate(base, **options)
    first = whole.records[0].model_dump(
        exclude={"key": True, "right_item": True, "variants": {"__all__": {"item_order", "picked"}}}
    )
    write_rows(tmp_path / "out" / "records.jsonl", [first])
    resumed = sio.evaluate(base, **options)
    assert (
        resumed.metrics["flip_rate"] == whole.metrics["flip_rate"]
        and resumed.orders.positions[0].chosen.n == 3
    )


def test_an_evaluation_resumes_under_the_rule_that_an_earlier_release_inferred(base, tmp_path):
    demos = write_rows(
        tmp_path / "demos.jsonl", [{"text": f"d{n}", "label": "good" if n % 2 else "bad"} for n in range(4)]
    )
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": f"t{n}"} for n in range(4)])
    asked = {"demos": demos, "test_data": rows, "max_new_tokens": 2, "samples": 1, "controls": False}
    assert sio.evaluate(base, **asked, dry_run=True).settings["task"]["kind"] == "choice"
    begun = sio.evaluate(base, **asked, answer="text", out=tmp_path / "out")
    file = tmp_path / "out" / "evaluation.json"
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "controls"}))
    assert sio.evaluate(base, **asked, out=tmp_path / "out").records == begun.records
