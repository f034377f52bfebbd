"""Runs that earlier releases wrote open, evaluate, export and resume. Never write those folders again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import sio
from sio.data.dataset import load_task
from sio.evaluation.leaks import row_of
from sio.storage.run import Run, read_state, read_tensors
from sio.training.groups import restore_group

from conftest import log

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
HALF_DONE_SETTINGS = {
    "adapter.rank": 1,
    "rollout": {"iterations": 4, "questions": 3},
    "validation": {"questions": 3, "variants": 2, "every": 2},
}
HALF_DONE_COMMAND = {"model": "base", "data": "reviews.jsonl", "shots": 3, "dtype": "float32"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*/*.json"):
        path.write_text(path.read_text().replace("$HERE", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


@pytest.mark.slow
def test_a_stored_run_gives_its_stored_evaluation(stored):
    comparison = sio.compare("evaluation", sio.evaluate("run", limit=3, variants=2))
    assert len(comparison.pairs) == 3
    for old, new in comparison.pairs:
        for was, now in zip(old.variants, new.variants, strict=True):
            assert now.prompt == was.prompt
            assert now.probabilities == pytest.approx(was.probabilities, abs=1e-4)


@pytest.mark.slow
def test_a_stored_run_exports_and_resumes_from_its_recipe(stored):
    assert sio.export("run", out="model").gap < 1e-4
    lines = (stored / "run" / "metrics.jsonl").read_text()
    assert sio.train(recipe="recipe.toml", out="run").best == 2
    assert (stored / "run" / "metrics.jsonl").read_text() == lines
    assert read_state(stored / "run" / "state.safetensors")[0].steps == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [HALF_DONE_COMMAND | {"settings": HALF_DONE_SETTINGS}, {}], ids=["its command", "its folder"]
)
def test_a_half_done_run_resumes_under_the_default_that_it_began_with(stored, command):
    run = sio.train(**command, out="half-done-run")
    expected = json.loads((stored / "expected.json").read_text())["run"]
    for step, pinned in zip(log(run.folder, "step"), expected, strict=True):
        assert step.pop("event") == pinned.pop("event")
        assert step == pytest.approx(pinned, rel=1e-3, abs=1e-6)
    assert Run(run.folder).summary().completed == 4


def test_a_damaged_checkpoint_or_a_later_format_is_named(stored):
    (stored / "run" / "checkpoints" / "000002.safetensors").write_bytes(b"\0" * 9)
    with pytest.raises(sio.UserError, match="missing or damaged"):
        sio.export("run", out="model")
    edit(stored / "run" / "run.json", lambda manifest: manifest.update(format=99))
    with pytest.raises(sio.UserError, match="Upgrade sio"):
        sio.export("run", out="model")


def test_a_checkpoint_is_picked_by_its_iteration(stored):
    run = Run("run")
    assert run.source(checkpoint=2).fingerprint() == run.source().fingerprint()
    assert not any(tensor.any() for tensor in run.source(checkpoint=0).checkpoint.read().values())
    with pytest.raises(sio.UserError, match=r"no checkpoint 1\. It has 0, 2"):
        run.source(checkpoint=1)


@pytest.mark.slow
@pytest.mark.parametrize("worse", [{"accuracy": 0.45}, {"collapsed": True}], ids=str)
def test_a_stored_run_that_kept_a_worse_checkpoint_gives_the_base_model(stored, caplog, worse):
    edit(stored / "half-done-run" / "summary.json", lambda summary: summary["after"].update(worse))
    run = Run("half-done-run")
    assert run.summary().best == 0 and run.source().fingerprint() == run.source(checkpoint=0).fingerprint()
    assert "Training made the model worse" in caplog.text and "--checkpoint 2" in caplog.text
    assert run.source(checkpoint=2).fingerprint() != run.source().fingerprint()
    assert "The base model is kept" in sio.export(run.folder, out="model").warnings[0]
    exported = load_file(stored / "model" / "model.safetensors")
    for name, tensor in load_file(stored / "base" / "model.safetensors").items():
        assert torch.equal(exported[name], tensor)


def test_the_terms_inputs_in_a_stored_rollout_get_their_types(stored):
    path = stored / "half-done-run" / "state.safetensors"
    state = json.loads(read_tensors(path)["state"].numpy().tobytes())
    group = state["underway"]["groups"][0][0][0]
    group["targets"] = {
        "focus": [[5.0, 9.0, 1.0, 4.0], [0.0] * 4],
        "hidden_si": [[7.0]],
        "di": [[-1.0, -2.0]],
    }
    encoded = torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)
    save_file({"state": encoded}, path, {"format": "1"})

    restored = restore_group(read_state(path)[0].underway.groups[0][0][0])
    assert restored.watched() == [(tuple(group["prompts"][0]), [(5, 9), (1, 4)])]
    assert restored.compared() == 7
    assert restored.term_inputs[-1].by_variant == [[-1, -2]]


@pytest.mark.slow
def test_a_half_done_run_resumes_where_its_unchanged_file_is_now_read_more_exactly(stored):
    """The release read these spans without their signs, and these items with Parquet's padding."""
    began = Run("reread-run").manifest
    content = (stored / "rows.parquet").read_bytes()
    pd.read_parquet("rows.parquet")[1:].to_parquet("rows.parquet")
    with pytest.raises(sio.UserError, match="data_fingerprints was"):
        sio.train(out="reread-run")
    (stored / "rows.parquet").write_bytes(content)

    run = sio.train(out="reread-run")
    ended = Run(run.folder).manifest
    assert len(log(run.folder, "step")) == 2 and sio.train(out="reread-run") == run
    assert ended.data_fingerprints != began.data_fingerprints
    assert set(ended.trained_on) > set(began.trained_on) and set(ended.rows[0]) > set(began.rows[0])

    # Some rows have moved from the training split to the others, and neither validation nor a test has them.
    data = load_task(ended.recipe.tasks[0])
    moved = {q.key for q in (*data.validation, *data.test) if row_of(q) in began.rows[0]}
    validated = read_state(run.folder / "state.safetensors")[0].validation_texts.keys()
    tested = {record.key for record in sio.evaluate(run.folder, variants=2, max_new_tokens=2).records}
    assert moved and not moved & (validated | tested)
    assert validated <= {question.key for question in data.validation}
    assert run.before["questions"] == len(validated)
