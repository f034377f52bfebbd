"""Doing one job with `sio train` and `sio eval`, which both resume."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from sio.commands.evaluate import evaluate
from sio.commands.train import train
from sio.data.dataset import load_task
from sio.data.task import Task, anchored
from sio.evaluation.metrics import METRICS
from sio.evaluation.results import Evaluation
from sio.prompts.question import Question, sample
from sio.support.files import read_text, write_jsonl, write_text
from study.generation.plan import Job

_KEPT = (
    *("accuracy", "worst_variant_accuracy", "best_variant_accuracy", "vote_accuracy", "contains_answer"),
    *("flip_rate", "decisive_flip_rate", "field_flip_rate", "jaccard_distance", "self_inconsistency"),
)
# The exam comes after the last step, so a run's own validation is kept as small as it can be.
_UNWATCHED = {"questions": 1, "variants": 2, "every": 10**9}


class Result(BaseModel):
    """It holds no text of the data."""

    job: Job
    tokens: int
    """Through the model in training, the teacher's included. One with a gradient counts twice."""
    scores: dict[str, list[float | None]]
    """Each metric, question by question."""


def do(job: Job, data: Path, runs: Path, device: str) -> Result:
    exam, arm, task = job.exam, job.arm, Task.parse(anchored(job.exam.task, data))
    common: dict[str, Any] = {"dtype": "float32", "device": device}
    model, counter = exam.model, runs / f"{job.run_key}.tokens"
    if arm.recipe is not None:
        settings, folder = arm.set | {"validation": _UNWATCHED}, runs / job.run_key
        with _counting(counter):
            train(model, recipe=arm.recipe, task=task, settings=settings, seed=job.seed, out=folder, **common)
        model = str(folder)
    questions = sample(load_task(task).test, exam.questions, 0)
    if arm.reranker is not None:
        file = runs / f"{job.key}.jsonl"
        write_jsonl(file, _top_items(arm.reranker, task, questions))
        task = task.replace(test_data=str(file))
        questions = sorted(load_task(task).test, key=lambda question: question.row["number"])
    evaluation = evaluate(
        model,
        task=task,
        limit=exam.questions,
        max_new_tokens=exam.max_new_tokens,
        controls=False,
        out=runs / f"{job.key}-exam",
        **common,
    )
    assert isinstance(evaluation, Evaluation)
    by_key = {record.key: record for record in evaluation.records}
    values = {name: METRICS[name].values([by_key[own.key] for own in questions]) for name in _KEPT}
    scores = {name: [None if v != v else float(f"{v:.4g}") for v in own] for name, own in values.items()}
    return Result(
        job=job,
        tokens=int(read_text(counter)) if arm.recipe else 0,
        scores={name: own for name, own in scores.items() if set(own) != {None}},
    )


@contextmanager
def _counting(file: Path) -> Iterator[None]:
    """Adds to the count in `file`. The base weights are frozen, so both ways cost the same."""
    total = int(read_text(file)) if file.exists() else 0

    def count(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal total
        if isinstance(module, nn.Embedding):
            total += inputs[0].numel() * (1 + torch.is_grad_enabled())

    try:
        with nn.modules.module.register_module_forward_pre_hook(count):
            yield
    finally:
        write_text(file, str(total))


@torch.no_grad()
def _top_items(reranker: str, task: Task, questions: Sequence[Question]) -> Iterator[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(reranker)
    model = AutoModelForSequenceClassification.from_pretrained(reranker)
    (asked,), (listed,) = task.input or (), task.reorder or ()
    for number, question in enumerate(questions):
        items = list(question.items)
        pairs = tokenizer([question.row[asked]] * len(items), items, padding=True, return_tensors="pt")
        yield {**question.row, listed: [items[model(**pairs).logits.argmax()]], "number": number}
