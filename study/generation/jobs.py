"""Doing one job: a run of `sio train`, which resumes, and then a greedy exam."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from sio.backends.local import LocalBackend, LocalModel
from sio.commands.train import train
from sio.data.dataset import load_task
from sio.evaluation.metrics import METRICS
from sio.inference.runner import Runner
from sio.model.prompt_encoder import PromptEncoder
from sio.model.settings import MemoryConfig, SamplerConfig
from sio.model.source import ModelSource
from sio.prompts.lists import Item, with_items, without_list
from sio.prompts.question import Question, sample
from sio.storage.evaluation import EvalConfig
from sio.storage.records import Record
from sio.storage.run import Run
from sio.support.files import read_text, write_jsonl, write_text
from study.generation.derived import task_of
from study.generation.plan import Job
from study.generation.reranker import Reranker

_KEPT = (
    *("accuracy", "worst_variant_accuracy", "best_variant_accuracy", "vote_accuracy", "contains_answer"),
    *("field_accuracy", "valid_json_share"),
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
    clusters: list[str | None] | None = None


def do(job: Job, data: Path, runs: Path, device: str) -> Result:
    exam, arm, counter = job.exam, job.arm, runs / f"{job.run_key}.tokens"
    if arm.recipe is None:
        source = ModelSource(exam.model)
    else:
        task, folder = task_of(exam.task, data, runs), runs / job.run_key
        own = Path(__file__).with_name(f"{arm.recipe}.toml")
        with _counting(counter):
            train(
                exam.model,
                recipe=own if own.exists() else arm.recipe,
                task=task,
                settings=arm.set | {"validation": _UNWATCHED},
                seed=job.seed,
                dtype=exam.dtype,
                device=device,
                out=folder,
            )
        source = Run(folder).source()
    records = _examined(
        job, LocalModel.of(source, device, exam.dtype, MemoryConfig(), SamplerConfig()), data, runs
    )
    values = {name: METRICS[name].values(records) for name in _KEPT}
    scores = {name: [None if v != v else float(f"{v:.4g}") for v in own] for name, own in values.items()}
    return Result(
        job=job,
        tokens=int(read_text(counter)) if arm.recipe else 0,
        scores={name: own for name, own in scores.items() if set(own) != {None}},
        clusters=[record.cluster for record in records] if any(r.cluster for r in records) else None,
    )


def _examined(job: Job, model: LocalModel, data: Path, runs: Path) -> list[Record]:
    exam = job.exam
    loaded = load_task(task_of(exam.task | exam.tested, data, runs))
    questions = sample(getattr(loaded, exam.split), exam.questions, 0)
    if job.arm.reranker is not None:
        questions = list(_top_items(job.arm.reranker, questions))
    protocol = EvalConfig(
        variants=exam.variants or max(2, *(len(question.items) for question in questions)),
        balanced=exam.variants is None,
        samples=1,
        temperature=0.0,
        max_new_tokens=exam.max_new_tokens,
    )
    runner = Runner(LocalBackend(model, PromptEncoder(model.source, loaded)), loaded, protocol, 0)
    cases, _ = runner.cases(questions, exam.per_draw)
    records = [record for batch in runner.measure(cases, "Examining") for record in batch]
    write_jsonl(runs / f"{job.key}.jsonl", (record.model_dump(exclude_defaults=True) for record in records))
    return records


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


def _top_items(name: str, questions: Sequence[Question]) -> Iterator[Question]:
    reranker = Reranker(name)
    for question in questions:
        best = reranker.ranked(without_list(question), question.items)[0]
        yield with_items(question, [Item(question, best)])
