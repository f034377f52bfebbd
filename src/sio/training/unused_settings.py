"""Which of a recipe's settings this run never reads, and why."""

from collections.abc import Mapping

from sio.training.recipe import Recipe
from sio.training.terms import FineTuning, Gspo

_SAMPLING = ("samples", "temperatures", "replay", "format_reward", "field_reward")


def in_effect(recipe: Recipe) -> str:
    """The objective as a sum of the terms that act."""
    idle = _reasons(recipe)
    terms = (term for term in recipe.objective.terms if term.on and f"objective.{term.name}" not in idle)
    return " + ".join(f"{term.weight:g} {term.name}" for term in terms)


def unused_settings(asked: Mapping[str, object], recipe: Recipe) -> dict[str, str]:
    """Among those `asked`, by dotted key. Turning off what is off anyway is no surprise, so is left out."""
    tables = {name: table for name, table in asked.items() if isinstance(table, Mapping)}
    keys = {f"{name}.{key}" for name, table in tables.items() for key, value in table.items() if value}
    return {key: reason for key, reason in _reasons(recipe).items() if key in keys}


def _reasons(recipe: Recipe) -> dict[str, str]:
    objective, rollout, optimizer = recipe.objective, recipe.rollout, recipe.optimizer
    kinds, gold = {task.kind for task in recipe.tasks}, objective.needs("gold")
    reasons: dict[str, str] = {}

    def idle(when: bool, reason: str, table: str, *keys: str) -> None:
        for key in keys if when else ():
            reasons.setdefault(f"{table}.{key}", reason)

    idle(not recipe.use_labels, "without labels there is no reward", "objective", "gspo")
    for term in objective.terms:
        cause = "objective.token_loss is not set" if term.weight else f"objective.{term.name} is 0"
        idle(not term.on, cause, "objective", *term.recipe_keys())
    rewards = "accuracy_reward", "format_reward", "field_reward"
    idle(not objective[Gspo].on, "objective.gspo is 0", "rollout", *rewards)
    idle(all(task.answer != "json" for task in recipe.tasks), "no answer is JSON", "rollout", "field_reward")
    idle(gold or not recipe.use_labels, "no label is rewarded", "rollout", "gold_share", "replay")
    idle(gold, "objective.sft trains on the gold response alone", "objective", "off_label")
    idle(gold, "objective.sft samples nothing", "rollout", *_SAMPLING)
    idle(not recipe.adapter.value_head, "there is no value head", "objective", "l2")
    idle(not recipe.adapter.value_head, "nothing would anchor it without a reward", "adapter", "value_head")

    scored, sampled = "a choice task samples nothing", "it is for choice tasks"
    idle("generation" not in kinds, scored, "rollout", "max_new_tokens", *_SAMPLING)
    idle("generation" not in kinds, scored, "validation", "samples", "temperature", "max_new_tokens")
    idle("generation" not in kinds, scored, "memory", "sampling_rows")
    idle("generation" not in kinds, scored, "sampler", "engine", "vllm")
    idle("choice" not in kinds, sampled, "objective", "off_label", "calibrated_di")
    idle("choice" not in kinds, sampled, "rollout", "gold_share")

    idle(not gold, "it is read on the gold response of objective.sft", "objective", "hidden_si")
    idle(rollout.variants == 1, "there is one variant", "objective", "hidden_si")
    sorts = objective[FineTuning].self_taught and "choice" in kinds
    idle(not sorts, "no rows are sorted", "teacher", "encoder", "rows")
    idle(not any(task.reorder for task in recipe.tasks), "no task has items", "objective", "focus")
    idle(not any(task.reorder for task in recipe.tasks), "no task has items", "rollout", "questions_per_list")

    reasoning = not gold and all(task.positions and task.kind == "generation" for task in recipe.tasks)
    idle(reasoning, "responses that name positions do not compare token by token", "objective", "si", "di")
    one_step = optimizer.epochs == 1 and rollout.questions * len(recipe.tasks) <= optimizer.groups
    idle(one_step, "each rollout takes one step, so no ratio moves", "objective", "clip_low", "clip_high")
    return reasons
