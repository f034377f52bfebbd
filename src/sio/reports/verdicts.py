"""What a result comes to, for someone who has not read the paper: a few sentences and figures."""

from collections.abc import Mapping
from typing import NamedTuple

from sio.data.task import Task
from sio.evaluation.advice import sensitivity
from sio.evaluation.results import Comparison, Evaluation
from sio.evaluation.warnings import collapse
from sio.storage.figures import Estimate

_LISTS = {"order": "demonstrations", "items": "items", "options": "options"}
_FIGURES = {
    "flip_rate": ("Flip rate", "Questions whose answer is not the same in every {}"),
    "pass_at_1": ("Accuracy", "Answers that are right, over every {}"),
    "worst_variant_accuracy": ("Always right", "Questions that are answered right in every {}"),
    "field_accuracy": ("Field accuracy", "Fields of the JSON that are right"),
    "contains_answer": ("Contains the answer", "Responses with the right answer among their words"),
    "macro_f1": ("Macro-F1", "Precision and recall, with every label counting equally"),
    "top_answer_share": ("Commonest answer", "Its share of all answers. Near 100%, the model says one thing"),
    "label_mass": ("On the labels", "The chance that the model, left free, says one of the labels"),
    "unparsable_share": ("No answer", "Responses in which no answer was found"),
}
_MOST_FIGURES = 4


class Figure(NamedTuple):
    title: str
    meaning: str
    estimates: Mapping[str, Estimate]
    """By evaluation."""


def figures(metrics: Mapping[str, Mapping[str, Estimate]], unit: str = "variant") -> list[Figure]:
    """The first few that every evaluation has."""
    found = [
        Figure(title, meaning.format(unit), {side: own[name] for side, own in metrics.items()})
        for name, (title, meaning) in _FIGURES.items()
        if all(own.get(name, Estimate()).value is not None for own in metrics.values())
    ]
    return found[:_MOST_FIGURES]


def unit_of(task: Task) -> str:
    """What a variant is, in the plainest word that is true."""
    return "order" if set(task.noise) <= set(_LISTS) else "variant"


def headline(evaluation: Evaluation) -> str:
    cause = "order" if unit_of(evaluation.identity.task) == "order" else "the prompt's form"
    found = sensitivity(evaluation.metrics, evaluation.controls)
    if found != "sensitive" and collapse(evaluation.records):
        return "The model gives nearly every question the same answer."
    return {
        "sensitive": f"The answers depend on {cause}.",
        "steady": f"The answers seldom depend on {cause}.",
        "sampling": "The answers vary, but no more than sampling explains.",
        "unknown": f"This audit cannot tell whether the answers depend on {cause}.",
    }[found]


def evaluation_verdict(evaluation: Evaluation) -> str:
    flips, correct = evaluation.metrics["flip_rate"], evaluation.metrics["pass_at_1"]
    task, count = evaluation.identity.task, len(evaluation.records)
    unit, lists = unit_of(task), " and ".join(_LISTS.get(kind, "") for kind in task.noise)
    sentence = f"No question of {count} has answers to compare, so the flip rate is unknown"
    if flips.value is not None:
        sentence = (
            f"The answer changes between {unit}s of the {lists if unit == 'order' else 'prompt'} on "
            f"{flips.value:.0%} of {flips.n or count} questions "
            f"(95% interval {flips.low:.0%} to {flips.high:.0%})"
        )
    if correct.value is not None:
        sentence += f", and {correct.value:.0%} of answers are right"
        sentence += f" on the {correct.n} with a target" if (correct.n or count) < count else ""
    sentence += "."
    if (decisive := evaluation.metrics.get("decisive_flip_rate")) and decisive.value:
        sentence += f" On {decisive.value:.0%}, the {unit} decides whether the answer is right."
    if control := evaluation.controls.get("flip_rate"):
        reading = f"the rest is due to the {unit}s" if control.exceeded else "the two cannot be told apart"
        sentence += f" Sampling alone would change it on {control.value:.0%}: {reading}."
    return sentence + (f" The model has collapsed: {how}." if (how := collapse(evaluation.records)) else "")


def comparison_verdicts(comparison: Comparison) -> list[str]:
    """One for each evaluation after the first."""
    (first, _), *rest = comparison.evaluations.items()
    verdicts = []
    for name, own in rest:
        flips, accuracy = (
            f"{title} is unavailable"
            if (change := own.changes[metric]).verdict is None
            else f"{title} went from {change.before.value:.0%} to {change.after.value:.0%} ({change.verdict})"
            for metric, title in (("flip_rate", "the flip rate"), ("pass_at_1", "accuracy"))
        )
        sentence = f"From {first} to {name}, on {len(own.records)} questions, {flips} and {accuracy}."
        how = collapse(own.records)
        verdicts.append(sentence + (f" But the model of {name} has collapsed: {how}." if how else ""))
    return verdicts
