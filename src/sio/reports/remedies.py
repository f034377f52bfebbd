"""The remedies side by side, and what must be known to read them."""

import math

from sio.evaluation.advice import title
from sio.evaluation.remedies import AS_IS, BEST_ORDER
from sio.evaluation.results import Evaluation
from sio.reports.tables import Table
from sio.storage.evaluation import BEST_PROMPT
from sio.storage.figures import Estimate


def remedies_table(evaluation: Evaluation) -> Table:
    table = [["Remedy", "Accuracy", "Gain (95%)", "Flips (95%)", "Passes"]]
    for name, own in evaluation.remedies.items():
        table.append(
            [
                title(name, own) + " (collapsed)" * own.collapsed,
                "" if own.accuracy.value is None else f"{own.accuracy.value:.0%}",
                "" if name == AS_IS else _ranged(own.gain, "+", ""),
                _ranged(own.flips, "", "%") or "not measured",
                str(own.passes),
            ]
        )
    return table if any(row[1] for row in table[1:]) else [[row[0], *row[3:]] for row in table]


def remedy_notes(evaluation: Evaluation) -> list[str]:
    remedies, task, protocol = evaluation.remedies, evaluation.identity.task, evaluation.identity.protocol
    notes = []
    if protocol.variants > 2:
        notes.append(
            f"Flips here compare two runs in different orders; the flip rate compares {protocol.variants}."
        )
    if any(own.collapsed for own in remedies.values()):
        notes.append("Collapsed means that one answer has crowded out the others.")
    first = evaluation.records[0].variants[0]
    size = max((own.passes for own in remedies.values() if own.flips.value is None), default=1)
    if 2 < 2 * size <= math.factorial(min(8, max(len(first.order), len(first.item_order)))):
        notes.append(f"The flips of a vote over {size} can be measured with --variants {2 * size}.")
    if best := remedies.get(BEST_ORDER):
        order = " ".join(str(index + 1) for index in best.order or ())
        where = f", in {BEST_PROMPT}" if evaluation.folder else ""
        notes.append(
            f"The best order is {order}{where}. For its figures, each half of the questions chose an order "
            "for the other."
        )
    if "calibration" in remedies:
        notes.append(
            "Calibration reads no targets. It assumes that answers are mixed as the demonstrations' are, and "
            "does harm where they are not."
        )
    if task.shots and not task.demos:
        notes.append(
            "Each question drew its own demonstrations, and sio predict keeps one draw. To audit one, give "
            "--demos."
        )
    if first.responses is not None and protocol.temperature > 0:
        notes.append(
            f"A pass is one sample at temperature {protocol.temperature:g}, whose noise is among the flips. "
            "sio predict is greedy."
        )
    return notes


def _ranged(estimate: Estimate, sign: str, unit: str) -> str:
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return ""
    value, low, high = (
        f"{round(100 * own):{sign}d}" for own in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value}{unit} ({low} to {high})"
