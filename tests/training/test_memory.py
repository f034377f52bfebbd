"""A run's memory is estimated from its model's config, before any weights are read."""

import logging
import re

import pytest
from transformers import Qwen3Config

import sio
from sio import UserError
from sio.model import hardware

import tiny

QWEN3_32B = {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}


@pytest.fixture
def large(sums, tmp_path, monkeypatch, caplog):
    """The arguments for a model that has no weights to load, on a device of 48 GiB."""
    Qwen3Config(**QWEN3_32B).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.setattr(hardware, "memory_per_process", lambda device: 48 * 2**30)
    caplog.set_level(logging.INFO, "sio")
    return {"model": tmp_path / "model", "data": sums, "shots": 2, "limit": 4, "dtype": "bfloat16"}


@pytest.mark.slow
def test_a_model_that_cannot_fit_is_refused_with_the_flag_that_helps(large, tmp_path):
    with pytest.raises(UserError, match=r"cannot fit.* has 48\.0 GiB.*--shard"):
        sio.train(**large, out=tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.slow
def test_a_dry_run_gives_each_processs_memory(large, caplog, monkeypatch):
    def weights():
        return float(re.search(r"weights: ([\d.]+) GiB", caplog.text)[1])

    sio.train(**large, dry_run=True)
    assert weights() == 61.0 and "cannot fit" in caplog.text  # 32.76 billion weights of two bytes

    caplog.clear()
    monkeypatch.setenv("WORLD_SIZE", "8")
    sio.train(**large, shard=True, dry_run=True)
    embeddings, layer = 2.9, 0.91
    assert weights() == pytest.approx(embeddings + (61 - embeddings) / 8 + 2 * layer, abs=0.1)
    assert "sharded over 8 processes" in caplog.text and "cannot fit" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "groups", "questions"),
    [({}, 8, 32), ({"rollout.questions": 16}, 8, 16), ({"optimizer.groups": 2}, 2, 4)],
)
def test_only_default_batch_sizes_grow_with_the_processes(
    base, sums, monkeypatch, settings, groups, questions
):
    monkeypatch.setenv("WORLD_SIZE", "8")
    plan = sio.train(base, data=sums, shots=2, settings=settings | {"rollout.iterations": 1}, dry_run=True)
    assert (plan.settings["optimizer"]["groups"], plan.settings["rollout"]["questions"]) == (
        groups,
        questions,
    )
