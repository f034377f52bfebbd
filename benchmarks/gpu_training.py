"""python -m benchmarks.gpu_training DEVICE: the commands from end to end, on a small random model."""

import json
import logging
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

import sio
from benchmarks.sizes import SIZES, save_random_model
from sio.losses.precision import relative_error
from sio.storage.run import Run, read_tensors
from sio.support.progress import log
from sio.training.batch import Batch

_SHORT = {"rollout.iterations": 12, "validation.questions": 8, "optimizer.learning_rate": 0.01}
_SAMPLED = {"rollout.iterations": 2, "validation.questions": 2, "validation.max_new_tokens": 12}
_SAMPLED |= {"rollout.max_new_tokens": 12, "rollout.questions": 2}


class FallBacks(logging.Handler):
    """Keeps the warnings that a fast path was given up."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.found: set[str] = set()
        log.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if "(slower)" in record.getMessage():
            self.found.add(record.getMessage())


def report(**figures: Any) -> None:
    print(json.dumps(figures))


def _stop_and_resume(model: str, out: Path, **options: Any) -> None:
    backward, steps = Batch.backward, count()

    def stopping(*arguments: Any, **keywords: Any) -> Any:
        if next(steps) == 5:
            raise KeyboardInterrupt
        return backward(*arguments, **keywords)

    try:
        with patch.object(Batch, "backward", stopping):
            sio.train(model, out=out, **options)
    except KeyboardInterrupt:
        sio.train(model, out=out, **options)
    else:
        raise AssertionError("The run was not stopped.")


def _weights(run: Path) -> torch.Tensor:
    tensors = read_tensors(Run(run).checkpoint(_SHORT["rollout.iterations"]))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def _probabilities(model: Path, **options: Any) -> torch.Tensor:
    records = sio.evaluate(model, limit=16, dtype="float32", **options).records
    return torch.tensor([[*own.probabilities.values()] for record in records for own in record.variants])


def check(device: str, folder: Path) -> None:
    tiny, fall_backs = SIZES["tiny"], FallBacks()
    model = save_random_model(replace(tiny, shape=tiny.shape | {"head_dim": 64}), folder / "base")
    labels = ["negative", "positive"]
    task = sio.Task(
        data=[{"text": f"{n} {labels[n % 2]}", "label": labels[n % 2]} for n in range(200)], shots=3
    )
    options = {"task": task, "settings": _SHORT, "device": device, "dtype": "float32"}
    sio.train(model, out=folder / "whole", **options)
    _stop_and_resume(model, folder / "resumed", **options)
    resumed = relative_error(_weights(folder / "resumed"), _weights(folder / "whole"))
    sio.export(folder / "whole", out=folder / "export")
    there = _probabilities(folder / "whole", task=task, device=device)
    exported = float((there - _probabilities(folder / "export", task=task, device="cpu")).abs().max())
    report(resumed_weights_error=resumed, exported_probabilities_error=exported)

    learnt = sio.train(model, out=folder / "bfloat16", **options | {"dtype": "bfloat16"})
    report(bfloat16_accuracy=[learnt.before["accuracy"], learnt.after["accuracy"]])
    sums = [{"question": f"{a} + {b}?", "answer": f"#### {a + b}"} for a in range(10) for b in range(10)]
    sio.train(
        model, data=sums, shots=2, settings=_SAMPLED, device=device, dtype="bfloat16", out=folder / "sums"
    )
    report(sampled_run="finished", fall_backs=sorted(fall_backs.found))
    assert resumed < 1e-2 and exported < 1e-3 and not fall_backs.found
    assert learnt.after["self_inconsistency"] < learnt.before["self_inconsistency"]


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        check(sys.argv[1], Path(scratch))
