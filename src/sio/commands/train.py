"""`sio train` trains a model to give the same answer in every order, or resumes such a run."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from sio.data.dataset import TaskData
from sio.data.prompt import resumed
from sio.data.task import Task, TaskKeywords
from sio.evaluation.metrics import METRICS
from sio.evaluation.results import HEADLINE, Plan
from sio.model.hardware import choose_device
from sio.model.settings import Dtype, Engine
from sio.model.source import ModelSource
from sio.reports.pages import write_run_report
from sio.storage import REPORT, locked
from sio.storage.run import Run
from sio.support import processes
from sio.support.display import as_frame, as_html, short
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import given
from sio.training.checkpoints import RunWriter
from sio.training.job import TrainingJob
from sio.training.resolve import resolve
from sio.training.resume import resolve_stored


@dataclass(frozen=True)
class Training:
    """A finished run.

    Attributes:
        folder: The run folder, which `evaluate`, `predict` and `export` take as a model.
        best: The iteration whose checkpoint was kept. It is 0, the base model, if training made that worse.
        before: The validation metrics of the base model.
        after: The validation metrics of the checkpoint that was kept.
        warnings: Why the base model was kept, or what training did not mend.
    """

    folder: Path
    best: int
    before: Mapping[str, Any]
    after: Mapping[str, Any]
    warnings: Sequence[str]

    def to_pandas(self) -> Any:
        """Returns a DataFrame with a row for each metric, and the columns `before` and `after`."""
        return as_frame(self._rows, "metric")

    def __repr__(self) -> str:
        after = {name: self.after.get(name) for name in HEADLINE}
        return short("Training", folder=self.folder, best=self.best, **after, warnings=len(self.warnings))

    def _repr_html_(self) -> str:
        kept = f"The checkpoint after iteration {self.best}" if self.best else "The base model"
        caption = f"{kept}, on {self.after['questions']} validation questions."
        return as_html(f"Run {self.folder}", caption, self._rows, warnings=self.warnings)

    @property
    def _rows(self) -> list[dict[str, Any]]:
        known = [name for name in METRICS if self.after.get(name) is not None]
        return [
            {"metric": name, "before": self.before.get(name), "after": self.after[name]} for name in known
        ]


def train(
    model: str | Path | None = None,
    *,
    out: str | Path | None = None,
    recipe: str | Path | None = None,
    task: str | Path | Task | None = None,
    no_labels: bool = False,
    variants: int | None = None,
    limit: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, object] | None = None,
    log_with: str | Sequence[str] | None = None,
    sampler: Engine | None = None,
    vllm: Mapping[str, object] | None = None,
    dtype: Dtype | None = None,
    revision: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    dry_run: bool = False,
    **task_settings: Unpack[TaskKeywords],
) -> Training | Plan:
    """Trains a model to give the same answer in every order, or resumes the run that is in `out`.

    A resumed run uses the recipe that it stored. An argument that contradicts that recipe is refused.

    Args:
        model: The base model's hub id or folder. A recipe may name it instead.
        out: The run folder.
        recipe: A shipped recipe's name, or a TOML file. By default it is chosen for the kind of task.
        task: A built-in task's name, a task file or a `Task`.
        no_labels: Train without reading the rows' targets.
        variants: How many orders of each question are trained on together.
        limit: Train on this many questions, for one pass.
        seed: The seed of every random choice.
        settings: Overrides of the recipe, by dotted key, such as `{"optimizer.epochs": 2}`.
        log_with: Also send the log to `tensorboard`, `wandb` or both.
        sampler: The engine that samples responses: `local`, `vllm` or `auto`.
        vllm: Arguments for `vllm.LLM`.
        dtype: The precision of the base weights: `float32`, `bfloat16` or `auto`.
        revision: The base model's branch or commit on the hub.
        device: Where the model runs, such as `cpu` or `cuda`.
        trust_remote_code: Allow code from the model's repository, and the functions that a resumed run names.
        dry_run: Check everything and size the job, without loading weights or writing files.
        **task_settings: The fields of `sio.Task`, such as `data`, `labels` and `shots`.

    Returns:
        The finished run, or for a dry run its `Plan`.

    Example:
        >>> run = sio.train("HuggingFaceTB/SmolLM2-135M-Instruct", data="tickets.csv", out="run")
        >>> run.before["flip_rate"], run.after["flip_rate"]
    """
    if out is None and not dry_run:
        raise UserError("Say where the run goes: --out DIR.")
    if not isinstance(model, str | Path | None):
        raise UserError("A run names its base model's files. Save the model, and give its folder.")
    flags = {
        "model": model and str(model),
        "use_labels": False if no_labels else None,
        "rollout.variants": variants,
        "limit": limit,
        "seed": seed,
        "dtype": dtype,
        "log_with": log_with,
        "sampler.engine": sampler,
        "sampler.vllm": vllm or None,
    }
    overrides = (given(**flags), settings or {})

    run = None if out is None else RunWriter(user_path(out))
    if run is not None and run.exists():
        stored_prompts = [stored.prompt for stored in run.recipe.tasks]
        task_settings["prompt"] = resumed(task_settings.get("prompt"), stored_prompts)
        resolved, tasks = resolve_stored(
            run, recipe, task, Task.of(**task_settings), *overrides, trust_remote_code=trust_remote_code
        )
        if resolved.model == run.recipe.model:  # the hub's branch may have moved since
            revision = revision or run.manifest.model_revision
    else:
        resolved, tasks = resolve(recipe, task, Task.of(**task_settings), *overrides)
    _announce(tasks)

    source = _open_base_model(resolved.model, trust_remote_code, revision)
    job = TrainingJob(resolved, tasks, source, processes.join(choose_device("cpu" if dry_run else device)))
    if run is None or dry_run:
        return job.plan()
    _train_into(run, job)
    summary = run.summary()
    return Training(run.folder, summary.best, summary.before, summary.after, summary.warnings)


def _announce(tasks: Sequence[TaskData]) -> None:
    for data in tasks:
        data.announce()
        if data.task.sampling and data.task.kind == "generation":
            log.warning("Training samples as its recipe says, whatever temperature or limit the prompt sets.")


def _open_base_model(name: str, trust_remote_code: bool, revision: str | None) -> ModelSource:
    if Run(user_path(name)).exists():
        raise UserError(f"{name} is a run folder. To train it further, export it and train the export.")
    return ModelSource(name, trust_remote_code, revision)


def _train_into(run: RunWriter, job: TrainingJob) -> None:
    """Trains whatever is left of the run, and writes its report."""
    if not run.exists():
        job.check_encoder()
    manifest = job.manifest()
    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(locked(run.folder)))
        processes.on_main(lambda: run.check(manifest, job.source))
        if any(processes.gather([run.finished()])):
            return
        state = job.run(run, manifest)
        processes.on_main(lambda: write_run_report(run.folder / REPORT, run, state.log))
