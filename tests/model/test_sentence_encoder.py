"""Sentence encoders are loaded safely, and used with their own pooling and prompts."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoModel

from sio import UserError
from sio.model import sentence_encoder
from sio.model.sentence_encoder import embed
from sio.model.settings import DEFAULT_ENCODER

import tiny

TEXTS = ["good", "it is bad " * 200, "hello hello"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("bert"))


@torch.no_grad()
def token_states(bert, text):
    ids = tiny.tokenizer()(text, truncation=True, max_length=256, return_tensors="pt")["input_ids"]
    return AutoModel.from_pretrained(bert)(ids)[0][0].double().numpy()


def test_e5_gets_its_prefix_and_a_text_has_one_vector_whatever_its_neighbours(bert):
    expected = [token_states(bert, f"query: {text}").mean(0) for text in TEXTS]
    np.testing.assert_allclose(embed(DEFAULT_ENCODER, TEXTS), expected, atol=1e-5)


def test_an_encoder_has_its_own_pooling_and_prompt_and_is_not_normalised(bert, tmp_path):
    modules = [Transformer(str(bert)), Pooling(64, "max"), Normalize()]
    encoder = SentenceTransformer(modules=modules, prompts={"topic": "Label: "}, default_prompt_name="topic")
    encoder.save(str(tmp_path), create_model_card=False)
    expected = [token_states(bert, f"Label: {text}").max(0) for text in TEXTS]
    np.testing.assert_allclose(embed(str(tmp_path), TEXTS), expected, atol=1e-5)


def test_only_safetensors_are_read(bert, tmp_path):
    encoder = SentenceTransformer(modules=[Transformer(str(bert)), Pooling(64), Dense(64, 8)])
    encoder.save(str(tmp_path / "safe"), create_model_card=False)
    assert embed(str(tmp_path / "safe"), ["a"]).shape == (1, 8)

    encoder.save(str(tmp_path / "pickled"), create_model_card=False, safe_serialization=False)
    with pytest.raises(UserError, match="not in safetensors format"):
        embed(str(tmp_path / "pickled"), ["a"])

    (tmp_path / "safe" / "model.safetensors").unlink()
    torch.save(AutoModel.from_pretrained(bert).state_dict(), tmp_path / "safe" / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"model\.safetensors"):
        embed(str(tmp_path / "safe"), ["a"])


def test_an_encoders_own_code_is_never_run(tmp_path):
    (tmp_path / "modules.json").write_text('[{"idx": 0, "name": "0", "path": "", "type": "custom.Module"}]')
    (tmp_path / "custom.py").write_text("raise AssertionError('The code of the encoder ran.')")
    with pytest.raises(UserError, match="Cannot load the encoder"):
        embed(str(tmp_path), ["a"])


def test_even_the_default_encoder_stops_the_job_if_it_cannot_be_loaded(tmp_path, monkeypatch):
    load = sentence_encoder._load
    monkeypatch.setattr(sentence_encoder, "_load", lambda name: load(str(tmp_path)))
    with pytest.raises(UserError, match=r"--encoder none.*teacher\.encoder=none.*--class-mix"):
        embed(DEFAULT_ENCODER, ["a"])
    assert embed("none", ["a"]) is None
