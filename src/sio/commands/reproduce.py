"""`sio reproduce` runs the experiments in a recipe, and lays their results out as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sio.commands.experiments import Experimenter, Experiments, RunSettings
from sio.data.dataset import read_options_for
from sio.data.sources import read_source
from sio.data.task import Task
from sio.reports.paper import Pairs, cases_table, method_differences_table, methods_table, results_table
from sio.reports.tables import Table
from sio.storage import StoredFile
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import merge, unflatten_keys, without_none
from sio.training.recipe import Recipe, read_recipe

_TABLES = "tables.json"
_ORDER = "order"


@dataclass(frozen=True)
class Reproduction:
    """The experiments' tables, each by its title."""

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
    """Run a recipe's experiments, and return their tables with intervals. The same call again resumes.

    Args:
        recipe: mawps, paper-qwen3-4b, paper-gemma-3-4b, small-gsm8k, or a TOML file.
        out: The folder to write.
        model: A model to use in place of the recipe's.
        data_dir: A folder that holds a folder for each task, in place of the hub.
        settings: Overrides a setting of the recipe, and of each of its methods, by its dotted key.
        device: Where the model runs: cpu, cuda or cuda:N.
        dry_run: Show the plan, its size and its memory, and load no weights.

    Returns:
        The tables, and any warnings.

    Example:
        >>> sio.reproduce("paper-qwen3-4b", dry_run=True).tables["The plan"]
    """
    if out is None and not dry_run:
        raise UserError("Say where the results go: --out DIR.")
    overrides = merge(without_none(model=model and str(model)), unflatten_keys(settings or {}))
    fields = merge(read_recipe(recipe), overrides)
    overrides.pop("reproduce", None)
    experiments = Experiments.parse(fields.pop("reproduce", {}))
    shared = Recipe.parse(fields)
    tasks = [with_data(task, data_dir, experiments.demonstration_rows) for task in shared.tasks]
    if experiments.methods:
        runs = _runs_by_method(fields, tasks, experiments, overrides)
    else:
        runs = _runs_by_noise(fields, tasks, experiments)
    for assumption in experiments.assumptions:
        log.info("Assumed: %s", assumption)

    experimenter = Experimenter(shared, experiments, device)
    if out is None or dry_run:
        return Reproduction(experimenter.plan(runs), [])
    folder = user_path(out)
    if (folder / _TABLES).exists():  # someone else's file is refused now, and not after the runs
        _StoredTables.read(folder / _TABLES)
    if experiments.methods:
        records = experimenter.compare_methods(runs, tasks[0], folder)
        tables = {"Methods": methods_table(records), "Paired differences": method_differences_table(records)}
    else:
        pairs_by_noise = {
            noise: experimenter.before_and_after(run, folder / noise.replace(",", "-"))
            for noise, run in runs.items()
        }
        tables = _paper_tables(pairs_by_noise, experiments)
    stored = _StoredTables(tables=tables, warnings=experimenter.warnings)
    processes.on_main(lambda: stored.write(folder / _TABLES))
    return Reproduction(tables, experimenter.warnings)


def with_data(task: Task, data_dir: str | Path | None, demonstration_rows: Sequence[int]) -> Task:
    """Returns the task with its folder in `data_dir`, and with these rows as its demonstrations."""
    if data_dir is not None:
        task = task.replace(data=(user_path(data_dir) / str(task.name)).resolve())
    if not task.sources:
        raise UserError(f"Give the folder that holds {task.name}/ with the task's files: --data-dir DIR.")
    if not demonstration_rows:
        return task
    tables = read_source(task.data, read_options_for(task)).main if task.data else []
    rows = [row.cells for table in tables for row in table.rows]
    for number in demonstration_rows:
        if not 1 <= number <= len(rows):
            raise UserError(
                f"reproduce.demonstration_rows has {number}, and {task.name} has {len(rows)} rows."
            )
    return task.replace(demos=[rows[number - 1] for number in demonstration_rows])


def _runs_by_method(
    fields: RunSettings, tasks: Sequence[Task], experiments: Experiments, overrides: RunSettings
) -> dict[str, RunSettings]:
    if len(tasks) > 1:
        raise UserError(f"reproduce.methods compares methods on one task, and the recipe has {len(tasks)}.")
    runs: dict[str, RunSettings] = {}
    for name, method in experiments.methods.items():
        runs[name] = merge(fields, method, overrides, {"tasks": tasks})
        Recipe.parse(runs[name])  # a mistake in the last method is refused before the first one trains
    return runs


def _runs_by_noise(
    fields: RunSettings, tasks: Sequence[Task], experiments: Experiments
) -> dict[str, RunSettings]:
    noise_tasks = [task for task in tasks if task.name == experiments.noise_task]
    if experiments.noises and not noise_tasks:
        raise UserError(f"reproduce.noise_task is '{experiments.noise_task}', and no task has that name.")
    tasks_by_noise = {_ORDER: tasks}
    for noise in experiments.noises:
        tasks_by_noise[noise] = [task.replace(noise=noise) for task in noise_tasks]
    runs: dict[str, RunSettings] = {}
    for noise, run_tasks in tasks_by_noise.items():
        names = ", ".join(str(task.name or task.data) for task in run_tasks)
        log.info("Run with %s variants on %s.", noise, names)
        runs[noise] = {**fields, "tasks": run_tasks}
    return runs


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
