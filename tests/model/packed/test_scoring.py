"""Shared-prefix scores against a plain forward pass."""

import random
import weakref

import numpy as np
import pytest
import torch

from sio.model.packed.scoring import ScoringGroup, self_inconsistency, teacher_force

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
        groups.append(ScoringGroup(prompts, [first, first[:4] + tiny.ids(rng, 2), first, tiny.ids(rng, 1)]))
    return groups


@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("device", DEVICES)
def test_every_view_matches_a_plain_forward(family, device):
    policy, groups = tiny.policy(family, device=device), make_groups()
    oracle = Oracle(family, policy)
    assert policy.backbone.shares_prefixes == (family not in tiny.UNSHARED)

    def plain(view):
        pairs = [(group.prompts, response) for group in groups for response in group.responses]
        return torch.stack(
            [torch.cat([oracle.logits(view, prompts[j], r) for prompts, r in pairs]) for j in (0, 1)]
        )

    def hidden(budget):
        return torch.cat([batch.hidden for batch in teacher_force(policy.backbone, groups, budget)], 1)

    with torch.no_grad():
        expected = [plain(view) for view in ("reference", "prior", "posterior")]
        for budget in (10_000, 20):
            with policy.reference():
                reference = policy.head.prior(hidden(budget))
            views = [reference, policy.head.prior(hidden(budget)), policy.head.posterior(hidden(budget))]
            for actual, wanted in zip(views, expected, strict=True):
                torch.testing.assert_close(actual.cpu().double(), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("budget", [10_000, 50])
@pytest.mark.parametrize("device", DEVICES)
def test_self_inconsistency_of_prompts_that_span_several_attention_blocks(family, budget, device):
    policy, groups = tiny.policy(family, device=device), make_groups(prompt_length=230)
    oracle = Oracle(family, policy)
    policy.head.chunk_logits = 5 * tiny.VOCABULARY
    groups[0].responses = [*groups[0].responses, *groups[0].responses[:1] * 2]  # it counts three times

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
            tiny.label_log_probs(policy, prompts, labels, budget).double(), expected, atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("budget", [25, 60, 110, 10_000])
def test_each_order_of_the_demonstrations_is_run_once_however_many_passes_its_questions_take(budget):
    policy, rng = tiny.policy("llama"), random.Random(0)
    openings = [(first, *tiny.ids(rng, 39)) for first in (4, 5, 6)]
    questions = [(first, *tiny.ids(rng, 4)) for first in range(10, 18)]
    prompts = [opening + question for opening in openings for question in questions]
    labels = [(10, 1), (13, 1)]
    expected = Oracle("llama", policy).label_log_probs(prompts, labels).detach()
    seen = []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: seen.append(args[0].numel())
    )
    log_probs = tiny.label_log_probs(policy, prompts, labels, budget)
    torch.testing.assert_close(log_probs.double(), expected, atol=2e-4, rtol=0)
    assert sum(seen) == 3 * (40 + 8 * (5 + 2))


def test_each_prefix_is_computed_once():
    policy, rng = tiny.policy("llama"), random.Random(0)
    group = ScoringGroup(
        [(j, *tiny.ids(rng, 99)) for j in (4, 5)], [(i, *tiny.ids(rng, 9)) for i in range(4, 18)]
    )
    seen = []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: seen.append(args[0].numel())
    )
    with torch.no_grad():
        assert len(list(teacher_force(policy.backbone, [group], 260))) == 5
    assert sum(seen) <= 2 * (100 + 14 * 10)


@pytest.mark.parametrize("prompt_tokens", [20, 45, 200])
def test_the_activations_in_memory_stay_near_the_budget_however_long_the_prompts(prompt_tokens):
    policy, rng, budget = tiny.policy("llama"), random.Random(0), 100
    prompts = [(j, *tiny.ids(rng, prompt_tokens - 1)) for j in (4, 5)]
    group = ScoringGroup(prompts, [(i, *tiny.ids(rng, 9)) for i in range(4, 18)])
    mlp, outputs = policy.backbone.decoder.layers[0].mlp, []
    # A checkpointed layer lets go of its activations; any other holds them until the backward pass.
    mlp.up_proj.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
    for batch in teacher_force(policy.backbone, [group], budget):
        alive = [output().shape[1] for output in outputs if output() is not None]
        assert 0 < sum(alive) <= budget
        batch.hidden.sum().backward()


@pytest.mark.parametrize("budget", [10_000, 20])
def test_a_longrope_sequence_is_not_moved_by_a_longer_neighbour(budget):
    policy, rng = tiny.policy("phi3"), random.Random(0)
    oracle, shared = Oracle("phi3", policy), tiny.ids(rng, 7)
    tiny.one_token_later(oracle.model)
    prompts = [shared + tiny.ids(rng, tiny.SHORT_CONTEXT - 7 + n) for n in (9, -20, -2, -1, 0, 1)]
    labels = [tiny.ids(rng, n) for n in (3, 1, 2)]
    for batch_prompts in (prompts, prompts[:1]):
        expected = oracle.label_log_probs(batch_prompts, labels)
        actual = tiny.label_log_probs(policy, batch_prompts, labels, budget)
        torch.testing.assert_close(actual.double(), expected.detach(), atol=2e-4, rtol=0)
        for batch in teacher_force(policy.backbone, [ScoringGroup(batch_prompts, labels)], budget):
            tokens = torch.tensor([token for response in batch.responses for token in response])
            policy.head.posterior(batch.hidden).log_softmax(-1)[
                :, range(len(tokens)), tokens
            ].sum().backward()
        expected.sum().backward()
        for name, tensor in policy.trainable().items():
            torch.testing.assert_close(tensor.grad.double(), oracle.trained[name].grad, atol=2e-3, rtol=1e-3)
