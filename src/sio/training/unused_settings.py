"""This module says which of a recipe's settings a run never reads, and why."""

from collections.abc import Mapping

from sio.training.recipe import Recipe
from sio.training.terms import Gspo
from sio.training.terms.term import Term

_SAMPLING = ("samples", "temperatures", "replay", "format_reward", "field_reward")
_REWARDS = ("accuracy_reward", "format_reward", "field_reward")


def active_terms(recipe: Recipe) -> list[Term]:
    return [term for term in recipe.objective.terms if term.on and not term.unused_because(recipe)]


def describe_objective(recipe: Recipe) -> str:
    """The objective as a weighted sum of the terms that have an effect."""
    return " + ".join(f"{term.weight:g} {term.name}" for term in active_terms(recipe))


def unused_settings(requested: Mapping[str, object], recipe: Recipe) -> dict[str, str]:
    """For each requested setting that has no effect, the reason, by its dotted key.

    Turning off what is off anyway surprises nobody, so settings of 0 or false are left out.
    """
    keys: set[str] = set()
    for name, table in requested.items():
        if isinstance(table, Mapping):
            keys |= {f"{name}.{key}" for key, value in table.items() if value}
    return {key: reason for key, reason in _reasons(recipe).items() if key in keys}


def _reasons(recipe: Recipe) -> dict[str, str]:
    """Every unused setting, with the first reason that applies to it."""
    reasons: dict[str, str] = {}

    def unused(table: str, *keys: str, because: str) -> None:
        for key in keys:
            reasons.setdefault(f"{table}.{key}", because)

    for term in recipe.objective.terms:
        if reason := term.unused_because(recipe):
            unused("objective", *term.recipe_keys(), because=reason)
        elif not term.on:
            unused("objective", *term.recipe_keys(), because=f"objective.{term.name} is 0")

    if not recipe.objective[Gspo].on:
        unused("rollout", *_REWARDS, because="objective.gspo is 0")
    if recipe.rewards_only:
        unused("rollout", "accuracy_reward", "field_reward", because="there are no labels")
    if all(task.answer != "json" for task in recipe.tasks):
        unused("rollout", "field_reward", because="no answer is JSON")
    if recipe.objective.needs("gold") or not recipe.use_labels:
        unused("rollout", "gold_share", "replay", because="no label is rewarded")
    if recipe.objective.needs("gold"):
        unused("rollout", *_SAMPLING, because="objective.sft samples nothing")
    if not recipe.adapter.value_head:
        unused("adapter", "value_head", because="nothing would anchor it without a reward")

    if not recipe.has_task("generation"):
        no_samples = "a choice task samples nothing"
        unused("rollout", "max_new_tokens", *_SAMPLING, because=no_samples)
        unused("validation", "samples", "temperature", "max_new_tokens", because=no_samples)
        unused("memory", "sampling_rows", because=no_samples)
        unused("sampler", "engine", "vllm", because=no_samples)
    if not recipe.has_task("choice"):
        unused("rollout", "gold_share", because="it is for choice tasks")
    if not (recipe.self_taught and recipe.has_task("choice")):
        unused("teacher", "encoder", "rows", because="no choice task gets pseudo-labels")
    if not any(task.reorder for task in recipe.tasks):
        unused("rollout", "questions_per_list", "list_growth", because="no task has items")
    if recipe.rollout.questions_per_list == 1:
        unused("rollout", "list_growth", because="rollout.questions_per_list is 1")

    questions = recipe.rollout.questions * len(recipe.tasks)
    if recipe.optimizer.epochs == 1 and questions <= recipe.optimizer.groups:
        unused("objective", "clip_low", "clip_high", because="each rollout takes one step, so no ratio moves")
    return reasons
