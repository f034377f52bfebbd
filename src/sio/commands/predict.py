"""`sio predict`: every row is read before a weight is loaded or a request is sent."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from pydantic import Field

from sio.backends import Backend
from sio.backends.server.lasting import LastingServerBackend
from sio.data.dataset import TaskData, read_options_for
from sio.data.invalid_rows import first_few
from sio.data.streaming import RowStream
from sio.data.task import Task, TaskKeywords
from sio.data.writers import check_suffix, write_rows
from sio.evaluation.results import Plan
from sio.evaluation.selection import without_long_demonstrations
from sio.model.given import Model, name_of
from sio.model.settings import DEFAULT_ENCODER, Dtype, Engine, MemoryConfig, SamplerConfig
from sio.prediction.asking import Asker
from sio.prediction.job import Job
from sio.prediction.results import Prediction
from sio.prediction.rows import Input
from sio.prediction.task import Choice, choose_task, is_trained, settle, with_one_draw
from sio.storage.prediction import responses_for
from sio.storage.run import Run
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import Settings


class _Options(Settings):
    variants: int | None = Field(None, ge=1, le=5040)
    review: float = Field(0.2, ge=0, le=1)
    max_new_tokens: int | None = Field(None, ge=1, le=2**20)
    limit: int | None = Field(None, ge=1)


def predict(
    model: Model,
    *,
    tokenizer: object = None,
    out: str | Path | None = None,
    task: str | Path | Task | None = None,
    variants: int | None = None,
    calibrate: bool = False,
    encoder: str | None = None,
    review: float = 0.2,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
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
) -> Prediction | Plan:
    """Answers every row of `data`, and writes them to `out` if given: .csv, .jsonl, .parquet or .xlsx.

    Each answer is pooled over `variants` orders. `calibrate` takes out label bias. Unless `class_mix` is
    given, it estimates that with `encoder`'s help. `review` is the share of the rows to mark as doubtful.
    A run or an export, as `model` or as `task`, brings its own prompt, and takes one pass by default. The
    same call again resumes. The other keywords are those of `evaluate`.
    """
    options = _Options.of(variants=variants, review=review, max_new_tokens=max_new_tokens, limit=limit)
    memory, sampling = (
        MemoryConfig.of(batch_tokens=batch_tokens),
        SamplerConfig.of(engine=sampler, vllm=vllm or None),
    )
    named = name_of(model, tokenizer, revision=revision, base_url=base_url)
    flags, file = Task.of(**task_settings), None if out is None else user_path(out)
    folder = user_path(named) if named else None
    run = Run(folder) if folder and base_url is None and Run(folder).exists() else None
    if (base is not None and run is None) or (revision is not None and (run or base_url)):
        raise UserError("--base is for a run folder, and --revision for a model on the hub.")
    home = folder if is_trained(folder) else None
    if isinstance(task, str | Path) and is_trained(user_path(task)):
        home, task = user_path(task), None
    choice = choose_task(home, task, flags, trust_remote_code)
    if (name := choice.task.data or choice.task.test_data) is None:
        raise UserError("Say which rows to answer: --data FILE.")
    if file is not None:
        _check_out(file, choice.task, flags)
    rows = Input(RowStream(name, read_options_for(choice.task)), file, options.limit, seed)
    data = settle(choice, rows.sample)
    if flags.target:
        rows.sample.column(flags.target)
    tokens = options.max_new_tokens or _usual_tokens(data.task, served=base_url is not None)

    with ExitStack() as stack:
        responses = stack.enter_context(responses_for(None if dry_run else file))
        backend: Backend
        if base_url is not None:
            data = with_one_draw(replace(data, task=data.task.replace(kind="generation")), seed)
            backend = LastingServerBackend(data, base_url, str(model), concurrency, timeout)
        else:  # only here is torch imported
            from sio.backends.local import LocalModel
            from sio.backends.openings import OpeningsBackend
            from sio.model.hardware import memory_advice
            from sio.model.loaded import source_of
            from sio.model.prompt_encoder import PromptEncoder

            if not overwrite and (begun := responses.identity()) and begun.model == str(named):
                revision = revision or begun.revision  # the hub's branch may have moved since
            source = (
                run.source(trust_remote_code, base)
                if run
                else source_of(model, tokenizer, trust_remote_code, revision)
            )
            data = with_one_draw(without_long_demonstrations(data, source), seed)
            local = LocalModel.of(source, device, dtype, memory, sampling)
            stack.enter_context(source.borrowed())
            backend, memory = OpeningsBackend(local, PromptEncoder(source, data)), local.memory
            stack.enter_context(memory_advice(f"--batch-tokens {memory.batch_tokens // 2}"))
        asker = Asker(
            backend, data, options.variants or (1 if home else None), tokens, seed, memory.batch_tokens
        )
        job = Job(
            asker,
            rows,
            calibrate,
            encoder or DEFAULT_ENCODER,
            choice.learnt,
            _announce(data, rows, choice, flags),
        )
        if dry_run:
            return job.plan(asker.identity(rows.stream.name))
        responses.begin(asker.identity(rows.stream.name), overwrite)
        if isinstance(backend, LastingServerBackend):
            backend.keep_on(responses.requests)
        prediction = job.run(responses.questions, options.review, file)
        if file is not None:
            with responses.writing():
                write_rows(file, prediction.table)
    return prediction


def _usual_tokens(task: Task, served: bool) -> int:
    short = (served and task.kind == "choice") or (task.answer == "span" and not task.thinking)
    return task.sampling.get("max_new_tokens") or (64 if short else 512)


def _check_out(out: Path, task: Task, flags: Task) -> None:
    check_suffix(out)
    names = (task.data, task.test_data, task.demos, flags.test_data, task.prompt and task.prompt.file)
    for path in (Path(name) for name in names if name and Path(name).exists()):
        if out.exists() and out.samefile(path):
            raise UserError(f"--out is {path.name}, which is being read. Choose another.")
        if path.is_dir() and out.resolve().is_relative_to(path):
            raise UserError(f"--out is in {path}, whose files are being read. Choose another.")
    if out.exists() and not out.is_file():
        raise UserError(f"--out names a file to write, and {out} is not one.")


def _announce(data: TaskData, rows: Input, choice: Choice, flags: Task) -> list[str]:
    """Says how the rows were read, so that a misreading is seen before any time is spent."""
    task, shown = data.task, data.demonstration
    drawn = not (choice.task.demos or choice.task.prompt)
    parts = {
        "input": "from the template" if task.template is not None else ", ".join(task.input or ()),
        "options in": ", ".join(task.choices or ()),
        "items in": ", ".join(task.reorder or ()),
        "labels": first_few(task.labels or (), ", ", 20),
        "answers read as": None if task.answer == "label" else task.answer,
        "demonstrations:": shown and (first_few([q.place for q in shown], most=3) if drawn else len(shown)),
    }
    said = "; ".join(f"{key} {value}" for key, value in parts.items() if value)
    log.info("%s", f"{rows.stream.name}: {len(rows.given):,} rows to answer; {said}")
    warnings = list(dict.fromkeys([*rows.stream.notes, *data.warnings]))
    if flags.test_data and task.data:
        warnings.append("The rows of --data are answered, and --test-data is not used.")
    for warning in warnings:
        log.warning(warning)
    return warnings
