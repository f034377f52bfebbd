"""The loss and every gradient of the fast path, against the float64 oracle."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sio.losses import distributional_inconsistency, generalized_jsd
from sio.model.settings import MemoryConfig
from sio.training.batch import Batch
from sio.training.groups import ChoiceGroup, GoldGroup, SampledGroup
from sio.training.terms import Objective
from sio.training.terms.calibrated import CalibratedLogProbs
from sio.training.terms.focus import ItemSpans
from sio.training.terms.hidden import SharedEnding

import tiny
from conftest import DEVICES, NEEDS_GPU
from oracle import Oracle, kl

pytestmark = pytest.mark.slow

OBJECTIVE = Objective(
    gspo=1.3, di=0.7, si=2.1, l2=0.01, off_label=0.4, clip_low=0.015, clip_high=0.02, weights="reward_aligned"
)
LABELS = [(10, 1), (10, 11, 12, 1), (13, 1)]


def sampled_specs():
    rng = random.Random(3)
    shared = tiny.ids(rng, 6)

    def group(lengths):
        prompts = [shared + tiny.ids(rng, length) for length in (8, 11)]
        members = [
            (tiny.ids(rng, n), [1.2, 0, 0.2][i % 3], i % 2, [0.8, 1.9, 1][i % 3])
            for i, n in enumerate(lengths)
        ]
        return prompts, members

    return [group([7, 5, 4, 4]), group([4, 8, 6])]


def sampled_groups(specs):
    return [SampledGroup(prompts, *zip(*members, strict=True)) for prompts, members in specs]


def gradients_of(policy, batch, objective=OBJECTIVE):
    for tensor in policy.trainable().values():
        tensor.grad = None
    terms = batch.backward(1 / len(batch.groups))
    return (
        objective.total(terms),
        terms,
        {name: tensor.grad.cpu() for name, tensor in policy.trainable().items()},
    )


def assert_matches(loss, gradients, expected_loss, oracle):
    assert loss == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-5)
    expected = torch.autograd.grad(expected_loss, list(oracle.trained.values()))
    for name, wanted in zip(oracle.trained, expected, strict=True):
        assert wanted.norm() > 0, name
        assert (gradients[name] - wanted).norm() < 3e-4 * wanted.norm(), name


def moved_batch(family, policy, groups, memory, objective=OBJECTIVE):
    """A batch whose old policy is a little way from the present one, and oracles for both."""
    batch, old = Batch(policy, groups, objective, memory), Oracle(family, policy)
    batch.compute_old_log_probs()
    tiny.nudge(policy, 0.02, seed=2)
    return batch, old, Oracle(family, policy)


@pytest.mark.parametrize(
    ("family", "batch_tokens", "checkpointing", "device"),
    [
        *((family, 20, True, "cpu") for family in [*tiny.MAIN_FAMILIES, "lfm2"]),
        *((family, 10_000, False, "cpu") for family in tiny.MAIN_FAMILIES),
        ("llama", 45, False, "cpu"),
        pytest.param("gemma3", 20, True, "cuda", marks=NEEDS_GPU),
        pytest.param("qwen3", 10_000, False, "cuda", marks=NEEDS_GPU),
    ],
)
def test_sampled_groups(family, batch_tokens, checkpointing, device):
    policy, specs = tiny.policy(family, device=device), sampled_specs()
    policy.head.chunk_logits = 2 * 3 * tiny.VOCABULARY  # 3 tokens, so every response is split
    policy.head.slice_logits = 2 * 2 * tiny.VOCABULARY
    if checkpointing:
        policy.backbone.checkpoint_layers()
    batch, old, oracle = moved_batch(
        family, policy, sampled_groups(specs), MemoryConfig(batch_tokens=batch_tokens)
    )
    loss, terms, gradients = gradients_of(policy, batch)
    losses, clipped = zip(*(oracle.sampled_loss(old, spec, OBJECTIVE) for spec in specs), strict=True)
    assert 0 < sum(clipped) < 2, "the case must hold clipped responses and unclipped ones"
    assert terms["clipped"] == pytest.approx(sum(clipped) / 2)
    assert_matches(loss, gradients, sum(losses) / 2, oracle)


@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_sampled_groups_through_onednn(family, checkpointing, with_onednn):
    test_sampled_groups(family, 20, checkpointing, "cpu")


@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
@pytest.mark.parametrize(("batch_tokens", "weights"), [(10_000, "uniform"), (10, "reward_aligned")])
@pytest.mark.parametrize("device", DEVICES)
def test_choice_groups(family, batch_tokens, weights, device):
    policy, objective = tiny.policy(family, device=device), OBJECTIVE.replace(weights=weights)
    policy.head.chunk_logits = 2 * 3 * tiny.VOCABULARY
    cases = [(prompts, gold) for gold, (prompts, _) in enumerate(sampled_specs())]
    groups = [ChoiceGroup(prompts, LABELS, gold, 0.25) for prompts, gold in cases]
    batch, old, oracle = moved_batch(
        family, policy, groups, MemoryConfig(batch_tokens=batch_tokens), objective
    )
    loss, _, gradients = gradients_of(policy, batch, objective)
    expected = (
        sum(oracle.choice_loss(old, prompts, LABELS, gold, 0.25, objective) for prompts, gold in cases) / 2
    )
    assert_matches(loss, gradients, expected, oracle)


@pytest.mark.parametrize("worst_order", [False, True])
@pytest.mark.parametrize(("variants", "batch_tokens"), [(1, 10_000), (2, 10)])
@pytest.mark.parametrize("device", DEVICES)
def test_gold_groups(variants, batch_tokens, worst_order, device):
    policy, objective = (
        tiny.policy("gemma3", device=device),
        OBJECTIVE.replace(gspo=0, sft=1.4, worst_order=worst_order),
    )
    cases = [(prompts[:variants], members[0][0]) for prompts, members in sampled_specs()]
    batch = Batch(
        policy, [GoldGroup(*case) for case in cases], objective, MemoryConfig(batch_tokens=batch_tokens)
    )
    loss, _, gradients = gradients_of(policy, batch, objective)
    oracle = Oracle("gemma3", policy)
    assert_matches(loss, gradients, sum(oracle.gold_loss(*case, objective) for case in cases) / 2, oracle)


@pytest.mark.parametrize(
    ("family", "batch_tokens", "device"),
    [
        *((family, 10_000, "cpu") for family in ["qwen3", "mistral", "gpt2"]),
        *((family, 10, "cpu") for family in ["llama", "gemma3"]),
        pytest.param("qwen3", 10_000, "cuda", marks=NEEDS_GPU),
    ],
)
def test_focus_on_the_right_item(family, batch_tokens, device):
    policy, objective = tiny.policy(family, device=device), OBJECTIVE.replace(gspo=0, sft=1.4, focus=0.8)
    cases = [(prompts, members[0][0]) for prompts, members in [*sampled_specs(), sampled_specs()[0]]]
    spans = [[[(5, 9), (1, 4)], [(2, 6), (7, 14)]], [None, [(9, 15), (3, 8)]]]
    groups = [GoldGroup(*case) for case in cases]
    for group, by_variant in zip(groups, spans, strict=False):
        group.term_inputs = [ItemSpans(by_variant=by_variant)]
    loss, terms, gradients = gradients_of(
        policy, Batch(policy, groups, objective, MemoryConfig(batch_tokens=batch_tokens)), objective
    )
    oracle = Oracle(family, policy)
    focus = sum(oracle.focus(cases[g][0][n], spans[g][n]) for g, n in [(0, 0), (0, 1), (1, 1)]) / 2 / 3
    assert terms["focus"] == pytest.approx(focus.item(), rel=1e-4)
    rest = sum(oracle.gold_loss(*case, objective) for case in cases) / 3
    assert_matches(loss, gradients, rest + 0.8 * focus, oracle)


@pytest.mark.parametrize(
    ("family", "batch_tokens"),
    [("qwen3", 10_000), ("gpt2", 10_000), ("gemma3", 10), ("lfm2", 10), ("qwen3_5", 10_000)],
)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("log", [False, True])
def test_self_inconsistency_of_hidden_states(family, batch_tokens, device, log):
    policy = tiny.policy(family, device=device)
    objective = OBJECTIVE.replace(gspo=0, sft=1.4, hidden_si=3, hidden_log=log)
    rng = random.Random(0)
    lists, questions = [tiny.ids(rng, n) for n in (9, 12)], [tiny.ids(rng, n) for n in (4, 6, 2)]
    cases = [([items + asked for items in lists], tiny.ids(rng, 1 + n)) for n, asked in enumerate(questions)]
    groups = [GoldGroup(*case) for case in cases]
    for group, asked in zip(groups, questions[:2], strict=False):
        group.term_inputs = [SharedEnding(tokens=len(asked))]
    batch = Batch(policy, groups, objective, MemoryConfig(batch_tokens=batch_tokens))
    loss, terms, gradients = gradients_of(policy, batch, objective)
    oracle = Oracle(family, policy)
    shares = [oracle.hidden_si(*cases[n], len(questions[n])) for n in (0, 1)]
    hidden = sum((1 + 1000 * share).log() if log else share for share in shares) / 3
    assert terms["hidden_si"] == pytest.approx(hidden.item(), rel=1e-4)
    rest = sum(oracle.gold_loss(*case, objective) for case in cases) / 3
    assert_matches(loss, gradients, rest + 3 * hidden, oracle)


def test_activations_are_read_on_both_sides_of_longropes_original_context():
    policy = tiny.policy("phi3")
    objective = OBJECTIVE.replace(gspo=0, sft=1.4, hidden_si=3, focus=0.8)
    rng = random.Random(0)
    question = tiny.ids(rng, 5)
    prompts = [tiny.ids(rng, length) + question for length in (tiny.SHORT_CONTEXT + 4, 12)]
    gold = tiny.ids(rng, 3)
    spans = [[(5, 9), (1, 4)], [(2, 6), (7, 11)]]
    group = GoldGroup(prompts, gold)
    group.term_inputs = [SharedEnding(tokens=len(question)), ItemSpans(by_variant=spans)]
    loss, _, gradients = gradients_of(policy, Batch(policy, [group], objective, MemoryConfig()), objective)

    oracle = Oracle("phi3", policy)
    hidden = oracle.hidden_si(prompts, gold, len(question))
    focus = sum(map(oracle.focus, prompts, spans)) / 2
    expected = oracle.gold_loss(prompts, gold, objective) + 3 * hidden + 0.8 * focus
    assert_matches(loss, gradients, expected, oracle)


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_a_scale_or_cap_on_the_logits_is_in_the_gradient(family):
    policy, specs, objective = tiny.policy(family), sampled_specs(), OBJECTIVE.replace(l2=0)
    batch, old, oracle = moved_batch(family, policy, sampled_groups(specs), MemoryConfig(), objective)
    loss, _, gradients = gradients_of(policy, batch, objective)
    assert_matches(loss, gradients, sum(oracle.sampled_loss(old, s, objective)[0] for s in specs) / 2, oracle)


def test_a_users_token_loss_joins_the_gradient():
    def same_as_si_and_di(posterior, prior, reference, ids):
        return (2.1 * generalized_jsd(posterior) + 0.7 * distributional_inconsistency(prior, reference)) / 2

    policy, specs, built_in = tiny.policy("llama"), sampled_specs(), OBJECTIVE.replace(weights="uniform")
    custom = built_in.replace(si=0, di=0, token_loss=same_as_si_and_di, extra=2)
    batch, old, oracle = moved_batch("llama", policy, sampled_groups(specs), MemoryConfig(), custom)
    loss, _, gradients = gradients_of(policy, batch, custom)
    assert_matches(loss, gradients, sum(oracle.sampled_loss(old, s, built_in)[0] for s in specs) / 2, oracle)


def test_a_users_token_loss_of_weight_zero_is_never_called():
    def must_not_run(**views):
        raise AssertionError("called")

    policy = tiny.policy("llama")
    objective = OBJECTIVE.replace(di=0, token_loss=must_not_run, extra=0)
    terms = Batch(policy, sampled_groups(sampled_specs()), objective, MemoryConfig()).backward(1.0)
    assert "extra" not in terms and not objective.needs("reference")


@pytest.mark.parametrize("forward_kl", [False, True])
@pytest.mark.parametrize("sharpen", [1, 3])
def test_without_labels_or_a_value_head(forward_kl, sharpen):
    policy, (prompts, _) = tiny.policy("llama", tiny.ADAPTER.replace(value_head=False)), sampled_specs()[0]
    objective = OBJECTIVE.replace(gspo=0, calibrated_di=1.7, forward_kl=forward_kl, sharpen=sharpen)
    group = ChoiceGroup(prompts, LABELS, None, 0.25)
    calibrated = torch.tensor([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]], dtype=torch.float64)
    group.term_inputs = [CalibratedLogProbs(by_variant=calibrated.log().tolist())]
    loss, _, gradients = gradients_of(policy, Batch(policy, [group], objective, MemoryConfig()), objective)
    oracle = Oracle("llama", policy)
    expected = oracle.choice_loss(oracle, prompts, LABELS, None, 0, objective)
    predicted = oracle.label_log_probs(prompts, LABELS).softmax(1)
    mixture = calibrated.mean(0) ** sharpen
    mixture = mixture / mixture.sum()
    expected += 1.7 * (kl(mixture, predicted) if forward_kl else kl(predicted, mixture)).mean()
    assert_matches(loss, gradients, expected, oracle)


def test_a_choice_groups_first_gradient_is_that_of_the_expected_reward():
    policy, (prompts, _) = tiny.policy("llama"), sampled_specs()[0]
    objective = Objective(gspo=1, di=0, si=0, l2=0, off_label=0)
    batch = Batch(policy, [ChoiceGroup(prompts, LABELS, 2, 0.0)], objective, MemoryConfig())
    loss, _, gradients = gradients_of(policy, batch, objective)
    oracle = Oracle("llama", policy)
    reward = oracle.label_log_probs(prompts, LABELS).softmax(1)[:, 2].mean()
    assert_matches(loss, gradients, reward.detach() - reward, oracle)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_nothing_is_clipped_before_the_first_step(family, dtype):
    policy = tiny.policy(family, dtype=dtype)
    objective = OBJECTIVE.replace(clip_low=1e-9, clip_high=1e-9)
    batch = Batch(policy, sampled_groups(sampled_specs()), objective, MemoryConfig(batch_tokens=20))
    batch.compute_old_log_probs()
    _, terms, _ = gradients_of(policy, batch, objective)
    assert terms["clipped"] == 0
    assert terms["gspo"] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(("keep", "passes"), [(True, 1), (False, 3)])
def test_the_reference_runs_once_a_rollout_if_it_is_kept(keep, passes):
    policy = tiny.policy("llama")
    batch = Batch(policy, sampled_groups(sampled_specs()), OBJECTIVE, MemoryConfig())
    batch.keep_reference = keep
    norm, enabled = next(iter(policy.offsets.values())), []
    policy.backbone.decoder.register_forward_hook(lambda *_: enabled.append(norm.enabled))
    first, _, last = (gradients_of(policy, batch) for _ in range(3))
    assert enabled.count(False) == passes
    torch.testing.assert_close(first[2], last[2], atol=0, rtol=0)


def test_no_tensor_has_more_logits_than_a_chunk():
    policy = tiny.policy("llama")
    policy.head.chunk_logits = 2 * 3 * tiny.VOCABULARY
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_logits = isinstance(result, torch.Tensor) and result.shape[-1:] == (tiny.VOCABULARY,)
            if is_logits and not function.is_view:
                sizes.append(result.numel())
            return result

    with Watch():
        Batch(policy, sampled_groups(sampled_specs()), OBJECTIVE, MemoryConfig()).backward(1.0)
    assert max(sizes) == policy.head.chunk_logits
