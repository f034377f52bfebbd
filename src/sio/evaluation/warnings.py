"""Warnings against false wins. A perfect consistency score can be a ruined model."""

from collections import Counter
from collections.abc import Mapping, Sequence

from sio.storage.figures import Estimate
from sio.storage.records import Record


def collapse(records: Sequence[Record]) -> str | None:
    """In words, how one answer or position has taken over, well past what the targets (if any) call for."""
    seen = [(record, variant) for record in records for variant in record.not_refused]
    if len(records) < 2 or not seen:
        return None
    picks = Counter(v.picked for _, v in seen if v.picked is not None and len(v.item_order) > 1)
    if picks.total() >= len(seen) / 2:
        ((place, count),) = picks.most_common(1)
        due = [
            1 / len(v.item_order) if r.right_item is None else v.item_order.index(r.right_item) == place
            for r, v in seen
            if v.item_order
        ]
        if dominates(count / picks.total(), sum(due) / len(due)):
            return f"the item at position {place + 1} is chosen {count / picks.total():.0%} of the time"
    ((answer, count),) = Counter(variant.top_raw_answer for _, variant in seen).most_common(1)
    if any(
        v.top_raw_answer == answer and v.raw_answers is not None and v.picked is not None for _, v in seen
    ):
        return None  # it names a position
    targets = [record.target for record in records if record.target is not None]
    if dominates(
        count / len(seen), targets.count(answer) / len(targets) if answer is not None and targets else 0.5
    ):
        return f"{'no' if answer is None else 'one'} answer is given {count / len(seen):.0%} of the time"
    return None


def collapsed(records: Sequence[Record]) -> bool:
    return collapse(records) is not None


def dominates(share: float, due: float) -> bool:
    """The others have lost four fifths of theirs."""
    return 1 - share < 0.2 * (1 - due)


def warnings_for(records: Sequence[Record], metrics: Mapping[str, Estimate]) -> list[str]:
    warnings = []
    if how := collapse(records):
        warnings.append(f"Collapse: {how}, so the consistency figures mean little.")
    if unknown := sum(record.flipped is None for record in records):
        flips = sum(record.flipped is True for record in records)
        warnings.append(
            f"Whether {unknown} of the {len(records)} questions flip is unknown: they lack answers, "
            f"or have one variant. With them, the flip rate is from {flips / len(records):.0%} to "
            f"{(flips + unknown) / len(records):.0%}."
        )
    if refused := [flag for record in records for v in record.variants for flag in v.refused or () if flag]:
        warnings.append(
            f"The server refused or filtered {len(refused)} requests. They count as neither flips nor errors."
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
    spans = [
        (r.target, answer) for r in records for v in r.variants if v.overlaps for answer in v.not_refused
    ]
    if (wordy := sum(said != gold and f" {gold} " in f" {said} " for gold, said in spans)) > len(spans) / 10:
        warnings.append(
            f"{wordy / len(spans):.0%} of responses hold the right answer among other words, which exact "
            "match counts as wrong. Demonstrations (--shots) show a model how short to be."
        )
    if (mass := metrics["label_mass"].value) is not None and mass < 0.5:
        warnings.append(
            f"The model puts {mass:.0%} of its probability on the labels: left free, it would often say "
            "something else."
            + " --kind generation measures that."
            * (records[0].variants[0].responses is None)
        )
    if (floor := metrics["numeric_floor"].value) and (metrics["self_inconsistency"].value or 0) < 10 * floor:
        warnings.append(
            f"Self-Inconsistency is within ten times the {floor:.1g} that rounding alone gives. "
            "Rounding noise is lowest in float32: --dtype float32."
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
