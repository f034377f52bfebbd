"""Opening a model, and telling whether it is still the same one."""

import json
import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

import sio
from sio import UserError
from sio.model.source import ModelSource

import tiny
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
def stopped_base(base, tmp_path, train):
    folder = shutil.copytree(base, tmp_path / "base")
    with pytest.raises(KeyboardInterrupt):
        train(folder)
    return folder


@pytest.mark.slow
def test_replaced_weights_are_refused_by_eval_export_and_resume(stopped_base, train, tmp_path, cli):
    times = (stopped_base / "model.safetensors").stat()
    change_weights(stopped_base, nudge)
    os.utime(stopped_base / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    for command in (["eval", "--model"], ["export"]):
        code, output = cli(*command, tmp_path / "run", "--out", tmp_path / "out")
        assert code == 2 and "are not those that" in output and not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="are not those that"):
        train(stopped_base)


@pytest.mark.slow
def test_a_base_that_only_moved_can_be_pointed_to(stopped_base, train, tmp_path, cli):
    run, expected = tmp_path / "run", sio.evaluate(tmp_path / "run", limit=2).records
    moved = shutil.copytree(stopped_base, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(stopped_base)
    with pytest.raises(UserError, match="--base DIR"):
        sio.evaluate(run)
    assert sio.evaluate(run, base=moved, limit=2).records == expected
    assert cli("export", run, "--base", moved, "--out", tmp_path / "model")[0] == 0
    assert train(moved).after["iteration"] and len(sio.evaluate(run, limit=2).records) == 2


@pytest.mark.slow
def test_a_run_with_no_record_of_its_weights_says_that_it_cannot_tell(stopped_base, tmp_path, caplog):
    manifest = tmp_path / "run" / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"weights": None}))
    sio.evaluate(manifest.parent, dry_run=True)
    assert "cannot tell" not in caplog.text
    os.utime(stopped_base / "model.safetensors", (2**32, 2**32))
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


@pytest.mark.slow
def test_a_run_resumes_at_its_own_commit(hub, train, base):
    with pytest.raises(KeyboardInterrupt):
        train("owner/model")
    hub()
    with pytest.raises(UserError, match="model_revision was"):
        train("owner/model", revision=NEW)
    run = train("owner/model").folder
    assert sio.evaluate(run, limit=2).records == sio.evaluate(run, base=base, limit=2).records


@pytest.mark.slow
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


def test_models_that_are_not_causal_or_need_their_own_code_are_refused(tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a causal language model"):
        ModelSource(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(UserError, match="--trust-remote-code"):
        ModelSource(tmp_path)


def test_a_generation_config_may_be_absent_but_not_damaged(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 330')
    with pytest.raises(UserError, match=r"generation_config\.json"):
        ModelSource(model).stop_ids()
    (model / "generation_config.json").unlink()
    assert ModelSource(model).stop_ids() == {1}


def declare_quantisation(folder, **quantisation):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))


def test_fp8_weights_are_unpacked_even_where_the_device_could_keep_them_packed(tmp_path, monkeypatch):
    # On a recent GPU this check passes. On a CPU it would choose to unpack the weights by itself.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    folder = tiny.save(tmp_path)
    expected = {}

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            rows, columns = tensors[name].shape
            tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((rows // 16, columns // 16), 0.25)
            expected[name] = tensors[name].float() / 4

    change_weights(folder, quantise)
    declare_quantisation(folder, quant_method="fp8", weight_block_size=[16, 16])
    model = ModelSource(folder).base_model(torch.device("cpu"), torch.float32)
    assert len(expected) == 14
    torch.testing.assert_close({name: model.get_parameter(name).data for name in expected}, expected)


def test_mxfp4_weights_are_to_be_unpacked_before_the_device_is_considered(tmp_path, monkeypatch):
    asked_to_unpack = []

    def record(quantizer, *args, **kwargs):
        asked_to_unpack.append(quantizer.quantization_config.dequantize)

    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", record)
    declare_quantisation(tiny.save(tmp_path), quant_method="mxfp4")
    ModelSource(tmp_path).base_model(torch.device("cpu"), torch.float32)
    assert asked_to_unpack == [True]
