"""Is it the same model?"""

import json
import os
import shutil

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import sio
from sio import UserError
from sio.model.source import ModelSource

from conftest import QUICK

OLD, NEW = "a" * 40, "b" * 40


def change_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def nudge(tensors):
    tensors["model.norm.weight"][3] += 0.5


@pytest.fixture
def train(reviews, tmp_path, interrupt):
    """Its first call stops after the first checkpoint."""
    interrupt(3)
    return lambda model, **more: sio.train(
        model, data=reviews, shots=3, settings=QUICK, out=tmp_path / "run", **more
    )


@pytest.fixture
def own_base(base, tmp_path, train):
    folder = shutil.copytree(base, tmp_path / "base")
    with pytest.raises(KeyboardInterrupt):
        train(folder)
    return folder


def test_replaced_weights_are_refused_by_eval_export_and_resume(own_base, train, tmp_path, cli):
    times = (own_base / "model.safetensors").stat()
    change_weights(own_base, nudge)
    os.utime(own_base / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    for command in (["eval", "--model"], ["export"]):
        code, output = cli(*command, tmp_path / "run", "--out", tmp_path / "out")
        assert code == 2 and "are not those that" in output and not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="are not those that"):
        train(own_base)


def test_a_base_that_only_moved_can_be_pointed_to(own_base, train, tmp_path, cli):
    run, expected = tmp_path / "run", sio.evaluate(tmp_path / "run", limit=2).records
    moved = shutil.copytree(own_base, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(own_base)
    with pytest.raises(UserError, match="--base DIR"):
        sio.evaluate(run)
    assert sio.evaluate(run, base=moved, limit=2).records == expected
    assert cli("export", run, "--base", moved, "--out", tmp_path / "model")[0] == 0
    assert train(moved).after["iteration"] and len(sio.evaluate(run, limit=2).records) == 2


def test_a_run_with_no_record_of_its_weights_says_that_it_cannot_tell(own_base, tmp_path, caplog):
    manifest = tmp_path / "run" / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"weights": None}))
    sio.evaluate(manifest.parent, dry_run=True)
    assert "cannot tell" not in caplog.text
    os.utime(own_base / "model.safetensors", (2**32, 2**32))
    sio.evaluate(manifest.parent, dry_run=True)
    assert "cannot tell" in caplog.text


def test_an_evaluation_knows_its_model_by_content(base, reviews, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    options = {"data": reviews, "limit": 2, "out": tmp_path / "out"}
    first = sio.evaluate(model, **options)
    os.utime(model / "model.safetensors", (1, 1))
    assert sio.evaluate(model, **options).records == first.records
    template = model / "chat_template.jinja"
    template.write_text("Hello" + template.read_text())
    with pytest.raises(UserError, match="model_fingerprint was"):
        sio.evaluate(model, **options)


@pytest.fixture
def hub(base, tmp_path, monkeypatch):
    """The hub client's real cache, offline. Returns what moves the main branch to a new commit."""
    repository = tmp_path / "hub" / "models--owner--model"
    for commit in (OLD, NEW):
        shutil.copytree(base, repository / "snapshots" / commit)
    change_weights(repository / "snapshots" / NEW, nudge)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(OLD)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lambda: (repository / "refs" / "main").write_text(NEW)


def test_a_run_resumes_at_its_own_commit(hub, train, base):
    with pytest.raises(KeyboardInterrupt):
        train("owner/model")
    hub()
    with pytest.raises(UserError, match="model_revision was"):
        train("owner/model", revision=NEW)
    run = train("owner/model").folder
    assert sio.evaluate(run, limit=2).records == sio.evaluate(run, base=base, limit=2).records


def test_an_evaluation_resumes_at_its_own_commit_and_revision_pins_one(hub, reviews, tmp_path):
    options = {"data": reviews, "limit": 2}
    first = sio.evaluate("owner/model", **options, out=tmp_path / "out").records
    (tmp_path / "out" / "records.jsonl").write_text("")
    hub()
    assert sio.evaluate("owner/model", **options, out=tmp_path / "out").records == first
    assert sio.evaluate("owner/model", **options, revision=OLD).records == first
    assert sio.evaluate("owner/model", **options).records != first


def test_a_checkpoint_that_lacks_weights_is_refused(base, reviews, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    change_weights(model, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(UserError, match=r"lack 1 weights, such as model\.layers\.1\.mlp"):
        sio.evaluate(model, data=reviews, limit=1)


def test_an_encoder_decoder_is_refused(tmp_path):
    AutoConfig.for_model("bart").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a causal language model"):
        ModelSource(tmp_path)
