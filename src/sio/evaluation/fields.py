"""Accuracy and flips for each field, where the answer is JSON."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from sio.answers.fields import changed_fields, right_fields, share_right
from sio.evaluation.intervals import estimate_mean
from sio.storage.figures import FieldFigures
from sio.storage.records import Record

_MOST_FIELDS = 100


def field_accuracy(record: Record) -> float | None:
    if record.form != "json" or record.target is None or not record.not_refused:
        return None
    return fmean(share_right(answer, record.target) for v in record.variants for answer in v.not_refused)


def field_flip_rate(record: Record) -> float | None:
    if record.form != "json" or record.flipped is None:
        return None
    return fmean(_changed(record).values() or [record.flipped])


def valid_json_share(record: Record) -> float | None:
    if record.form != "json" or not record.not_refused:
        return None
    return fmean(answer is not None for variant in record.variants for answer in variant.not_refused)


def study_fields(records: Sequence[Record]) -> dict[str, FieldFigures]:
    """The commonest first, each on the questions whose target or answers have it."""
    records = [record for record in records if record.form == "json"]
    right, changed = list(map(_right, records)), list(map(_changed, records))
    counts = Counter(name for a, b in zip(right, changed, strict=True) for name in a | b)
    clusters = [record.cluster for record in records]
    return {
        name: FieldFigures(
            accuracy=estimate_mean([own.get(name) for own in right], clusters),
            flip_rate=estimate_mean([own.get(name) for own in changed], clusters),
        )
        for name, _ in counts.most_common(_MOST_FIELDS)
    }


def _right(record: Record) -> dict[str, float]:
    if record.target is None:
        return {}
    marks = defaultdict(list)
    for answer in (answer for variant in record.variants for answer in variant.not_refused):
        for name, right in right_fields(answer, record.target).items():
            marks[name].append(right)
    return {name: fmean(own) for name, own in marks.items()}


def _changed(record: Record) -> dict[str, bool]:
    tops = dict.fromkeys(variant.top_answer for variant in record.variants if variant.completed)
    return {} if record.flipped is None else changed_fields(tops)
