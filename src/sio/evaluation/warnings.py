"""These warnings guard against false wins. A perfect consistency score can be a ruined model."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from sio.evaluation.kind_metrics import input_copy_rate
from sio.evaluation.pairs import mean_or_none
from sio.storage.figures import Estimate
from sio.storage.records import Record, VariantRecord

_SHARE_LEFT_IN_COLLAPSE = 0.2
_SHARE_WITHOUT_TARGETS = 0.5
"""The largest share that one answer is expected to have, where no target says otherwise."""
_MAX_BLIND_COPY_RATE = 0.5
"""A ranker that is blind to order matches at most one of its orders, and there are at least two."""

_MANY_CUT_OFF = 0.1
_MANY_UNPARSABLE = 0.2
_MANY_WORDY = 0.1
_LOW_LABEL_MASS = 0.5
_LOW_RELIANCE = 0.01
_ROUNDING_MULTIPLE = 10

Asked = Sequence[tuple[Record, VariantRecord]]


def collapse(records: Sequence[Record]) -> str | None:
    """Says how one answer, position or order has taken over, well past what any targets call for."""
    asked = [(record, variant) for record in records for variant in record.not_refused]
    if len(records) < 2 or not asked:
        return None
    return _copies_its_input(records) or _favours_one_position(asked) or _gives_one_answer(records, asked)


def collapsed(records: Sequence[Record]) -> bool:
    return collapse(records) is not None


def dominates(share: float, expected_share: float) -> bool:
    """Says whether all the other answers have lost four fifths of the share that they should have."""
    return 1 - share < _SHARE_LEFT_IN_COLLAPSE * (1 - expected_share)


def warnings_for(records: Sequence[Record], metrics: Mapping[str, Estimate]) -> list[str]:
    return [
        *_about_collapse(records, metrics),
        *_about_missing_answers(records),
        *_about_targets(records),
        *_about_reading(records, metrics),
        *_about_controls(metrics),
    ]


def _copies_its_input(records: Sequence[Record]) -> str | None:
    rates = [input_copy_rate(record) for record in records if len(record.variants) > 1]
    rate = mean_or_none(rate for rate in rates if rate is not None)
    if rate is None or not dominates(rate, _MAX_BLIND_COPY_RATE):
        return None
    return f"the ranking copies the order of the input {rate:.0%} of the time"


def _favours_one_position(asked: Asked) -> str | None:
    picks = Counter(v.picked for _, v in asked if v.picked is not None and len(v.item_order) > 1)
    if picks.total() < len(asked) / 2:
        return None
    ((position, count),) = picks.most_common(1)
    expected_shares = []
    for record, variant in asked:
        if not variant.item_order:
            continue
        if record.right_item is None:
            expected_shares.append(1 / len(variant.item_order))
        else:
            expected_shares.append(variant.item_order.index(record.right_item) == position)
    share = count / picks.total()
    if not dominates(share, fmean(expected_shares)):
        return None
    return f"the item at position {position + 1} is chosen {share:.0%} of the time"


def _gives_one_answer(records: Sequence[Record], asked: Asked) -> str | None:
    ((answer, count),) = Counter(variant.top_raw_answer for _, variant in asked).most_common(1)
    share = count / len(asked)
    if answer is None:
        is_silent = dominates(share, _SHARE_WITHOUT_TARGETS)
        return f"{share:.0%} of the prompts get no answer that can be parsed" if is_silent else None

    names_a_position = any(
        v.top_raw_answer == answer and v.raw_answers is not None and v.picked is not None for _, v in asked
    )
    # A ranker never sees the order given, so it can keep choosing that order's first item only on its merits.
    if names_a_position or records[0].form == "ranking":
        return None
    expected_share = mean_or_none(
        record.is_correct(answer) for record in records if record.target is not None
    )
    if expected_share is None:
        if records[0].form == "score":  # it is common for nearly all rows to earn full marks
            return None
        expected_share = _SHARE_WITHOUT_TARGETS
    return f"one answer is given {share:.0%} of the time" if dominates(share, expected_share) else None


def _about_collapse(records: Sequence[Record], metrics: Mapping[str, Estimate]) -> Iterator[str]:
    how = collapse(records)
    copies = metrics["input_copy_rate"]
    if how:
        yield f"Collapse: {how}. Such a model may be consistent without being of any use."
    elif (copies.low or 0) > _MAX_BLIND_COPY_RATE:
        yield f"The ranking copies the order of the input {copies.value:.0%} of the time."


def _about_missing_answers(records: Sequence[Record]) -> Iterator[str]:
    flips = Counter(record.flipped for record in records)
    if flips[None]:
        yield (
            f"Whether {flips[None]} of the {len(records)} questions flip is unknown: they lack answers, "
            f"or have one variant. With them, the flip rate is from {flips[True] / len(records):.0%} to "
            f"{(flips[True] + flips[None]) / len(records):.0%}."
        )
    refusals = sum(sum(variant.refused or ()) for record in records for variant in record.variants)
    if refusals:
        warning = (
            f"The server refused or filtered {refusals} requests. The figures leave them out, and a gate "
            "counts them as failures."
        )
        labelled = [record for record in records if record.target is not None]
        if labelled:
            accuracy = fmean(_share_of_requests_right(record) for record in labelled)
            warning += f" With them as wrong, {accuracy:.0%} of the answers are right."
        yield warning


def _share_of_requests_right(record: Record) -> float:
    return fmean(record.is_correct(answer) for variant in record.variants for answer in variant.answers)


def _about_targets(records: Sequence[Record]) -> Iterator[str]:
    targets = [record.target for record in records if record.target is not None]
    if not targets:
        yield "No question has a target (a label of -1 counts as none), so accuracy is unavailable."
    elif len(targets) < len(records):
        yield f"Accuracy rests on the {len(targets)} of {len(records)} questions that have a target."
    # The right item may well be given first in every row. The model sees it in every position.
    names_an_item = bool(records) and (records[0].names_positions or records[0].form == "ranking")
    if len(targets) > 1 and len(set(targets)) == 1 and not names_an_item:
        yield f"Every target is {targets[0]!r}, so accuracy means little. Are the real labels withheld?"


def _about_reading(records: Sequence[Record], metrics: Mapping[str, Estimate]) -> Iterator[str]:
    cut_off = metrics["cut_off_share"].value or 0
    if cut_off > _MANY_CUT_OFF:
        yield (
            f"{cut_off:.0%} of responses were cut off, and count as unparsable. Raise --max-new-tokens and "
            "add --reuse, which keeps the replies that were finished."
        )
    unparsable = metrics["unparsable_share"].value or 0
    if unparsable > _MANY_UNPARSABLE:
        yield (
            f"{unparsable:.0%} of responses have no parsable answer. To read the same replies another way, "
            "change --answer and add --reuse."
        )
    wordy = _wordy_share(records)
    if wordy > _MANY_WORDY:
        yield (
            f"{wordy:.0%} of responses hold the right answer among other words, which exact match counts as "
            "wrong. To grade the same replies by their meaning, add --answer meaning --reuse."
        )
    label_mass = metrics["label_mass"].value
    if label_mass is not None and label_mass < _LOW_LABEL_MASS:
        warning = (
            f"The model puts {label_mass:.0%} of its probability on the labels: left free, it would often "
            "say something else."
        )
        if records[0].variants[0].responses is None:
            warning += " --kind generation measures that."
        yield warning
    failures = sum(variant.checker_failures for record in records for variant in record.variants)
    if failures:
        yield f"The answer checker failed or ran out of time on {failures} responses, scored as wrong."


def _wordy_share(records: Sequence[Record]) -> float:
    """Returns the share of spans that are graded as wrong, and yet hold the target among other words."""
    flags = []
    for record in records:
        spans = (answer for variant in record.variants if variant.overlaps for answer in variant.not_refused)
        flags += [not record.is_correct(span) and f" {record.target} " in f" {span} " for span in spans]
    return mean_or_none(flags) or 0


def _about_controls(metrics: Mapping[str, Estimate]) -> Iterator[str]:
    rounding_noise = metrics["numeric_floor"].value
    if rounding_noise and (metrics["self_inconsistency"].value or 0) < _ROUNDING_MULTIPLE * rounding_noise:
        yield (
            f"Self-Inconsistency is within ten times the {rounding_noise:.1g} that rounding alone gives. "
            "Rounding noise is lowest in float32: --dtype float32."
        )
    reliance = metrics["demonstration_reliance"].value
    if reliance is not None and reliance < _LOW_RELIANCE:
        yield (
            "The output hardly moves when the demonstrations are given wrong answers, so the model may be "
            "consistent only because it ignores them."
        )
