"""The local sampler, against a loop that runs the whole model for each token."""

import math
import random
from collections import Counter
from itertools import count, product
from unittest.mock import Mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from sio import UserError
from sio.backends import sampling
from sio.backends.sampling import LocalSampler, SamplingRequest
from sio.data.dataset import load_task
from sio.data.task import Task
from sio.model import hardware, merging
from sio.model.packed import cuda_graph, prefix_cache
from sio.model.packed.decoding import DecodingAttention, StaticDecodingAttention
from sio.model.packed.scoring import ScoringGroup, self_inconsistency
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource

import tiny
from conftest import DEVICES, NEEDS_GPU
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
@pytest.mark.slow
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
    assert len({len(ids) for responses in expected for ids, _ in responses}) > 1, (
        "some rows must finish before others"
    )
    for rows, packs_after in product((64, 2), (0, 10)):
        monkeypatch.setattr(merging, "_SHORT_RESPONSE", packs_after)
        assert LocalSampler(policy, rows).sample(requests(), prompt_encoder, 10) == expected


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
@pytest.mark.slow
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
@pytest.mark.parametrize("chunk_tokens", [1, 5, 16])
def test_prompts_read_in_chunks_leave_the_keys_of_one_pass(family, chunk_tokens, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_CPU_CHUNK_TOKENS", chunk_tokens)
    policy, rng = tiny.policy(family), random.Random(2)
    shared = tiny.ids(rng, 7)
    prompts = [shared + tiny.ids(rng, 12), shared + tiny.ids(rng, 3), shared, tiny.ids(rng, 14)]
    whole = prefix_cache.PrefixCache(policy.backbone, prompts)  # with a gradient, they take one pass
    with torch.no_grad():
        chunked = prefix_cache.PrefixCache(policy.backbone, prompts)
    assert chunked.windows == whole.windows
    torch.testing.assert_close(list(chunked.past.values()), list(whole.past.values()))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="packing is oneDNN's")
@pytest.mark.parametrize(("steps", "copied"), [(64, False), (65, True)])
def test_short_answers_take_no_second_copy_of_the_weights(steps, copied):
    policy = tiny.policy("llama")
    before = [module.forward for module in policy.model.modules()]
    with merging.packed_for_decoding(policy, steps):
        assert ([module.forward for module in policy.model.modules()] != before) == copied


@torch.no_grad()
@pytest.mark.slow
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
    policy = tiny.policy("llama")
    draws = 4000
    (responses,) = LocalSampler(policy, draws).sample(
        [SamplingRequest((5, 6), [1.9] * draws, range(draws))], prompt_encoder, 1
    )
    probabilities = (Oracle("llama", policy).logits("posterior", (5, 6), (0,))[0] / 1.9).softmax(-1).tolist()
    drawn = Counter(response.ids[0] for response in responses)
    chi_square = sum((drawn[i] - draws * p) ** 2 / (draws * p) for i, p in enumerate(probabilities))
    assert abs(chi_square - tiny.VOCABULARY) < 4 * math.sqrt(2 * tiny.VOCABULARY)
    assert max(drawn) >= len(prompt_encoder.tokenizer)
    assert prompt_encoder.decode((len(prompt_encoder.tokenizer) + 1,)) == ""


@torch.no_grad()
@pytest.mark.slow
def test_longrope_responses_match_a_plain_loop_on_both_sides_of_the_original_context(prompt_encoder):
    policy, rng, limit = tiny.policy("phi3"), random.Random(0), tiny.SHORT_CONTEXT
    many = [SamplingRequest(tiny.ids(rng, limit + n), [1.0, 0.0], [n, 0]) for n in (-20, -5, -4, -1, 0, 1, 9)]
    oracle = Oracle("phi3", policy)
    tiny.one_token_later(oracle.model)
    expected = [
        [
            plain_sample(oracle, prompt_encoder, r.prompt, *draw, 6)
            for draw in zip(r.temperatures, r.seeds, strict=True)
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


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@torch.no_grad()
def test_a_cache_of_shared_prefixes_changes_no_response(family, prompt_encoder, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_CPU_CHUNK_TOKENS", 3)
    policy = tiny.policy(family)
    asked = [*requests(), SamplingRequest((5, 6, 7), [1.0], [0])]
    opening = asked[0].prompt[:5]
    cache = prefix_cache.PrefixCache(policy.backbone, [opening[:1], opening])
    sampler = LocalSampler(policy, 4)
    expected = sampler.sample(asked, prompt_encoder, 6)
    assert sampler.sample(asked, prompt_encoder, 6, prefix_cache=cache) == expected


def questions_after_demonstrations(samples=1, questions=6):
    """Two orders of the same long opening, and questions of uneven length."""
    rng = random.Random(3)
    openings = [(first, *tiny.ids(rng, 40)) for first in (4, 5)]
    endings = [tiny.ids(rng, 1 + length) for length in range(questions)]
    prompts = [opening + ending for opening in openings for ending in endings]
    return [
        SamplingRequest(prompt, [1.0] * samples, range(10 * index, 10 * index + samples))
        for index, prompt in enumerate(prompts[:-1])  # one slot stays empty
    ]


@pytest.mark.parametrize(("family", "lines"), [("llama", 2), ("qwen3", 2), ("gemma3", 11)])
@pytest.mark.parametrize("samples", [1, 2])
@torch.no_grad()
def test_questions_that_share_a_line_of_the_grid_match_a_plain_loop(
    family, lines, samples, prompt_encoder, monkeypatch
):
    """Gemma's sliding window keeps each prompt on a line of its own."""
    monkeypatch.setattr(DecodingAttention, "cache_growth", 4)
    spy = Mock(wraps=DecodingAttention)
    monkeypatch.setattr(sampling, "DecodingAttention", spy)
    policy = tiny.policy(family)
    oracle = Oracle(family, policy)
    asked = questions_after_demonstrations(samples)
    expected = [
        [plain_sample(oracle, prompt_encoder, request.prompt, 1.0, seed, 10) for seed in request.seeds]
        for request in asked
    ]
    assert LocalSampler(policy, 64).sample(asked, prompt_encoder, 10) == expected
    assert len(spy.call_args.args[1].line_tokens) == lines


def test_a_batch_takes_more_responses_only_if_their_prompts_open_alike(prompt_encoder):
    policy = tiny.policy("llama")
    rng = random.Random(0)
    unlike = [SamplingRequest(tiny.ids(rng, 45), [1.0], [seed]) for seed in range(11)]
    sizes = []
    policy.head.unembedding.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    LocalSampler(policy, 4).sample(questions_after_demonstrations(), prompt_encoder, 1)
    LocalSampler(policy, 4).sample(unlike, prompt_encoder, 1)
    assert sizes == [11, 4, 4, 3]


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_greedy_response_that_every_variant_wrote_is_scored_without_running_it_again(
    family, prompt_encoder
):
    policy = tiny.policy(family)
    rng = random.Random(0)
    question = tiny.ids(rng, 30)
    prompts = [(first, *question) for first in range(4, 24)]
    asked = [SamplingRequest(prompt, [0.0], [0]) for prompt in prompts]
    sampler = LocalSampler(policy, 64)
    by_response = {}
    for prompt, (response,) in zip(prompts, sampler.sample(asked, prompt_encoder, 3), strict=True):
        by_response.setdefault(response.ids, []).append(prompt)
    response, writers = max(by_response.items(), key=lambda entry: len(entry[1]))
    agreeing = ScoringGroup(writers[:2], [response, response])
    mixed = ScoringGroup(writers[:2], [response, (9, 8, 7)])
    expected = self_inconsistency(policy, [agreeing, mixed], 100)
    assert min(expected) > 0

    with policy.backbone.holding(prompts):
        sampler.sample(asked, prompt_encoder, 3)
        tokens_run = []
        embeddings = policy.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, args, __: tokens_run.append(args[0].numel()))
        assert self_inconsistency(policy, [agreeing, mixed], 100) == pytest.approx(expected, rel=1e-3)
    assert tokens_run == [2 * 3]
    assert policy.backbone.decoded_states(writers[:2], response) is None


def uneven_requests():
    rng = random.Random(1)
    return [SamplingRequest(tiny.ids(rng, 2 + 3 * n), [1.0] * n, range(10 * n, 11 * n)) for n in range(1, 4)]


def traced(step):
    """As a CUDA graph does, a trace fixes every shape, Python value and tensor's address."""
    return make_fx(lambda: step())()


@pytest.fixture
def graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(cuda_graph, "DEVICES", ("cpu",))
    monkeypatch.setattr(StaticDecodingAttention, "cache_growth", 8)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("stale", [False, True])
def test_replayed_steps_draw_the_same_responses(
    family, stale, prompt_encoder, graphs_on_the_cpu, monkeypatch, caplog
):
    sampler = LocalSampler(tiny.policy(family), 64)
    expected = sampler.sample(uneven_requests(), prompt_encoder, 14)
    replays = []

    def capture(step, device):
        graph = step().clone if stale else traced(step)
        return lambda: replays.append(1) or graph()

    monkeypatch.setenv("SIO_CUDA_GRAPHS", "1")
    monkeypatch.setattr(cuda_graph, "capture", capture)
    assert sampler.sample(uneven_requests(), prompt_encoder, 14) == expected
    assert ("Steps run one by one" in caplog.text) == stale == (len(replays) < 8)


def test_graphs_are_off_by_default_and_nothing_runs_after_a_failed_capture(
    prompt_encoder, graphs_on_the_cpu, monkeypatch
):
    def capture(step, device):
        raise RuntimeError("Not permitted when the stream is capturing.")

    monkeypatch.delenv("SIO_CUDA_GRAPHS", raising=False)
    monkeypatch.setattr(cuda_graph, "capture", capture)
    sampler = LocalSampler(tiny.policy("llama"), 64)
    assert len(sampler.sample(uneven_requests(), prompt_encoder, 4)) == 3
    monkeypatch.setenv("SIO_CUDA_GRAPHS", "1")
    with pytest.raises(UserError, match="Unset SIO_CUDA_GRAPHS"):
        sampler.sample(uneven_requests(), prompt_encoder, 4)


@NEEDS_GPU
def test_a_real_graph_draws_the_same_responses_on_the_last_gpu(prompt_encoder, monkeypatch):
    policy = tiny.policy("llama", device=f"cuda:{torch.cuda.device_count() - 1}")
    expected = LocalSampler(policy, 64).sample(uneven_requests(), prompt_encoder, 14)
    monkeypatch.setenv("SIO_CUDA_GRAPHS", "1")
    assert LocalSampler(policy, 64).sample(uneven_requests(), prompt_encoder, 14) == expected
    assert policy.backbone.can_replay


@pytest.mark.parametrize(("prompt_length", "batch_sizes"), [(10, [8]), (100, [3, 3, 2]), (800, [1] * 8)])
def test_batches_are_sized_by_the_prompts_real_lengths(
    prompt_length, batch_sizes, prompt_encoder, monkeypatch
):
    policy = tiny.policy("llama")
    rng = random.Random(0)
    asked = [SamplingRequest(tiny.ids(rng, prompt_length), [1.0], [seed]) for seed in range(8)]
    expected = LocalSampler(policy, 8).sample(asked, prompt_encoder, 1)

    sizes = []
    policy.head.unembedding.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    token_bytes = 2 * 2 * 2 * 8 * 4  # keys and values, layers, heads, head size, float32
    monkeypatch.setattr(hardware, "free_memory", lambda device: 1000 * token_bytes)
    prompts = [request.prompt for request in asked]
    with policy.backbone.holding(prompts):
        assert policy.backbone.holds(prompts) == (len(batch_sizes) == 1)
        assert LocalSampler(policy, 8).sample(asked, prompt_encoder, 1) == expected
    assert sizes == batch_sizes


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_batch_that_runs_out_of_memory_is_halved_and_gives_the_same_responses(family, prompt_encoder):
    policy = tiny.policy(family)
    asked = [SamplingRequest((5, 6, 7), [1.0] * 12, range(12))]
    expected = LocalSampler(policy, 12).sample(asked, prompt_encoder, 8)
    calls = count(1)
    max_rows = 3

    def run_out_of_memory(module, inputs, logits):
        if next(calls) % 3 == 0 and len(logits) > max_rows:  # after some tokens have been drawn
            raise torch.OutOfMemoryError

    policy.head.unembedding.register_forward_hook(run_out_of_memory)
    sampler = LocalSampler(policy, 12)
    assert sampler.sample(asked, prompt_encoder, 8) == expected
    assert sampler.rows == 3

    max_rows = 0
    with pytest.raises(UserError, match="one response to a prompt of 3 tokens"):
        sampler.sample(asked, prompt_encoder, 8)
