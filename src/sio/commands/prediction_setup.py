"""The steps that prepare a prediction, which `sio.predict` and `sio.Predictor` share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast, get_args

from sio.answers.kinds import make_answer_kind
from sio.backends import Backend
from sio.data.dataset import read_options_for
from sio.data.invalid_rows import first_few
from sio.data.requests.loading import load_log
from sio.data.streaming import RowStream
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.data.writers import check_suffix
from sio.evaluation.provenance import TrainingProvenance
from sio.evaluation.task import TaskChoice
from sio.inference.first_replies import adjustment_for, check_readable
from sio.inference.remedies import Remedy, default_remedy_name, order_may_inform, wording_digest
from sio.inference.runner import Runner, config_for_log, default_config
from sio.logs import LIST_NAMES
from sio.prediction.job import PredictionJob
from sio.prediction.logged_rows import LoggedRows
from sio.prediction.rows import InputRows, Rows
from sio.prediction.task import complete_from_rows, for_prediction, trained_keys, with_one_draw
from sio.storage.evaluation import RunnerConfig
from sio.storage.remedy import LiveRemedyName, Placement, SavedRemedy
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import without_none

_LABELS_SHOWN = 20
_DEMONSTRATIONS_SHOWN = 3
_REQUESTS_TO_INFER_FROM = 2000


class PredictionInput(NamedTuple):
    rows: Rows
    data: TaskData
    trained_on: set[str] | None
    """The keys of the rows whose targets the model was trained on, or None if those are not known."""
    announce: Callable[[TaskData], list[str]]
    """Says how the rows are put to the model, given the task as the model has it. Returns the warnings."""


def read_saved_remedy(remedy: str | Path | None, variants: int | None, calibrate: bool) -> SavedRemedy | None:
    """Reads the remedy's file, if it is a file and not a name."""
    if remedy is None or remedy in get_args(LiveRemedyName):
        return None
    if not user_path(remedy).is_file():
        raise UserError(
            f"--remedy is {', '.join(get_args(LiveRemedyName))} or an audit's remedy.json, not '{remedy}'."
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


def choose_placement(
    remedy: str | Path | None, saved: SavedRemedy | None, variants: int | None, calibrate: bool
) -> Placement | None:
    """Returns the remedy's placement, if it has one, and refuses the settings that need several orders."""
    placement: Placement | None = saved.placement if saved else None
    if remedy == "canonical":
        placement = "canonical"
    if placement and (calibrate or variants not in (None, 1)):
        flag = "--calibrate" if calibrate else "--variants"
        raise UserError(f"The remedy {remedy} asks one order. Leave {flag} out.")
    return placement


def choose_remedy(
    name: str | Path | None, saved: SavedRemedy | None, job: PredictionJob, encoder: str | None
) -> Remedy:
    """Returns the remedy to apply. With an `encoder`, the bias is first measured on the job's rows."""
    if saved:
        return Remedy(saved.name, saved.calibration)
    calibration = job.measure_calibration(encoder) if encoder else None
    task = job.runner.data.task
    default = "vote" if task.reorders_logged_demonstrations else default_remedy_name(task)
    return Remedy(cast(LiveRemedyName, name or default), calibration)


def check_measured_on(saved: SavedRemedy, backend: Backend, seed: int) -> None:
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


def as_audited(task: Task, saved: SavedRemedy | None) -> Task:
    """An audit's remedy is for its list and its kind of answer, which a few requests may not show."""
    if saved is None or saved.list is None or task.reorder or task.list not in (None, saved.list):
        return task
    # Named as `reorder`, a kind of list does not take in the doubtful ones.
    task = task.replace(reorder=saved.list) if saved.list in LIST_NAMES else task.replace(list=saved.list)
    if task.answer or task.labels or saved.answer in ("label", "verdict"):  # those need their positions too
        return task
    return task.replace(answer=saved.answer)


def read_log(
    task: Task,
    provenance: TrainingProvenance | None,
    served: bool,
    out: Path | None,
    limit: int | None,
    seed: int,
) -> PredictionInput:
    if out is not None:
        _check_out(out, task, task)
    data = load_log(task, _REQUESTS_TO_INFER_FROM, seed, keeps_media=served)
    rows = LoggedRows(data, served, out, limit, seed)
    trained_on = rows.trained_keys(data, provenance) if provenance else set()
    return PredictionInput(rows, data, trained_on, rows.announce)


def read_data(
    choice: TaskChoice, saved: SavedRemedy | None, out: Path | None, limit: int | None, seed: int
) -> PredictionInput:
    if any(stored.requests for stored in choice.candidates):  # a run on a log has no prompt for rows
        choice = choice._replace(origin=None, candidates=())
    flags = choice.flags
    if saved and saved.calibration and not (choice.origin or choice.requested or flags.labels):
        flags = flags.replace(labels=saved.labels)  # a few rows may not show them all
    stated = for_prediction(choice._replace(flags=flags))
    rows = _read_rows(stated.task, flags, out, limit, seed)
    data = complete_from_rows(stated, rows.sample)
    trained_on = trained_keys(choice.provenance, rows, data)
    return PredictionInput(
        rows, data, trained_on, partial(_announce, rows=rows, stated=stated.task, task_flags=flags)
    )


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


def default_variants(
    choice: TaskChoice, saved: SavedRemedy | None, placement: Placement | None
) -> int | None:
    """Returns the number of orders that a remedy or a trained model calls for, if either does."""
    if saved:
        return saved.variants
    return 1 if placement or choice.provenance else None


def runner_config(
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


def make_job(
    backend: Backend,
    config: RunnerConfig,
    seed: int,
    redraw: bool,
    rows: Rows,
    trained_on: set[str] | None,
    placement: Placement | None,
) -> PredictionJob:
    if placement not in (None, "canonical") and not order_may_inform(backend.data.task):
        raise UserError("The remedy places passages, and this task has none. Name them with --reorder.")
    if not redraw:
        backend = backend.for_task(with_one_draw(backend.data, seed))
    runner = Runner(backend, backend.data, config, seed, purpose="prediction")
    return PredictionJob(runner, rows, redraw, trained_on, placement=placement)


def adjusted_to_first_replies(job: PredictionJob, limit_was_given: bool) -> PredictionJob:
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
        job = job.with_runner(backend=runner.backend.for_task(data), data=data, config=config)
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
