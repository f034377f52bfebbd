"""This module observes what a release does, through the public interface alone.

The files beside this one were written by commit 9209f38, with `python tests/released/observe.py`. Never
write them again: they are what later code is held to.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import sio

HERE = Path(__file__).parent
SHORT = {
    "adapter.rank": 1,
    "rollout": {"iterations": 2, "questions": 3, "samples": 2, "max_new_tokens": 24},
    "optimizer": {"epochs": 2, "groups": 2, "learning_rate": 0.003},
    "validation": {"questions": 2, "variants": 2, "samples": 1, "max_new_tokens": 4},
    "sampler.engine": "local",
}
_ANY_TASK = ["attention-only", "gspo", "sft", "sft-si", "sio", "sio-no-di", "sio-no-si", "sio-no-value-head"]
_PAPERS = ["paper", "paper-gemma-3-4b", "paper-qwen3-4b", "small-gsm8k"]
RUNS = [
    *(f"{recipe} reviews" for recipe in [*_ANY_TASK, "labelled", "unlabelled", "default"]),
    *(f"{recipe} sums" for recipe in [*_ANY_TASK, *_PAPERS, "default"]),
    *(f"{recipe} {data} no-labels" for recipe in ("default", "sio") for data in ("reviews", "sums")),
    "gspo reviews no-labels",
    "default options",
    "default options no-labels",
]
STOPPED = ["paper sums", "sio reviews", "labelled reviews", "unlabelled reviews"]
NOISES = ["order", "case,space", "options", "order,options,case,space,shout"]


def furnish(folder):
    shutil.copytree(HERE.parent / "stored" / "format-1" / "base", folder / "base")
    (folder / "base" / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [1, *range(330, 352)]})
    )
    tables = {
        "reviews": [
            {"text": f"{n} it is {w}", "label": w} for n, w in enumerate(["good", "bad", "bad"] * 20)
        ],
        "sums": [{"question": f"{n} + 7?", "answer": f"#### {n + 7}"} for n in range(60)],
        "options": [
            {
                "question": f"Which goes with {n} here?",
                "choices": ["red", f"{n}", "none"],
                "answer": "ABC"[n % 3],
            }
            for n in range(60)
        ],
    }
    for name, rows in tables.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(folder, run, **options):
    recipe, data, *no_labels = run.split()
    task = sio.Task(data=folder / f"{data}.jsonl", shots=3)
    recipe = None if recipe == "default" else recipe
    return sio.train(folder / "base", recipe=recipe, task=task, no_labels=bool(no_labels), **options)


def settings(folder, run):
    # The tiny model's context has no room for the paper's responses.
    fits = {"rollout.max_new_tokens": 9, "validation.max_new_tokens": 9} if run.startswith("paper") else {}
    observed = train(folder, run, dry_run=True, settings=fits).settings
    return json.loads(json.dumps(observed).replace(str(folder), "$HERE"))


def sketch(tensors):
    """Three random projections: equal for equal tensors, and small enough to store."""
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors]).double()
    waves = torch.arange(len(flat), dtype=torch.float64).square() * torch.tensor([[0.7], [1.3], [2.9]])
    return (waves.sin() @ flat).tolist()


def steps(folder, run, stop_at=None):
    """Each step's line of the log, with its gradient; and the weights at the end."""
    gradients = []
    calls = count()
    out = folder / run.replace(" ", "-")

    def watch(optimizer, *_):
        if next(calls) == stop_at:
            raise KeyboardInterrupt
        gradients.append(sketch(tensor.grad for tensor in optimizer.param_groups[0]["params"]))

    with register_optimizer_step_pre_hook(watch):
        train(folder, run, settings=SHORT, dtype="float32", device="cpu", out=out)
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    state = load_file(out / "state.safetensors")
    return {
        "log": [{k: v for k, v in line.items() if k != "event"} for line in lines if line["event"] == "step"],
        "gradients": gradients,
        "weights": sketch(state[name] for name in sorted(state) if name.startswith("weights/")),
    }


def shout(text, rng):
    return text + "!" * rng.randrange(4)


def prompts(folder, noise):
    kinds = [shout if kind == "shout" else kind for kind in noise.split(",")]
    task = sio.Task(data=folder / "options.jsonl", shots=3, noise=kinds)
    records = sio.evaluate(folder / "base", task=task, limit=1, controls=False).records
    return [variant.prompt for variant in records[0].variants]


def _pin(folder):
    furnish(folder)
    pinned = {
        "settings": {run: settings(folder, run) for run in RUNS},
        "steps": {run: steps(folder, run) for run in RUNS},
        "prompts": {noise: prompts(folder, noise) for noise in NOISES},
    }
    for name, values in pinned.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
        (HERE / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for run in STOPPED:
        name = run.replace(" ", "-")
        shutil.rmtree(folder / name)
        with suppress(KeyboardInterrupt):
            steps(folder, run, stop_at=5)
        kept = shutil.copytree(folder / name, HERE / "stopped" / name, ignore=shutil.ignore_patterns(".*"))
        (kept / "run.json").write_text((kept / "run.json").read_text().replace(str(folder), "$HERE"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        _pin(Path(temporary))
