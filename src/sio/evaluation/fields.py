"""This module measures accuracy and flips field by field, where the answer is JSON."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from sio.answers.fields import changed_fields, right_fields, share_right
from sio.evaluation import clusters_of
from sio.evaluation.intervals import estimate_mean
from sio.evaluation.pairs import mean_or_none
from sio.storage.figures import FieldFigures
from sio.storage.records import Record

_MAX_FIELDS = 100


def field_accuracy(record: Record) -> float | None:
    if record.form != "json" or record.target is None:
        return None
    return mean_or_none(share_right(answer, record.target) for answer in _graded_answers(record))


def field_flip_rate(record: Record) -> float | None:
    if record.form != "json" or record.flipped is None:
        return None
    changes = _changes_by_field(record)
    return fmean(changes.values()) if changes else float(record.flipped)


def valid_json_share(record: Record) -> float | None:
    if record.form != "json":
        return None
    return mean_or_none(answer is not None for answer in _graded_answers(record))


def study_fields(records: Sequence[Record]) -> dict[str, FieldFigures]:
    """Returns each field's figures, commonest first, on the questions whose target or answers have it."""
    records = [record for record in records if record.form == "json"]
    accuracies = [_accuracy_by_field(record) for record in records]
    changes = [_changes_by_field(record) for record in records]
    counts: Counter[str] = Counter()
    for graded, compared in zip(accuracies, changes, strict=True):
        counts.update(list(graded | compared))
    clusters = clusters_of(records)
    return {
        name: FieldFigures(
            accuracy=estimate_mean([by_field.get(name) for by_field in accuracies], clusters),
            flip_rate=estimate_mean([by_field.get(name) for by_field in changes], clusters),
        )
        for name, _ in counts.most_common(_MAX_FIELDS)
    }


def _graded_answers(record: Record) -> list[str | None]:
    """Returns the answers that were not refused. One that is right in another way stands as the target."""
    answers = (answer for variant in record.variants for answer in variant.not_refused)
    return [record.target if record.is_correct(answer) else answer for answer in answers]


def _accuracy_by_field(record: Record) -> dict[str, float]:
    if record.target is None:
        return {}
    marks_by_field = defaultdict(list)
    for answer in _graded_answers(record):
        for name, is_right in right_fields(answer, record.target).items():
            marks_by_field[name].append(is_right)
    return {name: fmean(marks) for name, marks in marks_by_field.items()}


def _changes_by_field(record: Record) -> dict[str, bool]:
    if record.flipped is None:
        return {}
    return changed_fields(
        dict.fromkeys(variant.top_answer for variant in record.variants if variant.completed)
    )
