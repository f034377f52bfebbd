"""Shared-prefix scores against a plain forward pass."""

import random
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sio.model.packed.attention import ForestAttention, Scoring, _plain
from sio.model.packed.forest import Branch, Forest, packed_size
from sio.model.packed.scoring import Group, label_log_probs, self_inconsistency, teacher_force

import tiny
from conftest import DEVICES
from oracle import Oracle, jsd


def make_groups(prompt_length=20):
    rng = random.Random(0)
    shared = tiny.ids(rng, 7)
    groups = []
    for _ in range(2):
        prompts = [shared + tiny.ids(rng, prompt_length + extra) for extra in (0, 3)]
        first = tiny.ids(rng, 9)
        groups.append(Group(prompts, [first, first[:4] + tiny.ids(rng, 2), first, tiny.ids(rng, 1)]))
    return groups


@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("device", DEVICES)
def test_every_view_matches_a_plain_forward(family, device):
    policy, groups = tiny.policy(family, device=device), make_groups()
    oracle = Oracle(family, policy)
    assert policy.body.shares_prefixes == (family not in tiny.UNSHARED)

    def plain(view):
        pairs = [(group.prompts, response) for group in groups for response in group.responses]
        return torch.stack(
            [torch.cat([oracle.logits(view, prompts[j], r) for prompts, r in pairs]) for j in (0, 1)]
        )

    def hidden(budget):
        return torch.cat([batch.hidden for batch in teacher_force(policy.body, groups, budget)], 1)

    with torch.no_grad():
        expected = [plain(view) for view in ("reference", "prior", "posterior")]
        for budget in (10_000, 20):
            with policy.reference():
                reference = policy.head.prior(hidden(budget))
            views = [reference, policy.head.prior(hidden(budget)), policy.head.posterior(hidden(budget))]
            for got, wanted in zip(views, expected, strict=True):
                torch.testing.assert_close(got.cpu().double(), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("budget", [10_000, 50])
@pytest.mark.parametrize("device", DEVICES)
def test_self_inconsistency_of_prompts_that_span_several_attention_blocks(family, budget, device):
    policy, groups = tiny.policy(family, device=device), make_groups(prompt_length=230)
    oracle = Oracle(family, policy)
    policy.head.chunk_logits = 5 * tiny.VOCABULARY

    def plain(group):
        logits = [
            torch.stack([oracle.logits("posterior", p, r) for p in group.prompts]) for r in group.responses
        ]
        return np.mean([jsd(z.softmax(-1)).mean().item() for z in logits])

    assert self_inconsistency(policy, groups, budget) == pytest.approx(
        [plain(group) for group in groups], abs=1e-5
    )


@pytest.mark.parametrize("family", [*tiny.MAIN_FAMILIES, "bloom"])
def test_labels_are_scored_whole(family):
    policy = tiny.policy(family)
    policy.head.chunk_logits = 3 * tiny.VOCABULARY
    prompts = [prompt for group in make_groups() for prompt in group.prompts]
    labels = [(10, 1), (10, 11, 1), (10, 12, 1), (13, 1)]
    expected = Oracle(family, policy).label_log_probs(prompts, labels).detach()
    for budget in (10_000, 30):
        torch.testing.assert_close(
            label_log_probs(policy, prompts, labels, budget).double(), expected, atol=2e-4, rtol=0
        )


def test_each_prefix_is_computed_once():
    policy, rng = tiny.policy("llama"), random.Random(0)
    group = Group([(j, *tiny.ids(rng, 99)) for j in (4, 5)], [(i, *tiny.ids(rng, 9)) for i in range(4, 18)])
    seen = []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: seen.append(args[0].numel())
    )
    with torch.no_grad():
        assert len(list(teacher_force(policy.body, [group], 260))) == 5
    assert sum(seen) <= 2 * (100 + 14 * 10)


@pytest.mark.parametrize("prompt_tokens", [20, 45, 200])
def test_the_activations_in_memory_stay_near_the_budget_however_long_the_prompts(prompt_tokens):
    policy, rng, budget = tiny.policy("llama"), random.Random(0), 100
    prompts = [(j, *tiny.ids(rng, prompt_tokens - 1)) for j in (4, 5)]
    group = Group(prompts, [(i, *tiny.ids(rng, 9)) for i in range(4, 18)])
    mlp, outputs = policy.body.decoder.layers[0].mlp, []
    # A checkpointed layer lets go of its activations; any other holds them until the way back.
    mlp.up_proj.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
    for batch in teacher_force(policy.body, [group], budget):
        assert 0 < sum(alive.shape[1] for output in outputs if (alive := output()) is not None) <= budget
        batch.hidden.sum().backward()


sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1, max_size=8)


@given(sequences, sequences, st.integers(1, 5), st.sampled_from([None, 1, 3]))
def test_a_token_sees_exactly_its_own_sequence(prefixes, suffixes, block_size, window):
    trunk = Forest(Branch((), prefix) for prefix in prefixes)
    branches = [Branch(prefixes[i % len(prefixes)], suffix) for i, suffix in enumerate(suffixes)]
    forest = Forest(branches, trunk)
    assert (
        len(trunk.tokens)
        == packed_size(prefixes)
        == len({p[:n] for p in prefixes for n in range(1, len(p) + 1)})
    )
    tokens = np.array(trunk.tokens + forest.tokens)
    seen = [
        tuple(tokens[keys[row]]) for keys, visible in forest.blocks(block_size, window) for row in visible
    ]
    for branch in branches:
        for position in range(len(branch.prefix), len(branch.prefix + branch.tokens)):
            history = (branch.prefix + branch.tokens)[: position + 1]
            assert seen[forest.paths[branch][position] - forest.offset] == history[-(window or 99) :]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("tokens", [1, 33, 64, 65, 129, 193])  # one past each size of tile
@pytest.mark.parametrize("device", DEVICES)
def test_attention_is_right_at_the_edge_of_a_kernels_tile(dtype, tolerance, key_heads, tokens, device):
    seeded = torch.Generator().manual_seed(0)
    queries, slope = torch.randn(2, key_heads, 3, tokens, 64, generator=seeded, dtype=dtype)
    keys_values = torch.randn(2, key_heads, tokens, 64, generator=seeded, dtype=dtype)
    attention = ForestAttention(Forest([Branch((), tiny.ids(random.Random(0), tokens))]))

    def ours(queries, keys_values):
        return attention(None, queries, keys_values, Scoring(0.125, None, None))

    def plain(queries, keys_values):
        keys, values = keys_values[:, :, None]
        future = torch.full((tokens, tokens), -torch.inf).triu(1)
        return (queries @ keys.mT / 8 + future).softmax(-1) @ values

    def results(attend, *placement):
        inputs = [tensor.to(*placement).detach() for tensor in (queries, keys_values)]
        without_gradient = attend(*inputs)  # which may take another kernel
        output = attend(*(tensor.requires_grad_() for tensor in inputs))
        gradients = torch.autograd.grad(output, inputs, slope.to(*placement))
        return [tensor.cpu().double() for tensor in (without_gradient, output, *gradients)]

    torch.testing.assert_close(results(ours, device), results(plain, torch.float64), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("window", [None, 50])
def test_fused_attention_on_a_cpu_matches_the_blocks_that_a_gpu_runs(dtype, tolerance, window):
    rng, seeded = random.Random(0), torch.Generator().manual_seed(0)
    stem = tiny.ids(rng, 150)
    forest = Forest(Branch((), stem + tiny.ids(rng, 70)) for _ in range(5))
    queries, keys_values, slope = torch.randn(3, 2, 2, len(forest.tokens), 8, generator=seeded, dtype=dtype)
    inputs, scoring = (queries.requires_grad_(), keys_values.requires_grad_()), Scoring(0.3, window, None)
    attention = ForestAttention(forest)
    fused = attention(None, *inputs, scoring)
    assert len(attention.blocks[window]) == 3
    plain = torch.cat([_plain(*b.inputs(*inputs), b.mask, scoring) for b in attention.blocks[window]], 2)
    got, expected = ([output, *torch.autograd.grad(output, inputs, slope)] for output in (fused, plain))
    for one, other in zip(got, expected, strict=True):
        assert (one - other).norm() < tolerance * other.norm()


@pytest.mark.parametrize("budget", [10_000, 20])
def test_a_longrope_sequence_is_not_moved_by_a_longer_neighbour(budget):
    policy, rng = tiny.policy("phi3"), random.Random(0)
    oracle, shared = Oracle("phi3", policy), tiny.ids(rng, 7)
    tiny.one_token_later(oracle.model)
    prompts = [shared + tiny.ids(rng, tiny.SHORT_CONTEXT - 7 + n) for n in (9, -20, -2, -1, 0, 1)]
    labels = [tiny.ids(rng, n) for n in (3, 1, 2)]
    for own in (prompts, prompts[:1]):
        expected = oracle.label_log_probs(own, labels)
        got = label_log_probs(policy, own, labels, budget)
        torch.testing.assert_close(got.double(), expected.detach(), atol=2e-4, rtol=0)
        for batch in teacher_force(policy.body, [Group(own, labels)], budget):
            tokens = torch.tensor([token for response in batch.responses for token in response])
            policy.head.posterior(batch.hidden).log_softmax(-1)[
                :, range(len(tokens)), tokens
            ].sum().backward()
        expected.sum().backward()
        for name, tensor in policy.trainable().items():
            torch.testing.assert_close(tensor.grad.double(), oracle.trained[name].grad, atol=2e-3, rtol=1e-3)
