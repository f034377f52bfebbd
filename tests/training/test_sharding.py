"""Training on two real processes, with the base sharded. A launch is costly, so each does several jobs."""

import atexit
import json
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

import sio
from sio import UserError
from sio.model.packed import onednn
from sio.model.sharding import ShardedLayers
from sio.storage.run import read_state
from sio.training import loop
from sio.training.batch import Batch

import tiny
from conftest import QUICK, QUICK_GENERATION, log, torchrun, weights, write_rows

pytestmark = pytest.mark.slow

# Steps of 3 and 2 groups, of which the short limit empties some, in micro-batches of a few tokens.
UNEQUAL = QUICK_GENERATION | {
    "rollout.questions": 5,
    "rollout.max_new_tokens": 4,
    "rollout.samples": 2,
    "rollout.replay": 0,
    "validation.max_new_tokens": 4,
    "memory.batch_tokens": 64,
    "optimizer.learning_rate": 1e-3,
}
SHORT = {"rollout.iterations": 1, "rollout.max_new_tokens": 8, "validation.max_new_tokens": 4}
SHORT |= {"validation.questions": 1, "validation.variants": 2}
KILLED_AT_STEP = 5


def length_reward(completion_ids, **_):
    return [len(ids) for ids in completion_ids]


def gloo_threads():
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


def work(folder, launch):
    """This runs in each process. It reports what the process held and did."""

    @atexit.register  # first, so it runs last
    def write_report():
        report["gloo_threads_at_exit"] = gloo_threads()
        (folder / f"report-{os.environ['RANK']}.json").write_text(json.dumps(report))

    jobs = json.loads((folder / "jobs.json").read_text())
    report = {"layer_calls": 0, "held_bytes": 0}
    forward, backward, steps = ShardedLayers._forward, Batch.backward, count()

    def counted(*args, **kwargs):
        report["layer_calls"] += 1
        return forward(*args, **kwargs)

    def watched(batch, scale):
        if launch == "first" and next(steps) == KILLED_AT_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        assert batch.policy.backbone.shares_prefixes
        losses = backward(batch, scale)
        trained = set(batch.policy.trainable().values())
        tensors = [weight for weight in batch.policy.model.parameters() if weight not in trained]
        for layer in batch.policy.shards._shards:
            tensors += [weight.to_local() for weight in layer.parameters() if hasattr(weight, "to_local")]
        held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        report["held_bytes"] = max(report["held_bytes"], held)
        return losses

    loop.SECONDS_BETWEEN_SAVES = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardedLayers, "_forward", counted)
        patch.setattr(Batch, "backward", watched)
        patch.setattr("sio.model.policy.TESTED_DEVICES", ())  # as on a GPU, loading takes gradients
        patch.setattr(onednn, "_HAS_AVX512", True)  # this route keeps its weight for the backward pass
        patch.setattr(onednn, "_MIN_WEIGHT_ELEMENTS", 0)
        sio.train(**jobs.pop("unequal"), out=folder / "unequal", device="cpu", dtype="float32")
    report["gloo_threads"] = gloo_threads()
    for name, options in jobs.items():
        sio.train(**options, out=folder / name, device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def jobs(base, sums, reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    deep = tiny.save(
        folder / "deep", stop_ids=[1, *range(300, 352)], num_hidden_layers=12, intermediate_size=96
    )
    recurrent = tiny.save(folder / "recurrent", "lfm2", stop_ids=[1, *range(200, 352)])
    rows = [{"question": f"{n}?", "passages": [f"it is {n}", "so"], "answer": str(n)} for n in range(60)]
    arithmetic = {"data": sums, "shots": 2}
    options = {
        "unequal": {"model": deep, **arithmetic, "settings": UNEQUAL, "shard": True},
        "recurrent": {"model": recurrent, **arithmetic, "shard": True},
        "focused": {"model": base, "data": write_rows(folder / "rows.jsonl", rows), "shard": True},
        "moving reference": {"model": base, "recipe": "unlabelled", "data": reviews, "shots": 3},
        "defaults": {"model": base, **arithmetic},
    }
    options["recurrent"]["settings"] = SHORT | {"optimizer.groups": 3, "rollout.questions": 3}
    options["focused"] |= {
        "reorder": "passages",
        "answer": "span",
        "settings": SHORT | {"rollout.questions": 3},
    }
    options["moving reference"]["settings"] = QUICK
    options["defaults"]["settings"] = SHORT | {
        "rollout.rewards": f"{__file__}:length_reward",
        "rollout.max_new_tokens": 30,
    }
    return json.loads(json.dumps(options, default=str))


@pytest.fixture(scope="module")
def two(jobs, tmp_path_factory):
    """The folder of the jobs' runs on two processes. The first launch is killed, and the second resumes."""
    folder = tmp_path_factory.mktemp("two")
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        with pytest.raises(subprocess.CalledProcessError):
            torchrun(folder, "first", program=[__file__], stderr=subprocess.DEVNULL)
        assert read_state(folder / "unequal" / "state.safetensors")[0].steps == KILLED_AT_STEP
        torchrun(folder, "second", program=[__file__])
    return folder


def reports(folder):
    return [json.loads((folder / f"report-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("name", ["unequal", "recurrent", "focused", "moving reference"])
def test_two_processes_train_as_one_does(jobs, two, name, tmp_path):
    sio.train(**jobs[name] | {"shard": False}, out=tmp_path)
    assert log(tmp_path, "step")
    for step, expected in zip(log(two / name, "step"), log(tmp_path, "step"), strict=True):
        assert step.pop("event") and expected.pop("event")
        assert step == pytest.approx(expected, rel=1e-3, abs=1e-5)
    if jobs[name].get("shard"):
        torch.testing.assert_close(weights(two / name), weights(tmp_path), atol=1e-4, rtol=0)


def test_the_processes_did_unequal_work_and_each_held_about_half_of_the_base(jobs, two):
    first, second = reports(two)
    assert first["layer_calls"] != second["layer_calls"]
    assert min(step["groups"] for step in log(two / "unequal", "step")) == 1  # so one process had none
    whole = (Path(jobs["unequal"]["model"]) / "model.safetensors").stat().st_size
    assert all(0.5 * whole < report["held_bytes"] < 0.6 * whole for report in (first, second))


@pytest.mark.skipif(sys.platform != "linux", reason="The threads are counted in /proc.")
def test_no_thread_of_gloo_is_left_to_abort_a_finished_run(two):
    for report in reports(two):
        assert report["gloo_threads"] > report["gloo_threads_at_exit"] == 0


def test_a_sharded_run_exports_as_any_other(two, tmp_path):
    export = sio.export(two / "unequal", checkpoint=2, out=tmp_path)
    assert export.gap < 1e-4 < export.update


def test_the_defaults_give_every_process_a_question_in_as_many_steps(two):
    assert [step["groups"] for step in log(two / "defaults", "step")] == [2] * 4
    assert all(result["reward"] >= 1 for result in log(two / "defaults", "validation"))


@pytest.mark.parametrize(("options", "message"), [({}, "torchrun"), ({"sampler": "vllm"}, "--sampler local")])
def test_sharding_is_refused_where_it_cannot_work(base, sums, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        sio.train(base, data=sums, shots=2, settings=SHORT, shard=True, out=tmp_path, **options)


if __name__ == "__main__":
    work(Path(sys.argv[1]), sys.argv[2])
