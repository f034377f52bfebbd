"""How a vLLM engine is started, on a stand-in for it. tests/with_vllm runs a real one."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig

from sio import UserError
from sio.backends.sampling import SamplingRequest
from sio.backends.vllm import VllmSampler
from sio.model.source import ModelSource

import tiny


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    """It starts as vLLM's Gemma 2 does, and the engine is the config that it was left with."""

    def start(model, hf_overrides=lambda config: config, **arguments):
        config = hf_overrides(AutoConfig.from_pretrained(model))
        if config.model_type == "gemma2":
            assert config.tie_word_embeddings, "assert config.tie_word_embeddings"
        return config

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=start))
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("VLLM_")})


def sampler_for(folder, family="llama", value_head=True):
    policy = tiny.policy(family, tiny.ADAPTER.replace(value_head=value_head))
    return VllmSampler(policy, ModelSource(tiny.save(folder, family)), {})


def test_the_head_is_untied_only_for_a_value_head(tmp_path):
    assert not sampler_for(tmp_path / "a").engine.tie_word_embeddings
    assert sampler_for(tmp_path / "b", "gemma2", value_head=False).engine.tie_word_embeddings
    with pytest.raises(UserError, match=r"adapter\.value_head=false"):
        _ = sampler_for(tmp_path / "c", "gemma2").engine


def test_usage_statistics_are_off_unless_the_user_has_set_them(tmp_path):
    sampler_for(tmp_path)
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
    os.environ["VLLM_NO_USAGE_STATS"] = "0"
    sampler_for(tmp_path)
    assert os.environ["VLLM_NO_USAGE_STATS"] == "0"


def test_a_gpu_that_the_engine_would_not_use_is_refused(tmp_path):
    sampler = sampler_for(tmp_path)
    sampler.policy.device = torch.device("cuda:1")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        _ = sampler.engine


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "gptq"])
def test_a_quantised_model_is_refused(method, tmp_path):
    sampler = sampler_for(tmp_path)
    sampler.source.config.quantization_config = {"quant_method": method}
    with pytest.raises(UserError, match=r"quantised.*--sampler local"):
        _ = sampler.engine


def test_weights_are_synced_only_after_a_change_and_responses_end_at_a_stop(tmp_path, monkeypatch):
    sampler = sampler_for(tmp_path)
    sampler.sync, sampler.check = Mock(), Mock()
    monkeypatch.setattr(sys.modules["vllm"], "SamplingParams", SimpleNamespace, raising=False)
    monkeypatch.setitem(sys.modules, "vllm.exceptions", SimpleNamespace(VLLMValidationError=ValueError))

    def generate(prompts, all_params, use_tqdm):
        """Each response is its prompt's last token, then its seed, then 9."""
        for prompt, params in zip(prompts, all_params, strict=True):
            ids = [prompt["prompt_token_ids"][-1], params.seed, 9]
            yield SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids)])

    sampler.engine = SimpleNamespace(generate=generate)
    encoder = SimpleNamespace(stop_ids={1}, stop_text=None, finished=lambda ids: ids[-1] == 1)
    requests = [SamplingRequest((5, 6), [1.0, 1.0], [1, 2]), SamplingRequest((7,), [0.0], [3])]
    expected = [[((6, 1), True), ((6, 2, 9), False)], [((7, 3, 9), False)]]
    for _ in range(2):
        assert sampler.sample(requests, encoder, 3) == expected
    assert sampler.sync.call_count == sampler.check.call_count == 1
    tiny.nudge(sampler.policy, 0.1, seed=0)
    sampler.sample(requests, encoder, 3)
    assert sampler.sync.call_count == sampler.check.call_count == 2
