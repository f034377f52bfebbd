"""`sio predict` answers every row of a file.

All rows are read before a weight is loaded or a request is sent.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from sio.commands.options import log_task, split_options
from sio.commands.prediction_setup import (
    adjusted_to_first_replies,
    as_audited,
    check_measured_on,
    choose_placement,
    choose_remedy,
    default_variants,
    make_job,
    read_data,
    read_log,
    read_saved_remedy,
    runner_config,
)
from sio.data.task import Task
from sio.data.writers import write_rows
from sio.evaluation.provenance import UNKNOWN_ROWS
from sio.evaluation.results import Plan
from sio.evaluation.task import choose_task
from sio.inference.budget import announce_usage
from sio.inference.judging import open_comparer
from sio.inference.models import open_backend
from sio.model.settings import DEFAULT_ENCODER
from sio.prediction.answering import answer_rows
from sio.prediction.results import Prediction
from sio.storage.evaluation import RunnerConfig
from sio.storage.prediction import open_output
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import Settings, without_none


class _Bounds(Settings):
    review: float = Field(ge=0, le=1)
    limit: int | None = Field(None, ge=1)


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
        remedy: `check` keeps the given order's answer, `vote` combines the orders, `canonical` asks once with
            the list sorted, and an audit's remedy.json does what that audit chose. The default is `check` for
            passages and tools, and otherwise `vote`.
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
    # This refuses a bad value before any row is read.
    RunnerConfig.of(variants=variants, max_new_tokens=max_new_tokens)
    model_config, task_flags = split_options(model, options)
    path = None if out is None else user_path(out)
    saved = read_saved_remedy(remedy, variants, calibrate)
    placement = choose_placement(remedy, saved, variants, calibrate)

    choice = choose_task(model_config, task, task_flags)
    served = model_config.base_url is not None
    if task_of_log := log_task(choice):
        task_of_log = as_audited(task_of_log, saved)
        rows, data, trained_on, announce = read_log(task_of_log, choice.provenance, served, path, limit, seed)
    else:
        rows, data, trained_on, announce = read_data(choice, saved, path, limit, seed)
    variants = variants or default_variants(choice, saved, placement)
    config = runner_config(data, served, variants, max_new_tokens)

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
            check_measured_on(saved, backend, seed)
        job = make_job(backend, config, seed, redraw, rows, trained_on, placement)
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
        job = job.with_runner(cache=output.cache, comparer=comparer)
        with backend.in_use():
            job.upgrade_cache()
            job = adjusted_to_first_replies(job, limit_was_given=max_new_tokens is not None)
            chosen = choose_remedy(remedy, saved, job, (encoder or DEFAULT_ENCODER) if calibrate else None)
            prediction = answer_rows(rows, job.ask(), job.runner.data, chosen, review, path)
        announce_usage(backend)

        warnings = [*job.warnings, *prediction.warnings, *job.runner.backend.warnings()]
        if prediction.accuracy and job.trained_on is None:
            warnings.append(UNKNOWN_ROWS)
        if path is not None:
            with output.replacing(len(rows)) as draft:
                warnings += write_rows(draft, prediction.table)
    return replace(prediction, warnings=warnings)
