"""Comparisons in the layout of the paper's Tables 1 to 3, with intervals."""

from collections.abc import Mapping, Sequence

from sio.evaluation.metrics import METRICS, accuracy_difference, jaccard_distance
from sio.reports.tables import Table, changes_table
from sio.storage.records import Record

Pairs = Sequence[tuple[Record, Record]]

_SHOWN = (
    "accuracy",
    "jaccard_distance",
    "accuracy_difference",
    "self_inconsistency",
    "own_self_inconsistency",
    "top_answer_share",
    "unparsable_share",
)


def results_table(heading: str, sections: Mapping[str, Pairs]) -> Table:
    """Table 1 or 3: a block of metrics for each data set or kind of noise."""
    table = [[heading, *changes_table({})[0]]]
    for name, pairs in sections.items():
        before, after = zip(*pairs, strict=True)
        rows = changes_table({metric: METRICS[metric].change(before, after) for metric in _SHOWN})[1:]
        table += [[name if index == 0 else "", *row] for index, row in enumerate(rows)]
    return table


def cases_table(pairs: Pairs) -> Table:
    """Table 2: the question that gained most in Jaccard distance, and beside it the one that lost most."""
    ranked = sorted(pairs, key=lambda pair: _disagreement(pair[1]) - _disagreement(pair[0]))
    table = [["Component", "Before", "After"]]
    for title, pair in {"Best case": ranked[0], "Worst case": ranked[-1]}.items():
        table += [[title, pair[0].question, ""], ["Target", pair[0].target or "", ""]]
        for index in range(len(pair[0].variants)):
            answers = (sorted(set(filter(None, record.variants[index].answers))) for record in pair)
            table.append([f"Variant {index + 1} answers", *(f"{{{', '.join(own)}}}" for own in answers)])
        table.append(["Jaccard distance", *(_short(jaccard_distance(record)) for record in pair)])
        table.append(["Accuracy difference", *(_short(accuracy_difference(record)) for record in pair)])
    return table


def _disagreement(record: Record) -> float:
    """Falling silent is no case to show off."""
    distance = jaccard_distance(record)
    return 1.0 if distance is None else distance


def _short(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
