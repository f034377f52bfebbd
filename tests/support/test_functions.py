"""Users' own answer rules, perturbations, rewards and losses."""

import runpy
from pathlib import Path

import pytest
import torch
from trl.rewards import get_soft_overlong_punishment, think_format_reward

import sio
from sio import UserError

from conftest import QUICK, QUICK_GENERATION, log, weights

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_functions.py"


def test_the_example_runs(base, capsys):
    runpy.run_path(EXAMPLE)["main"](base)
    assert "Validation Self-Inconsistency" in capsys.readouterr().out


def test_a_function_is_the_same_by_name_as_passed(base, reviews, tmp_path):
    passed = runpy.run_path(EXAMPLE)
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text())
    (tmp_path / "recipe.toml").write_text(
        '[[tasks]]\nnoise = "order, mine.py:drop_punctuation"\n'
        '[rollout]\nrewards = "mine.py:brevity"\n[objective]\ntoken_loss = "mine.py:entropy"\n'
    )
    options = {"data": reviews, "shots": 3, "settings": QUICK}
    sio.train(base, recipe=tmp_path / "recipe.toml", **options, out=tmp_path / "named")
    overrides = QUICK | {"rollout.rewards": [passed["brevity"]], "objective.token_loss": passed["entropy"]}
    sio.train(
        base,
        recipe="sio",
        noise=["order", passed["drop_punctuation"]],
        **options | {"settings": overrides},
        out=tmp_path / "passed",
    )
    torch.testing.assert_close(weights(tmp_path / "named"), weights(tmp_path / "passed"), atol=0, rtol=0)
    assert all(step["extra"] > 1 for step in log(tmp_path / "named", "step"))

    with pytest.raises(UserError, match=r"calls .*mine\.py:drop_punctuation\. Pass --trust-remote-code"):
        sio.evaluate(tmp_path / "named", dry_run=True)
    assert sio.evaluate(tmp_path / "named", trust_remote_code=True, limit=1, dry_run=True).questions == 1
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace("-0.02", "-0.5"))
    with pytest.raises(UserError, match="holds another run: functions was"):
        sio.train(base, recipe=tmp_path / "recipe.toml", **options, out=tmp_path / "named")


def test_a_rule_reads_responses_and_targets_and_a_perturbation_spares_the_first_variant(base, sums):
    task = sio.Task(
        data=sums, shots=1, answer=lambda text: str(len(text)), noise=lambda text, rng: f"{text} so"
    )
    (record,) = sio.evaluate(base, task=task, variants=2, samples=3, max_new_tokens=99, limit=1).records
    assert record.target in ("6", "7")
    assert [variant.prompt.count("? so") for variant in record.variants] == [0, 2]
    assert all(v.answers == [str(len(text)) for text in v.responses] for v in record.variants)


def test_rewards_are_called_as_trl_calls_them(base, sums, tmp_path):
    calls = []

    def spy(prompts, completions, completion_ids, question, answer, trainer_state, **_):
        calls.append(trainer_state.global_step)
        assert [prompt[-1]["content"] for prompt in prompts] == question and answer[0].startswith("####")
        return [None if turns[0]["role"] != "assistant" else 5 for turns in completions]

    rewards = [spy, think_format_reward, get_soft_overlong_punishment(1000, 10)]
    overrides = {"rollout.rewards": rewards, "rollout.accuracy_reward": 0, "rollout.format_reward": 0}
    sio.train(base, data=sums, shots=2, settings=QUICK_GENERATION | overrides, out=tmp_path)
    assert calls == [0] * 3 + [0] * 4 + [1] * 4 + [2] * 3  # a validation, two rollouts and a validation
    assert all(step["reward"] == pytest.approx(5) for step in log(tmp_path, "step"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.rewards": "missing.py:f"}, "no such file"),
        ({"rollout.rewards": f"{EXAMPLE}:absent"}, "defines no function 'absent'"),
        ({"rollout.rewards": "brevity"}, "file.py:function"),
        ({"rollout.rewards": lambda **_: [1]}, "for each completion"),
        ({"rollout.rewards": lambda prompts, **_: [float("nan")] * len(prompts)}, "not finite"),
        ({"objective.token_loss": lambda posterior, **_: posterior.sum()}, "one value for each token"),
    ],
)
def test_a_wrong_function_is_named(base, reviews, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        sio.train(base, recipe="sio", data=reviews, shots=3, settings=QUICK | settings, out=tmp_path)
