"""An experiment trains a model, and evaluates it beside the base model. `sio reproduce` runs several."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from sio.commands.compare import compare
from sio.commands.evaluate import evaluate
from sio.commands.train import train
from sio.data.task import Task
from sio.model.footprint import training_gigabytes
from sio.model.settings import Dtype
from sio.model.source import ModelSource
from sio.reports.paper import Pairs
from sio.reports.tables import Table
from sio.storage.evaluation import EvalConfig
from sio.storage.records import Record
from sio.storage.run import Run
from sio.training.recipe import Recipe, shipped

BASE_MODEL = "Base model"

RunSettings = Mapping[str, Any]
"""Every setting that a recipe gives one training run, with its `tasks`."""


class Experiments(EvalConfig):
    """A recipe's [reproduce] table says which runs are trained, and how the models are evaluated."""

    questions: int = Field(200, ge=1)
    dtype: Dtype | None = None
    """The dtype to evaluate in, if it is not the one of training."""
    controls: bool = False
    """Whether to take the controls of `sio eval`, which the paper's tables do not have."""
    demonstration_rows: tuple[int, ...] = ()
    """These rows of each task's training data, counted from 1, are shown before every question."""
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Each is a recipe that is laid over this one, trained, and compared with the others."""
    noise_task: str | None = None
    noises: tuple[str, ...] = ()
    """Each is trained and tested on `noise_task`, in a run of its own."""
    assumptions: tuple[str, ...] = ()
    """What is assumed where the paper is silent."""

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        if self.methods and self.noises:
            raise ValueError("compare methods or noises, not both")
        if any(method.keys() & {"model", "tasks"} for method in self.methods.values()):
            raise ValueError("all methods share the recipe's model and task")
        folders = [folder_name(name) for name in (BASE_MODEL, *self.methods)]
        if "" in folders or len(set(folders)) < len(folders):
            raise ValueError(f"each method needs a name with words of its own, other than '{BASE_MODEL}'")
        return self


class Experimenter:
    """Trains runs on one base model, and evaluates every model with the same settings."""

    def __init__(self, recipe: Recipe, experiments: Experiments, device: str) -> None:
        self.base_model = recipe.model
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
            seed=recipe.seed,
            dtype=experiments.dtype or recipe.dtype,
            batch_tokens=recipe.memory.batch_tokens,
            sampler=recipe.sampler.engine,
            vllm=recipe.sampler.vllm,
            device=device,
        )

    def before_and_after(self, settings: RunSettings, folder: Path) -> dict[str, Pairs]:
        """Trains one run, and returns each of its tasks' records from before and after."""
        run = self._train(settings, folder / "run")
        pairs_by_task: dict[str, Pairs] = {}
        for task in run.recipe.tasks:
            before = folder / f"{task.name}-before"
            after = folder / f"{task.name}-after"
            self.evaluate(self.base_model, task=task, out=before)
            self.evaluate(
                run.folder, task=task, out=after, responses_from=before if task.kind == "generation" else None
            )
            comparison = compare(before, after)
            pairs_by_task[str(task.name)] = comparison.pairs
            self.warnings += [f"{folder.name}, {task.name}: {warning}" for warning in comparison.warnings]
        return pairs_by_task

    def compare_methods(
        self, methods: Mapping[str, RunSettings], task: Task, folder: Path
    ) -> dict[str, Sequence[Record]]:
        """Trains each method, and returns the base model's records and then theirs, on the same questions."""
        evaluations = {BASE_MODEL: folder / folder_name(BASE_MODEL) / "evaluation"}
        self.evaluate(self.base_model, task=task, out=evaluations[BASE_MODEL])
        for name, settings in methods.items():
            run = self._train(settings, folder / folder_name(name) / "run")
            evaluations[name] = run.folder.with_name("evaluation")
            # A method that did harm must show it, so validation may not put the base model in its place.
            self.evaluate(run.folder, checkpoint=run.summary().completed, task=task, out=evaluations[name])
        comparison = compare(*evaluations.values())
        self.warnings += comparison.warnings
        records = [compared.records for compared in comparison.evaluations.values()]
        return dict(zip(evaluations, records, strict=True))

    def plan(self, runs: Mapping[str, RunSettings]) -> dict[str, Table]:
        """Returns the size of each job, and the memory that the most demanding run needs, as tables."""
        plans: dict[str, Any] = {}
        recipes = []
        tasks: list[Task] = []
        for name, settings in runs.items():
            training: Any = train(recipe=shipped("sio"), settings=settings, dry_run=True)
            plans[f"{name}: train"] = training
            recipes.append(Recipe.parse(training.settings))
            tasks += [task for task in settings["tasks"] if task not in tasks]
        for task in tasks:
            job = f"{','.join(task.noise)}: evaluate each model on {task.name or task.data}"
            plans[job] = self.evaluate(self.base_model, task=task, dry_run=True)

        sizes = [["Job", "Questions", "Prompt tokens", "Responses", "Response tokens, at most"]]
        for job, plan in plans.items():
            counts = (plan.questions, plan.prompt_tokens, plan.responses, plan.response_tokens)
            sizes.append([job, *(f"{count:,}" for count in counts)])

        longest_prompt = max(plan.longest_prompt for plan in plans.values())
        estimates = [_gigabytes(recipe, longest_prompt) for recipe in recipes]
        gigabytes = max(estimates, key=lambda estimate: sum(estimate.values()))
        memory = [["Use", "GiB"], *([use, f"{size:.1f}"] for use, size in gigabytes.items())]
        return {"The plan": sizes, "Memory a process, estimated for bfloat16": memory}

    def _train(self, settings: RunSettings, folder: Path) -> Run:
        """A new run builds on `sio`, as any recipe file does, and not on the task's default recipe."""
        base_recipe = None if Run(folder).exists() else shipped("sio")
        train(recipe=base_recipe, settings=settings, device=self.device, out=folder)
        return Run(folder)


def folder_name(name: str) -> str:
    """Joins a name's words with hyphens, and leaves out every other character."""
    return "-".join(re.findall(r"\w+", name.lower()))


def _gigabytes(recipe: Recipe, longest_prompt: int) -> dict[str, float]:
    return training_gigabytes(
        ModelSource(recipe.model).config,
        recipe.adapter,
        recipe.memory,
        longest_prompt,
        recipe.rollout.max_new_tokens,
        recipe.rollout.variants,
    )
