"""`sio train` trains a model to give the same answer in every order, or resumes such a run."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sio.data.prompt import prompt_for_resume
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.evaluation.metrics import METRICS
from sio.evaluation.results import HEADLINE, Plan
from sio.inference.models import MachineConfig
from sio.storage import REPORT, locked
from sio.storage.run import Run
from sio.support import processes
from sio.support.display import as_frame, as_html, short_repr
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import merge, unflatten_keys, without_none
from sio.training.resolve import requested_settings, resolve, with_servable_head
from sio.training.resume import resolve_stored

if TYPE_CHECKING:  # these import torch, which `sio train --help` should not wait for
    import torch

    from sio.model.source import ModelSource
    from sio.training.job import TrainingJob


@dataclass(frozen=True)
class Training:
    """A finished run.

    Attributes:
        folder: The run folder, which `evaluate`, `predict` and `export` take as a model.
        best: The iteration whose checkpoint was kept. It is 0, the base model, if training made that worse.
        before: The validation metrics of the base model. With reward functions, one is `reward`.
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
        return short_repr(
            "Training", folder=self.folder, best=self.best, **after, warnings=len(self.warnings)
        )

    def _repr_html_(self) -> str:
        kept = f"The checkpoint after iteration {self.best}" if self.best else "The base model"
        caption = f"{kept}, on {self.after['questions']} validation questions."
        return as_html(f"Run {self.folder}", caption, self._rows, warnings=self.warnings)

    @property
    def _rows(self) -> list[dict[str, Any]]:
        known = [name for name in ("reward", *METRICS) if self.after.get(name) is not None]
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
    shard: bool = False,
    dry_run: bool = False,
    **options: Any,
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
        shard: Split the base model's layers over the launched processes, for a model too large for one GPU.
        dry_run: Check everything, and size the job and its memory, without loading weights or writing files.
        **options: The fields of `sio.Task`, such as `data`, `labels` and `shots`; and how the model is run:
            `device`, `dtype`, `sampler`, `vllm`, `revision` and `trust_remote_code`.

    Returns:
        The finished run, or for a dry run its `Plan`.

    Example:
        >>> run = sio.train("HuggingFaceTB/SmolLM2-135M-Instruct", data="tickets.csv", out="run")
        >>> run.before["flip_rate"], run.after["flip_rate"]
    """
    from sio.model.hardware import choose_device
    from sio.training.job import TrainingJob

    if out is None and not dry_run:
        raise UserError("Say where the run goes: --out DIR.")
    if not isinstance(model, str | Path | None):
        raise UserError("A run names its base model's files. Save the model, and give its folder.")
    machine_options = {name: options.pop(name, None) for name in MachineConfig.model_fields}
    machine = MachineConfig.of(**machine_options)
    flags = {
        "model": model and str(model),
        "use_labels": False if no_labels else None,
        "rollout.variants": variants,
        "limit": limit,
        "seed": seed,
        "dtype": machine_options["dtype"],
        "log_with": log_with,
        "memory.shard": shard or None,
        "sampler.engine": machine_options["sampler"],
        "sampler.vllm": machine.vllm or None,
    }
    overrides = (without_none(**flags), settings or {})

    run = None if out is None else Run(user_path(out))
    if run is not None and run.exists():
        options["prompt"] = prompt_for_resume(
            options.get("prompt"), [stored.prompt for stored in run.recipe.tasks]
        )
        resolved, tasks = resolve_stored(
            run, recipe, task, Task.of(**options), *overrides, trust_remote_code=machine.trust_remote_code
        )
        _announce(tasks)
        if resolved.model == run.recipe.model:  # the hub's branch may have moved since
            machine = machine.replace(revision=machine.revision or run.manifest.model_revision)
        source = _open_base_model(resolved.model, machine)
    else:
        task_flags = Task.of(**options)
        resolved, tasks = resolve(recipe, task, task_flags, *overrides)
        _announce(tasks)
        source = _open_base_model(resolved.model, machine)
        requested = requested_settings(recipe, task, task_flags, merge(*map(unflatten_keys, overrides)))
        resolved = with_servable_head(resolved, source.config.get_text_config().model_type, requested)

    if run is None or dry_run:
        return TrainingJob(resolved, tasks, source, _device_to_plan_for(machine.device)).plan()
    _train_into(
        run.folder, TrainingJob(resolved, tasks, source, processes.join(choose_device(machine.device)))
    )
    summary = Run(run.folder).summary()
    return Training(run.folder, summary.best, summary.before, summary.after, summary.warnings)


def _announce(tasks: Sequence[TaskData]) -> None:
    for data in tasks:
        data.announce()
        if data.task.sampling and data.task.kind == "generation":
            log.warning("Training samples as its recipe says, whatever temperature or limit the prompt sets.")


def _open_base_model(name: str, machine: MachineConfig) -> "ModelSource":
    from sio.model.source import ModelSource

    if Run(user_path(name)).exists():
        raise UserError(f"{name} is a run folder. To train it further, export it and train the export.")
    return ModelSource(name, machine.trust_remote_code, machine.revision)


def _device_to_plan_for(name: str) -> "torch.device":
    """A job may be planned on a machine that lacks its GPU."""
    from sio.model.hardware import choose_device

    try:
        return choose_device(name)
    except UserError as error:
        log.warning(f"{error} The plan is for the CPU.")
        return choose_device("cpu")


def _train_into(folder: Path, job: "TrainingJob") -> None:
    """Trains whatever is left of the run, and writes its report."""
    from sio.reports.pages import write_run_report
    from sio.training.checkpoints import RunWriter

    run = RunWriter(folder)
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
