"""Each route of attention over a tree, against the sequences that the tree stands for."""

import random
from functools import cache, partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention

from sio.model.packed import cpu_attention, flex
from sio.model.packed.attention import TreeAttention
from sio.model.packed.blocks import AttentionParams, attend_block
from sio.model.packed.prefix_tree import Branch, PrefixTree, packed_size
from sio.model.packed.tree_mask import TreeMask

import tiny
from conftest import DEVICES, NEEDS_GPU
from oracle import Oracle

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1, max_size=8)


@given(sequences, sequences, st.integers(1, 5), st.sampled_from([None, 1, 3]))
def test_a_token_sees_exactly_its_own_sequence(prefixes, suffixes, block_size, window):
    trunk = PrefixTree(Branch((), prefix) for prefix in prefixes)
    branches = [Branch(prefixes[i % len(prefixes)], suffix) for i, suffix in enumerate(suffixes)]
    tree = PrefixTree(branches, trunk)
    assert (
        len(trunk.tokens)
        == packed_size(prefixes)
        == len({p[:n] for p in prefixes for n in range(1, len(p) + 1)})
    )
    tokens = np.array(trunk.tokens + tree.tokens)
    mask, keys = TreeMask.of(tree, window), torch.arange(len(tokens))
    visible = mask.allows(torch.arange(len(tree.tokens))[:, None], keys)
    seen = [tuple(tokens[row.numpy()]) for row in visible]
    for start in range(0, len(visible), block_size):
        span = slice(start, start + block_size)
        assert visible[span, mask.keys_for(span)].sum() == visible[span].sum()
    padded = mask.padded(block_size)
    whole = padded.allows(torch.arange(len(padded.indices))[:, None], torch.arange(len(padded.ends)))
    by_tile = whole.unflatten(1, (-1, block_size)).unflatten(0, (-1, block_size))
    some, every = padded.tiles(block_size)
    assert (some >= by_tile.any((1, 3))).all() and (every <= by_tile.all((1, 3))).all()
    assert whole.any(1).all() and torch.equal(whole[: len(visible)].nonzero(), visible.nonzero())
    for branch in branches:
        for position in range(len(branch.prefix), len(branch.prefix + branch.tokens)):
            history = (branch.prefix + branch.tokens)[: position + 1]
            assert seen[tree.paths[branch][position] - tree.offset] == history[-(window or 99) :]


def test_a_block_reads_no_other_branch():
    rng = random.Random(0)
    prefix = tiny.ids(rng, 256)
    trunk = PrefixTree([Branch((), prefix), Branch((), tiny.ids(rng, 256))])
    mask = TreeMask.of(PrefixTree((Branch(prefix, (n, *tiny.ids(rng, 127))) for n in range(20)), trunk), None)
    assert len(mask.keys_for(slice(1280, 1408))) == 256 + 128
    some, every = mask.tiles(128)
    assert some.sum(1).tolist() == [3] * 20 and every.sum(1).tolist() == [2] * 20


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("tokens", [1, 33, 64, 65, 129, 193])  # one past each size of tile
@pytest.mark.parametrize("device", DEVICES)
def test_attention_is_right_at_the_edge_of_a_kernels_tile(dtype, tolerance, key_heads, tokens, device):
    generator = torch.Generator().manual_seed(0)
    queries, grad_output = torch.randn(2, key_heads, 3, tokens, 64, generator=generator, dtype=dtype)
    keys_values = torch.randn(2, key_heads, tokens, 64, generator=generator, dtype=dtype)
    attention = TreeAttention(PrefixTree([Branch((), tiny.ids(random.Random(0), tokens))]))

    def ours(queries, keys_values):
        return attention(None, queries, keys_values, AttentionParams(0.125, None, None))

    def plain(queries, keys_values):
        keys, values = keys_values[:, :, None]
        future = torch.full((tokens, tokens), -torch.inf).triu(1)
        return (queries @ keys.mT / 8 + future).softmax(-1) @ values

    def results(attend, *placement):
        inputs = [tensor.to(*placement).detach() for tensor in (queries, keys_values)]
        without_gradient = attend(*inputs)  # which may take another kernel
        output = attend(*(tensor.requires_grad_() for tensor in inputs))
        gradients = torch.autograd.grad(output, inputs, grad_output.to(*placement))
        return [tensor.cpu().double() for tensor in (without_gradient, output, *gradients)]

    torch.testing.assert_close(results(ours, device), results(plain, torch.float64), atol=tolerance, rtol=0)


@pytest.fixture
def onednn_calls(monkeypatch):
    """Counts the matrix multiplications that attention gives to oneDNN."""
    spy = Mock(wraps=cpu_attention.onednn_linear)
    monkeypatch.setattr(cpu_attention, "onednn_linear", spy)
    return spy


@pytest.mark.parametrize(
    ("uses_onednn", "dtype", "tolerance"),
    [
        (False, torch.float64, 1e-12),
        (False, torch.bfloat16, 0.02),
        (True, torch.float32, 1e-5),
        (True, torch.bfloat16, 0.02),
    ],
)
@pytest.mark.parametrize("window", [None, 50])
def test_each_kernel_of_a_cpu_matches_the_blocks_that_a_gpu_runs(
    uses_onednn, dtype, tolerance, window, request, onednn_calls
):
    if uses_onednn:
        request.getfixturevalue("with_onednn")
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            pytest.skip("oneDNN has no bfloat16 on this processor")
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    prefix = tiny.ids(rng, 150)
    tree = PrefixTree(Branch((), prefix + tiny.ids(rng, 70)) for _ in range(5))
    queries, keys_values, grad_output = torch.randn(
        3, 2, 2, len(tree.tokens), 8, generator=generator, dtype=dtype
    )
    inputs, params = (
        (queries.requires_grad_(), keys_values.requires_grad_()),
        AttentionParams(0.3, window, None),
    )
    attention = TreeAttention(tree)
    fused = attention(None, *inputs, params)
    assert len(attention.by_window[window].blocks) == 3
    assert onednn_calls.called == uses_onednn
    plain = torch.cat(
        [attend_block(block, *inputs, params) for block in attention.by_window[window].blocks], 2
    )
    actual, expected = (
        [output, *torch.autograd.grad(output, inputs, grad_output)] for output in (fused, plain)
    )
    for one, other in zip(actual, expected, strict=True):
        assert (one - other).norm() < tolerance * other.norm()


def test_a_long_prompt_takes_the_kernel_that_holds_no_scores(with_onednn, onednn_calls, monkeypatch):
    monkeypatch.setattr(cpu_attention, "_MAX_SCORES", 2 * 40 * 40)

    def uses_onednn(tokens):
        onednn_calls.reset_mock()
        queries, keys_values = torch.ones(2, 2, 2, tokens, 8, requires_grad=True)
        attention = TreeAttention(PrefixTree([Branch((), tiny.ids(random.Random(0), tokens))]))
        attention(None, queries, keys_values, AttentionParams(0.3, None, None))
        return onednn_calls.called

    assert uses_onednn(40) and not uses_onednn(41)


@pytest.fixture
def flex_everywhere(monkeypatch):
    """Every row takes FlexAttention, on a CPU too."""
    monkeypatch.setattr(flex, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(flex, "MIN_KEYS", 0)
    flex.passes_check.cache_clear()
    yield
    flex.passes_check.cache_clear()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.parametrize("budget", [10_000, 40])
@pytest.mark.slow
def test_flex_attention_scores_as_the_plain_model_does(family, budget, flex_everywhere, monkeypatch, caplog):
    calls = []
    monkeypatch.setattr(flex, "compiled_kernel", lambda: calls.append(1) or flex_attention)
    policy, rng = tiny.policy(family), random.Random(0)
    prefix, before = tiny.ids(rng, 129), len(calls)
    prompts, labels = [prefix + tiny.ids(rng, n) for n in (1, 30, 31)], [tiny.ids(rng, n) for n in (3, 1)]
    actual = tiny.label_log_probs(policy, prompts, labels, budget)
    expected = Oracle(family, policy).label_log_probs(prompts, labels).detach()
    torch.testing.assert_close(actual.double(), expected, atol=2e-4, rtol=0)
    assert len(calls) > before and "instead" not in caplog.text


@pytest.mark.slow
def test_every_shape_of_head_gets_a_compiled_kernel(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph)
    )
    monkeypatch.setattr(flex, "compiled_kernel", cache(flex.compiled_kernel.__wrapped__))
    attend = flex.FlexTreeAttention(TreeMask.of(PrefixTree([Branch((), (1, 2, 3))]), None), torch.zeros(0))
    try:
        for size in range(1, 11):
            attend(
                torch.ones(1, 1, 3, 8 * size), torch.ones(2, 1, 3, 8 * size), AttentionParams(1.0, None, None)
            )
    finally:
        torch.compiler.reset()
    assert len(graphs) == 10


def one_token_wrong(*inputs, **options):
    return flex_attention(*inputs, **options).index_fill(2, torch.tensor([256]), 1)


def no_compiler(*inputs, **options):
    raise RuntimeError("No compiler.")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("fault", [one_token_wrong, no_compiler])
@pytest.mark.slow
def test_a_faulty_flex_kernel_is_never_used(fault, flex_everywhere, monkeypatch, caplog):
    monkeypatch.setattr(flex, "compiled_kernel", lambda: fault)
    assert not flex.should_use(
        torch.zeros(2, 2, 9, 8), torch.zeros(2, 2, 9, 8), AttentionParams(0.3, None, None)
    )
    assert "Attention runs in blocks instead" in caplog.text


@NEEDS_GPU
@pytest.mark.parametrize("window", [None, 200])
def test_the_compiled_flex_kernel_and_its_gradient(window):
    assert flex.passes_check(
        torch.device("cuda:0"), torch.bfloat16, 8, 4, 128, AttentionParams(128**-0.5, window, None)
    )
