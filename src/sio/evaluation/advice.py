"""Which remedy the evidence supports: the cheapest that helps, or else training, or nothing."""

from collections.abc import Mapping, Sequence
from typing import Literal

from sio.evaluation.remedies import AS_IS, BEST_ORDER
from sio.evaluation.warnings import collapsed
from sio.storage.figures import Advice, Control, Estimate, RemedyFigures
from sio.storage.records import Record

TRAINING, NOTHING = "training", "nothing"
_FEW_FLIPS, _SOME_FLIPS = 0.1, 0.02
_TOLERATED_LOSS = 0.05


def sensitivity(
    metrics: Mapping[str, Estimate], controls: Mapping[str, Control]
) -> Literal["steady", "sampling", "sensitive", "unknown"]:
    flips, control = metrics["flip_rate"], controls.get("flip_rate")
    if flips.low is None or flips.high is None:
        return "unknown"
    if flips.high <= _FEW_FLIPS:
        return "steady"
    if flips.low <= _SOME_FLIPS:
        return "unknown"
    if control is None or control.exceeded:
        return "sensitive"
    return "sampling" if control.value else "unknown"


def title(name: str, remedy: RemedyFigures) -> str:
    if name in (AS_IS, BEST_ORDER):
        return "The prompt as it is" if name == AS_IS else "The best order"
    vote = f"vote over {remedy.passes}"
    return "Calibration" + f" and a {vote}" * (remedy.passes > 1) if remedy.calibrated else f"A {vote}"


def advise(
    remedies: Mapping[str, RemedyFigures],
    records: Sequence[Record],
    metrics: Mapping[str, Estimate],
    controls: Mapping[str, Control],
    order_may_inform: bool = False,
) -> Advice:
    found, chosen = sensitivity(metrics, controls), None
    for name, own in remedies.items():
        # Where samples differ anyway, a vote helps for a reason that a greedy answer does not have.
        fair = own.passes == 1 or found != "sampling"
        # A vote throws away what a retriever's order says, so only a gain in accuracy can justify it.
        helps = _more_accurate(own) or (
            found == "sensitive" and not order_may_inform and _steadier(name, own)
        )
        if name != AS_IS and fair and helps and not (own.collapsed or _unchanged(own)):
            chosen = name if chosen is None or _clearly_better(own, remedies[chosen]) else chosen
    if chosen is not None:
        return Advice(remedy=chosen, reason=_case_for(chosen, remedies[chosen], remedies[AS_IS]))
    labelled = metrics["accuracy"].value is not None
    if collapsed(records) and metrics["flip_rate"].value is not None and labelled:
        return Advice(
            remedy=TRAINING,
            reason="Check the prompt, then train or try a stronger model: this one has collapsed, and no "
            "cheaper remedy is shown to help.",
        )
    if found == "sensitive":
        return Advice(
            remedy=TRAINING,
            reason="Train: no cheaper remedy is shown to help. Audit the result on the same questions."
            if labelled
            else "Label a hundred rows and audit again, or train without labels. No remedy's accuracy can be "
            "checked without targets, and one that is steadier may be more often wrong.",
        )
    if found == "steady" and collapsed(records):
        reason = (
            "Check the rows by eye. If one answer does not suit nearly all of them, the model has collapsed."
        )
    elif found == "unknown" and (metrics["flip_rate"].n or 0) < len(records) / 2:
        reason = "Nothing yet: most questions lack answers to compare. See the warnings, and audit again."
    else:
        reason = {
            "steady": "Nothing: few answers flip, and no remedy is shown to help.",
            "sampling": "Nothing about order. For steadier answers, decode greedily: --temperature 0.",
            "unknown": "Nothing yet: too few questions were asked to tell. Audit more of them.",
        }[found]
    return Advice(remedy=NOTHING, reason=reason)


def leaves_flips(remedy: RemedyFigures) -> bool:
    return (remedy.flips.low or 0) > _SOME_FLIPS and (remedy.flips.high or 0) > _FEW_FLIPS


def _more_accurate(remedy: RemedyFigures) -> bool:
    return (remedy.gain.low or 0) > 0


def _steadier(name: str, remedy: RemedyFigures) -> bool:
    """Half of the flips go, at little or no cost in accuracy. Without targets, only a vote is trusted."""
    left, change = remedy.flips.value, remedy.flips_change
    if name == BEST_ORDER or left is None or change.value is None or change.high is None:
        return False
    safe = not remedy.calibrated if remedy.gain.low is None else remedy.gain.low > -_TOLERATED_LOSS
    return safe and change.high < 0 and left <= -change.value


def _unchanged(remedy: RemedyFigures) -> bool:
    return remedy.order is not None and remedy.order == sorted(remedy.order)


def _clearly_better(dearer: RemedyFigures, cheaper: RemedyFigures) -> bool:
    """Its gain lies above the whole interval of the other's; or, at one cost, is simply higher."""
    if dearer.gain.value is None or cheaper.gain.value is None or cheaper.gain.high is None:
        return False
    return dearer.gain.value > (cheaper.gain.value if dearer.passes == cheaper.passes else cheaper.gain.high)


def _case_for(name: str, remedy: RemedyFigures, as_is: RemedyFigures) -> str:
    changes = [
        f"{what} from {old.value:.0%} to {new.value:.0%}"
        for what, old, new in (
            ("accuracy", as_is.accuracy, remedy.accuracy),
            ("flips", as_is.flips, remedy.flips),
        )
        if old.value is not None and new.value is not None and (name != BEST_ORDER or what == "accuracy")
    ]
    cost = "one pass" if remedy.passes == 1 else f"{remedy.passes} passes"
    reason = f"Use {title(name, remedy).lower()}: it takes {' and '.join(changes)}, in {cost} a question."
    if as_is.collapsed and (remedy.flips_change.value or 0) > 0 and name != BEST_ORDER:
        reason += " The prompt as it is flips less because it gives most questions the same answer."
    return reason + " Its accuracy is unknown without targets." * (remedy.accuracy.value is None)
