import gzip
import math
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from accelerate import PartialState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sio
from sio import UserError
from sio.data.dataset import load_task
from sio.evaluation.training_data import for_training
from sio.prompts.question import Question, split_of
from sio.storage import locked
from sio.storage.run import Run
from sio.training import loop
from sio.training.batch import Batch
from sio.training.recipe import OptimizerConfig
from sio.training.schedule import learning_rate

import tiny
from conftest import DEVICES, QUICK, QUICK_GENERATION, log, review_rows, weights, write_rows

pytestmark = pytest.mark.slow


def test_reward_goes_up(base, tmp_path):
    rows = [
        {"text": f"{n} {' '.join([label] * 3)}", "label": label}
        for n in range(150)
        for label in ("good", "bad")
    ]
    settings = {
        "rollout.iterations": 60,
        "validation.every": 60,
        "optimizer.learning_rate": 0.01,
        "objective.di": 0.01,
    }
    data = write_rows(tmp_path / "a.jsonl", rows)
    run = sio.train(base, recipe="sio", data=data, shots=3, settings=settings, out=tmp_path / "run")
    assert run.before["accuracy"] < 0.7 and run.after["accuracy"] > 0.95
    assert run.before["collapsed"] and not run.after["collapsed"]


def test_without_labels_there_is_no_value_head_and_no_target_is_read(base, tmp_path):
    rows = [row | {"label": row["label"][0]} for row in review_rows()]
    spoiled = [
        row if split_of(Question(row["text"])) == "demonstration" else row | {"label": "b"} for row in rows
    ]
    settings = QUICK | {"optimizer.learning_rate": 0.01}
    for name, written in {"a": rows, "b": spoiled}.items():
        data = write_rows(tmp_path / "rows.jsonl", written)
        run = sio.train(base, data=data, shots=3, no_labels=True, settings=settings, out=tmp_path / name)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), atol=0, rtol=0)
    assert not any("value_head" in name for name in weights(tmp_path / "a"))
    assert run.after["accuracy"] is None


def test_without_labels_a_model_learns_to_tell_questions_apart_in_every_order(base, tmp_path):
    rows = [
        {"text": f"{n} {' '.join([word] * 3)}", "label": word[0]}
        for n in range(150)
        for word in ("good", "bad")
    ]
    settings = {"rollout.iterations": 40, "validation.every": 40, "optimizer.learning_rate": 0.01}
    data = write_rows(tmp_path / "a.jsonl", rows)
    run = sio.train(base, recipe="unlabelled", data=data, shots=3, settings=settings, out=tmp_path / "run")
    assert run.before["collapsed"] and run.after["top_answer_share"] < 0.75
    assert run.after["flip_rate"] < 0.1
    # The loss over the whole vocabulary: a random model gives the labels too little of it to judge by them.
    divergences = [step["si"] for step in log(run.folder, "step")]
    assert sum(divergences[-5:]) < sum(divergences[:5]) / 2


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_trains_and_samples(base, sums, tmp_path, device):
    run = sio.train(
        base, data=sums, shots=2, dtype="bfloat16", device=device, settings=QUICK_GENERATION, out=tmp_path
    )
    assert 0 < run.after["self_inconsistency"] < math.log(2)
    assert all(tensor.dtype == torch.float32 and tensor.any() for tensor in weights(tmp_path).values())


@pytest.mark.parametrize("recipe", ["labelled", "unlabelled", "sio"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_choice_run_scores_the_same_where_it_trained_as_its_export_on_a_cpu(
    base, reviews, tmp_path, recipe, device
):
    task = {"data": reviews, "shots": 3}
    run = sio.train(base, recipe=recipe, device=device, settings=QUICK, out=tmp_path / "run", **task)
    sio.export(run.folder, out=tmp_path / "model")

    def probabilities(model, device):
        records = sio.evaluate(model, device=device, limit=8, **task).records
        return [p for record in records for v in record.variants for p in v.probabilities.values()]

    trained = probabilities(run.folder, device)
    assert trained == pytest.approx(probabilities(tmp_path / "model", "cpu"), abs=1e-4)
    assert trained != pytest.approx(probabilities(base, "cpu"), abs=1e-3)


@pytest.fixture(scope="module")
def generation(base, sums, tmp_path_factory):
    settings = QUICK_GENERATION | {"objective.weights": "reward_aligned", "objective.clip_high": 4e-4}
    options = {"data": sums, "shots": 2, "dtype": "float32", "settings": settings}
    return options, sio.train(base, **options, out=tmp_path_factory.mktemp("generation")).folder


def test_a_generation_run_logs_its_rewards_and_clips_only_after_a_step(generation):
    steps = log(generation[1], "step")
    assert len(steps) == 2 * 2 * 2 and [step["groups"] for step in steps].count(1) == 4
    assert steps[0]["clipped"] == steps[4]["clipped"] == 0 < max(step["clipped"] for step in steps)
    assert all(
        0 < line["discarded"] < 1 and "format_reward" in line for line in log(generation[1], "iteration")
    )


def test_a_run_stopped_in_the_middle_of_epoch_2_resumes_to_the_same_weights(
    base, generation, tmp_path, interrupt
):
    options, unbroken = generation
    interrupt(7)
    with pytest.raises(KeyboardInterrupt):
        sio.train(base, **options, out=tmp_path)
    sio.train(base, **options | {"settings": options["settings"] | {"memory.reference_gb": 0}}, out=tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(unbroken), atol=0, rtol=0)
    for event in ("step", "validation"):
        assert log(tmp_path, event) == log(unbroken, event)


def test_a_folder_takes_one_run_and_one_process(base, reviews, run, tmp_path):
    with pytest.raises(UserError, match=r"tasks\.0\.shots was 3 and is now 4"):
        sio.train(base, data=reviews, shots=4, settings=QUICK, out=run)
    with locked(run), pytest.raises(UserError, match="Another sio process"):
        sio.train(base, data=reviews, out=run)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        sio.train(base, data=reviews, out=tmp_path)


def test_a_non_finite_gradient_never_reaches_the_weights(base, reviews, tmp_path, monkeypatch):
    seen = []

    def spoil(parameters):
        seen[:] = [(tensor, tensor.detach().clone()) for tensor in parameters]
        parameters[0].grad.fill_(math.nan)

    monkeypatch.setattr(loop.processes, "sum_gradients", spoil)
    with pytest.raises(UserError, match="not finite"):
        sio.train(base, data=reviews, shots=3, settings=QUICK, out=tmp_path)
    assert seen and all(torch.equal(*pair) for pair in seen)


def test_tensorboard_gets_the_log_only_when_asked(base, reviews, run, tmp_path):
    sio.train(base, data=reviews, shots=3, settings=QUICK, log_with="tensorboard", out=tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("step/loss")] == [
        (number, pytest.approx(step["loss"])) for number, step in enumerate(log(tmp_path, "step"), 1)
    ]
    assert [event.step for event in events.Scalars("validation/accuracy")] == [0, 2, 4]
    assert not (run / "tensorboard").exists()


def test_wandb_gets_the_log_in_a_process_that_has_not_used_accelerate(base, reviews, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(PartialState, "_shared_state", {})
    sio.train(base, data=reviews, shots=3, settings=QUICK, log_with="wandb", out=tmp_path)
    (events,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"step/loss" in events.read_bytes() and b"validation/accuracy" in events.read_bytes()


def test_running_out_of_memory_names_the_setting_to_lower(base, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(Batch, "backward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"Out of memory.*memory\.batch_tokens"):
        sio.train(base, data=reviews, shots=3, settings=QUICK, out=tmp_path)


def test_warm_up_then_cosine():
    rates = [learning_rate(OptimizerConfig(learning_rate=1, warmup=0.2), step, 10) for step in range(10)]
    assert rates[:3] == [0.5, 1, 1] and rates[6] == pytest.approx(0.5) and 0 < rates[-1] < 0.04


def test_the_schedule_can_restart_each_iteration(base, reviews, tmp_path):
    settings = QUICK | {"rollout.iterations": 2, "optimizer.epochs": 3, "optimizer.schedule": "iteration"}
    sio.train(base, recipe="sio", data=reviews, shots=3, settings=settings, out=tmp_path)
    assert [step["learning_rate"] for step in log(tmp_path, "step")] == pytest.approx(
        [1e-3, 7.5e-4, 2.5e-4] * 2
    )


SIXTY_STEPS = {"rollout.iterations": 30, "optimizer.epochs": 2}


# `labelled` runs for its own length: its weight on SI slows the start of a task that the model cannot yet do.
@pytest.mark.parametrize(
    ("recipe", "length"), [(None, {}), ("sft", SIXTY_STEPS), ("sft-si", SIXTY_STEPS), ("labelled", {})]
)
def test_fine_tuning_learns_the_labels(base, reviews, tmp_path, recipe, length):
    settings = length | {"optimizer.learning_rate": 0.01}
    run = sio.train(base, recipe=recipe, data=reviews, shots=3, settings=settings, out=tmp_path)
    assert run.before["accuracy"] < 0.7 and run.after["accuracy"] > 0.95


@pytest.mark.parametrize(("recipe", "measured"), [("sft", False), ("sft-si", True)])
def test_one_order_a_question_logs_no_training_consistency(base, reviews, tmp_path, recipe, measured):
    sio.train(base, recipe=recipe, data=reviews, shots=3, settings=QUICK, out=tmp_path)
    assert {"si" in step for step in log(tmp_path, "step")} == {measured}


@pytest.mark.parametrize("recipe", ["sio", "sft", "labelled", "unlabelled"])
def test_a_choice_run_resumes_between_epochs(base, reviews, tmp_path, interrupt, recipe):
    options = {"recipe": recipe, "data": reviews, "shots": 3, "settings": QUICK | {"optimizer.epochs": 2}}
    run = sio.train(base, **options, out=tmp_path / "unbroken")
    interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        sio.train(base, **options, out=tmp_path / "resumed")
    sio.train(base, **options, out=tmp_path / "resumed")
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(run.folder), atol=0, rtol=0)


def test_fine_tuning_on_a_generation_task_samples_nothing(base, sums, tmp_path):
    settings = QUICK_GENERATION | {"rollout.iterations": 6, "optimizer.learning_rate": 0.01}
    sio.train(base, recipe="sft", data=sums, shots=2, settings=settings, out=tmp_path)
    steps = log(tmp_path, "step")
    assert steps[-1]["sft"] < 0.7 * steps[0]["sft"]
    assert not any({"reward", "discarded"} & line.keys() for line in steps + log(tmp_path, "iteration"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recipe": "sft", "no_labels": True}, "cannot go with --no-labels"),
        ({"recipe": "sft", "settings": {"objective.gspo": 1}}, "takes the place of gspo"),
        ({"recipe": "sio", "variants": 1}, "variants must be 2 or more"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(base, reviews, options, cause):
    with pytest.raises(UserError, match=cause):
        sio.train(base, data=reviews, dry_run=True, **options)


def clusters_with_no_validation(path, count):
    """Writes two rows for each of `count` clusters that the hash puts in the training split."""
    names = [f"shop {n}" for n in range(100) if split_of(Question(f"shop {n}")) == "train"][:count]
    rows = [
        {"text": f"{name} was {label}", "label": label, "shop": name}
        for name in names
        for label in ("good", "bad")
    ]
    return sio.Task(
        data=write_rows(path, rows), input="text", target="label", cluster="shop", shots=0, noise="case"
    )


def test_a_tenth_of_the_clusters_validate_if_the_hash_gives_validation_none(base, tmp_path):
    task = clusters_with_no_validation(tmp_path / "rows.jsonl", 20)
    loaded = load_task(task)
    assert not loaded.validation
    run = sio.train(base, task=task, settings=QUICK, out=tmp_path / "run")
    used = for_training(loaded, Run(run.folder).recipe)
    assert (len(used.train), len(used.validation)) == (36, 4)
    assert not {q.cluster for q in used.train} & {q.cluster for q in used.validation}


def test_too_few_clusters_to_validate_on_are_named_as_the_cause(base, tmp_path):
    task = clusters_with_no_validation(tmp_path / "rows.jsonl", 9)
    with pytest.raises(UserError, match=r"0 to validate on\. Rows with one value of shop share a split"):
        sio.train(base, task=task, recipe="unlabelled", dry_run=True)


def test_a_run_with_no_response_to_train_on_stops(sums, tmp_path):
    never_ends = tiny.save(tmp_path / "base")
    settings = QUICK_GENERATION | {"rollout.max_new_tokens": 1, "validation.max_new_tokens": 1}
    with pytest.raises(UserError, match="nothing to train on"):
        sio.train(never_ends, data=sums, shots=2, settings=settings, out=tmp_path / "run")


def test_a_run_keeps_only_the_columns_that_it_uses_and_resumes_from_those(base, tmp_path, interrupt):
    frame = pd.DataFrame(review_rows()).assign(ssn="078-05-1120")
    options = {"input": "text", "target": "label", "shots": 3, "settings": QUICK, "out": tmp_path}
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        sio.train(base, data=frame, **options)
    subprocess.run([sys.executable, "-m", "sio", "train", "--out", tmp_path, "--device", "cpu"], check=True)
    assert len(log(tmp_path, "step")) == 4
    (rows,) = tmp_path.glob("rows/*")
    assert b"it is good" in gzip.decompress(rows.read_bytes())
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        content = gzip.decompress(file.read_bytes()) if file == rows else file.read_bytes()
        assert b"078-05-1120" not in content


def test_the_help_does_not_wait_for_torch():
    script = (
        "import sys; from sio.cli.commands import app\n"
        "app(['train', '--help'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "--sampler" in shown and "--trust-remote-code" in shown
