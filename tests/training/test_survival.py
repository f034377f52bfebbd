"""Real signals, a real full disk and real damage. Whatever happens, the run ends with the same weights."""

import json
import multiprocessing
import random
import resource
import shutil
import signal
from multiprocessing.connection import wait

import pytest
import torch
from safetensors.torch import load_file

import sio
from sio import UserError
from sio.backends.sampling import LocalSampler
from sio.storage.run import Run
from sio.support.files import write_bytes
from sio.training.backward import MicroBatchObjective
from sio.training.loop import Trainer

import victim
from conftest import LOOPBACK, QUICK_GENERATION, free_port, log, weights

pytestmark = pytest.mark.slow

# Forked from a server that has torch loaded, a process starts in milliseconds.
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(
    [
        "sio.commands.train",
        "sio.training.job",
        "sio.reports.pages",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
    ]
)

SETTINGS = QUICK_GENERATION | {
    "rollout.iterations": 16,
    "rollout.max_new_tokens": 14,
    "validation.max_new_tokens": 4,
    "objective.weights": "reward_aligned",
    "objective.clip_high": 4e-4,
}
SAMPLER = LocalSampler.__module__
BACKWARD = MicroBatchObjective.__module__
ADAM = "torch.optim.adam"
FILES = write_bytes.__module__
LOOP = Trainer.__module__
# Where a signal may fall, and about how many calls are made there in an iteration and a half.
PLACES = {
    SAMPLER: 1800,
    BACKWARD: 550,
    ADAM: 2400,
    FILES: 120,
    LOOP: 130,
}


def attempt(options, processes, signal_number=None, moment=None, struck=0):
    """Returns the exit code of the process that was struck. Once that is dead, a launcher ends the rest."""
    group = {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    started = [
        FORK.Process(
            target=victim.main,
            args=(
                options,
                group | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": LOOPBACK},
                signal_number,
                moment if rank == struck else None,
            ),
        )
        for rank in range(processes)
    ]
    for process in started:
        process.start()
    wait([started[struck].sentinel], timeout=120)
    for process in started:
        process.join(30 if started[struck].exitcode == 0 else 0.05)
        process.kill()
        process.join()
    return started[struck].exitcode


def assert_same_run(folder, unbroken):
    torch.testing.assert_close(weights(folder), weights(unbroken), atol=0, rtol=0)
    for event in ("step", "validation"):
        assert log(folder, event) == log(unbroken, event)
    assert (folder / "summary.json").read_text() == (unbroken / "summary.json").read_text()


def stored_steps(folder):
    return json.loads(load_file(folder / "state.safetensors")["state"].numpy().tobytes())["steps"]


@pytest.fixture
def options(base, sums):
    return {
        "model": base,
        "data": sums,
        "shots": 2,
        "dtype": "float32",
        "device": "cpu",
        "settings": SETTINGS,
    }


@pytest.mark.parametrize("processes", [1, 2])
def test_kill_9_at_twenty_moments(options, tmp_path, processes):
    rng = random.Random(processes)
    assert attempt(options | {"out": tmp_path / "whole", "seconds_between_saves": 300}, processes) == 0
    reached = set()
    for _ in range(3):  # each within its second step, so that a resume falls on every step of an iteration
        broken = options | {"out": tmp_path / "broken", "seconds_between_saves": 0}
        assert attempt(broken, processes, signal.SIGKILL, (ADAM, 600)) == -signal.SIGKILL
        reached.add(stored_steps(tmp_path / "broken"))
    for number, (place, calls) in enumerate(list(PLACES.items()) * 4):
        broken = options | {"out": tmp_path / "broken", "seconds_between_saves": rng.choice([0, 0, 300])}
        struck = 0 if place == FILES else number % processes
        moment = (
            place,
            rng.randrange(calls // processes if place in (SAMPLER, BACKWARD) else calls),
        )
        assert attempt(broken, processes, signal.SIGKILL, moment, struck) == -signal.SIGKILL, moment
        if (tmp_path / "broken" / "state.safetensors").exists():
            reached.add(stored_steps(tmp_path / "broken"))
    assert attempt(broken, processes) == 0
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert len(reached) > 8 and {steps % 4 for steps in reached} == {0, 1, 2, 3}, "resumed within each epoch"


@pytest.mark.parametrize("kind", ["generation", "choice without labels"])
def test_ctrl_c_and_sigterm_save_every_step_taken(options, reviews, tmp_path, kind):
    settings = SETTINGS | {"rollout.iterations": 8, "validation.variants": 2}
    if kind != "generation":
        options |= {"data": reviews, "recipe": "unlabelled"}
    options |= {"settings": settings, "seconds_between_saves": 300}
    assert attempt(options | {"out": tmp_path / "whole"}, 1) == 0
    options["out"], saved = tmp_path / "broken", set()
    moments = [(BACKWARD, 300), (ADAM, 40), (FILES, 25)]
    for number, moment in enumerate(moments * 2):
        assert attempt(options, 1, [signal.SIGINT, signal.SIGTERM][number % 2], moment) == 130
        assert stored_steps(options["out"]) == len(log(options["out"], "step"))
        saved.add(stored_steps(options["out"]))
    assert attempt(options, 1) == 0
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert any(steps % 4 for steps in saved), "stopped within an iteration"


@pytest.fixture
def stopped(run, tmp_path, interrupt):
    """A command that trains as the `run` fixture did, and its folder after three of four iterations."""
    settings = Run(run).recipe.model_dump()
    interrupt(3)

    def command():
        return sio.train(recipe="sio", settings=settings, out=tmp_path / "run")

    with pytest.raises(KeyboardInterrupt):
        command()
    return command, tmp_path / "run"


def test_a_write_that_fails_half_way_loses_nothing(stopped, run):
    command, folder = stopped
    before, limits = (folder / "state.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*state\.safetensors.*intact"):
            command()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (folder / "state.safetensors").read_bytes() == before
    assert_same_run(command().folder, run)


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9000] + b"rot" + b[-8997:]])
def test_a_damaged_state_is_named_and_nothing_is_overwritten(stopped, damage):
    command, folder = stopped
    (folder / "state.safetensors").write_bytes(damage((folder / "state.safetensors").read_bytes()))
    files = {path: path.read_bytes() for path in folder.rglob("*.*")}
    with pytest.raises(UserError, match=r"state\.safetensors is missing or damaged"):
        command()
    assert files == {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert "unfinished" in sio.export(folder, out=folder.parent / "model").warnings[-1]


def test_a_finished_run_is_not_trained_again_once_its_state_is_deleted(run, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("state.*"))
    sio.train(out=tmp_path)
    assert not (tmp_path / "state.safetensors").exists()
