"""Whole commands on real engines: the paper's two model classes, two processes, and vLLM's server."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import sio
from sio.evaluation.results import Evaluation

import tiny
from conftest import QUICK, QUICK_GENERATION, free_port, log, review_rows, torchrun
from engine import ARGUMENTS, SHAPE

FLAGS = ["--sampler=vllm", *(f"--vllm={key}={json.dumps(value)}" for key, value in ARGUMENTS.items())]
GREEDY = {"variants": 2, "samples": 1, "temperature": 0, "max_new_tokens": 6, "limit": 6}
FAR = {"optimizer.learning_rate": 0.02}


def responses(evaluation):
    return [variant.responses for record in evaluation.records for variant in record.variants]


@contextmanager
def served(*arguments):
    port = free_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager"]
    flags += [f"--{key}={value}" for key, value in ARGUMENTS.items() if key != "enforce_eager"]
    # What `vllm serve` runs. That command needs a distribution named vllm, which this build is not.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
    with subprocess.Popen([*command, *arguments, *flags]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(1)
            assert server.poll() is None, "the server did not start"
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def test_two_processes_train_qwen3_each_with_its_own_engine(sums, tmp_path):
    base = tiny.save(tmp_path / "base", "qwen3", stop_ids=[1, *range(330, 352)], **SHAPE)
    # One validation question leaves a process with nothing to sample at first.
    settings = QUICK_GENERATION | FAR | {"validation.questions": 1}
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    torchrun(
        "train", f"--model={base}", f"--data={sums}", "--shots=2", f"--out={tmp_path}/run", *sets, *FLAGS
    )
    # Had a sync been missed, the probe would have stopped the run.
    assert [line["discarded"] < 1 for line in log(tmp_path / "run", "iteration")] == [True, True]
    assert sio.export(tmp_path / "run", out=tmp_path / "model").update > 1


def test_a_gemma3_run_answers_the_same_under_either_sampler(sums, tmp_path):
    base = tiny.save(tmp_path / "base", "gemma3", stop_ids=[1, *range(330, 352)], **SHAPE)
    run = sio.train(base, data=sums, shots=2, settings=QUICK_GENERATION | FAR, out=tmp_path / "run").folder
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in GREEDY.items()]
    command = ["eval", f"--model={run}", f"--out={tmp_path}/out", "--dtype=float32", *flags, *FLAGS]
    subprocess.run([sys.executable, "-m", "sio", *command], check=True)
    expected = responses(sio.evaluate(run, **GREEDY))
    assert responses(Evaluation.load(tmp_path / "out")) == expected
    assert responses(sio.evaluate(base, data=sums, shots=2, **GREEDY)) != expected


def readable(evaluation):
    """A random model emits broken UTF-8, which a server holds back and a tokenizer replaces."""
    return [text.replace("\ufffd", "").strip() for (text,) in responses(evaluation)]


def test_a_server_takes_both_exports_and_is_audited_like_the_runs(reviews, sums, tmp_path):
    def trained(model, name, **options):
        settings = QUICK | {"optimizer.learning_rate": 0.004}
        return sio.train(model, data=reviews, shots=3, settings=settings, out=tmp_path / name, **options)

    base = tiny.save(tmp_path / "base", "qwen3", **SHAPE)
    merged, adapter = tmp_path / "merged", tmp_path / "adapter"
    full = trained(base, "full").folder
    sio.export(full, out=merged)
    attention = trained(merged, "attention", recipe="attention-only").folder
    sio.export(attention, out=adapter, adapter=True)
    options = GREEDY | {"data": sums, "shots": 2}
    local = [readable(sio.evaluate(model, **options)) for model in (base, full, attention)]
    assert local[0] != local[1] != local[2] and any(local[1]) and any(local[2])
    lora = ["--enable-lora", f"--lora-modules=adapter={adapter}"]
    with served(f"--model={merged}", "--served-model-name=merged", *lora) as url:
        remote = [sio.evaluate(name, base_url=url, **options) for name in ("merged", "adapter")]
    assert list(map(readable, remote)) == local[1:]
    assert remote[0].metrics["self_inconsistency"].value is None
    assert not any("refused" in warning for warning in remote[0].warnings)


def test_an_exports_script_gets_nothing_but_labels_from_a_server(reviews, tmp_path):
    base, out = tiny.save(tmp_path / "base", "qwen3", **SHAPE), tmp_path / "model"
    sio.export(sio.train(base, data=reviews, shots=3, settings=QUICK, out=tmp_path / "run").folder, out=out)

    def answers(*script):
        texts = "".join(f"{row['text']}\n" for row in review_rows(12))
        return subprocess.check_output([sys.executable, *script], input=texts, text=True, cwd=out).split()

    with served(f"--model={out}") as url:
        held = answers("run_server.py", url)
        free = sio.predict(out, base_url=url, data=reviews, limit=12, max_new_tokens=8)
    assert len(held) == 12 and set(held) <= {"good", "bad"}
    assert set(free.answers) == {None}  # left to itself, a random model names no label
