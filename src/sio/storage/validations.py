"""The result of one validation, and what in it shows that training made a model worse.

The rule is here, beside the schema, because it is also applied to runs as they are opened.
"""

import math
from collections.abc import Mapping
from typing import Any, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

_MIN_CHANGED_QUESTIONS = 1.5
"""One question is not evidence, except for accuracy where every question has a target."""
_ERRORS_FOR_ONE_TASK = 2
"""With several tasks, one of them will often fall by a standard error through chance alone."""
_MAX_INCONSISTENCY_GROWTH = 2

Metrics = Mapping[str, Any]


@with_config(ConfigDict(extra="allow"))
class ValidationResult(TypedDict):
    """One validation. It also holds every other metric, and with several tasks each one's under `tasks`."""

    event: str
    iteration: int
    questions: int
    collapsed: bool
    accuracy: float | None
    accuracy_error: NotRequired[float]
    """The standard error of the accuracy. Questions that share their demonstrations count as one cluster."""
    reward: NotRequired[float]
    """The mean of the reward that training uses, in a run with reward functions of the user's."""
    reward_error: NotRequired[float]
    teacher_agreement: NotRequired[float]
    """The share of answers that match the pseudo-labels, where a choice task has those."""
    labelled: NotRequired[int]
    """How many of the pseudo-labelled questions also have a target."""
    flip_rate: float | None
    self_inconsistency: float | None
    top_answer_share: float


def find_harm(base: Metrics, trained: Metrics) -> str | None:
    """Says how a checkpoint is worse than the base model, overall or on any one task. None if it is not."""
    if harm := _find_harm(base, trained, standard_errors=1):
        return harm
    for name, task in base.get("tasks", {}).items():
        if harm := _find_harm(task, trained["tasks"][name], _ERRORS_FOR_ONE_TASK):
            return f"on {name}, {harm}"
    return None


def base_model_kept(harm: str, iteration: int) -> str:
    """The warning of a run in which every checkpoint is worse than the base model."""
    return (
        f"Training made the model worse: {harm}. The base model is kept. Train again with a lower "
        f"optimizer.learning_rate, or use the trained weights anyway with --checkpoint {iteration}."
    )


def accuracy_margin(result: Metrics) -> float:
    """How far another accuracy can be from this one without being called different."""
    labelled = result.get("labelled", result["questions"])
    margin = max(_standard_error(result["accuracy"], labelled), result.get("accuracy_error", 0))
    if labelled < result["questions"]:  # only a few rows have a target
        return max(margin, _MIN_CHANGED_QUESTIONS / labelled)
    return margin


def _find_harm(base: Metrics, trained: Metrics, standard_errors: int) -> str | None:
    """The signs are in order of authority: a clear gain on one outweighs a loss on those after it."""

    def change(metric: str) -> str:
        return f"from {base[metric]:.0%} to {trained[metric]:.0%}"

    def difference(metric: str) -> float:
        if base.get(metric) is None or trained.get(metric) is None:
            return 0
        return float(trained[metric] - base[metric])

    def margin(metric: str) -> float:
        errors = (_standard_error(result.get(metric) or 0, base["questions"]) for result in (base, trained))
        return max(standard_errors * math.hypot(*errors), _MIN_CHANGED_QUESTIONS / base["questions"])

    if trained["collapsed"] and not base["collapsed"]:
        return f"it collapsed, and gives one answer to {trained['top_answer_share']:.0%} of the prompts"
    reward_margin = standard_errors * math.hypot(base.get("reward_error", 0), trained.get("reward_error", 0))
    if difference("reward") < -reward_margin:
        return f"its reward fell from {base['reward']:.3g} to {trained['reward']:.3g}"
    if difference("accuracy") and abs(difference("accuracy")) > standard_errors * accuracy_margin(base):
        return f"its accuracy fell {change('accuracy')}" if difference("accuracy") < 0 else None
    if difference("reward") > reward_margin:
        return None
    if abs(difference("teacher_agreement")) > margin("teacher_agreement"):
        fell = difference("teacher_agreement") < 0
        return f"its agreement with the pseudo-labels fell {change('teacher_agreement')}" if fell else None
    if difference("unparsable_share") > margin("unparsable_share"):
        return f"its share of replies that cannot be parsed rose {change('unparsable_share')}"
    if base["collapsed"]:  # a model that always gives one answer is consistent for no good reason
        return None
    if difference("flip_rate") > margin("flip_rate"):
        return f"its flip rate rose {change('flip_rate')}"
    gains = (
        difference("accuracy"),
        difference("reward"),
        difference("teacher_agreement"),
        -difference("flip_rate"),
    )
    gained = max(gains) > 0
    before, after = base["self_inconsistency"], trained["self_inconsistency"]
    if not gained and before and after and after > _MAX_INCONSISTENCY_GROWTH * before:
        return f"it gained nothing, and its Self-Inconsistency rose from {before:.3g} to {after:.3g}"
    return None


def _standard_error(share: float, count: int) -> float:
    return math.sqrt(max(0, share * (1 - share)) / count)
