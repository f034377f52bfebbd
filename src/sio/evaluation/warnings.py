"""Warnings against false wins. A perfect consistency score can be a ruined model."""

from collections import Counter
from collections.abc import Mapping, Sequence

from sio.folders.evaluation import Estimate
from sio.folders.records import Record


def collapsed(records: Sequence[Record]) -> bool:
    """Whether one answer has taken over, well past what the targets (if any) call for."""
    tops = [variant.top_answer for record in records for variant in record.variants]
    ((answer, count),) = Counter(tops).most_common(1)
    targets = [record.target for record in records if record.target is not None]
    deserved = targets.count(answer) / len(targets) if answer is not None and targets else 0.5
    # The other answers have lost four fifths of their due.
    return len(records) > 1 and 1 - count / len(tops) < 0.2 * (1 - deserved)


def warnings_for(records: Sequence[Record], metrics: Mapping[str, Estimate]) -> list[str]:
    warnings = []
    if collapsed(records):
        warnings.append(
            f"Collapse: one answer is given {metrics['top_answer_share'].value:.0%} of the time, "
            "so a low flip rate or Self-Inconsistency means little."
        )
    targets = [record.target for record in records if record.target is not None]
    if not targets:
        warnings.append(
            "No question has a target (a label of -1 counts as none), so accuracy is unavailable."
        )
    elif len(targets) < len(records):
        warnings.append(
            f"Accuracy rests on the {len(targets)} of {len(records)} questions that have a target."
        )
    if len(targets) > 1 and len(set(targets)) == 1:
        warnings.append(
            f"Every target is {targets[0]!r}, so accuracy means little. Are the real labels withheld?"
        )
    if (cut_off := metrics["cut_off_share"].value or 0) > 0.1:
        warnings.append(
            f"{cut_off:.0%} of responses were cut off, and count as unparsable. Raise --max-new-tokens."
        )
    if (unparsable := metrics["unparsable_share"].value or 0) > 0.2:
        warnings.append(f"{unparsable:.0%} of responses have no parsable answer.")
    if (mass := metrics["label_mass"].value) is not None and mass < 0.5:
        warnings.append(
            f"The model puts {mass:.0%} of its probability on the labels: left free, it would often say "
            "something else. --kind generation measures that."
        )
    if (floor := metrics["numeric_floor"].value) and (metrics["self_inconsistency"].value or 0) < 10 * floor:
        warnings.append(
            f"Self-Inconsistency is within ten times the {floor:.1g} that rounding alone gives. "
            "In float32 that floor is lowest: --dtype float32."
        )
    if (reliance := metrics["demonstration_reliance"].value) is not None and reliance < 0.01:
        warnings.append(
            "The output hardly moves when the demonstrations are given wrong answers, so the model may be "
            "consistent only because it ignores them."
        )
    if failures := sum(variant.checker_failures for record in records for variant in record.variants):
        warnings.append(
            f"The answer checker failed or ran out of time on {failures} responses, scored as wrong."
        )
    return warnings
