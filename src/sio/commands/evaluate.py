"""`sio eval`: everything that can be checked without weights is checked first."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from sio.backends import Backend
from sio.backends.local import LocalBackend, LocalModel
from sio.backends.server import ServerBackend
from sio.commands.next_steps import Call, with_advice, write_best_order
from sio.data.dataset import TaskData
from sio.data.invalid_rows import leave_out
from sio.data.prompt import resumed
from sio.data.task import Task, TaskKeywords
from sio.evaluation.gates import parse_requirements, unmet
from sio.evaluation.metrics import estimate_all
from sio.evaluation.results import Evaluation, Plan
from sio.evaluation.sampling_noise import sampling_controls
from sio.evaluation.selection import (
    TrainingProvenance,
    choose_questions,
    choose_task,
    without_long_demonstrations,
)
from sio.evaluation.warnings import warnings_for
from sio.inference.recording import Case
from sio.inference.runner import Runner
from sio.model.given import Model, name_of
from sio.model.hardware import memory_advice
from sio.model.loaded import source_of
from sio.model.packed.prefix_tree import TokenIds
from sio.model.prompt_encoder import PromptEncoder
from sio.model.settings import Dtype, Engine, MemoryConfig, SamplerConfig
from sio.prompts.drawing import default_variant_count
from sio.prompts.question import Question
from sio.reports.pages import write_evaluation_report
from sio.storage import REPORT, locked
from sio.storage.evaluation import METRICS, REPLIES, EvalConfig, EvaluationFolder, EvaluationIdentity
from sio.storage.records import Record
from sio.storage.run import Run
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.seeds import digest

_MOST_BALANCED = 12


def evaluate(
    model: Model,
    *,
    tokenizer: object = None,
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
    revision: str | None = None,
    base: str | Path | None = None,
    base_url: str | None = None,
    concurrency: int = 8,
    timeout: float = 120,
    sampler: Engine = "local",
    vllm: Mapping[str, object] | None = None,
    batch_tokens: int | None = None,
    dtype: Dtype = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **task_settings: Unpack[TaskKeywords],
) -> Evaluation | Plan:
    """Measures how much `model`'s answers differ between variants, and stores the result in `out` if given.

    `task_settings` are the fields of `sio.Task`, such as `data`, `labels` and `shots`. With `base_url`,
    `model` is a served model's name. `revision` is a commit of a hub model, and `base` is where a run's base
    model has moved to. The same call again resumes. A dry run returns the `Plan`, and loads no weights.

    `model` may also be a loaded one, with its `tokenizer`. Both are left as they were.
    """
    name = name_of(model, tokenizer, revision=revision, base_url=base_url)
    requirements = parse_requirements(require)
    asked = EvalConfig.of(
        variants=variants, samples=samples, temperature=temperature, max_new_tokens=max_new_tokens
    )
    memory, sampling = (
        MemoryConfig.of(batch_tokens=batch_tokens),
        SamplerConfig.of(engine=sampler, vllm=vllm or None),
    )
    run = own if name and base_url is None and (own := Run(user_path(name))).exists() else None
    if base_url is not None and responses_from is not None:
        raise UserError("--responses-from scores text with the model's weights, which a server keeps.")
    if (base is not None and run is None) or (revision is not None and (run or base_url)):
        raise UserError("--base is for a run folder, and --revision for a model on the hub.")
    folder = None if out is None else EvaluationFolder(user_path(out))
    past = TrainingProvenance(run, trust_remote_code) if run else None
    begun = folder.identity() if folder and not overwrite else None
    task_settings["prompt"] = resumed(task_settings.get("prompt"), [begun.task.prompt] if begun else [])
    said = task or run or any(map(task_settings.get, ("kind", "answer", "labels")))
    if begun and begun.controls is None and task_settings.get("demos") is not None and not said:
        task_settings["answer"] = begun.task.answer  # an earlier release may have inferred another rule
    shared: dict[str, object] = {"model": model, "revision": revision, "base": base, "seed": seed or None}
    shared |= {"dtype": dtype != "auto" and dtype, "trust_remote_code": trust_remote_code}
    call = Call(
        shared | {"max_new_tokens": max_new_tokens}, task, Task.of(**task_settings), is_run=run is not None
    )
    data = choose_task(past, task, call.flags)
    data.announce()
    selection = choose_questions(data, past, limit, seed)
    protocol = _protocol(asked, data.task, selection.questions, served=base_url is not None)

    backend: Backend
    borrowed: AbstractContextManager[None] = nullcontext()
    if base_url is not None:
        data, dated = replace(data, task=data.task.replace(kind="generation")), []
        backend = ServerBackend(data, base_url, str(model), concurrency, timeout)
    else:
        if begun and begun.model == str(name):  # the hub's branch may have moved since
            revision = revision or begun.revision
        source = (
            run.source(trust_remote_code, base)
            if run
            else source_of(model, tokenizer, trust_remote_code, revision)
        )
        data, dated = without_long_demonstrations(data, source), [source.dated_fingerprint()]
        local, borrowed = LocalModel.of(source, device, dtype, memory, sampling, join=True), source.borrowed()
        backend, memory = LocalBackend(local, PromptEncoder(source, data)), local.memory
    runner = Runner(backend, data, protocol, seed, controls)
    cases, odd = runner.cases(selection.questions)
    texts = (
        _lent(responses_from, cases, backend)
        if responses_from and isinstance(backend, LocalBackend)
        else None
    )
    identity = EvaluationIdentity(
        **dict(backend.identity()),
        task=data.task,
        protocol=protocol,
        limit=limit,
        seed=seed,
        controls=controls,
        data_fingerprint=data.fingerprint(),
        responses_from=None if responses_from is None else str(user_path(responses_from).resolve()),
        responses_fingerprint=texts and digest(texts),
        left_out=[*selection.left_out, *odd],
    )
    warnings = [*data.warnings, *selection.warnings, *leave_out(list(odd.values()), len(selection.questions))]
    for warning in warnings:
        log.warning(warning)
    if dry_run:
        return Plan.of(list(map(runner.work, cases)), identity)

    with borrowed, ExitStack() as stack, memory_advice(f"--batch-tokens {memory.batch_tokens // 2}"):
        if folder is not None:
            processes.on_main(lambda: stack.enter_context(locked(folder.path)))
            processes.on_main(lambda: folder.begin(identity, overwrite, dated))
            backend.keep_replies(folder.path / REPLIES)
        records = _records(runner, cases, texts, folder)
        metrics = estimate_all(records)
        warnings += [*warnings_for(records, metrics), *backend.warnings()]
        failed = unmet(requirements, metrics, records)
        evaluation = Evaluation(metrics, warnings, records, identity, sampling_controls(records), failed)
        evaluation = with_advice(replace(evaluation, folder=folder.path if folder else None), data, call)
        if folder is not None:
            processes.on_main(lambda: _save(evaluation, data, folder))
    return evaluation


def _protocol(asked: EvalConfig, task: Task, questions: Sequence[Question], served: bool) -> EvalConfig:
    """The defaults that suit the task, under what was asked."""
    usual = EvalConfig(variants=default_variant_count(task.noise, task.shots, EvalConfig().variants))
    if task.reorder or (served and task.kind == "choice"):  # once and greedily, as in production
        usual = usual.replace(samples=1, temperature=0.0)
    if (served and task.kind == "choice") or (task.answer == "span" and not task.thinking):
        usual = usual.replace(max_new_tokens=64)
    if task.noise == ("items",) and "variants" not in asked.model_fields_set:
        most = max(2, *(len(question.items) for question in questions))
        usual = usual.replace(variants=min(most, _MOST_BALANCED), balanced=True)
    return usual.replace(**task.sampling | asked.model_dump(exclude_unset=True))


def _records(
    runner: Runner,
    cases: Sequence[Case],
    texts: Mapping[str, Sequence[TokenIds]] | None,
    folder: EvaluationFolder | None,
) -> list[Record]:
    """Those that the folder holds, then the rest, each stored as it comes."""
    records = {
        own.key: own for own in processes.gather(folder.records() if folder and processes.is_main() else [])
    }
    # A correction to a prompt since the folder was begun must not leave the two kinds mixed.
    prompts = {case.question.key: [prompt.text for prompt in case.prompts] for case in cases}
    records = {
        key: own for key, own in records.items() if [v.prompt for v in own.variants] == prompts.get(key)
    }
    if folder and records:
        log.info("%s already holds %d of the %d questions.", folder.path, len(records), len(cases))
    for batch in runner.measure(cases, "Measuring", texts, set(records)):
        records |= {record.key: record for record in batch}
        if folder is not None:
            processes.on_main(partial(folder.append, batch))
    return [records[case.question.key] for case in cases]


def _save(evaluation: Evaluation, data: TaskData, folder: EvaluationFolder) -> None:
    folder.replace(evaluation.records)
    write_best_order(evaluation, data)
    write_evaluation_report(folder.path / REPORT, evaluation)
    evaluation.figures().write(folder.path / METRICS)


def _lent(folder: str | Path, cases: Sequence[Case], backend: LocalBackend) -> dict[str, list[TokenIds]]:
    """Another evaluation's responses: its very ids, if the vocabulary is the same."""
    other, prompt_encoder = Evaluation.load(folder), backend.prompt_encoder
    if "choice" in (prompt_encoder.data.task.kind, other.identity.task.kind):
        raise UserError("--responses-from is for generation tasks. A choice task's responses are its labels.")
    records, texts = {record.key: record for record in other.records}, {}
    same_vocabulary = other.identity.vocabulary == backend.identity().vocabulary
    for question, prompts, _ in cases:
        if (record := records.get(question.key)) is None:
            raise UserError(
                f"{folder} has no responses to {question.place}. Use the same data, --limit and --seed."
            )
        said = (text for variant in record.variants for text in variant.responses or ())
        own = texts[question.key] = (
            record.response_ids if same_vocabulary else list(map(prompt_encoder.response, said))
        )
        prompt_encoder.check_fits(question, max(len(prompt.ids) for prompt in prompts), max(map(len, own)))
    return texts
