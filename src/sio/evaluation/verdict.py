"""This module decides whether the answers depend on order. It rests on `disagreement` and its control."""

from collections.abc import Mapping, Sequence

from sio.evaluation.comparer_errors import describe_error, with_missed_differences
from sio.evaluation.warnings import collapse
from sio.storage.figures import Control, Estimate, Finding, Verdict
from sio.storage.records import Record

NEGLIGIBLE = 0.02
"""A model is order-sensitive only if its whole interval lies above this."""
STEADY_VALUE = 0.05
STEADY_HIGH = 0.1
"""A model is steady if its disagreement and the upper end of its interval are within these two."""


def verdict_on(
    records: Sequence[Record], metrics: Mapping[str, Estimate], controls: Mapping[str, Control]
) -> Verdict:
    finding = sensitivity(metrics, controls)
    control = controls.get("disagreement")
    sentences = [] if control is None else _explain_control(control)
    compared = metrics["disagreement"].n or 0
    if lacks_answers(records, metrics):
        sentences.append(f"Only {compared} of the {len(records)} questions have answers to compare.")
        if finding == "steady":  # the rest may be the very ones that would differ
            finding = "unknown"
    elif finding == "unknown" and blames_comparer(metrics, controls):
        sentences.append("The differences that were found cannot be told from those errors.")
    elif finding == "unknown":
        sentences.append(f"{compared} questions are too few to tell.")
    return Verdict(finding=finding, explanation=" ".join(sentences), collapse=collapse(records))


def sensitivity(metrics: Mapping[str, Estimate], controls: Mapping[str, Control]) -> Finding:
    """The comparer's errors count against either claim: its false differences and its missed ones."""
    measured = metrics["disagreement"]
    control = controls.get("disagreement")
    if measured.value is None or measured.low is None or measured.high is None:
        return "unknown"
    error = control.comparer if control else None
    is_low = with_missed_differences(measured.value, error) <= STEADY_VALUE
    if is_low and with_missed_differences(measured.high, error) <= STEADY_HIGH:
        return "steady"
    if measured.low <= NEGLIGIBLE:
        return "unknown"
    if control is None or control.exceeded:
        return "sensitive"
    return "sampling" if control.value and not blames_comparer(metrics, controls) else "unknown"


def blames_comparer(metrics: Mapping[str, Estimate], controls: Mapping[str, Control]) -> bool:
    """Says whether the comparer's errors, more than sampling, stand in the way of a finding."""
    control = controls.get("disagreement")
    if control is None or control.comparer is None or not metrics["disagreement"].value:
        return False
    return not control.exceeded and control.comparer.allowance > (control.value or 0)


def lacks_answers(records: Sequence[Record], metrics: Mapping[str, Estimate]) -> bool:
    return (metrics["disagreement"].n or 0) < len(records) / 2


def _explain_control(control: Control) -> list[str]:
    sentences = []
    if control.value is not None:
        sentences.append(f"Two replies to the same prompt differ {control.value:.0%} of the time.")
    if control.comparer is not None:
        sentences.append(describe_error(control.comparer))
        further = "" if control.value is None else " further"
        sentences.append(
            f"Its errors could make a{further} disagreement of {control.comparer.allowance:.0%}."
        )
    if control.exceeded and (control.value or control.comparer):
        excess = control.excess
        sentences.append(f"Beyond that, the variants add {excess.value:.0%}, and at least {excess.low:.0%}.")
    return sentences
