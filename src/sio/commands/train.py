"""`sio train`: everything that can be checked without weights is checked first."""

from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Unpack

import torch

from sio.backends.local import LocalModel
from sio.data.in_memory import keep_in
from sio.data.invalid_rows import leave_out
from sio.data.prompt import resumed
from sio.data.task import Task, TaskKeywords
from sio.evaluation.leaks import row_of
from sio.evaluation.metrics import METRICS
from sio.evaluation.results import HEADLINE, Plan
from sio.evaluation.selection import named_files, without_long_demonstrations
from sio.model.footprint import fit_batch_sizes
from sio.model.hardware import choose_device, choose_dtype, memory_advice
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.model.sentence_encoder import embed
from sio.model.settings import DEFAULT_ENCODER, Dtype, Engine
from sio.model.source import ModelSource
from sio.reports.pages import write_run_report
from sio.storage import REPORT, locked
from sio.storage.run import Manifest, Run
from sio.support import functions, processes
from sio.support.display import as_frame, as_html, short
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import given
from sio.support.version import VERSION
from sio.training.checkpoints import RunWriter
from sio.training.loop import Trainer
from sio.training.pseudo_labelling import pool_of
from sio.training.recipe import Recipe, shipped
from sio.training.resolve import EDITION, resolve
from sio.training.schedule import Schedule
from sio.training.teacher import Teacher
from sio.training.terms import FineTuning
from sio.training.trackers import check_installed, tracking
from sio.training.validation import Validator


@dataclass(frozen=True)
class Training:
    """A finished run. `before` and `after` are the validation metrics of the base model and of `best`."""

    folder: Path
    best: int
    before: Mapping[str, Any]
    after: Mapping[str, Any]
    warnings: Sequence[str]

    def to_pandas(self) -> Any:
        """Each metric, before and after."""
        return as_frame(self._rows, "metric")

    def __repr__(self) -> str:
        after = {name: self.after.get(name) for name in HEADLINE}
        return short("Training", folder=self.folder, best=self.best, **after, warnings=len(self.warnings))

    def _repr_html_(self) -> str:
        kept = (
            f"The checkpoint after iteration {self.best}, on {self.after['questions']} validation questions."
        )
        return as_html(f"Run {self.folder}", kept, self._rows, warnings=self.warnings)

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
    """Trains `model` into the run folder `out`, or resumes the run that is there.

    `task_settings` are the fields of `sio.Task`, such as `data`, `labels` and `shots`. `settings` overrides
    the recipe by dotted key: `{"optimizer.epochs": 2}`. A dry run returns the `Plan`, and loads no weights.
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
    run = None if out is None else RunWriter(user_path(out))
    if recipe is None and run and run.exists() and run.manifest.defaults is None:
        recipe = shipped("sio")
    # An earlier release may have inferred other columns from the same file.
    begun = run.recipe.tasks if run and run.exists() and run.manifest.files is None else ()
    edition = (run and run.exists() and run.manifest.defaults) or EDITION
    held = [own.prompt for own in run.recipe.tasks] if run and run.exists() else []
    task_settings["prompt"] = resumed(task_settings.get("prompt"), held)
    resolved, tasks = resolve(
        recipe, task, Task.of(**task_settings), given(**flags), settings or {}, begun=begun, edition=edition
    )
    for data in tasks:
        data.announce()
        if data.task.sampling and data.task.kind == "generation":
            log.warning("Training samples as its recipe says, whatever temperature or limit the prompt sets.")
    check_installed(resolved.log_with)
    if Run(user_path(resolved.model)).exists():
        raise UserError(
            f"{resolved.model} is a run folder. To train it further, export it and train the export."
        )
    if run and run.exists() and run.recipe.model == resolved.model:  # the hub's branch may have moved since
        revision = revision or run.manifest.model_revision
    source = ModelSource(resolved.model, trust_remote_code, revision)
    tasks = [without_long_demonstrations(data, source) for data in tasks]
    local = _model(resolved, source, processes.join(choose_device("cpu" if dry_run else device)))
    resolved = resolved.replace(model=source.base, memory=local.memory.model_dump())
    prompt_encoders = [PromptEncoder(source, data) for data in tasks]
    schedule, validator = Schedule(resolved, prompt_encoders), Validator(resolved, local, prompt_encoders)
    # Rendering every prompt now finds the one that is too long before hours are spent, not after.
    asked = [
        own for n in range(resolved.rollout.iterations) for batch in schedule.batches(n) for own in batch
    ]
    trained = {problem.question.key for problem in asked}
    odd = leave_out(list(schedule.odd.values()), len(trained | schedule.odd.keys()))
    if resolved.objective[FineTuning].self_taught:  # the teacher chooses among more rows than are asked
        trained |= {q.key for data in tasks if data.task.kind == "choice" for q in pool_of(data, resolved)}
    for warning in (*odd, *(warning for data in tasks for warning in data.warnings)):
        log.warning(warning)
    sources = functions.fingerprint(resolved.functions)
    if run is None or dry_run:
        return Plan.of([(problem.prompts, _responses(problem, resolved)) for problem in asked], resolved)

    if resolved.teacher.encoder != DEFAULT_ENCODER and not run.exists():
        embed(resolved.teacher.encoder, ["Does it load?"])  # before the folder is tied to a mistyped name
    manifest = Manifest(
        recipe=resolved.model_dump(mode="json"),
        defaults=EDITION,
        model_revision=source.revision,
        data_fingerprints=[data.fingerprint() for data in tasks],
        functions=sources or None,
        versions={"sio-llm": VERSION} | {name: version(name) for name in ("torch", "transformers", "peft")},
        trained_on=sorted(trained),
        labelled=tuple(q.key for data in tasks for q in data.train if q.target and not resolved.use_labels),
        files=named_files(resolved.tasks),
        rows=[
            sorted(row_of(question) for question in data.train if question.key in trained) for data in tasks
        ],
    )
    del asked
    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(locked(run.folder)))
        processes.on_main(lambda: run.check(manifest, source))
        if not any(processes.gather([run.finished()])):
            smaller = f"--set memory.batch_tokens={local.memory.batch_tokens // 2}"
            with memory_advice(f"{smaller} --set memory.checkpointing=true"):
                log.info(
                    "Training %s on %s in %s.",
                    source.base,
                    local.policy.device,
                    str(local.dtype).removeprefix("torch."),
                )
                processes.on_main(lambda: run.begin(manifest, source))
                processes.on_main(
                    lambda: keep_in(run.folder, (n for task in resolved.tasks for n in task.sources))
                )
                track = stack.enter_context(
                    tracking(resolved.log_with if processes.is_main() else (), run.folder)
                )
                _warn_of_unwatched(resolved, local.policy)
                if resolved.needs_teacher:
                    teacher = Teacher(resolved, local, run)
                    schedule = _taught(schedule, trained - schedule.odd.keys(), teacher)
                    validator.taught = teacher.labels()
                trainer = Trainer(local, schedule, validator, run, track)
                trainer.run()
            processes.on_main(lambda: write_run_report(run.folder / REPORT, run, trainer.state.log))
    summary = run.summary()
    return Training(run.folder, summary.best, summary.before, summary.after, summary.warnings)


def _model(recipe: Recipe, source: ModelSource, device: torch.device) -> LocalModel:
    dtype = choose_dtype(recipe.dtype, device)
    memory = fit_batch_sizes(recipe.memory, source, device, dtype, training=True)

    def load() -> Policy:
        policy = Policy(source.base_model(device, dtype), recipe.adapter, recipe.seed)
        if recipe.memory.checkpointing:
            policy.backbone.checkpoint_layers()
        return policy

    return LocalModel(source, device, dtype, load, memory, recipe.sampler)


def _warn_of_unwatched(recipe: Recipe, policy: Policy) -> None:
    for term in () if policy.backbone.can_capture_activations else recipe.objective.terms:
        if term.on and term.needs & {"support", "states"}:
            log.warning(f"objective.{term.name} has no effect: this architecture cannot be watched.")


def _taught(schedule: Schedule, asked: Set[str], teacher: Teacher) -> Schedule:
    """The same, once the base model has read the questions."""
    model = teacher.model
    tasks = [teacher.taught(c, [q for q in c.data.train if q.key in asked]) for c in schedule.prompt_encoders]
    return Schedule(schedule.recipe, [PromptEncoder(model.source, data) for data in tasks], taught=True)


def _responses(problem: TokenizedQuestion, recipe: Recipe) -> list[int]:
    """The most tokens of each response to one of its prompts."""
    if problem.prompt_encoder.data.task.kind == "choice":
        return list(map(len, problem.labels))
    return [recipe.rollout.max_new_tokens] * recipe.rollout.samples
