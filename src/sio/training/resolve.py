"""This module turns a recipe, the user's flags and the data into the full settings of a new run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from sio.answers.maths import has_steps
from sio.data.dataset import load_tasks
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.data.task_files import build_task
from sio.evaluation.training_data import for_training
from sio.model.tied_heads import is_served_tied
from sio.prompts.drawing import default_variant_count
from sio.prompts.lists import accepts_any_list
from sio.prompts.question import Question
from sio.storage.run import StoredRecipe
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import merge, read_toml, unflatten_keys
from sio.training.recipe import Recipe, RecipeFields, read_recipe, shipped
from sio.training.relevance import refuse_multi_hop
from sio.training.terms import CalibratedDi, FineTuning, Gspo, Objective
from sio.training.unused_settings import active_terms, describe_objective, unused_settings

R = TypeVar("R", bound=RecipeFields)

_DEFAULTS = Path(__file__).parent / "defaults"
_QUESTIONS_INSPECTED = 100
_WHOLE_RESPONSE_KINDS = ("text", "span", "meaning", "json", "tool")


def resolve(
    name: str | Path | None,
    task: str | Path | Task | None,
    task_flags: Task,
    *overriding: Mapping[str, object],
) -> tuple[Recipe, list[TaskData]]:
    """Returns a new run's recipe, and each task's questions as that recipe uses them.

    Each layer overrides the one before: the defaults for the kind of task, the recipe called `name`, and then
    each of `overriding`, whose keys are dotted. Without a name, the tasks alone decide the recipe.
    """
    overrides = merge(*map(unflatten_keys, overriding))
    requested = requested_settings(name, task, task_flags, overrides)
    if "model" not in requested:
        raise UserError("Say which model to train: --model NAME.")
    checked = RecipeFields.parse(requested)  # this refuses a mistyped key before any data is read
    loaded = _load_for_rewards(checked.tasks) if checked.rollout.rewards else load_tasks(checked.tasks)
    tasks = [data.task for data in loaded]

    if checked.rollout.rewards and not any(map(_has_targets, loaded)):
        log.info("No row has a target, so the reward is that of rollout.rewards alone.")
        requested["use_labels"] = False
        checked = checked.replace(use_labels=False)

    layers = default_layers(tasks, checked.use_labels, checked.rewards_only)
    if name is None:
        default = default_recipe(loaded, checked)
        log.info("Recipe: %s.", default)
        layers.append(read_recipe(shipped(default)))
    merged = Recipe.parse(merge(*layers, requested, {"tasks": tasks}))
    recipe = _for_all_processes(without_unusable_parts(merged), requested)
    _refuse_unused_options(checked.objective, recipe)
    _refuse_unsuitable_tasks(recipe, loaded)

    loaded = select_questions(recipe, loaded)
    if "variants" not in requested.get("validation", {}):
        wanted = recipe.validation.variants
        fewest = min(default_variant_count(task.noise, task.shots, wanted) for task in tasks)
        recipe = recipe.replace(validation={"variants": fewest})
    if recipe.limit is not None and "iterations" not in overrides.get("rollout", {}):
        one_pass = math.ceil(max(len(data.train) for data in loaded) / recipe.rollout.questions)
        recipe = recipe.replace(rollout={"iterations": min(recipe.rollout.iterations, one_pass)})

    lost_reward = merged.objective[Gspo].on and not recipe.objective[Gspo].on
    if lost_reward and name is not None and read_recipe(name).get("use_labels", True):
        objective = describe_objective(recipe)
        log.warning("Without labels there is no reward, so the recipe %s trains on %s.", name, objective)
    log.info("Objective: %s.", describe_objective(recipe))
    # A shipped recipe serves every kind of task, so only the user's settings are worth a warning.
    is_users_file = name is not None and user_path(name).is_file()
    _warn_of_unused_settings(requested if is_users_file else overrides, recipe)
    return recipe, loaded


def requested_settings(
    name: str | Path | None, task: str | Path | Task | None, task_flags: Task, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Everything that the user asked for, and no default. `tasks` has at least one entry, perhaps empty."""
    requested = merge({} if name is None else read_recipe(name), overrides)
    requested.pop("reproduce", None)
    entries = requested.get("tasks", [])
    if not isinstance(entries, list | tuple):
        raise UserError("Setting 'tasks' is a list of tables. Write each under [[tasks]] in a recipe.")
    listed = [Task.parse(entry) for entry in entries]
    if task is None and len(listed) > 1 and task_flags.data is not None:
        raise UserError("The recipe has several tasks, so --data is ambiguous. Pick one with --task.")
    bases = listed if task is None and listed else [task]
    return requested | {"tasks": [build_task(base, task_flags) for base in bases]}


def default_layers(tasks: Sequence[Task], use_labels: bool, rewards_only: bool) -> list[dict[str, Any]]:
    """The defaults for these kinds of task, where they differ from those in `Recipe`."""
    kinds = {task.kind for task in tasks}
    has_noisy_generation = any(task.kind == "generation" and task.has_spelling_noise for task in tasks)
    applies = {
        "choice-no-labels": "choice" in kinds and not use_labels and not rewards_only,
        "rewards-only": rewards_only,
        "generation": "generation" in kinds,
        "spelling-noise": has_noisy_generation and (use_labels or rewards_only),
        "items": all(task.reorder and task.kind == "generation" for task in tasks),
        "span": all(task.answer == "span" and not task.thinking for task in tasks),
    }
    return [read_toml(_DEFAULTS / f"{layer}.toml") for layer, wanted in applies.items() if wanted]


def default_recipe(loaded: Sequence[TaskData], requested: RecipeFields) -> str:
    """The name of the recipe for this kind of task. docs/results.md has the comparisons that were made."""
    tasks = [data.task for data in loaded]
    use_labels = requested.use_labels
    if requested.rewards_only:
        return "sio"
    if all(task.kind == "choice" and task.labels for task in tasks):
        if use_labels:
            return "classification"
        return "sorted" if all(map(_rows_share_labels, loaded)) else "judge"
    if use_labels and any(task.thinking for task in tasks):
        return "sio"  # fine-tuning on responses with no thought would teach the model to skip it
    if use_labels and all(task.answer == "ranking" for task in tasks):
        return "sft"
    if all(map(_answers_from_a_list, loaded)):
        return "focused" if use_labels else "self-taught"
    if use_labels and all(task.answer == "json" for task in tasks):
        return "extraction"
    if use_labels and not requested.rollout.rewards and all(map(_has_whole_responses, loaded)):
        return "noisy-generation" if any(task.has_spelling_noise for task in tasks) else "generation"
    return "sio"


def without_unusable_parts(recipe: R) -> R:
    """Turns off GSPO where there is no reward, and the value head where nothing anchors it."""
    if not (recipe.use_labels or recipe.rewards_only):
        recipe = recipe.replace(objective={"gspo": 0.0})
    if not (recipe.objective[Gspo].on or recipe.objective.needs("gold")):
        # The value head would bring Self-Inconsistency to zero by always giving one answer.
        recipe = recipe.replace(adapter={"value_head": False})
    return recipe


def with_servable_head(recipe: Recipe, model_type: str, requested: Mapping[str, Any]) -> Recipe:
    """Turns off a value head that a server would drop, unless `requested` asks for it."""
    was_asked_for = "value_head" in requested.get("adapter", {})
    if was_asked_for or not recipe.adapter.value_head or not is_served_tied(model_type):
        return recipe
    log.info("Training no value head, since servers drop the output layer of a %s model.", model_type)
    return recipe.replace(adapter={"value_head": False})


def select_questions(recipe: Recipe, loaded: Sequence[TaskData]) -> list[TaskData]:
    """Cuts each task down to the questions that the recipe trains and validates on."""
    stored = StoredRecipe.model_validate(recipe.model_dump())
    selected = [for_training(data, stored) for data in loaded]
    return list(map(_with_cells, selected, loaded)) if recipe.rewards_only else selected


def _load_for_rewards(tasks: Sequence[Task]) -> list[TaskData]:
    """Rows with no solution cannot be demonstrations, so a task that has only those is asked without any."""
    try:
        loaded = load_tasks(tasks)
    except UserError:
        loaded = load_tasks([task if task.demos or task.prompt else task.replace(shots=0) for task in tasks])
        if any(map(_has_targets, loaded)):
            raise
    for data in loaded:
        if data.task.noise == ("order",) and not data.task.shots:
            raise UserError(
                f"The prompts of {data.task.name} have nothing to reorder. Name a list in each row with "
                "--reorder, give demonstrations with --demos FILE, or vary the text with --noise case,space."
            )
    return loaded


def _with_cells(selected: TaskData, loaded: TaskData) -> TaskData:
    """Gives questions without labels their rows back, since the reward function may read any column."""
    rows = {question.key: question.row for question in (*loaded.train, *loaded.validation)}
    return replace(
        selected,
        train=[replace(question, row=rows[question.key]) for question in selected.train],
        validation=[replace(question, row=rows[question.key]) for question in selected.validation],
    )


def _for_all_processes(recipe: Recipe, requested: Mapping[str, Any]) -> Recipe:
    """Gives each launched process a question in every step, unless the user has set the batch size.

    An iteration grows with its steps, so that the run has as many of them as on one process.
    """
    count = processes.launched_count()
    groups = recipe.optimizer.groups
    if count <= groups or "groups" in requested.get("optimizer", {}):
        return recipe
    questions = recipe.rollout.questions
    if "questions" not in requested.get("rollout", {}):
        questions = math.ceil(questions * count / groups)
    log.info("For %d processes: optimizer.groups=%d and rollout.questions=%d.", count, count, questions)
    return recipe.replace(optimizer={"groups": count}, rollout={"questions": questions})


def _refuse_unused_options(requested: Objective, recipe: Recipe) -> None:
    if recipe.rollout.rewards and not recipe.objective[Gspo].on:
        raise UserError(
            "rollout.rewards would have no effect: objective.gspo is 0. "
            "To train on rewards, name a recipe that does: sio train sio."
        )
    for kind in (FineTuning, CalibratedDi):
        term = recipe.objective[kind]
        options = list(requested[kind].model_dump(exclude_defaults=True, exclude={"weight"}))
        if options and not term.on:
            raise UserError(f"objective.{options[0]} would have no effect: objective.{term.name} is 0.")
    if recipe.few_labels and not recipe.self_taught:
        raise UserError("few_labels would have no effect: it is for objective.self_taught.")


def _refuse_unsuitable_tasks(recipe: Recipe, loaded: Sequence[TaskData]) -> None:
    if all(term.auxiliary for term in active_terms(recipe)):
        raise UserError(
            "There is nothing to train on. A ranking or a reasoned verdict rightly changes with the order, "
            "so the consistency losses do not apply. Train with labels, or with rollout.rewards."
        )
    for data in loaded:
        if recipe.self_taught and not (_answers_from_a_list(data) or _rows_share_labels(data)):
            raise UserError(
                "objective.self_taught is for a choice task whose rows share their labels; or for a "
                "generation task with a question and a list of items (--reorder), whose wording takes a "
                "list of any length. No answer may be a position, a ranking or a score."
            )
        if recipe.self_taught and data.task.kind == "generation":
            refuse_multi_hop(data)
        if recipe.objective.needs("gold") and recipe.use_labels and data.task.thinking:
            thoughtless = next((question for question in data.train if _lacks_thought(data, question)), None)
            if thoughtless is not None:
                raise UserError(
                    f"The response at {thoughtless.place} has no thought, so objective.sft would teach the "
                    "model to stop thinking. Leave out --thinking, add thoughts to the responses, or train "
                    "on the model's own: sio train sio."
                )


def _warn_of_unused_settings(requested: Mapping[str, Any], recipe: Recipe) -> None:
    for key, reason in unused_settings(requested, recipe).items():
        log.warning("%s has no effect: %s.", key, reason)
    if any(task.shares for task in recipe.tasks) and not recipe.self_taught:
        log.warning("--class-mix has no effect: it is for the recipe sorted, under --no-labels.")


def _has_targets(data: TaskData) -> bool:
    return any(question.target is not None for question in data.train)


def _answers_from_a_list(data: TaskData) -> bool:
    """Whether the model writes its answers, and a question can be asked with another question's list."""
    if data.task.answer in ("ranking", "score"):  # these are about the whole list
        return False
    return data.task.kind == "generation" and all(map(accepts_any_list, data.train[:_QUESTIONS_INSPECTED]))


def _has_whole_responses(data: TaskData) -> bool:
    """Whether the targets are all that the model should write, and not just the end of its reasoning."""
    if data.task.answer != "math":
        return data.task.kind == "generation" and data.task.answer in _WHOLE_RESPONSE_KINDS
    solutions = [question.solution for question in data.train if question.solution]
    return sum(map(has_steps, solutions)) > len(solutions) / 2


def _rows_share_labels(data: TaskData) -> bool:
    """Whether a label means the same in every row, so that the rows fall into classes."""
    task = data.task
    return task.kind == "choice" and bool(task.labels) and not (task.positions or task.choices)


def _lacks_thought(data: TaskData, question: Question) -> bool:
    """Whether the gold response has an answer only when no thought is required before it."""
    if not question.solution:
        return False
    kind = data.answer_kind_for(question)
    if kind.grade(question.solution, None, True).answer is not None:
        return False
    return kind.grade(question.solution, None, False).answer is not None
