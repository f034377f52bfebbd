"""Prompts and a reward function are enough to train on."""

import gzip

import pytest

import sio

from conftest import log, write_rows

pytestmark = pytest.mark.slow


def test_rows_with_no_solution_train_on_a_reward_that_validation_reports(base, tmp_path):
    def early_tokens(completion_ids, below, **_):
        return [
            sum(token < limit for token in ids) / len(ids)
            for ids, limit in zip(completion_ids, below, strict=True)
        ]

    rows = [
        {"prompt": f"Is it {n}?", "passages": ["it is", "hello"], "below": 130, "topic": "a"}
        for n in range(80)
    ]
    settings = {"rollout.rewards": early_tokens, "optimizer.learning_rate": 0.01, "objective.si": 1}
    settings |= {
        "adapter.alpha": 16,
        "rollout.iterations": 12,
        "validation.every": 12,
        "validation.questions": 6,
    }
    settings |= {"rollout.max_new_tokens": 16, "validation.max_new_tokens": 16, "objective.di": 0.01}
    run = sio.train(
        base, data=rows, reorder="passages", settings=settings | {"validation.temperature": 1}, out=tmp_path
    )
    assert run.before["accuracy"] is None and run.best > 0
    assert run.before["reward"] + 0.15 < run.after["reward"] <= 1
    assert run.to_pandas().loc["reward", "after"] == run.after["reward"]
    assert all(0 <= step["reward"] <= 1 for step in log(tmp_path, "step"))
    assert sio.train(out=tmp_path) == run
    (kept,) = tmp_path.rglob("*.gz")
    assert b'"below"' in gzip.decompress(kept.read_bytes())


def test_without_labels_the_reward_alone_teaches_a_choice_task(base, tmp_path):
    def agrees(completions, target, label, **_):
        assert set(target) == {None}
        return [3 * (turns[0]["content"] == cell) for turns, cell in zip(completions, label, strict=True)]

    rows = [{"text": f"{n} {label * 4}", "label": label} for n in range(80) for label in "bg"]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    settings = {"rollout.iterations": 24, "validation.questions": 12, "optimizer.learning_rate": 0.02}
    settings |= {"rollout.rewards": agrees, "objective.di": 0.01}
    run = sio.train(base, data=data, shots=2, no_labels=True, settings=settings, out=tmp_path / "run")
    assert run.before["reward"] < 2.4 and run.after["reward"] > 2.7 and run.after["accuracy"] is None


def test_bare_prompts_need_no_demonstrations_but_something_to_vary(base):
    rows = [{"prompt": f"Write about the number {n} please"} for n in range(60)]
    options = {"data": rows, "limit": 4, "dry_run": True, "settings": {"rollout.rewards": lambda **_: []}}
    assert sio.train(base, noise="case,space", **options).questions == 4
    with pytest.raises(sio.UserError, match=r"nothing to reorder.*--noise"):
        sio.train(base, **options)
