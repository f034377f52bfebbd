"""`sio predict` answers every row of a file.

All rows are read before a weight is loaded or a request is sent.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from pydantic import Field

from sio.answers.kinds import make_answer_kind
from sio.backends import Backend
from sio.commands.options import log_task, split_options
from sio.data.dataset import TaskData, load_log, read_options_for
from sio.data.invalid_rows import first_few
from sio.data.streaming import RowStream
from sio.data.task import Task
from sio.data.writers import check_suffix, write_rows
from sio.evaluation.provenance import UNKNOWN_ROWS, TrainingProvenance
from sio.evaluation.results import Plan
from sio.evaluation.task import TaskChoice, choose_task
from sio.inference.budget import announce_usage
from sio.inference.first_replies import adjustment_for, check_readable
from sio.inference.judging import open_comparer
from sio.inference.models import open_backend
from sio.inference.remedies import Remedy, default_remedy_name, wording_digest
from sio.inference.runner import Runner, config_for_log, default_config
from sio.logs import LIST_NAMES
from sio.model.settings import DEFAULT_ENCODER
from sio.prediction.answering import answer_rows
from sio.prediction.job import PredictionJob
from sio.prediction.logged_rows import LoggedRows
from sio.prediction.results import Prediction
from sio.prediction.rows import InputRows, Rows
from sio.prediction.task import complete_from_rows, for_prediction, trained_keys, with_one_draw
from sio.storage.evaluation import RunnerConfig
from sio.storage.prediction import open_output
from sio.storage.remedy import RemedyName, SavedRemedy
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import Settings, without_none

_LABELS_SHOWN = 20
_DEMONSTRATIONS_SHOWN = 3
_REQUESTS_TO_INFER_FROM = 2000


class _Bounds(Settings):
    review: float = Field(ge=0, le=1)
    limit: int | None = Field(None, ge=1)


class _Input(NamedTuple):
    rows: Rows
    data: TaskData
    trained_on: set[str] | None
    """The keys of the rows whose targets the model was trained on, or None if those are not known."""
    announce: Callable[[TaskData], list[str]]
    """Says how the rows are put to the model, given the task as the model has it. Returns the warnings."""


def predict(
    model: Any = None,
    *,
    out: str | Path | None = None,
    task: str | Path | Task | None = None,
    remedy: str | Path | None = None,
    variants: int | None = None,
    redraw: bool = False,
    calibrate: bool = False,
    encoder: str | None = None,
    review: float = 0.2,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    judge: str | None = None,
    reuse: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **options: Any,
) -> Prediction | Plan:
    """Answer every row of a file in several orders, and mark the doubtful rows for review.

    An unfinished prediction resumes when the same call is made again.

    Args:
        model: A hub id, a model folder, a run, an export, or the name of a served model. With --requests
            and --base-url, the default is the one that each request names.
        out: The file to write: .csv, .tsv, .jsonl, .parquet or .xlsx.
        task: A built-in task, a task file, or a run or an export that brings its prompt.
        remedy: `check` keeps the given order's answer, `vote` combines the orders, and an audit's remedy.json
            does what that audit chose. The default is `check` for passages and tools, and otherwise `vote`.
        variants: How many orders each row is asked in. The default is 4, or one for each item up to 12, or 1
            with a run or an export. For a log it is 3.
        redraw: Draw the demonstrations and orders anew for each row, as an audit without --demos does.
        calibrate: Measure the model's label or position bias on these rows, and take it out.
        encoder: The sentence encoder that estimates the class proportions for --calibrate, or `none`.
        review: The share of the rows to mark as doubtful.
        max_new_tokens: The longest response. The default is 512, or 64 for a label or a span.
        limit: Answer a seeded random sample of this many rows.
        seed: Seeds the orders and any draw of demonstrations or rows.
        judge: A language model that decides whether two texts mean the same, in place of the local default.
            With --base-url, it is a name on that server.
        reuse: Read the replies that were kept for this output, and ask only for those that are missing.
        overwrite: Replace the output, and discard the replies that were kept for it.
        dry_run: Show two variants and the size of the job, and ask the model nothing.
        **options: The fields of `sio.Task`, such as `data` and `prompt`; where the model runs, such as
            `base_url` and `dtype`; and for a loaded model, its `tokenizer`.

    Returns:
        The `Prediction`, or for a dry run the `Plan`.

    Example:
        >>> prediction = sio.predict("run", data="new-tickets.csv", out="answers.csv")
        >>> prediction.answers[:3]
    """
    _Bounds.of(review=review, limit=limit)
    RunnerConfig.of(
        variants=variants, max_new_tokens=max_new_tokens
    )  # refuses a bad value before any row is read
    model_config, task_flags = split_options(model, options)
    path = None if out is None else user_path(out)
    saved = _saved_remedy(remedy, variants, calibrate)

    choice = choose_task(model_config, task, task_flags)
    served = model_config.base_url is not None
    if task_of_log := log_task(choice):
        task_of_log = _as_audited(task_of_log, saved)
        rows, data, trained_on, announce = _read_log(
            task_of_log, choice.provenance, served, path, limit, seed
        )
    else:
        rows, data, trained_on, announce = _read_data(choice, saved, path, limit, seed)
    variants = variants or (saved and saved.variants) or (1 if choice.provenance else None)
    config = _runner_config(data, served, variants, max_new_tokens)

    with open_output(None if dry_run else path) as output:
        resumed = output.identity() if reuse or not overwrite else None
        backend = open_backend(
            model_config,
            data,
            resumed=resumed,
            cache_prefixes=not (redraw or data.log),
            replaced=without_none(max_new_tokens=max_new_tokens),
        )
        if saved:
            _check_measured_on(saved, backend, seed)
        job = _job(backend, config, seed, redraw, rows, trained_on)
        job.warnings.extend(announce(job.runner.data))
        if data.task.shares and not calibrate:
            job.warnings.append("--class-mix changes no answer without --calibrate.")
        for warning in job.warnings:
            log.warning(warning)
        if calibrate:
            job.check_calibratable()
        if dry_run:
            return job.plan(job.identity(variants))

        output.claim(job.identity(variants), len(rows), reuse=reuse, overwrite=overwrite)
        comparer = open_comparer(judge, model_config, output.cache)
        job = replace(job, runner=replace(job.runner, cache=output.cache, comparer=comparer))
        with backend.in_use():
            job.upgrade_cache()
            job = _adjusted_to_first_replies(job, limit_was_given=max_new_tokens is not None)
            chosen = _remedy(remedy, saved, job, (encoder or DEFAULT_ENCODER) if calibrate else None)
            prediction = answer_rows(rows, job.ask(), job.runner.data, chosen, review, path)
        announce_usage(backend)

        warnings = [*job.warnings, *prediction.warnings, *job.runner.backend.warnings()]
        if prediction.accuracy and job.trained_on is None:
            warnings.append(UNKNOWN_ROWS)
        if path is not None:
            with output.replacing(len(rows)) as draft:
                warnings += write_rows(draft, prediction.table)
    return replace(prediction, warnings=warnings)


def _saved_remedy(remedy: str | Path | None, variants: int | None, calibrate: bool) -> SavedRemedy | None:
    """Reads the remedy's file, if it is a file and not a name."""
    if remedy is None or remedy in get_args(RemedyName):
        return None
    if not user_path(remedy).is_file():
        raise UserError(
            f"--remedy is {', '.join(get_args(RemedyName))} or an audit's remedy.json, not '{remedy}'."
        )
    saved = SavedRemedy.read(user_path(remedy))
    if calibrate:
        raise UserError(f"{remedy} says whether to calibrate. Leave --calibrate out.")
    measured = len(saved.calibration.label_shifts) if saved.calibration else 0
    if 0 < measured < (variants or saved.variants):
        raise UserError(
            f"{remedy} holds the bias of {measured} orders, so --variants may be {measured} at most."
        )
    return saved


def _remedy(
    name: str | Path | None, saved: SavedRemedy | None, job: PredictionJob, encoder: str | None
) -> Remedy:
    """Returns the remedy to apply. With an `encoder`, the bias is first measured on the job's rows."""
    if saved:
        return Remedy(saved.name, saved.calibration)
    calibration = job.measure_calibration(encoder) if encoder else None
    task = job.runner.data.task
    default = "vote" if task.reorders_logged_demonstrations else default_remedy_name(task)
    return Remedy(cast(RemedyName, name or default), calibration)


def _check_measured_on(saved: SavedRemedy, backend: Backend, seed: int) -> None:
    """Refuses a saved bias that is another model's or another prompt's."""
    if saved.calibration is None:
        return
    model = backend.identity().model
    if saved.model != model:
        raise UserError(f"The remedy holds the bias of {saved.model}, not of {model}. Audit this model.")
    if saved.prompt != wording_digest(backend.data, seed):
        raise UserError(
            "The remedy holds the bias under another prompt, other labels or another --seed. "
            "Give the flags that the audit had, or audit this prompt."
        )


def _as_audited(task: Task, saved: SavedRemedy | None) -> Task:
    """An audit's remedy is for its list and its kind of answer, which a few requests may not show."""
    if saved is None or saved.list is None or task.reorder or task.list not in (None, saved.list):
        return task
    # Named as `reorder`, a kind of list does not take in the doubtful ones.
    task = task.replace(reorder=saved.list) if saved.list in LIST_NAMES else task.replace(list=saved.list)
    if task.answer or task.labels or saved.answer in ("label", "verdict"):  # those need their positions too
        return task
    return task.replace(answer=saved.answer)


def _read_log(
    task: Task,
    provenance: TrainingProvenance | None,
    served: bool,
    out: Path | None,
    limit: int | None,
    seed: int,
) -> _Input:
    if out is not None:
        _check_out(out, task, task)
    data = load_log(task, _REQUESTS_TO_INFER_FROM, seed, keeps_media=served)
    rows = LoggedRows(data, served, out, limit, seed)
    trained_on = rows.trained_keys(data, provenance) if provenance else set()
    return _Input(rows, data, trained_on, rows.announce)


def _read_data(
    choice: TaskChoice, saved: SavedRemedy | None, out: Path | None, limit: int | None, seed: int
) -> _Input:
    if any(stored.requests for stored in choice.candidates):  # a run on a log has no prompt for rows
        choice = choice._replace(origin=None, candidates=())
    flags = choice.flags
    if saved and saved.calibration and not (choice.origin or choice.requested or flags.labels):
        flags = flags.replace(labels=saved.labels)  # a few rows may not show them all
    stated = for_prediction(choice._replace(flags=flags))
    rows = _read_rows(stated.task, flags, out, limit, seed)
    data = complete_from_rows(stated, rows.sample)
    trained_on = trained_keys(choice.provenance, rows, data)
    return _Input(rows, data, trained_on, partial(_announce, rows=rows, stated=stated.task, task_flags=flags))


def _read_rows(task: Task, task_flags: Task, out: Path | None, limit: int | None, seed: int) -> InputRows:
    source = task.data or task.test_data
    if source is None:
        raise UserError("Say which rows to answer: --data FILE, or --requests LOG.")
    if out is not None:
        _check_out(out, task, task_flags)
    rows = InputRows(RowStream(source, read_options_for(task)), out, limit, seed)
    if task_flags.target:
        rows.sample.column(task_flags.target)  # refuses a column that is not there
    return rows


def _check_out(out: Path, task: Task, task_flags: Task) -> None:
    """Refuses an output that is, or is among, the inputs."""
    check_suffix(out)
    names = (*task.sources, task_flags.test_data, task.prompt and task.prompt.file)
    for path in (Path(name) for name in names if name and Path(name).exists()):
        if out.exists() and out.samefile(path):
            raise UserError(f"--out is {path.name}, which is being read. Choose another.")
        if path.is_dir() and out.resolve().is_relative_to(path):
            raise UserError(f"--out is in {path}, whose files are being read. Choose another.")
    if out.exists() and not out.is_file():
        raise UserError(f"--out names a file to write, and {out} is not one.")


def _runner_config(
    data: TaskData, served: bool, variants: int | None, max_new_tokens: int | None
) -> RunnerConfig:
    """Returns an audit's defaults for the task, but with one greedy response to each variant.

    A server is still sent a logged request's own temperature.
    """
    task = data.task
    config = config_for_log(data.log, served) if data.log else default_config(task, served)
    config = config.replace(samples=1, temperature=0.0, **without_none(max_new_tokens=max_new_tokens))
    if variants:
        return config.replace(variants=variants, balanced=False)
    has_one_order = task.shots < 2 and set(task.noise) == {"order"}
    return config.replace(variants=1) if has_one_order else config


def _job(
    backend: Backend,
    config: RunnerConfig,
    seed: int,
    redraw: bool,
    rows: Rows,
    trained_on: set[str] | None,
) -> PredictionJob:
    if not redraw:
        backend = backend.for_task(with_one_draw(backend.data, seed))
    runner = Runner(backend, backend.data, config, seed, purpose="prediction")
    return PredictionJob(runner, rows, redraw, trained_on)


def _adjusted_to_first_replies(job: PredictionJob, limit_was_given: bool) -> PredictionJob:
    """Returns the job with the answer kind that the model's first replies show."""
    runner = job.runner
    limit_was_given = limit_was_given or "max_new_tokens" in runner.data.task.sampling
    adjustment = adjustment_for(runner, job.first_cases(), limit_was_given)
    if adjustment is not None:
        task = runner.data.task.replace(**adjustment.task_fields)
        data = replace(
            runner.data, task=task, answer_kind=make_answer_kind(task.answer or "text", task.labels or ())
        )
        config = runner.config.replace(max_new_tokens=adjustment.max_new_tokens)
        job = replace(
            job, runner=replace(runner, backend=runner.backend.for_task(data), data=data, config=config)
        )
    check_readable(job.runner, job.first_cases(), len(job.rows))
    return job


def _announce(data: TaskData, rows: InputRows, stated: Task, task_flags: Task) -> list[str]:
    """Says how the rows were read, so that a misreading is seen before any time is spent.

    Returns the warnings.
    """
    task = data.task
    were_drawn = task.demos and not (stated.demos or stated.prompt)
    places = [shown.place for shown in data.demonstration]
    details = {
        "input": "from the template" if task.template is not None else ", ".join(task.input or ()),
        "options in": ", ".join(task.choices or ()),
        "items in": ", ".join(task.reorder or ()),
        "labels": first_few(task.labels or (), ", ", _LABELS_SHOWN),
        "answers read as": None if task.answer == "label" else task.answer,
        "demonstrations:": first_few(places, most=_DEMONSTRATIONS_SHOWN) if were_drawn else task.shots,
    }
    summary = "; ".join(f"{name} {value}" for name, value in details.items() if value)
    log.info("%s", f"{rows.stream.name}: {len(rows):,} rows to answer; {summary}")

    warnings = list(dict.fromkeys([*rows.stream.notes, *data.warnings]))
    if task_flags.test_data and task.data:
        warnings.append("The rows of --data are answered, and --test-data is not used.")
    return warnings
