"""A resumed run trains by the recipe that it stored, so no later change to a default can affect it.

The command that resumes it may repeat any of the settings, or none. It is refused if it contradicts one.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sio.data import in_memory
from sio.data.dataset import load_tasks
from sio.data.task import SOURCE_FIELDS, Task
from sio.data.task_data import TaskData
from sio.storage.run import Run
from sio.support.errors import UserError
from sio.support.functions import was_passed
from sio.support.progress import log
from sio.support.settings import differences, merge, unflatten_keys, without_none
from sio.training.recipe import Recipe, RecipeFields
from sio.training.resolve import default_layers, requested_settings, select_questions, without_unusable_parts
from sio.training.terms import Objective
from sio.training.unused_settings import describe_objective

MACHINE_SETTINGS = {"memory", "sampler", "log_with"}
"""These do not change what is learnt, so they come from the present command and not from the folder."""


def resolve_stored(
    run: Run,
    name: str | Path | None,
    task: str | Path | Task | None,
    task_flags: Task,
    *overriding: Mapping[str, object],
    trust_remote_code: bool,
) -> tuple[Recipe, list[TaskData]]:
    """Does for an existing run what `resolve` does for a new one."""
    overrides = merge(*map(unflatten_keys, overriding))
    requested = requested_settings(name, task, task_flags, overrides)
    stored = RecipeFields.parse(run.recipe.model_dump(exclude=MACHINE_SETTINGS))
    tasks = _overlay_tasks(run, requested["tasks"])
    recipe = RecipeFields.parse(merge(stored.as_layer(), requested, {"tasks": tasks}))
    if stored.limit is not None and "iterations" not in overrides.get("rollout", {}):
        # The limit decided the run's length, whatever length the named recipe has.
        recipe = recipe.replace(rollout={"iterations": stored.rollout.iterations})
    if name is not None:
        recipe = _with_named_terms(recipe, requested)
    recipe = without_unusable_parts(recipe)
    refuse_differences(run, _comparable(without_unusable_parts(stored)), _comparable(recipe))
    if not trust_remote_code:
        _refuse_unrequested_code(recipe, requested)

    in_memory.register_run(run.folder)
    loaded = load_tasks(recipe.tasks)
    resumed = Recipe.parse(recipe.as_layer() | {"tasks": [data.task for data in loaded]})
    log.info("Using the recipe that %s stored. Objective: %s.", run.folder, describe_objective(resumed))
    return resumed, select_questions(resumed, loaded)


def refuse_differences(run: Run, stored: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
    if changed := differences(stored, requested):
        raise UserError(f"{run.folder} holds another run: {changed}. Choose another --out.")


def _overlay_tasks(run: Run, requested: Sequence[Task]) -> list[Task]:
    """The stored tasks with the requested fields laid over them, so that nothing is inferred again."""
    stored = run.recipe.tasks
    if len(requested) == 1 and not requested[0].sources:  # flags that name no data apply to every task
        requested = [requested[0] for _ in stored]
    refuse_differences(run, {"the number of tasks": len(stored)}, {"the number of tasks": len(requested)})
    return [
        Task.parse(old.model_dump() | without_none(**new.model_dump(exclude_unset=True)))
        for old, new in zip(stored, requested, strict=True)
    ]


def _with_named_terms(recipe: RecipeFields, requested: Mapping[str, Any]) -> RecipeFields:
    """Naming a recipe also asks for the terms that it leaves at their defaults, and for no others."""
    layers = merge(*default_layers(recipe.tasks, recipe.use_labels, recipe.rewards_only), requested)
    named = Objective.parse(layers.get("objective", {}))
    weights = {term.name: term.weight for term in named.terms if term.on != recipe.objective[type(term)].on}
    return recipe.replace(objective=weights)


def _comparable(recipe: RecipeFields) -> dict[str, Any]:
    """What can be compared before anything is loaded. `RunWriter.check` compares the rest, afterwards."""
    settings = recipe.model_dump(mode="json", exclude={"model", "tasks", *MACHINE_SETTINGS})
    return settings | {"tasks": [task.model_dump(include=set(SOURCE_FIELDS)) for task in recipe.tasks]}


def _refuse_unrequested_code(recipe: RecipeFields, requested: Mapping[str, Any]) -> None:
    """A run folder may come from anyone, so naming the folder is not enough to run the code that it names."""

    def function_names(fields: RecipeFields) -> set[str]:
        return set(fields.functions).union(*(task.functions for task in fields.tasks))

    allowed = function_names(RecipeFields.parse({"model": recipe.model, **requested}))
    for name in sorted(function_names(recipe) - allowed):
        if not was_passed(name):
            raise UserError(f"The run calls {name}. Pass --trust-remote-code to run that code.")
