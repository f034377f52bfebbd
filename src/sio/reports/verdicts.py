"""This module says what a result comes to, in a few sentences and two figures.

Only an evaluation's `verdict.finding` may call a model order-sensitive. All other sentences describe.
"""

from collections.abc import Mapping
from typing import NamedTuple

from sio.data.task import Task
from sio.evaluation.results import Comparison, Evaluation
from sio.evaluation.warnings import collapse
from sio.reports.formatting import counted, percent, percent_interval, short_name
from sio.storage.figures import Change, Estimate

_LISTS = {"order": "demonstrations", "items": "items", "options": "options"}
_ANSWER_KINDS = {
    "label": "labels",
    "verdict": "a judge's verdicts",
    "math": "numbers or expressions",
    "text": "exact text",
    "span": "short phrases",
    "meaning": "sentences, and compared by meaning",
    "ranking": "rankings, and compared by their top item",
    "score": "scores",
    "json": "JSON",
    "tool": "tool calls",
}


class MainFigure(NamedTuple):
    title: str
    meaning: str
    needs: str
    """What to say where the figure has no value."""
    estimates: Mapping[str, Estimate]
    """The figure in each evaluation, by that evaluation's name."""


def main_figures(metrics: Mapping[str, Mapping[str, Estimate]], unit: str = "variant") -> list[MainFigure]:
    """Returns disagreement, and accuracy beside it, from each named evaluation's metrics."""

    def estimates(metric: str) -> dict[str, Estimate]:
        return {name: by_metric[metric] for name, by_metric in metrics.items()}

    disagreement = MainFigure(
        title="Disagreement",
        meaning=f"The chance that two {unit}s give different answers",
        needs="It needs two answers to one question.",
        estimates=estimates("disagreement"),
    )
    accuracy = MainFigure(
        title="Accuracy",
        meaning=f"The share of right answers, over all {unit}s",
        needs="It needs answers to questions that have a target.",
        estimates=estimates("pass_at_1"),
    )
    return [disagreement, accuracy]


def variant_noun(task: Task) -> str:
    """Returns the plainest true word for a variant."""
    return "order" if set(task.noise) <= set(_LISTS) else "variant"


def describe_audit(evaluation: Evaluation) -> str:
    """Says what was asked, and as which kind the answers were read."""
    task = evaluation.identity.task
    counts = [len(record.variants) for record in evaluation.records]
    variants = counted(max(counts), variant_noun(task))
    if min(counts) < max(counts):
        variants = f"up to {variants}"
    kind = task.answer or "text"
    reading = f"by {short_name(kind)}"
    if kind in _ANSWER_KINDS:
        reading = f"as {_ANSWER_KINDS[kind]} (--answer {kind})"
    questions = counted(len(counts), "question")
    return f"{questions} in {variants} of the {_varied(task)}. Answers are read {reading}."


def headline(evaluation: Evaluation) -> str:
    verdict = evaluation.verdict
    if verdict.finding != "sensitive" and verdict.collapse:
        return f"{verdict.collapse[0].upper()}{verdict.collapse[1:]}."
    cause = "order" if variant_noun(evaluation.identity.task) == "order" else "the prompt's form"
    return {
        "sensitive": f"The answers depend on {cause}.",
        "steady": f"The answers seldom depend on {cause}.",
        "sampling": "The answers vary, but no more than sampling explains.",
        "unknown": f"This audit cannot tell whether the answers depend on {cause}.",
    }[verdict.finding]


def evaluation_verdict(evaluation: Evaluation) -> str:
    """Gives the two main figures as sentences, followed by what is needed to read them."""
    disagreement = evaluation.metrics["disagreement"]
    accuracy = evaluation.metrics["pass_at_1"]
    questions = len(evaluation.records)
    sentences = ["No question has two answers to compare, so the disagreement is unknown."]
    if disagreement.value is not None:
        sentences = [
            f"Two {variant_noun(evaluation.identity.task)}s give different answers "
            f"{percent(disagreement.value)} of the time (95% interval {percent_interval(disagreement)}, "
            f"{counted(disagreement.n or questions, 'question')})."
        ]
    if accuracy.value is not None:
        labelled = accuracy.n or questions
        subset = f" on the {labelled:,} with a target" if labelled < questions else ""
        sentences.append(
            f"{percent(accuracy.value)} of the answers are right{subset} "
            f"(95% interval {percent_interval(accuracy)}, {counted(labelled, 'question')})."
        )
    if evaluation.verdict.explanation:
        sentences.append(evaluation.verdict.explanation)
    if evaluation.verdict.collapse:
        sentences.append(f"The model has collapsed: {evaluation.verdict.collapse}.")
    return " ".join(sentences)


def comparison_verdicts(comparison: Comparison) -> list[str]:
    """Returns a verdict on each evaluation after the first."""
    baseline, *others = comparison.evaluations
    verdicts = []
    for name in others:
        compared = comparison.evaluations[name]
        disagreement = _describe_change("disagreement", compared.changes["disagreement"])
        accuracy = _describe_change("accuracy", compared.changes["pass_at_1"])
        verdict = f"From {baseline} to {name}, {disagreement}, and {accuracy}."
        how = collapse(compared.records)
        if how:
            verdict += f" But the model of {name} has collapsed: {how}."
        verdicts.append(verdict)
    return verdicts


def run_headline(kept_iteration: int) -> str:
    if kept_iteration == 0:
        return "The run kept the base model (checkpoint 0), and none of its training."
    return f"The run kept the checkpoint after iteration {kept_iteration}."


def _describe_change(title: str, change: Change) -> str:
    if change.verdict is None:
        return f"{title} is unavailable"
    verdict = "no clear change" if change.verdict == "cannot tell" else change.verdict
    return (
        f"{title} went from {percent(change.before.value)} to {percent(change.after.value)} "
        f"({verdict}, on {counted(change.difference.n or 0, 'question')})"
    )


def _varied(task: Task) -> str:
    if variant_noun(task) == "order":
        return " and ".join(_LISTS[noise] for noise in task.noise)
    return f"prompt ({', '.join(map(short_name, task.noise))})"
