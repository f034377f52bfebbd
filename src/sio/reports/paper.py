"""This module lays comparisons out as the paper's Tables 1 to 3 do, or method by method, with intervals."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from sio.evaluation.metrics import METRICS, accuracy_difference, jaccard_distance
from sio.reports.formatting import interval, number
from sio.reports.tables import Table, changes_table
from sio.storage.figures import Estimate
from sio.storage.records import Record, VariantRecord

Pairs = Sequence[tuple[Record, Record]]
"""Each question's records, before and after training."""

_SHOWN_METRICS = (
    "accuracy",
    "jaccard_distance",
    "accuracy_difference",
    "self_inconsistency",
    "own_self_inconsistency",
    "top_answer_share",
    "unparsable_share",
)
_METHOD_METRICS = ("flip_rate", "accuracy", "worst_variant_accuracy", "self_inconsistency")


def results_table(heading: str, sections: Mapping[str, Pairs]) -> Table:
    """Returns Table 1 or 3, which has a block of metrics for each data set or kind of noise."""
    (header,) = changes_table({})
    table = [[heading, *header]]
    for name, pairs in sections.items():
        before, after = zip(*pairs, strict=True)
        changes = {metric: METRICS[metric].change(before, after) for metric in _SHOWN_METRICS}
        _, *rows = changes_table(changes)
        table += [[name if index == 0 else "", *row] for index, row in enumerate(rows)]
    return table


def cases_table(pairs: Pairs) -> Table:
    """Returns Table 2: the questions whose Jaccard distance fell most and rose most."""
    ranked = sorted(pairs, key=lambda pair: _distance_or_worst(pair[1]) - _distance_or_worst(pair[0]))
    table = [["Component", "Before", "After"]]
    for title, (before, after) in {"Best case": ranked[0], "Worst case": ranked[-1]}.items():
        table.append([title, before.question, ""])
        table.append(["Target", before.target or "", ""])
        for place, variants in enumerate(zip(before.variants, after.variants, strict=True), 1):
            table.append([f"Variant {place} answers", *map(_answer_set, variants)])
        for name, metric in {
            "Jaccard distance": jaccard_distance,
            "Accuracy difference": accuracy_difference,
        }.items():
            table.append([name, _two_decimals(metric(before)), _two_decimals(metric(after))])
    return table


def methods_table(records: Mapping[str, Sequence[Record]]) -> Table:
    """Returns a row of figures for each method."""
    table = [["Method", *(METRICS[name].title for name in _METHOD_METRICS)]]
    for method, method_records in records.items():
        estimates = [METRICS[name].estimate(method_records) for name in _METHOD_METRICS]
        table.append([method, *map(_with_interval, estimates)])
    return table


def method_differences_table(records: Mapping[str, Sequence[Record]]) -> Table:
    """Returns each method's paired difference from each one before it. The records line up by question."""
    table = [["Method", "Less", *(METRICS[name].title for name in _METHOD_METRICS)]]
    for baseline, method in combinations(records, 2):
        changes = [METRICS[name].change(records[baseline], records[method]) for name in _METHOD_METRICS]
        table.append([method, baseline, *(_with_interval(change.difference) for change in changes)])
    return table


def _with_interval(estimate: Estimate) -> str:
    bounds = interval(estimate)
    return f"{number(estimate.value)} ({bounds})" if bounds else number(estimate.value)


def _distance_or_worst(record: Record) -> float:
    """A question without answers counts as the worst, so that falling silent is never the best case."""
    distance = jaccard_distance(record)
    return 1.0 if distance is None else distance


def _answer_set(variant: VariantRecord) -> str:
    answers = sorted({answer for answer in variant.answers if answer})
    return "{" + ", ".join(answers) + "}"


def _two_decimals(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
