"""Two real processes over gloo on loopback, started by each launcher."""

import subprocess
import sys

import pytest
import torch

import sio
from sio.evaluation.results import Evaluation

from conftest import QUICK_GENERATION, free_port, log, torchrun, weights

pytestmark = pytest.mark.slow


def accelerate_launch(*arguments):
    # Without --multi_gpu it starts one process, or asks for MPI. The flag itself needs no GPU.
    launcher = [
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
    ]
    launcher += [f"--main_process_port={free_port()}", "--module", "sio"]
    subprocess.run(
        [sys.executable, "-m", *launcher, *arguments, "--dtype=float32", "--device=cpu"],
        check=True,
        timeout=240,
    )


def test_two_processes_give_the_weights_of_one(base, sums, tmp_path):
    # Five groups in steps of 3 and 2, with so short a limit and no replay that some groups are emptied.
    settings = QUICK_GENERATION | {
        "rollout.questions": 5,
        "rollout.max_new_tokens": 2,
        "rollout.replay": 0,
        "rollout.iterations": 3,
    }
    sio.train(base, data=sums, shots=2, settings=settings, out=tmp_path / "one")
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    torchrun("train", f"--model={base}", f"--data={sums}", "--shots=2", f"--out={tmp_path / 'two'}", *sets)
    one, two = (log(tmp_path / name, "step") for name in ("one", "two"))
    assert {1, 2} <= {step["groups"] for step in one} and sum(step["groups"] for step in one) < 3 * 2 * 5
    assert [(s["groups"], s["learning_rate"]) for s in one] == [
        (s["groups"], s["learning_rate"]) for s in two
    ]
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-5, rtol=0)


def test_two_processes_give_the_evaluation_of_one(base, sums, tmp_path):
    options = {"data": sums, "shots": 2, "variants": 2, "samples": 2, "max_new_tokens": 8, "limit": 5}
    one = sio.evaluate(base, **options)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    accelerate_launch("eval", f"--model={base}", f"--out={tmp_path}", *flags)
    two = Evaluation.load(tmp_path)
    assert [record.variants for record in two.records] == [record.variants for record in one.records]
    assert two.metrics["self_inconsistency"].value == pytest.approx(
        one.metrics["self_inconsistency"].value, abs=1e-6
    )


def test_the_group_is_gone_before_the_interpreter_shuts_down(tmp_path):
    script = """
import atexit, os, pathlib, sys, torch
from sio.support import processes

sizes = pathlib.Path(sys.argv[1], os.environ["RANK"])
atexit.register(lambda: sizes.write_text(f"{during} {processes.count()}"))  # first, so it runs last
processes.join(torch.device("cpu"))
during = len(processes.gather([None]))
"""
    (tmp_path / "script.py").write_text(script)
    torchrun(tmp_path, program=[tmp_path / "script.py"])
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["2 1", "2 1"]


def test_a_process_that_fails_alone_ends_the_run(tmp_path, capfd):
    script = """
import torch
from sio.support import processes

processes.join(torch.device("cpu"))
processes.on_main(lambda: processes.count() / 0 if processes.count() == 2 else None)
print("went on")
"""
    (tmp_path / "script.py").write_text(script)
    with pytest.raises(subprocess.CalledProcessError):  # and not the timeout
        torchrun(program=[tmp_path / "script.py"])
    output = capfd.readouterr()
    assert "ZeroDivisionError" in output.err and "went on" not in output.out
