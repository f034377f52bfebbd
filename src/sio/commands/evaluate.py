"""`sio eval`: everything that can be checked without weights is checked first."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sio.backends.local import Engine, Sampling
from sio.backends.server import Server
from sio.data.task import Task
from sio.evaluation.audit import Audit, Subject
from sio.evaluation.gates import parse_requirements, unmet
from sio.evaluation.intervals import estimate_all
from sio.evaluation.local import LocalSubject
from sio.evaluation.plan import Plan
from sio.evaluation.protocol import Protocol
from sio.evaluation.sampling_noise import sampling_controls
from sio.evaluation.selection import choose_questions, choose_task
from sio.evaluation.served import ServedSubject
from sio.evaluation.warnings import warnings_for
from sio.folders.evaluation import REPORT, Evaluation, EvaluationFolder
from sio.folders.records import Record
from sio.folders.run import Run
from sio.model.settings import Dtype, Memory
from sio.model.source import Source
from sio.reports.pages import write_evaluation_report
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import locked
from sio.support.progress import log
from sio.support.settings import given

# A server cannot score labels, so it is asked for one as it would be in production.
_LABELS_FROM_A_SERVER = {"samples": 1, "temperature": 0.0, "max_new_tokens": 64}


def evaluate(
    model: str | Path,
    *,
    out: str | Path | None = None,
    task: str | Path | Task | None = None,
    variants: int | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    responses_from: str | Path | None = None,
    controls: bool = True,
    require: str | Iterable[str] = (),
    base_url: str | None = None,
    concurrency: int = 8,
    sampler: Engine = "local",
    vllm: Mapping[str, Any] | None = None,
    batch_tokens: int | None = None,
    dtype: Dtype = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **task_settings: Any,
) -> Evaluation | Plan:
    """Measures how much `model`'s answers differ between variants, and stores the result in `out` if given.

    `task_settings` are the fields of `sio.Task`, such as `data`, `labels` and `shots`. With `base_url`,
    `model` is a served model's name. The same call again resumes. A dry run returns the `Plan`, and loads
    no weights.
    """
    requirements = parse_requirements(require)
    asked = given(variants=variants, samples=samples, temperature=temperature, max_new_tokens=max_new_tokens)
    protocol, memory = Protocol.parse(asked), Memory.parse(given(batch_tokens=batch_tokens))
    sampling = Sampling.parse(given(engine=sampler, vllm=vllm or None))
    if base_url is not None and responses_from is not None:
        raise UserError("--responses-from scores text with the model's weights, which a server keeps.")
    run = Run(Path(model)) if base_url is None and Run.exists(Path(model)) else None
    data = choose_task(run, task, Task.of(**task_settings), trust_remote_code)
    if base_url is not None and data.task.kind == "choice":
        data = replace(data, task=data.task.replace(kind="generation"))
        protocol = Protocol.parse(_LABELS_FROM_A_SERVER | asked)
    data.announce()
    questions, left_out = choose_questions(data, run, limit, seed)
    audit = Audit(data, questions, protocol, seed, controls)
    subject: Subject
    if base_url is not None:
        subject = ServedSubject(audit, Server(base_url, str(model), concurrency))
    else:
        subject = LocalSubject(audit, Source(model, trust_remote_code), device, dtype, memory, sampling)
        if responses_from is not None:
            subject.borrow_responses(responses_from)
    settings = subject.settings | {
        "task": data.task.model_dump(mode="json"),
        "protocol": protocol.model_dump(),
        "limit": limit,
        "seed": seed,
        "data_fingerprint": data.fingerprint(),
        "responses_from": responses_from and str(Path(responses_from).resolve()),
        "left_out": left_out,
    }
    if dry_run:
        return subject.plan(settings)

    folder = None if out is None else EvaluationFolder(Path(out))
    with ExitStack() as stack:
        if folder is not None:
            processes.on_main(lambda: stack.enter_context(locked(folder.path)))
            processes.on_main(lambda: folder.begin(settings, overwrite))
        records = _records(subject, len(questions), folder)
        metrics = estimate_all(records)
        warnings = [*data.warnings, *warnings_for(records, metrics), *subject.warnings]
        if left_out:
            warnings.append(f"Left out {len(left_out)} questions that the run was trained on.")
        failed = unmet(requirements, metrics)
        evaluation = Evaluation(metrics, warnings, records, settings, sampling_controls(records), failed)
        if folder is not None:
            processes.on_main(lambda: write_evaluation_report(folder.path / REPORT, evaluation))
            processes.on_main(lambda: folder.finish(evaluation))
    return evaluation


def _records(subject: Subject, questions: int, folder: EvaluationFolder | None) -> list[Record]:
    """Those that the folder holds, then the rest, each stored as it comes."""
    records = processes.gather(folder.records() if folder and processes.is_main() else [])
    if folder and records:
        log.info("%s already holds %d of the %d questions.", folder.path, len(records), questions)
    for batch in subject.measure(len(records)) if len(records) < questions else ():
        records += batch
        if folder is not None:
            processes.on_main(partial(folder.append, batch))
    return records
