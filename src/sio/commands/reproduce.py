"""`sio reproduce` evaluates, trains and evaluates again for each of the experiments in a recipe."""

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
from sio.support.settings import merge, unflatten_keys, without_none
from sio.training.recipe import Recipe, read_recipe

_TABLES = "tables.json"
_ORDER = "order"


class Experiments(EvalConfig):
    """A recipe's [reproduce] table says how the models are evaluated, and under which noises."""

    questions: int = Field(200, ge=1)
    controls: bool = False
    """Whether to take the controls of `sio eval`, which the paper's tables do not have."""
    noise_task: str | None = None
    noises: tuple[str, ...] = ()
    """Each is trained and tested on `noise_task`, in a run of its own."""
    assumptions: tuple[str, ...] = ()
    """What is assumed where the paper is silent."""


@dataclass(frozen=True)
class Reproduction:
    """The paper's tables, each by its title."""

    tables: Mapping[str, Table]
    warnings: Sequence[str]


class _StoredTables(StoredFile):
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
    recipe_fields = merge(
        read_recipe(recipe), without_none(model=model and str(model)), unflatten_keys(settings or {})
    )
    experiments = Experiments.parse(recipe_fields.pop("reproduce", {}))
    tasks_by_noise = _tasks_by_noise(Recipe.parse(recipe_fields).tasks, experiments, data_dir)
    for noise, tasks in tasks_by_noise.items():
        log.info(
            "Run with %s variants on %s.", noise, ", ".join(str(task.name or task.data) for task in tasks)
        )
    for assumption in experiments.assumptions:
        log.info("Assumed: %s", assumption)

    experimenter = _Experimenter(recipe_fields, experiments, device)
    if out is None or dry_run:
        return experimenter.plan(tasks_by_noise)
    folder = user_path(out)
    if (folder / _TABLES).exists():  # someone else's file is refused now, and not after the runs
        _StoredTables.read(folder / _TABLES)
    pairs_by_noise = {
        noise: experimenter.run(tasks, folder / noise.replace(",", "-"))
        for noise, tasks in tasks_by_noise.items()
    }
    tables = _paper_tables(pairs_by_noise, experiments)
    stored = _StoredTables(tables=tables, warnings=experimenter.warnings)
    processes.on_main(lambda: stored.write(folder / _TABLES))
    return Reproduction(tables, experimenter.warnings)


def _tasks_by_noise(
    tasks: Sequence[Task], experiments: Experiments, data_dir: str | Path | None
) -> dict[str, Sequence[Task]]:
    """Returns the tasks of each training run, by the noise that it varies."""
    if data_dir is not None:
        tasks = [task.replace(data=(user_path(data_dir) / str(task.name)).resolve()) for task in tasks]
    noise_tasks = [task for task in tasks if task.name == experiments.noise_task]
    if experiments.noises and not noise_tasks:
        raise UserError(f"reproduce.noise_task is '{experiments.noise_task}', and no task has that name.")
    tasks_by_noise = {_ORDER: tasks}
    for noise in experiments.noises:
        tasks_by_noise[noise] = [task.replace(noise=noise) for task in noise_tasks]
    return tasks_by_noise


def _paper_tables(
    pairs_by_noise: Mapping[str, dict[str, Pairs]], experiments: Experiments
) -> dict[str, Table]:
    by_task = pairs_by_noise[_ORDER]
    overall = [pair for pairs in by_task.values() for pair in pairs]
    tables = {
        "Table 1: order": results_table("Data set", by_task | {"Overall": overall}),
        "Table 2: cases": cases_table(overall),
    }
    if experiments.noises:
        name = str(experiments.noise_task)
        by_noise = {noise: pairs[name] for noise, pairs in pairs_by_noise.items()}
        tables[f"Table 3: noise, on {name}"] = results_table("Noise", by_noise)
    return tables


class _Experimenter:
    """Trains with one recipe, and evaluates with one set of settings."""

    def __init__(self, recipe_fields: Mapping[str, Any], experiments: Experiments, device: str) -> None:
        self.recipe_fields = recipe_fields
        self.recipe = Recipe.parse(recipe_fields)
        self.device = device
        self.warnings: list[str] = []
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

    def run(self, tasks: Sequence[Task], folder: Path) -> dict[str, Pairs]:
        """Trains on the tasks, and returns each one's records from before and after."""
        run = folder / "run"
        train(settings={**self.recipe_fields, "tasks": tasks}, device=self.device, out=run)
        pairs_by_task: dict[str, Pairs] = {}
        for task in Run(run).recipe.tasks:
            before = folder / f"{task.name}-before"
            after = folder / f"{task.name}-after"
            self.evaluate(self.recipe.model, task=task, out=before)
            self.evaluate(
                run, task=task, out=after, responses_from=before if task.kind == "generation" else None
            )
            comparison = compare(before, after)
            pairs_by_task[str(task.name)] = comparison.pairs
            self.warnings += [f"{folder.name}, {task.name}: {warning}" for warning in comparison.warnings]
        return pairs_by_task

    def plan(self, tasks_by_noise: Mapping[str, Sequence[Task]]) -> Reproduction:
        """Returns the size of each job and the memory that training needs, as tables."""
        plans: dict[str, Any] = {}
        for noise, tasks in tasks_by_noise.items():
            plans[f"{noise}: train"] = train(settings={**self.recipe_fields, "tasks": tasks}, dry_run=True)
            for task in tasks:
                name = f"{noise}: {task.name}, before and again after"
                plans[name] = self.evaluate(self.recipe.model, task=task, dry_run=True)

        sizes = [["Job", "Questions", "Prompt tokens", "Responses", "Response tokens, at most"]]
        for name, plan in plans.items():
            counts = (plan.questions, plan.prompt_tokens, plan.responses, plan.response_tokens)
            sizes.append([name, *(f"{count:,}" for count in counts)])

        recipe = Recipe.parse(plans[f"{_ORDER}: train"].settings)
        gigabytes = training_gigabytes(
            ModelSource(recipe.model).config,
            recipe.adapter,
            recipe.memory,
            max(plan.longest_prompt for plan in plans.values()),
            recipe.rollout.max_new_tokens,
            recipe.rollout.variants,
        )
        memory = [["Use", "GiB"], *([use, f"{size:.1f}"] for use, size in gigabytes.items())]
        return Reproduction({"The plan": sizes, "Memory a process, estimated for bfloat16": memory}, [])
