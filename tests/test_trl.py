"""Against the real GRPOTrainer."""

import doctest
import random
import runpy
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import sio.trl
from sio import UserError
from sio.losses import gspo_loss
from sio.trl import SIOTrainer, shuffle_demonstrations

import tiny
from oracle import jsd, kl


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny.save(tmp_path_factory.mktemp("qwen"), "qwen3", stop_ids=[1, *range(300, 352)]))


def chat(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]


ROWS = [{"prompt": chat("it is", "good", "the one", "bad", "hello " * n)} for n in range(1, 5)]


def odd_tokens(completion_ids, **_):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def trainer(kind, model, folder, lora=False, changes=(), **extra):
    settings = {
        "max_steps": 2,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "max_completion_length": 6,
        "importance_sampling_level": "sequence",
        "loss_type": "grpo",
        "epsilon": 0.01,
        "epsilon_high": 0.02,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    torch.manual_seed(0)
    adapter = LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if lora else None
    config = GRPOConfig(str(folder), **settings | dict(changes))
    return kind(model, odd_tokens, config, Dataset.from_list(ROWS), peft_config=adapter, **extra)


@pytest.mark.slow
def test_with_zero_weights_it_takes_trls_own_steps(model, tmp_path):
    def trained(kind, **extra):
        made = trainer(kind, model, tmp_path, changes={"beta": 0.1, "num_iterations": 2}, **extra)
        made.train()
        return made.model.state_dict()

    theirs = trained(GRPOTrainer)
    torch.testing.assert_close(trained(SIOTrainer, si=0, di=0), theirs, atol=0, rtol=0)
    assert not torch.equal(trained(SIOTrainer)["lm_head.weight"], theirs["lm_head.weight"])


def batch_of(made):
    made.model.train()
    made.current_gradient_accumulation_steps = 1
    return made._generate_and_score_completions([row for row in ROWS[:2] for _ in range(2)])


def test_our_gspo_loss_is_trls_on_the_same_tensors(model, tmp_path, monkeypatch):
    made = trainer(GRPOTrainer, model, tmp_path)
    batch = batch_of(made)
    mask = torch.arange(batch["completion_ids"].shape[1]) < torch.tensor([[1], [2], [4], [6]])
    old = -torch.rand(mask.shape)
    now = (
        old + torch.tensor([[0.05], [-0.05], [0.005], [0.05]]) * torch.rand(mask.shape) * 2
    ).requires_grad_()
    advantages = torch.tensor([1.0, -0.5, 0.7, -1.2])
    batch |= {"completion_mask": mask.long(), "old_per_token_logps": old, "advantages": advantages}
    monkeypatch.setattr(made, "_get_per_token_logps_and_entropies", lambda *_, **__: (now, -old, None))
    theirs, ours = made.compute_loss(made.model, batch), gspo_loss(now, old, mask, advantages, 0.01, 0.02)
    torch.testing.assert_close(ours, theirs)
    (wanted,), (got,) = (torch.autograd.grad(loss, now) for loss in (theirs, ours))
    torch.testing.assert_close(got, wanted)
    assert 0 < wanted.any(1).sum() < 4, "some responses must be clipped, and some not"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora", "tools"),
    [("qwen3", False, False), ("qwen3", True, False), ("qwen3", False, True), ("llama4", True, False)],
)
def test_the_added_loss_and_its_gradient_are_si_and_di(tmp_path, family, lora, tools):
    model = str(tiny.save(tmp_path / "model", family, stop_ids=[1, *range(300, 352)]))
    made = trainer(SIOTrainer, model, tmp_path, lora, si=2.0, di=0.7)
    made._head.chunk_logits = 2 * 3 * tiny.VOCABULARY
    trained = [parameter for parameter in made.model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data += 0.05 * torch.randn_like(parameter)
    batch, base = batch_of(made), AutoModelForCausalLM.from_pretrained(model)
    batch["advantages"] *= 0
    written = torch.arange(batch["completion_ids"].shape[1]) % (2 if tools else 1) == 0
    if tools:
        batch["tool_mask"] = written.long().expand_as(batch["completion_mask"])
    expected = 0
    for prompts, ids, mask in zip(
        batch["variant_ids"], batch["completion_ids"], batch["completion_mask"], strict=True
    ):
        assert prompts[0] != prompts[1] and sorted(prompts[0]) == sorted(prompts[1])
        rows = torch.tensor([prompt + ids[mask.bool()].tolist() for prompt in prompts])
        now, then = (m(rows).logits[:, len(prompts[0]) - 1 : -1].softmax(-1) for m in (made.model, base))
        now, then = (logits[:, written[mask.bool()]] for logits in (now, then))
        expected += (2.0 * jsd(now).mean() + 0.7 * kl(now, then.detach().mean(0)).mean()) / 4
    if family == "llama4":  # TRL's own loss does not find this decoder
        loss = made._consistency_losses(batch) @ torch.tensor([2.0, 0.7])
    else:
        loss = made.compute_loss(made.model, batch)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(total, trained) for total in (loss, expected)), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("prompt", ["plain text", chat("one", "example", "only")])
def test_a_prompt_that_cannot_be_reordered_says_what_to_do(prompt):
    with pytest.raises(UserError, match="pass vary="):
        shuffle_demonstrations(prompt, random.Random(0))


@pytest.mark.slow
def test_the_example_runs(model, capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples" / "trl_grpo.py")["main"](model)
    assert "sio/si" in capsys.readouterr().out


def test_the_example_in_the_docstring_is_right():
    results = doctest.testmod(sio.trl)
    assert results.attempted and not results.failed
