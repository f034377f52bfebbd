"""This module sets the remedies side by side, with the notes that are needed to read them."""

import math

from sio.evaluation.advice import PLACEMENT_TITLES, title
from sio.evaluation.remedies import AS_IS, BEST_ORDER
from sio.evaluation.results import Evaluation
from sio.reports.flips import list_order
from sio.reports.formatting import percent, percent_interval, question_counts
from sio.reports.tables import Table
from sio.storage.evaluation import BEST_PROMPT, MAX_VARIANTS
from sio.storage.figures import Estimate

_MAX_COUNTED_ITEMS = 8
"""A longer list has more orders than an audit may have variants."""


def remedies_table(evaluation: Evaluation) -> Table:
    has_targets = any(remedy.accuracy.value is not None for remedy in evaluation.remedies.values())
    header = ["Remedy", "Model calls", "Disagreement", "95% interval"]
    if has_targets:
        header += ["Accuracy", "Gain, 95% interval"]
    table = [[*header, "Questions"]]
    for name, remedy in evaluation.remedies.items():
        row = [
            f"{title(name, remedy)} (collapsed)" if remedy.collapsed else title(name, remedy),
            str(remedy.passes),
            "not measured" if remedy.flips.value is None else percent(remedy.flips.value),
            percent_interval(remedy.flips),
        ]
        if has_targets:
            row += [percent(remedy.accuracy.value), "" if name == AS_IS else _in_points(remedy.gain)]
        table.append([*row, question_counts([remedy.flips, remedy.accuracy])])
    return table


def remedy_notes(evaluation: Evaluation) -> list[str]:
    remedies = evaluation.remedies
    task = evaluation.identity.task
    temperature = evaluation.identity.protocol.temperature
    notes = [
        "Each remedy starts from the order given. Its disagreement is how often its answer changes when it "
        "is run again on other orders."
    ]
    if any(remedy.collapsed for remedy in remedies.values()):
        notes.append("Collapsed means that one answer has crowded out the others.")
    voters = _unmeasured_vote(evaluation)
    if voters:
        notes.append(f"To measure it for a vote over {voters}, audit with --variants {2 * voters}.")
    if BEST_ORDER in remedies:
        where = f", and is in {BEST_PROMPT}" if evaluation.folder else ""
        notes.append(
            f"The best order is {list_order(remedies[BEST_ORDER].order or ())}{where}. For its figures, each "
            "half of the questions chose an order for the other."
        )
    if remedies.keys() & PLACEMENT_TITLES.keys():
        notes.append(
            "The placements take the order given as a ranking, with the best passage first. Each was asked "
            "on labelled questions alone, and the intervals of their gains allow for trying several."
        )
    if "calibration" in remedies:
        notes.append(_calibration_note(evaluation))
    if task.shots and not task.demos:
        notes.append("Each question drew its own demonstrations. To audit one fixed set, give --demos.")
    if evaluation.records[0].variants[0].responses is not None and temperature > 0:
        notes.append(
            f"A model call here is one sample at temperature {temperature:g}, which adds to the "
            "disagreement. sio predict is greedy."
        )
    return notes


def _unmeasured_vote(evaluation: Evaluation) -> int | None:
    """Returns the size of a vote whose disagreement an audit of twice as many variants could measure."""
    sizes = [remedy.passes for remedy in evaluation.remedies.values() if remedy.flips.value is None]
    voters = max(sizes, default=1)
    first = evaluation.records[0].variants[0]
    length = min(_MAX_COUNTED_ITEMS, max(len(first.order), len(first.item_order)))
    return voters if voters > 1 and 2 * voters <= min(math.factorial(length), MAX_VARIANTS) else None


def _calibration_note(evaluation: Evaluation) -> str:
    task = evaluation.identity.task
    if task.positions:
        return "Calibration reads no targets. It measures the judge's position bias by swapping the items."
    source = "the demonstrations" if task.class_mix is None else "--class-mix"
    return (
        "Calibration reads no targets. It finds the shift that gives this audit's answers the class "
        f"proportions of {source}. That shift is saved, so no proportions are forced on new rows."
    )


def _in_points(gain: Estimate) -> str:
    if gain.low is None or gain.high is None:
        return ""
    return f"{round(100 * gain.low):+d} to {round(100 * gain.high):+d} points"
