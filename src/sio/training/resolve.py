"""From a recipe, flags and data to the full settings of a run."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from sio.data.dataset import TaskData, load_tasks
from sio.data.task import Task, build_task
from sio.evaluation.selection import for_training
from sio.prompts.drawing import default_variant_count
from sio.prompts.lists import accepts_any_list
from sio.storage.run import StoredRecipe
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.settings import merge, nested, read_toml
from sio.training.recipe import Recipe, read_recipe, shipped
from sio.training.terms import CalibratedDi, FineTuning, Gspo, Objective
from sio.training.unused_settings import in_effect, unused_settings

EDITION = 4
"""Of the default recipes. A run resumes under the one that it began with."""

_DEFAULTS = Path(__file__).parent / "defaults"
_INFERRED = ("input", "choices", "target", "labels", "kind", "answer", "system", "instruction")
_REWARDS = {"rewards", "accuracy_reward", "format_reward", "field_reward", "gold_share"}
_CALIBRATED = {*CalibratedDi.recipe_keys(), "off_label"}
_ONLY_THE_PAPERS = {"gspo", "di", "weights", "clip_low", "clip_high", *_REWARDS}
_ONLY_SAMPLED = {"si", "samples", "replay"}


def resolve(
    name: str | Path | None,
    task: str | Path | Task | None,
    task_flags: Task,
    *overriding: Mapping[str, object],
    begun: Sequence[Task] = (),
    edition: int = EDITION,
) -> tuple[Recipe, list[TaskData]]:
    """Layer over layer: the defaults for the kind of task, the recipe, then `overriding`, by dotted key.

    `begun` holds the tasks of a run to resume. What was inferred for them is not inferred again.
    """
    overrides = merge(*map(nested, overriding))
    chosen = merge({} if name is None else read_recipe(name), overrides)
    chosen.pop("reproduce", None)
    if "model" not in chosen:
        raise UserError("Say which model to train: --model NAME.")
    if not isinstance(chosen.get("tasks", []), list | tuple):
        raise UserError("Setting 'tasks' is a list of tables. Write each under [[tasks]] in a recipe.")
    listed = [Task.parse(entry) for entry in chosen.get("tasks", [])]
    if task is None and len(listed) > 1 and task_flags.data is not None:
        raise UserError("The recipe has several tasks, so --data is ambiguous. Pick one with --task.")
    bases = listed if task is None and listed else [task]
    chosen["tasks"] = [build_task(base, task_flags) for base in bases]
    checked = Recipe.parse(chosen)  # refuses a mistyped key before any data is read

    loaded = load_tasks(
        [_as_begun(*pair) for pair in zip_longest(checked.tasks, begun[: len(checked.tasks)])]
    )
    defaults = default_layers([data.task for data in loaded], checked.use_labels)
    if name is None:
        default = _default_recipe(overrides, loaded, checked.use_labels, edition)
        log.info("Recipe: %s.", default)
        defaults.append(read_recipe(shipped(default)))
    recipe = Recipe.parse(merge(*defaults, chosen, {"tasks": [data.task for data in loaded]}))

    if "variants" not in chosen.get("validation", {}):
        fewest = min(
            default_variant_count(task.noise, task.shots, recipe.validation.variants) for task in recipe.tasks
        )
        recipe = recipe.replace(validation={"variants": fewest})
    unrewarded = recipe.objective[Gspo].on and not recipe.use_labels
    if unrewarded:
        recipe = recipe.replace(objective={"gspo": 0.0})
    if recipe.rollout.rewards and not recipe.objective[Gspo].on:
        raise UserError("rollout.rewards would have no effect: GSPO is off under --no-labels or gspo = 0.")
    _refuse_idle_options(checked.objective, recipe.objective)
    if recipe.few_labels and not recipe.objective[FineTuning].self_taught:
        raise UserError("few_labels would have no effect: it is for objective.self_taught.")
    teachable = (_answers_from_a_list(data) or _can_be_sorted(data) for data in loaded)
    if recipe.objective[FineTuning].self_taught and not all(teachable):
        raise UserError(
            "objective.self_taught is for a choice task whose rows share their labels; or for a generation "
            "task with a question and a list of items (--reorder), whose wording takes a list of any length. "
            "No answer may name a position."
        )
    if not (recipe.objective[Gspo].on or recipe.objective.needs("gold")):
        # Without a reward nothing anchors z_v, and it would reach SI = 0 by always giving one answer.
        recipe = recipe.replace(adapter={"value_head": False})
    stored = StoredRecipe.model_validate(recipe.model_dump())
    loaded = [for_training(data, stored) for data in loaded]
    if recipe.limit is not None and "iterations" not in overrides.get("rollout", {}):
        one_pass = math.ceil(max(len(data.train) for data in loaded) / recipe.rollout.questions)
        recipe = recipe.replace(rollout={"iterations": min(recipe.rollout.iterations, one_pass)})
    if unrewarded and name is not None and read_recipe(name).get("use_labels", True):
        log.warning(
            "Without labels there is no reward, so the recipe %s trains on %s.", name, in_effect(recipe)
        )
    if recipe.objective.needs("gold") and recipe.use_labels and any(map(_lacks_thoughts, loaded)):
        log.warning(
            "objective.sft trains on answers with no thought before them, so the model may stop thinking. "
            "With --thinking, the recipe sio trains on the model's own responses."
        )
    log.info("Objective: %s.", in_effect(recipe))
    # A shipped recipe serves every kind of task, so only a user's own settings are worth a warning.
    asked = overrides if name is None or not Path(name).is_file() or Path(name) == shipped("sio") else chosen
    for key, reason in unused_settings(asked, recipe).items():
        log.warning("%s has no effect: %s.", key, reason)
    if any(task.shares for task in recipe.tasks) and not recipe.objective[FineTuning].self_taught:
        log.warning("--class-mix has no effect: it is for the recipe sorted, under --no-labels.")
    return recipe, loaded


def _as_begun(task: Task, begun: Task | None) -> Task:
    if begun is None or (task.data, task.template) != (begun.data, begun.template):
        return task
    return task.replace(**{key: getattr(begun, key) for key in _INFERRED if getattr(task, key) is None})


def default_layers(tasks: Sequence[Task], use_labels: bool) -> list[dict[str, Any]]:
    kinds = {task.kind for task in tasks}
    applies = {
        "choice-no-labels": "choice" in kinds and not use_labels,
        "generation": "generation" in kinds,
        "items": all(task.reorder and task.kind == "generation" for task in tasks),
        "span": all(task.answer == "span" and not task.thinking for task in tasks),
    }
    return [read_toml(_DEFAULTS / f"{layer}.toml") for layer, wanted in applies.items() if wanted]


def _default_recipe(
    overrides: Mapping[str, Any], loaded: Sequence[TaskData], use_labels: bool, edition: int
) -> str:
    """The best for this kind of task, unless a setting that it has no use for asks for the paper's."""
    unused = _ONLY_THE_PAPERS | ({"off_label", "calibrated_di"} if use_labels else set())
    asked = {*overrides.get("objective", ()), *overrides.get("rollout", ())}
    if all(data.task.kind == "choice" and data.task.labels for data in loaded):
        sorts = edition > 2 and all(map(_can_be_sorted, loaded)) and not asked & _CALIBRATED
        usual = "labelled" if use_labels else "sorted" if sorts else "unlabelled"
    elif edition > 3 and use_labels and any(data.task.thinking for data in loaded):
        return "sio"  # a gold response with no thought would teach the model to skip it
    elif all(map(_answers_from_a_list, loaded)):
        usual, unused = "focused" if use_labels else "self-taught", unused | _ONLY_SAMPLED
    elif edition > 3 and use_labels and all(data.task.answer == "json" for data in loaded):
        usual, unused = "extraction", unused | _ONLY_SAMPLED | {"temperatures"}
    else:
        return "sio"
    if keys := ", ".join(sorted(asked & unused)):
        log.warning(
            f"Setting {keys} selects the recipe sio, the paper's objective, in place of {usual}. "
            f"To keep that, name it: sio train {usual}."
        )
    return "sio" if keys else usual


def _answers_from_a_list(data: TaskData) -> bool:
    """Whether the model writes its answers, and a question can be asked with a list that is not its own."""
    return data.task.kind == "generation" and all(map(accepts_any_list, data.train[:100]))


def _lacks_thoughts(data: TaskData) -> bool:
    """Whether the task asks for a thought, and its gold responses have none."""
    return data.task.thinking and any(
        data.answer_kind_for(own).grade(own.solution, None, True).answer is None
        for own in data.train[:100]
        if own.solution
    )


def _can_be_sorted(data: TaskData) -> bool:
    return (
        data.task.kind == "choice"
        and bool(data.task.labels)
        and not (data.task.positions or data.task.choices)
    )


def _refuse_idle_options(asked: Objective, resolved: Objective) -> None:
    for kind in (FineTuning, CalibratedDi):
        for option in asked[kind].model_dump(exclude_defaults=True, exclude={"weight"}):
            if not resolved[kind].on:
                raise UserError(
                    f"objective.{option} would have no effect: objective.{asked[kind].name} is 0."
                )
