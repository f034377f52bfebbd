import gc
import itertools
import json
import random
import socket
import subprocess
import sys
from functools import cache

import pytest
import torch
from hypothesis import settings
from safetensors.torch import load_file

import sio
from sio.cli import main
from sio.model import hardware, merging, sentence_encoder
from sio.model.packed import cpu_attention, onednn
from sio.model.settings import DEFAULT_ENCODER
from sio.support.progress import log as logger
from sio.training.batch import Batch

import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny tensors gain nothing from more

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
QUICK = {"rollout.iterations": 4, "rollout.questions": 4, "validation.questions": 8, "validation.every": 2}
QUICK_GENERATION = QUICK | {
    "rollout.iterations": 2,
    "rollout.samples": 3,
    "rollout.max_new_tokens": 30,
    "validation.max_new_tokens": 30,
    "validation.questions": 3,
    "optimizer.groups": 3,
    "optimizer.epochs": 2,
}


def pytest_collection_finish():
    """The imported libraries hold millions of objects, which each full garbage collection would visit."""
    gc.freeze()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def weights(folder):
    tensors = load_file(folder / "state.safetensors")
    return {name: tensor for name, tensor in tensors.items() if name.startswith("weights/")}


def log(folder, event):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def torchrun(*arguments, program=("-m", "sio"), stderr=None):
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-m", *launcher, f"--master-port={free_port()}", *program, *arguments]
    subprocess.run([*command, "--dtype=float32", "--device=cpu"], check=True, timeout=600, stderr=stderr)


def review_rows(count=200):
    rng = random.Random(0)
    labels = [rng.choice(["good", "bad"]) for _ in range(count)]
    return [{"text": f"{number} it is {label}", "label": label} for number, label in enumerate(labels)]


@pytest.fixture(scope="session", autouse=True)
def plain_hardware():
    """`auto` means float32 on the CPU, so results are the same on every machine. Tests name any other."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "_best_device", lambda: "cpu")
        patch.setattr(hardware, "_has_bfloat16", lambda device: False)
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        yield


@pytest.fixture(scope="session", autouse=True)
def tiny_encoder(tmp_path_factory):
    """It takes the usual one's place, so that no test downloads that."""
    load, folder = (
        sentence_encoder._load,
        cache(lambda: str(tiny.save_encoder(tmp_path_factory.mktemp("encoder")))),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sentence_encoder, "_load", lambda name: load(folder() if name == DEFAULT_ENCODER else name)
        )
        yield


@pytest.fixture
def with_onednn(monkeypatch):
    """Tiny weights take the route that real ones take on an AMD processor with AVX-512."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("PyTorch was built without oneDNN")
    monkeypatch.setattr(onednn, "_HAS_AVX512", True)
    monkeypatch.setattr(onednn, "_MIN_WEIGHT_ELEMENTS", 0)
    monkeypatch.setattr(onednn, "_MAX_ROWS", float("inf"))
    monkeypatch.setattr(merging, "_SHORT_RESPONSE", 0)
    monkeypatch.setattr(cpu_attention, "_has_slow_blas", lambda: True)
    monkeypatch.setattr(cpu_attention, "_MIN_HEAD_SIZE", 0)


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "reviews.jsonl", review_rows())


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    rows = [
        {"question": f"{a} + {b}?", "answer": f"#### {a + b}"} for a in range(0, 50, 5) for b in range(10)
    ]
    return write_rows(tmp_path_factory.mktemp("data") / "sums.jsonl", rows)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), stop_ids=[1, *range(330, 352)])


@pytest.fixture(scope="session")
def run(tmp_path_factory, base, reviews):
    settings = QUICK | {"optimizer.learning_rate": 0.01}
    return sio.train(
        base, data=reviews, shots=3, settings=settings, out=tmp_path_factory.mktemp("run")
    ).folder


@pytest.fixture
def interrupt(monkeypatch):
    """`interrupt(n)` is Ctrl-C at the n-th step from now, counted from 0."""

    def at(step):
        backward, calls = Batch.backward, itertools.count()

        def interrupted(*args, **kwargs):
            if next(calls) == step:
                raise KeyboardInterrupt
            return backward(*args, **kwargs)

        monkeypatch.setattr(Batch, "backward", interrupted)

    return at


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the real entry point in this process. Returns the exit code and all that it printed."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["sio", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    yield invoke
    logger.handlers, logger.propagate = [], True
