import math
import os
import random
import sys
from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoConfig

from sio import UserError
from sio.backends.sampling import LocalSampler, SamplingRequest
from sio.backends.vllm import VllmSampler
from sio.data.dataset import load_task
from sio.data.task import Task
from sio.model import merging
from sio.model.packed import backbone, cuda_graph
from sio.model.packed.decoding import StaticDecodingAttention
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource

import tiny
from conftest import DEVICES
from oracle import Oracle


@pytest.fixture(scope="module")
def prompt_encoder(base, sums):
    return PromptEncoder(ModelSource(base), load_task(Task(data=sums, shots=2)))


def requests():
    rng = random.Random(0)
    shared = tiny.ids(rng, 4)
    return [
        SamplingRequest(shared + tiny.ids(rng, n), [0.0, 0.7, 1.9], [n, n + 100, n + 200]) for n in (8, 3)
    ]


def plain_sample(oracle, prompt_encoder, prompt, temperature, seed, limit):
    """One whole forward pass for each token."""
    rng, tokens = random.Random(seed), ()
    while len(tokens) < limit and not (tokens and tokens[-1] in prompt_encoder.stop_ids):
        logits = oracle.logits("posterior", prompt + tokens, (0,))[0]
        cumulative = (logits / (temperature or 1)).softmax(-1).cumsum(0)
        tokens += (int((cumulative <= rng.random()).sum() if temperature else logits.argmax()),)
    return tokens, tokens[-1] in prompt_encoder.stop_ids


@pytest.mark.parametrize("family", [*tiny.MAIN_FAMILIES, "gemma2", *tiny.UNSHARED])
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_responses_match_a_plain_loop_however_they_are_batched(family, device, prompt_encoder, monkeypatch):
    policy = tiny.policy(family, device=device)
    policy.model.generation_config.update(top_k=1, do_sample=True, repetition_penalty=5.0)  # must not apply
    oracle = Oracle(family, policy)
    expected = [
        [
            plain_sample(oracle, prompt_encoder, prompt, t, seed, 10)
            for t, seed in zip(temperatures, seeds, strict=True)
        ]
        for prompt, temperatures, seeds in requests()
    ]
    assert len({len(ids) for own in expected for ids, _ in own}) > 1, "some rows must finish before others"
    for rows, packs_after in product((64, 2), (0, 10)):
        monkeypatch.setattr(merging, "_SHORT_RESPONSE", packs_after)
        assert LocalSampler(policy, rows).sample(requests(), prompt_encoder, 10) == expected


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_many_prompts_of_uneven_length_thin_out_together(family, device, prompt_encoder, monkeypatch):
    monkeypatch.setattr(merging, "_SHORT_RESPONSE", 0)
    policy, rng = tiny.policy(family, device=device), random.Random(1)
    many = [SamplingRequest(tiny.ids(rng, 2 + 3 * n), [1.0] * n, range(10 * n, 11 * n)) for n in range(1, 5)]
    oracle = Oracle(family, policy)
    expected = [
        [plain_sample(oracle, prompt_encoder, r.prompt, 1.0, seed, 20) for seed in r.seeds] for r in many
    ]
    forwards = [vars(module).get("forward") for module in policy.model.modules()]
    assert LocalSampler(policy, 64).sample(many, prompt_encoder, 20) == expected
    assert [vars(module).get("forward") for module in policy.model.modules()] == forwards


@pytest.mark.parametrize("family", [*tiny.MAIN_FAMILIES, "gemma2"])
@pytest.mark.parametrize("stretch", [1, 5, 16])
def test_prompts_read_in_stretches_leave_the_keys_of_one_pass(family, stretch, monkeypatch):
    monkeypatch.setattr(backbone, "_STRETCH", stretch)
    policy, rng = tiny.policy(family), random.Random(2)
    shared = tiny.ids(rng, 7)
    prompts = [shared + tiny.ids(rng, 12), shared + tiny.ids(rng, 3), shared, tiny.ids(rng, 14)]
    whole = backbone.PrefixCache(policy.backbone, prompts)  # with a gradient, they take one pass
    with torch.no_grad():
        stretched = backbone.PrefixCache(policy.backbone, prompts)
    assert stretched.windows == whole.windows
    torch.testing.assert_close(list(stretched.past.values()), list(whole.past.values()))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="packing is oneDNN's")
@pytest.mark.parametrize(("steps", "copied"), [(64, False), (65, True)])
def test_short_answers_take_no_second_copy_of_the_weights(steps, copied):
    policy = tiny.policy("llama")
    before = [module.forward for module in policy.model.modules()]
    with merging.packed_for_decoding(policy, steps):
        assert ([module.forward for module in policy.model.modules()] != before) == copied


@torch.no_grad()
def test_a_response_may_outgrow_its_cache(base, sums):
    prompt_encoder, policy = (
        PromptEncoder(ModelSource(base), load_task(Task(data=sums, shots=2))),
        tiny.policy("gemma3"),
    )
    prompt_encoder.stop_ids = set()
    ((response,),) = LocalSampler(policy, 4).sample(
        [SamplingRequest((5, 6, 7), [1.0], [0])], prompt_encoder, 70
    )
    assert response == plain_sample(Oracle("gemma3", policy), prompt_encoder, (5, 6, 7), 1.0, 0, 70)


def test_the_whole_vocabulary_is_drawn_at_the_asked_temperature(prompt_encoder):
    policy, count = tiny.policy("llama"), 4000
    (responses,) = LocalSampler(policy, count).sample(
        [SamplingRequest((5, 6), [1.9] * count, range(count))], prompt_encoder, 1
    )
    probabilities = (Oracle("llama", policy).logits("posterior", (5, 6), (0,))[0] / 1.9).softmax(-1).tolist()
    drawn = Counter(response.ids[0] for response in responses)
    chi_square = sum((drawn[i] - count * p) ** 2 / (count * p) for i, p in enumerate(probabilities))
    assert abs(chi_square - tiny.VOCABULARY) < 4 * math.sqrt(2 * tiny.VOCABULARY)
    assert max(drawn) >= len(prompt_encoder.tokenizer)
    assert prompt_encoder.decode((len(prompt_encoder.tokenizer) + 1,)) == ""


@torch.no_grad()
def test_longrope_responses_match_a_plain_loop_on_both_sides_of_the_original_context(prompt_encoder):
    policy, rng, limit = tiny.policy("phi3"), random.Random(0), tiny.SHORT_CONTEXT
    many = [SamplingRequest(tiny.ids(rng, limit + n), [1.0, 0.0], [n, 0]) for n in (-20, -5, -4, -1, 0, 1, 9)]
    oracle = Oracle("phi3", policy)
    tiny.one_token_later(oracle.model)
    expected = [
        [
            plain_sample(oracle, prompt_encoder, r.prompt, *own, 6)
            for own in zip(r.temperatures, r.seeds, strict=True)
        ]
        for r in many
    ]
    with policy.backbone.holding([request.prompt for request in many]):
        assert LocalSampler(policy, 64).sample(many, prompt_encoder, 6) == expected
    assert policy.backbone.shares_prefixes


def test_a_device_without_float64_draws_the_same_responses(prompt_encoder, monkeypatch):
    policy = tiny.policy("llama")
    expected, posterior = LocalSampler(policy, 8).sample(requests(), prompt_encoder, 5), policy.head.posterior
    monkeypatch.setattr(
        policy.head, "posterior", lambda hidden: posterior(hidden).as_subclass(tiny.NoFloat64)
    )
    assert LocalSampler(policy, 8).sample(requests(), prompt_encoder, 5) == expected


def engine_of(family, value_head, folder, monkeypatch):
    """On a stand-in that starts as vLLM's Gemma 2 does, and is the config that it was left with."""

    def start(model, hf_overrides=lambda config: config, **_):
        config = hf_overrides(AutoConfig.from_pretrained(model))
        assert config.model_type != "gemma2" or config.tie_word_embeddings, (
            "assert config.tie_word_embeddings"
        )
        return config

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=start))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    policy = tiny.policy(family, tiny.ADAPTER.replace(value_head=value_head))
    return VllmSampler(policy, ModelSource(tiny.save(folder, family)), {}).engine


def test_vllm_is_untied_only_for_a_value_head(tmp_path, monkeypatch):
    assert not engine_of("llama", True, tmp_path / "a", monkeypatch).tie_word_embeddings
    assert engine_of("gemma2", False, tmp_path / "b", monkeypatch).tie_word_embeddings
    with pytest.raises(UserError, match=r"adapter\.value_head=false"):
        engine_of("gemma2", True, tmp_path / "c", monkeypatch)


def traced(step):
    """As a CUDA graph does, a trace fixes every shape, Python value and tensor's place."""
    return make_fx(lambda: step())()


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("fault", [None, "stale", "refused"])
def test_replayed_steps_draw_the_same_responses(family, fault, prompt_encoder, monkeypatch, caplog):
    policy, rng, replays = tiny.policy(family), random.Random(1), []
    many = [SamplingRequest(tiny.ids(rng, 2 + 3 * n), [1.0] * n, range(10 * n, 11 * n)) for n in range(1, 4)]
    expected = LocalSampler(policy, 64).sample(many, prompt_encoder, 14)

    def record(step):
        if fault == "refused":
            raise RuntimeError("Not permitted when the stream is capturing.")
        graph = step().clone if fault else traced(step)
        return lambda: replays.append(1) or graph()

    monkeypatch.setitem(cuda_graph.RECORDERS, "cpu", record)
    monkeypatch.setattr(StaticDecodingAttention, "growth", 8)
    assert LocalSampler(policy, 64).sample(many, prompt_encoder, 14) == expected
    assert ("Steps run one by one" in caplog.text) == bool(fault) == (len(replays) < 8)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@torch.no_grad()
def test_a_cache_of_shared_prefixes_changes_no_response(family, prompt_encoder):
    policy = tiny.policy(family)
    asked = [*requests(), SamplingRequest((5, 6, 7), [1.0], [0])]
    opening = asked[0].prompt[:5]
    cache = backbone.PrefixCache(policy.backbone, [opening[:1], opening])
    sampler = LocalSampler(policy, 4)
    expected = sampler.sample(asked, prompt_encoder, 6)
    assert sampler.sample(asked, prompt_encoder, 6, prefix_cache=cache) == expected
