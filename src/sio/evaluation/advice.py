"""This module advises what the evidence supports: the cheapest remedy that helps, training, or nothing."""

from collections.abc import Mapping, Sequence

from sio.evaluation.remedies import AS_IS, BEST_ORDER
from sio.evaluation.verdict import NEGLIGIBLE, STEADY_HIGH, blames_comparer, lacks_answers, verdict_on
from sio.storage.figures import Advice, Control, Estimate, Finding, RemedyFigures, Verdict
from sio.storage.records import Record

TRAINING = "training"
NOTHING = "nothing"
CHECK = "check"
"""This remedy keeps the given order's answer and only marks rows for review, so it cannot lose accuracy."""
PLACEMENT_TITLES = {
    "best_last": "The best passage last",
    "best_at_ends": "The best passages at both ends",
    "top_3": "The top 3 passages alone",
}

_TOLERATED_LOSS = 0.05
_WHAT_CHECK_DOES = (
    "It keeps each answer as it is, and marks for review the rows on which the orders disagree."
)


def advise(
    remedies: Mapping[str, RemedyFigures],
    records: Sequence[Record],
    metrics: Mapping[str, Estimate],
    controls: Mapping[str, Control],
    order_may_inform: bool = False,
    has_weights: bool = True,
) -> Advice:
    """Chooses what to do next.

    Args:
        remedies: Each remedy's figures, the cheapest first.
        records: The audit's records.
        metrics: Their metrics.
        controls: Their controls.
        order_may_inform: Whether the given order may carry information, as a retriever's does.
        has_weights: Whether the user could train the model, which they cannot if it is behind a server.
    """
    verdict = verdict_on(records, metrics, controls)
    is_labelled = metrics["accuracy"].value is not None
    if is_labelled:
        chosen = _best_remedy(remedies, verdict.finding, order_may_inform)
    else:
        chosen = _swap_for_a_judge(remedies, records, verdict.finding)
    if chosen is not None:
        return Advice(remedy=chosen, reason=_case_for(chosen, remedies[chosen], remedies[AS_IS]))

    if verdict.collapse and is_labelled and metrics["disagreement"].value is not None:
        return _advice_on_collapse(verdict, has_weights)
    if verdict.finding == "sensitive":
        return _advice_without_a_remedy(is_labelled, has_weights)
    return Advice(remedy=NOTHING, reason=_case_for_nothing(verdict, records, metrics, controls))


def title(name: str, remedy: RemedyFigures) -> str:
    if name == AS_IS:
        return "The prompt as it is"
    if name == BEST_ORDER:
        return "The best order"
    if name in PLACEMENT_TITLES:
        return PLACEMENT_TITLES[name]
    if not remedy.calibrated:
        return f"A vote over {remedy.passes}"
    return "Calibration" if remedy.passes == 1 else f"Calibration and a vote over {remedy.passes}"


def leaves_flips(remedy: RemedyFigures, control: Control | None = None) -> bool:
    """Says whether training still has flips to remove, beyond any that the comparer's errors could make."""
    error = control.comparer if control else None
    false_flips = error.false_difference_rate * error.compared_share if error else 0
    low = (remedy.flips.low or 0) - false_flips
    high = (remedy.flips.high or 0) - false_flips
    return low > NEGLIGIBLE and high > STEADY_HIGH


def _best_remedy(
    remedies: Mapping[str, RemedyFigures], finding: Finding, order_may_inform: bool
) -> str | None:
    chosen = None
    for name, remedy in remedies.items():
        if name == AS_IS or remedy.collapsed or _keeps_the_given_order(remedy):
            continue
        # Where samples differ anyway, a vote helps for a reason that a greedy answer does not have.
        if remedy.passes > 1 and finding == "sampling":
            continue
        # A vote throws away what a retriever's order says, so only a gain in accuracy can justify it.
        steadiness_counts = finding == "sensitive" and not order_may_inform and name != BEST_ORDER
        helps = _is_more_accurate(remedy) or (steadiness_counts and _is_steadier_at_little_cost(remedy))
        if helps and (chosen is None or _is_clearly_better(remedy, remedies[chosen])):
            chosen = name
    return chosen


def _swap_for_a_judge(
    remedies: Mapping[str, RemedyFigures], records: Sequence[Record], finding: Finding
) -> str | None:
    """Asking a judge about its two items in both orders is the one vote that is safe without labels."""
    judges_pairs = all(
        record.names_positions and len(record.variants[0].item_order) == 2 for record in records
    )
    vote = remedies.get("vote")
    return "vote" if finding == "sensitive" and judges_pairs and vote and not vote.collapsed else None


def _advice_on_collapse(verdict: Verdict, has_weights: bool) -> Advice:
    cause = f"this one has collapsed, as {verdict.collapse}, and no cheaper remedy is shown to help."
    if has_weights:
        return Advice(
            remedy=TRAINING, reason=f"Check the prompt, then train or try a stronger model: {cause}"
        )
    reason = f"Check the prompt, then try a stronger model: {cause}"
    if verdict.finding == "sensitive":
        return Advice(remedy=CHECK, reason=f"{reason} Until then, use the remedy `check`. {_WHAT_CHECK_DOES}")
    return Advice(remedy=NOTHING, reason=reason)


def _advice_without_a_remedy(is_labelled: bool, has_weights: bool) -> Advice:
    if not is_labelled:
        options = "a vote, calibration or training" if has_weights else "a vote or calibration"
        return Advice(
            remedy=CHECK,
            reason=f"Use the remedy `check`. {_WHAT_CHECK_DOES} Label a hundred rows and audit again to see "
            f"whether {options} would help: a steadier answer may be wrong more often.",
        )
    if has_weights:
        return Advice(
            remedy=TRAINING,
            reason="Train: no cheaper remedy is shown to help. Audit the result on the same questions.",
        )
    return Advice(
        remedy=CHECK,
        reason=f"Use the remedy `check`, since no other is shown to help. {_WHAT_CHECK_DOES}",
    )


def _case_for_nothing(
    verdict: Verdict,
    records: Sequence[Record],
    metrics: Mapping[str, Estimate],
    controls: Mapping[str, Control],
) -> str:
    if verdict.finding == "steady" and verdict.collapse:
        return (
            "Check the rows by eye. If one answer does not suit nearly all of them, the model has collapsed."
        )
    if verdict.finding == "steady":
        return "Nothing: few answers flip, and no remedy is shown to help."
    if verdict.finding == "sampling":
        return "Nothing about order. For steadier answers, decode greedily: --temperature 0."
    if lacks_answers(records, metrics):
        return "Nothing yet: most questions lack answers to compare. See the warnings, and audit again."
    if blames_comparer(metrics, controls):
        return (
            "Nothing yet: the differences may be the comparer's errors. Read the flipped questions in the "
            "report, or audit more questions."
        )
    return "Nothing yet: too few questions were asked to tell. Audit more of them."


def _is_more_accurate(remedy: RemedyFigures) -> bool:
    return (remedy.gain.low or 0) > 0


def _is_steadier_at_little_cost(remedy: RemedyFigures) -> bool:
    """Says whether half of the flips go, with a loss of 5 points of accuracy ruled out."""
    remaining = remedy.flips.value
    change = remedy.flips_change
    if remaining is None or change.value is None or change.high is None or remedy.gain.low is None:
        return False
    return remedy.gain.low > -_TOLERATED_LOSS and change.high < 0 and remaining <= -change.value


def _keeps_the_given_order(remedy: RemedyFigures) -> bool:
    return remedy.order is not None and remedy.order == sorted(remedy.order)


def _is_clearly_better(dearer: RemedyFigures, cheaper: RemedyFigures) -> bool:
    """Its gain must lie above the other's whole interval. At the same cost, it need only be higher."""
    if dearer.gain.value is None or cheaper.gain.value is None or cheaper.gain.high is None:
        return False
    return dearer.gain.value > (cheaper.gain.value if dearer.passes == cheaper.passes else cheaper.gain.high)


def _case_for(name: str, remedy: RemedyFigures, as_is: RemedyFigures) -> str:
    figures = {"accuracy": (as_is.accuracy, remedy.accuracy)}
    if name in PLACEMENT_TITLES and remedy.accuracy.value is not None and remedy.gain.value is not None:
        # A cap on calls may have left a placement with fewer questions than the prompt as it is.
        on_its_questions = Estimate(value=max(0.0, remedy.accuracy.value - remedy.gain.value))
        figures["accuracy"] = (on_its_questions, remedy.accuracy)
    elif name != BEST_ORDER:
        figures["disagreement"] = (as_is.flips, remedy.flips)
    changes = [
        f"{figure} from {before.value:.0%} to {after.value:.0%}"
        for figure, (before, after) in figures.items()
        if before.value is not None and after.value is not None
    ]
    cost = "one model call" if remedy.passes == 1 else f"{remedy.passes} model calls"
    effect = f"takes {' and '.join(changes)}" if changes else "gives neither position an advantage"
    reason = f"Use {title(name, remedy).lower()}: it {effect}, in {cost} a question."
    if as_is.collapsed and (remedy.flips_change.value or 0) > 0 and name != BEST_ORDER:
        reason += " The prompt as it is flips less because it gives most questions the same answer."
    if remedy.accuracy.value is None:
        reason += " Its accuracy is unknown without targets."
    return reason
