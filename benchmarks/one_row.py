"""The `row` benchmarks answer SST-2 rows one at a time, with the model loaded and a saved bias taken out."""

import json
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import sio
from benchmarks.audit import sst2_task
from benchmarks.sizes import BenchmarkSize
from benchmarks.timing import Contenders, Workload
from sio.data.dataset import load_task
from sio.inference.remedies import wording_digest
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource
from sio.prompts.question import Question
from sio.storage.remedy import Calibration, SavedRemedy

_MAX_ROWS = 50


def with_sio(size: BenchmarkSize, has_demonstrations: bool) -> Workload:
    rows = _rows(size)
    with TemporaryDirectory() as folder:
        task = _task(size, folder, has_demonstrations)
        remedy = Path(folder, "remedy.json")
        _without_effect(size, task).write(remedy)
        predictor = sio.Predictor(
            size.model, task=task, remedy=remedy, device=size.device, dtype=size.dtype_name
        )
        predictor(rows[0])
    return Workload(lambda: [task.labels.index(predictor(row).answer) for row in rows])


def with_a_forward_pass(size: BenchmarkSize, has_demonstrations: bool) -> Workload:
    """It gets each prompt as tokens, and reads only the logits of the labels' first tokens."""
    model = size.load_model()
    with TemporaryDirectory() as folder:
        encoder = PromptEncoder(ModelSource(size.model), load_task(_task(size, folder, has_demonstrations)))
    questions = [Question(row["sentence"].strip()) for row in _rows(size)]
    prompts = [encoder.tokenize_question(question, 1, 0, "row").ids[0] for question in questions]
    first_tokens = [label[0] for label in encoder.labels]

    @torch.no_grad()
    def answer(prompt: tuple[int, ...]) -> int:
        ids = torch.tensor([prompt], device=size.device)
        return int(model(ids, logits_to_keep=1, use_cache=False).logits[0, -1, first_tokens].argmax())

    return Workload(lambda: list(map(answer, prompts)))


def _rows(size: BenchmarkSize) -> list[dict[str, Any]]:
    with (size.sst2 / "test.jsonl").open() as lines:
        return [json.loads(line) for line in islice(lines, min(size.questions, _MAX_ROWS))]


def _task(size: BenchmarkSize, folder: str, has_demonstrations: bool) -> sio.Task:
    task = sst2_task(size, folder).replace(data=size.sst2 / "test.jsonl", test_data=None)
    return task if has_demonstrations else task.replace(demos=None, shots=0)


def _without_effect(size: BenchmarkSize, task: sio.Task) -> SavedRemedy:
    """A bias of zero costs what any other does, and leaves the answers comparable."""
    calibration = Calibration(label_shifts=[dict.fromkeys(task.labels, 0.0)])
    prompt = wording_digest(load_task(task), 0)
    return SavedRemedy(name="check", variants=1, calibration=calibration, model=size.model, prompt=prompt)


def benchmarks(size: BenchmarkSize) -> dict[str, Contenders]:
    contenders: dict[str, Contenders] = {}
    for name, has_demonstrations in {"row": True, "row-zero-shot": False}.items():
        contenders[name] = {
            "sio": partial(with_sio, has_demonstrations=has_demonstrations),
            "a forward pass": partial(with_a_forward_pass, has_demonstrations=has_demonstrations),
        }
    return contenders if size.sst2 else {name: {} for name in contenders}
