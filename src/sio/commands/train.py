"""`sio train`: everything that can be checked without weights is checked first."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from sio.backends.local import Engine
from sio.data.task import Task
from sio.evaluation.plan import Plan, plan_of
from sio.folders.evaluation import REPORT
from sio.folders.run import Run
from sio.model.codec import Codec
from sio.model.hardware import choose_device, choose_dtype, memory_advice
from sio.model.policy import Policy
from sio.model.settings import Dtype
from sio.model.source import Source
from sio.reports.pages import write_run_report
from sio.support import functions, processes
from sio.support.errors import UserError
from sio.support.files import locked
from sio.support.progress import log
from sio.training.folder import DEFAULTS, RunFolder
from sio.training.loop import Trainer
from sio.training.recipe import Recipe, shipped
from sio.training.resolve import resolve
from sio.training.schedule import Schedule
from sio.training.trackers import check_installed, tracking
from sio.training.validation import Validator, describe


@dataclass(frozen=True)
class Training:
    """A finished run. `before` and `after` are the validation metrics of the base model and of `best`."""

    folder: Path
    best: int
    before: Mapping[str, Any]
    after: Mapping[str, Any]
    warnings: Sequence[str]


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
    settings: Mapping[str, Any] | None = None,
    log_with: str | Sequence[str] | None = None,
    sampler: Engine | None = None,
    vllm: Mapping[str, Any] | None = None,
    dtype: Dtype | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    dry_run: bool = False,
    **task_settings: Any,
) -> Training | Plan:
    """Trains `model` into the run folder `out`, or resumes the run that is there.

    `task_settings` are the fields of `sio.Task`, such as `data`, `labels` and `shots`. `settings` overrides
    the recipe by dotted key: `{"optimizer.epochs": 2}`. A dry run returns the `Plan`, and loads no weights.
    """
    if out is None and not dry_run:
        raise UserError("Say where the run goes: --out DIR.")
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
    if recipe is None and out is not None and RunFolder(Path(out)).predates_default_recipes():
        recipe = shipped("sio")
    resolved, tasks = resolve(recipe, flags, task, task_settings, settings or {})
    for data in tasks:
        data.announce()
    check_installed(resolved.log_with)
    sources = functions.fingerprint(resolved.functions)
    source = Source(resolved.model, trust_remote_code)
    if source.run is not None:
        raise UserError(
            f"{resolved.model} is a run folder. To train it further, export it and train the export."
        )
    resolved = resolved.replace(model=source.base)
    codecs = [Codec(source, data) for data in tasks]
    schedule, validator = Schedule(resolved, codecs), Validator(resolved, codecs)
    # Rendering every prompt now finds the one that is too long before hours are spent, not after.
    asked = [
        item for i in range(resolved.rollout.iterations) for batch in schedule.batches(i) for item in batch
    ]
    if out is None or dry_run:
        rollout = resolved.rollout
        return plan_of(asked, rollout.samples, rollout.max_new_tokens, resolved.model_dump(mode="json"))

    manifest = {
        "recipe": resolved.model_dump(mode="json"),
        "defaults": DEFAULTS,
        "model_revision": source.revision,
        "data_fingerprints": [data.fingerprint() for data in tasks],
        "functions": sources or None,
        "versions": {name: version(name) for name in ("sio-llm", "torch", "transformers", "peft")},
        "trained_on": sorted({item.question.key for item in asked}),
    }
    del asked
    folder = RunFolder(Path(out))
    place = processes.join(choose_device(device))
    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(locked(folder.path)))
        processes.on_main(lambda: folder.check(manifest))
        if not any(processes.gather([folder.finished()])):
            with memory_advice("--set memory.batch_tokens=1024 --set memory.checkpointing=true"):
                policy = _policy(resolved, source, place)
                processes.on_main(lambda: folder.begin(manifest))
                engine = resolved.sampler.sampler(policy, source, resolved.memory.sampling_rows)
                track = stack.enter_context(
                    tracking(resolved.log_with if processes.is_main() else (), folder.path)
                )
                trainer = Trainer(policy, engine, schedule, validator, folder, track)
                trainer.run()
            processes.on_main(lambda: _report(folder.path, resolved.model, trainer.state.log))
    summary = Run(folder.path).summary()
    return Training(folder.path, summary["best"], summary["before"], summary["after"], summary["warnings"])


def _policy(recipe: Recipe, source: Source, device: torch.device) -> Policy:
    base = source.base_model(device, choose_dtype(recipe.dtype, device))
    log.info("Training %s on %s in %s.", recipe.model, device, str(base.dtype).removeprefix("torch."))
    policy = Policy(base, recipe.adapter, recipe.seed)
    if recipe.memory.checkpointing:
        policy.body.checkpoint_layers()
    return policy


def _report(folder: Path, model: str, lines: Sequence[Mapping[str, Any]]) -> None:
    summary = Run(folder).summary()
    before, after = describe(summary["before"]), describe(summary["after"])
    verdict = f"On validation questions. Before: {before}. After: {after}."
    write_run_report(folder / REPORT, model, verdict, summary["warnings"], lines)
