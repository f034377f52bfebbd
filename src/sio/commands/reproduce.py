"""`sio reproduce`: before, train and after for each of a recipe's experiments, as the paper's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field

from sio.commands.compare import compare
from sio.commands.evaluate import evaluate
from sio.commands.train import train
from sio.data.task import Task
from sio.model.footprint import training_gigabytes
from sio.model.source import ModelSource
from sio.reports.paper import Pairs, cases_table, results_table
from sio.reports.tables import Table
from sio.storage import StoredFile
from sio.storage.evaluation import EvalConfig
from sio.storage.run import Run
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import given, merge, nested
from sio.training.recipe import Recipe, read_recipe


class Experiments(EvalConfig):
    """A recipe's [reproduce] table."""

    questions: int = Field(200, ge=1)
    controls: bool = False
    """The same-prompt control and the checks of `sio eval`, which the paper's tables do not have."""
    noise_task: str | None = None
    noises: tuple[str, ...] = ()
    """Each is trained and tested on `noise_task`, in a run of its own."""
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reproduction:
    tables: Mapping[str, Table]
    warnings: Sequence[str]


class _Tables(StoredFile):
    tables: dict[str, Table]
    warnings: list[str]


def reproduce(
    recipe: str | Path,
    *,
    out: str | Path | None = None,
    model: str | Path | None = None,
    data_dir: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
    dry_run: bool = False,
) -> Reproduction:
    """Run the paper's experiments, and return its tables with intervals. The same call again resumes.

    Args:
        recipe: paper-qwen3-4b, paper-gemma-3-4b, small-gsm8k, or a TOML file.
        out: The folder to write.
        model: A model to use in place of the recipe's.
        data_dir: A folder that holds a folder for each task, in place of the hub.
        settings: Overrides a setting of the recipe, by its dotted key.
        device: Where the model runs: cpu, cuda or cuda:N.
        dry_run: Show the plan, its size and its memory, and load no weights.

    Returns:
        The tables, and any warnings.

    Example:
        >>> sio.reproduce("paper-qwen3-4b", dry_run=True).tables["The plan"]
    """
    if out is None and not dry_run:
        raise UserError("Say where the results go: --out DIR.")
    fields = merge(read_recipe(recipe), given(model=model and str(model)), nested(settings or {}))
    experiments = Experiments.parse(fields.pop("reproduce", {}))
    tasks = Recipe.parse(fields).tasks
    if data_dir is not None:
        tasks = tuple(task.replace(data=(user_path(data_dir) / str(task.name)).resolve()) for task in tasks)
    runs = {"order": tasks}
    for noise in experiments.noises:
        runs[noise] = tuple(
            task.replace(noise=noise) for task in tasks if task.name == experiments.noise_task
        )
        if not runs[noise]:
            raise UserError(f"reproduce.noise_task is '{experiments.noise_task}', and no task has that name.")
    for noise, own in runs.items():
        log.info("Run with %s variants on %s.", noise, ", ".join(str(task.name or task.data) for task in own))
    for assumption in experiments.assumptions:
        log.info("Assumed: %s", assumption)

    study = _Study(fields, experiments, device)
    if out is None or dry_run:
        return study.plan(runs)
    out = user_path(out)
    if (out / "tables.json").exists():  # someone else's is refused now, and not after the runs
        _Tables.read(out / "tables.json")
    pairs = {noise: study.run(own, out / noise.replace(",", "-")) for noise, own in runs.items()}
    overall = [pair for own in pairs["order"].values() for pair in own]
    tables = {
        "Table 1: order": results_table("Data set", pairs["order"] | {"Overall": overall}),
        "Table 2: cases": cases_table(overall),
    }
    if experiments.noises:
        by_noise = {noise: own[str(experiments.noise_task)] for noise, own in pairs.items()}
        tables[f"Table 3: noise, on {experiments.noise_task}"] = results_table("Noise", by_noise)
    processes.on_main(lambda: _Tables(tables=tables, warnings=study.warnings).write(out / "tables.json"))
    return Reproduction(tables, study.warnings)


class _Study:
    def __init__(self, fields: Mapping[str, Any], experiments: Experiments, device: str) -> None:
        self.fields, self.recipe, self.device = fields, Recipe.parse(fields), device
        self.evaluate = partial(
            evaluate,
            variants=experiments.variants,
            samples=experiments.samples,
            temperature=experiments.temperature,
            max_new_tokens=experiments.max_new_tokens,
            limit=experiments.questions,
            controls=experiments.controls,
            seed=self.recipe.seed,
            dtype=self.recipe.dtype,
            batch_tokens=self.recipe.memory.batch_tokens,
            sampler=self.recipe.sampler.engine,
            vllm=self.recipe.sampler.vllm,
            device=device,
        )
        self.warnings: list[str] = []

    def run(self, tasks: Sequence[Task], folder: Path) -> dict[str, Pairs]:
        train(settings={**self.fields, "tasks": tasks}, device=self.device, out=folder / "run")
        pairs: dict[str, Pairs] = {}
        for task in Run(folder / "run").recipe.tasks:
            before, after = (folder / f"{task.name}-{side}" for side in ("before", "after"))
            self.evaluate(self.recipe.model, task=task, out=before)
            borrowed = before if task.kind == "generation" else None
            self.evaluate(folder / "run", task=task, out=after, responses_from=borrowed)
            comparison = compare(before, after)
            pairs[str(task.name)] = comparison.pairs
            self.warnings += [f"{folder.name}, {task.name}: {warning}" for warning in comparison.warnings]
        return pairs

    def plan(self, runs: Mapping[str, Sequence[Task]]) -> Reproduction:
        jobs: dict[str, Any] = {}
        for noise, tasks in runs.items():
            jobs[f"{noise}: train"] = train(settings={**self.fields, "tasks": tasks}, dry_run=True)
            for task in tasks:
                job = f"{noise}: {task.name}, before and again after"
                jobs[job] = self.evaluate(self.recipe.model, task=task, dry_run=True)
        sizes = [
            [
                name,
                *(f"{n:,}" for n in (job.questions, job.prompt_tokens, job.responses, job.response_tokens)),
            ]
            for name, job in jobs.items()
        ]
        recipe = Recipe.parse(jobs["order: train"].settings)
        longest = max(job.longest_prompt for job in jobs.values())
        memory = training_gigabytes(
            ModelSource(recipe.model).config,
            recipe.adapter,
            recipe.memory,
            longest,
            recipe.rollout.max_new_tokens,
            recipe.rollout.variants,
        )
        tables = {
            "The plan": [
                ["Job", "Questions", "Prompt tokens", "Responses", "Response tokens, at most"],
                *sizes,
            ],
            "Memory a process, estimated for bfloat16": [
                ["Use", "GiB"],
                *([k, f"{v:.1f}"] for k, v in memory.items()),
            ],
        }
        return Reproduction(tables, [])
