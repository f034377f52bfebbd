"""Each method, from a job's rows to its answers: for each test row, a label's number in each order."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans2, vq
from scipy.special import log_softmax

from sio.commands.evaluate import evaluate
from sio.commands.train import train
from sio.data.task import Task
from sio.evaluation.results import Evaluation
from sio.model import sentence_encoder
from sio.model.settings import DEFAULT_ENCODER
from sio.support.files import write_jsonl
from study.few_labels.plan import Rows

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Answers = dict[str, np.ndarray]
"""By method, since one arm may give several."""


def _task(rows: Rows, folder: Path) -> Task:
    files = {"demos": rows.examples, "data": rows.pool, "test_data": rows.test}
    for name, own in files.items():
        cells = ({"text": q.text, "label": "" if name == "data" else q.target} for q in own)
        write_jsonl(folder / f"{name}.jsonl", cells)
    paths: dict[str, Any] = {name: folder / f"{name}.jsonl" for name in files}
    return Task.of(**paths, labels=rows.labels, input="text", target="label")


def _log_probs(model: str | Path, rows: Rows, task: Task, out: Path) -> np.ndarray:
    """[rows, orders, labels]"""
    found = evaluate(model, task=task, controls=False, dtype="float32", out=out)
    assert isinstance(found, Evaluation)
    by_key = {record.key: record.variants for record in found.records}
    shares = [[[(v.probabilities or {})[x] for x in rows.labels] for v in by_key[q.key]] for q in rows.test]
    return np.log(np.maximum(shares, 1e-30))


def _untrained(model: str, rows: Rows, folder: Path) -> Answers:
    scores = _log_probs(model, rows, _task(rows, folder), folder / "base")
    calibrated = log_softmax(scores - scores.mean(0), -1)
    return {
        "Base model": scores.argmax(-1),
        "A vote": np.exp(scores).mean(1, keepdims=True).argmax(-1),
        "Batch calibration and a vote": np.exp(calibrated).mean(1, keepdims=True).argmax(-1),
    }


def _trained(recipe: str, model: str, rows: Rows, folder: Path) -> Answers:
    task = _task(rows, folder)
    train(model, recipe=recipe, task=task, dtype="float32", out=folder / recipe)
    return {f"`{recipe}`": _log_probs(folder / recipe, rows, task, folder / f"{recipe}-exam").argmax(-1)}


def _k_means(title: str, name: str, model: str, rows: Rows, folder: Path) -> Answers:
    """Started at each class's examples and name."""
    groups = [[q.text for q in own] for own in (rows.pool, rows.test, rows.examples)]
    groups.append([label.replace("_", " ") for label in rows.labels])
    vectors = sentence_encoder.embed(name, [text for own in groups for text in own])
    assert vectors is not None
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    pool, test, examples, names = np.split(vectors, np.cumsum(list(map(len, groups)))[:-1])
    targets = np.array([question.target for question in rows.examples])
    starts = [
        np.vstack([examples[targets == x], own]).mean(0) for x, own in zip(rows.labels, names, strict=True)
    ]
    centres, _ = kmeans2(pool, np.array(starts), iter=30, minit="matrix")
    return {f"{title} and k-means": vq(test, centres)[0][:, None]}


def _setfit(model: str, rows: Rows, folder: Path) -> Answers:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    classifier = SetFitModel.from_pretrained(MINILM)
    labelled = [{"text": own.text, "label": rows.labels.index(own.target)} for own in rows.examples]
    settings = TrainingArguments(
        output_dir=str(folder), num_iterations=20, save_strategy="no", report_to="none"
    )
    Trainer(classifier, settings, Dataset.from_list(labelled)).train()
    return {"SetFit": np.asarray(classifier.predict([own.text for own in rows.test]))[:, None]}


ARMS: dict[str, Callable[[str, Rows, Path], Answers]] = {
    "sorted": partial(_trained, "sorted"),
    "unlabelled": partial(_trained, "unlabelled"),
    "untrained": _untrained,
    "minilm": partial(_k_means, "MiniLM", MINILM),
    "e5": partial(_k_means, "E5", DEFAULT_ENCODER),
    "setfit": _setfit,
}
