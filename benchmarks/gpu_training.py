"""`python -m benchmarks.gpu_training DEVICE` trains, resumes and exports a small random model."""

import json
import logging
import shutil
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from transformers import GenerationConfig

import sio
from benchmarks.sizes import SIZES, save_random_model
from sio.losses.precision import relative_error
from sio.storage.run import LOG, Run, read_tensors
from sio.support.files import read_jsonl
from sio.support.progress import log
from sio.training.batch import Batch

_CHOICE_SETTINGS = {"rollout.iterations": 12, "validation.questions": 8, "optimizer.learning_rate": 0.01}
_SAMPLING_SETTINGS = {
    "rollout.iterations": 2,
    "rollout.questions": 2,
    "rollout.max_new_tokens": 12,
    "validation.questions": 2,
    "validation.max_new_tokens": 12,
}
_STOP_TOKENS = [0, *range(768, 1024)]
"""A quarter of the vocabulary, so that a random model's responses end. Only those are trained on."""
_INTERRUPTED_STEP = 5
_MAX_RESUMED_ERROR = 1e-2
_MAX_EXPORTED_ERROR = 1e-3


class FallbackLog(logging.Handler):
    """Collects sio's warnings that it gave up a fast path."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: set[str] = set()
        log.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if "(slower)" in record.getMessage():
            self.messages.add(record.getMessage())

    def check_none(self) -> None:
        print_figures(fallbacks=sorted(self.messages))
        assert not self.messages, "A fast path was given up."


def print_figures(**figures: Any) -> None:
    print(json.dumps(figures))


def check_resume_and_export(model: str, device: str, folder: Path) -> None:
    """A resumed run must reach the same weights, and its export must give the same probabilities on a CPU."""
    options = _choice_training(device, "float32")
    sio.train(model, out=folder / "whole", **options)
    _train_with_interruption(model, folder / "resumed", **options)
    resumed_error = relative_error(_last_weights(folder / "resumed"), _last_weights(folder / "whole"))

    sio.export(folder / "whole", out=folder / "export")
    from_run = _label_probabilities(folder / "whole", device)
    from_export = _label_probabilities(folder / "export", "cpu")
    exported_error = float((from_run - from_export).abs().max())

    print_figures(resumed_weights_error=resumed_error, exported_probabilities_error=exported_error)
    assert resumed_error < _MAX_RESUMED_ERROR, "The resumed run reached other weights."
    assert exported_error < _MAX_EXPORTED_ERROR, "The export gives other probabilities."


def check_bfloat16(model: str, device: str, folder: Path) -> None:
    run = sio.train(model, out=folder / "bfloat16", **_choice_training(device, "bfloat16"))
    print_figures(bfloat16_accuracy=[run.before["accuracy"], run.after["accuracy"]])
    assert run.after["self_inconsistency"] < run.before["self_inconsistency"], "Training changed nothing."


def check_sampling(model: str, device: str, folder: Path) -> None:
    model = shutil.copytree(model, str(folder / "stopping"))
    GenerationConfig(eos_token_id=_STOP_TOKENS).save_pretrained(model)
    sums = [{"question": f"{a} + {b}?", "answer": f"#### {a + b}"} for a in range(10) for b in range(10)]
    # The sums have few answers, so they would be inferred as a choice task, which samples nothing.
    task = sio.Task(data=sums, shots=2, kind="generation", answer="math")
    out = folder / "sums"
    sio.train(
        model, recipe="sio", task=task, settings=_SAMPLING_SETTINGS, device=device, dtype="bfloat16", out=out
    )
    lines = [line for _, line in read_jsonl(out / LOG)]
    # An iteration logs the mean reward of its sampled responses only if it has some.
    sampled_iterations = sum(line["event"] == "iteration" and "accuracy_reward" in line for line in lines)
    steps = sum(line["event"] == "step" for line in lines)
    print_figures(sampled_iterations=sampled_iterations, steps_on_samples=steps)
    assert sampled_iterations == _SAMPLING_SETTINGS["rollout.iterations"], "An iteration sampled nothing."
    assert steps >= sampled_iterations, "The sampled responses were not trained on."


def _choice_task() -> sio.Task:
    labels = ["negative", "positive"] * 100
    rows = [{"text": f"{number} {label}", "label": label} for number, label in enumerate(labels)]
    return sio.Task(data=rows, shots=3)


def _choice_training(device: str, dtype: str) -> dict[str, Any]:
    return {
        "recipe": "labelled",
        "task": _choice_task(),
        "settings": _CHOICE_SETTINGS,
        "device": device,
        "dtype": dtype,
    }


def _train_with_interruption(model: str, out: Path, **options: Any) -> None:
    backward = Batch.backward
    steps = count()

    def interrupting_backward(*args: Any, **kwargs: Any) -> Any:
        if next(steps) == _INTERRUPTED_STEP:
            raise KeyboardInterrupt
        return backward(*args, **kwargs)

    try:
        with patch.object(Batch, "backward", interrupting_backward):
            sio.train(model, out=out, **options)
    except KeyboardInterrupt:
        sio.train(model, out=out, **options)
    else:
        raise AssertionError("The run was not interrupted.")


def _last_weights(run: Path) -> torch.Tensor:
    tensors = read_tensors(Run(run).checkpoint(_CHOICE_SETTINGS["rollout.iterations"]))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def _label_probabilities(model: Path, device: str) -> torch.Tensor:
    evaluation = sio.evaluate(model, task=_choice_task(), limit=16, dtype="float32", device=device)
    variants = [variant for record in evaluation.records for variant in record.variants]
    return torch.tensor([list(variant.probabilities.values()) for variant in variants])


def main(device: str) -> None:
    fallbacks = FallbackLog()
    tiny = SIZES["tiny"]
    size = replace(tiny, shape=tiny.shape | {"head_dim": 64})  # a GPU's attention kernels need wider heads
    with TemporaryDirectory() as name:
        folder = Path(name)
        model = save_random_model(size, folder / "base")
        check_resume_and_export(model, device, folder)
        check_bfloat16(model, device, folder)
        check_sampling(model, device, folder)
    fallbacks.check_none()


if __name__ == "__main__":
    main(sys.argv[1])
