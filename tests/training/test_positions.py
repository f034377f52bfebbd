"""Training where items move, and where answers name their positions."""

import random

import pytest
import torch

import sio
from sio.backends.sampling import SampledResponse
from sio.model.prompt_encoder import PromptEncoder
from sio.model.settings import MemoryConfig
from sio.model.source import ModelSource
from sio.training.batch import Batch
from sio.training.groups import restore_group
from sio.training.resolve import resolve
from sio.training.rollout import Replay, RolloutCollector
from sio.training.schedule import Schedule
from sio.training.terms import Objective, SelfInconsistency

import tiny
from conftest import QUICK, log, write_rows
from oracle import Oracle, jsd, kl


@pytest.fixture(scope="module")
def lettered(tmp_path_factory):
    def row(n):
        options = random.Random(n).sample(["good", "bad", f"{n}"], 3)
        return {"question": f"{n}?", "choices": options, "answer": "ABC"[options.index("good")]}

    data = write_rows(tmp_path_factory.mktemp("data") / "lettered.jsonl", map(row, range(120)))
    return sio.Task(data=data, reorder="choices", positions="A,B,C")


def roll_out(base, task, name, policy, sampler=None, **settings):
    fixed = {"model": str(base), "rollout.questions": 2, "rollout.variants": 3, "optimizer.groups": 2}
    recipe, (data,) = resolve(name, task, sio.Task(), fixed, settings)
    (questions,) = Schedule(recipe, [PromptEncoder(ModelSource(base), data)]).batches(0)
    (groups,) = RolloutCollector(recipe, policy, sampler, Replay(2, {}), 0).roll_out([questions])
    return recipe, questions, groups


def letter_of(prompt, text):
    """Read from the prompt itself."""
    lines = [
        line
        for line in prompt.text.split("<turn>user")[-1].split("<end>")[0].splitlines()
        if line[:1] in tuple("ABC")
    ]
    return next(index for index, line in enumerate(lines) if line.split()[-1] == text)


def item_log_probs(oracle, tokenized):
    items = tokenized.question.items
    letters = torch.tensor([[letter_of(prompt, item) for item in items] for prompt in tokenized.prompts])
    assert len(letters.unique(dim=0)) == 3
    return oracle.label_log_probs(tokenized.ids, tokenized.labels).gather(1, letters)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sio", "labelled"])
@pytest.mark.parametrize("batch_tokens", [10_000, 10])
def test_the_losses_are_over_items_and_not_letters(base, lettered, name, batch_tokens):
    policy = tiny.policy("llama")
    recipe, questions, groups = roll_out(
        base, lettered, name, policy, objective={"l2": 0}, rollout={"gold_share": 0}
    )
    groups = [restore_group(group.stored()) for group in groups]
    loss = recipe.objective.total(
        Batch(policy, groups, recipe.objective, MemoryConfig(batch_tokens=batch_tokens)).backward(1)
    )

    oracle = Oracle("llama", policy)
    reference = Oracle("llama", tiny.Policy(tiny.model("llama")))
    expected = 0
    for tokenized in questions:
        items = tokenized.question.items
        now, then = (item_log_probs(model, tokenized) for model in (oracle, reference))
        shares, right = now.softmax(1), items.index("good")
        if name == "labelled":
            expected += 10 * jsd(shares) + (-now[:, right] / len(tokenized.labels[0])).max()
        else:
            reward = shares[:, right].mean()
            expected += reward.detach() - reward + 3 * jsd(shares) - 0.1 * now.logsumexp(1).mean()
            expected += 0.1 * kl(shares, then.softmax(1).mean(0)).mean()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    wanted = torch.autograd.grad(expected, list(oracle.trained.values()))
    for (key, tensor), gradient in zip(policy.trainable().items(), wanted, strict=True):
        assert 0 < (tensor.grad - gradient).norm() < 3e-4 * gradient.norm(), key


@pytest.mark.slow
def test_without_labels_a_judge_learns_the_base_models_pooled_verdict_and_not_its_own(base, lettered):
    policy = tiny.policy("llama")  # its adapters are random, so it differs from the base model
    recipe, questions, groups = roll_out(base, lettered, None, policy, use_labels=False)
    losses = Batch(policy, groups, recipe.objective, MemoryConfig()).backward(1)

    oracle = Oracle("llama", policy)
    reference = Oracle("llama", tiny.Policy(tiny.model("llama")))
    expected = 0
    for tokenized in questions:
        student, teacher = (item_log_probs(model, tokenized).softmax(1) for model in (oracle, reference))
        verdict = teacher.mean(0) ** 16
        expected += kl(verdict / verdict.sum(), student).mean()
    assert losses["calibrated_di"] == pytest.approx(expected.item(), rel=1e-3)


def test_a_fair_judge_has_no_loss_and_one_that_always_says_a_has(base, lettered):
    _, (tokenized, _), (group, _) = roll_out(base, lettered, "labelled", None)
    term = Objective()[SelfInconsistency]

    def loss(labels):
        log_probs = (9.0 * torch.nn.functional.one_hot(torch.tensor(labels), 3)).log_softmax(-1)
        return term.on_responses(group, slice(0, 3), group.by_answer(log_probs))["si"].item()

    fair = [letter_of(prompt, "good") for prompt in tokenized.prompts]
    assert sorted(fair) == [0, 1, 2] and loss(fair) == pytest.approx(0, abs=1e-6) and loss([0, 0, 0]) > 1


def test_a_judge_that_reasons_is_rewarded_on_the_item_that_it_means(base, lettered):
    class EachVerdict:
        def sample(self, requests, prompt_encoder, _):
            return [
                [SampledResponse(prompt_encoder.response(f"So.\nVerdict: {v}"), True) for v in "ABC"]
                for _ in requests
            ]

    policy, settings = tiny.policy("llama"), {"rollout": {"samples": 3, "format_reward": 0}}
    recipe, questions, groups = roll_out(
        base, lettered.replace(kind="generation"), "sio", policy, EachVerdict(), **settings
    )
    for tokenized, group in zip(questions, groups, strict=True):
        assert (
            group.rewards.view(3, 3).tolist()
            == torch.eye(3)[[letter_of(p, "good") for p in tokenized.prompts]].tolist()
        )
    losses = Batch(policy, groups, recipe.objective, MemoryConfig()).backward(1)
    assert losses["si"] == losses["di"] == 0


def test_the_order_given_is_not_favoured_in_training(base, tmp_path):
    rows = [{"question": f"{n}?", "choices": ["good", "bad", f"{n}"], "answer": "A"} for n in range(120)]
    task = sio.Task(data=write_rows(tmp_path / "a.jsonl", rows), reorder="choices", positions="A,B,C")
    recipe, (data,) = resolve("sft", task, sio.Task(), {"model": str(base)})
    (questions,) = Schedule(recipe, [PromptEncoder(ModelSource(base), data)]).batches(0)
    assert {letter_of(tokenized.prompts[0], "good") for tokenized in questions} == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("labelled", {}),
        (None, {"no_labels": True}),
        ("sft-si", {"kind": "generation"}),
        ("labelled", {"shots": 2, "noise": "items,order,case"}),
    ],
)
def test_a_lettered_run_trains_evaluates_and_exports(base, lettered, tmp_path, recipe, options):
    settings = QUICK | {"rollout.iterations": 2, "validation.questions": 3, "validation.max_new_tokens": 4}
    run = sio.train(base, recipe=recipe, task=lettered, settings=settings, out=tmp_path / "run", **options)
    assert all(step["si"] > 0 for step in log(run.folder, "step"))
    (record,) = sio.evaluate(run.folder, limit=1, max_new_tokens=4).records
    assert [sorted(variant.item_order) for variant in record.variants[:3]] == [[0, 1, 2]] * 3
    assert sio.export(run.folder, out=tmp_path / "model").gap < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [None, "sft-si"])
def test_passages_of_any_number_train_together(base, tmp_path, recipe):
    rows = [
        {"question": f"{n}?", "passages": [f"is {k}" for k in range(1 + n % 4)], "answer": "0"}
        for n in range(60)
    ]
    task = {"data": write_rows(tmp_path / "a.jsonl", rows), "reorder": "passages", "answer": "span"}
    settings = QUICK | {
        "rollout.iterations": 2,
        "rollout.variants": 3,
        "optimizer.groups": 4,
        "validation.questions": 4,
    }
    run = sio.train(base, recipe=recipe, settings=settings, out=tmp_path / "run", **task)
    assert [step["groups"] for step in log(run.folder, "step")] == [4, 4]
    assert run.after["token_f1"] is not None


def test_a_local_judges_probabilities_are_those_of_its_items(base, lettered):
    (record,) = sio.evaluate(base, task=lettered, limit=1).records
    oracle, tokenizer = Oracle("llama", tiny.Policy(tiny.model("llama"))), tiny.tokenizer()

    def ids(text):
        return tuple(tokenizer(text, add_special_tokens=False).input_ids)

    by_label = oracle.label_log_probs(
        [ids(v.prompt) for v in record.variants], [ids(f"{c}<end>") for c in "ABC"]
    ).softmax(1)
    by_item = by_label.gather(1, torch.tensor([v.item_order for v in record.variants]).argsort(1))
    assert [list(v.probabilities.values()) for v in record.variants] == [
        pytest.approx(row, abs=1e-5) for row in by_item.tolist()
    ]
    assert record.self_inconsistency == pytest.approx(jsd(by_item).item(), abs=1e-6)
