"""This module turns results into tables of text, which are the same in the terminal and in reports."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sio.evaluation.metrics import METRICS
from sio.evaluation.results import Comparison, Evaluation
from sio.reports.formatting import interval, number, question_counts
from sio.storage.figures import Change, Estimate, FieldFigures, Orders, Position

Table = list[list[str]]
"""The first row is the header."""

ESTIMATE_COLUMNS = ("95% interval", "Questions")
ACCURACY_BY_POSITION = "Accuracy by the position of the right item"

_ALWAYS_SHOWN = ("disagreement", "accuracy", "flip_rate")
_ROUNDING_NOISE = "numeric_floor"
_VALIDATION_METRICS = ("disagreement", "accuracy", "flip_rate", "self_inconsistency", "top_answer_share")


def estimate_cells(estimate: Estimate) -> list[str]:
    """Returns a value, followed by its `ESTIMATE_COLUMNS`."""
    return [number(estimate.value), interval(estimate), str(estimate.n or 0)]


def metrics_table(evaluation: Evaluation, names: Collection[str] = METRICS) -> Table:
    """Returns those of the named metrics that apply, each beside what sampling alone would give."""
    sampling = {name: control.value for name, control in evaluation.controls.items()}
    table = [["Metric", "Value", *ESTIMATE_COLUMNS, "Sampling alone"]]
    for name in names:
        estimate = evaluation.metrics[name]
        if name in _ALWAYS_SHOWN or (estimate.value is not None and name != _ROUNDING_NOISE):
            control = "" if sampling.get(name) is None else number(sampling[name])
            table.append([METRICS[name].title, *estimate_cells(estimate), control])
    has_controls = any(row[-1] for row in table[1:])
    return table if has_controls else [row[:-1] for row in table]


def evaluation_tables(evaluation: Evaluation) -> dict[str, Table]:
    """Returns each table that applies to an evaluation, by its title."""
    orders = evaluation.orders
    tables = {"Metrics": metrics_table(evaluation)}
    tables |= judge_tables(evaluation)
    if evaluation.fields:
        tables["Each field"] = _fields_table(evaluation.fields)
    if evaluation.records[0].form != "score" and any(position.chosen.n for position in orders.positions):
        title = "How often the answer is, or comes from, the item at each position"
        tables[title] = _chosen_table(orders.positions)
    if any(position.accuracy.n for position in orders.positions):
        accuracies = [position.accuracy for position in orders.positions]
        tables[ACCURACY_BY_POSITION] = _by_position("Accuracy", accuracies)
    if evaluation.score_shifts:
        tables["How the score moves with position"] = _by_position("Shift", evaluation.score_shifts)
    if evaluation.tool_swaps:
        rows = [[*swap.tools, *estimate_cells(swap.share)] for swap in evaluation.tool_swaps]
        tables["Tools that trade places"] = [["Tool", "Other tool", "Share", *ESTIMATE_COLUMNS], *rows]
    tables |= orders_tables(orders)
    if any(effect.value for effect in orders.pull):
        title = "How much likelier a demonstration's label is to be the answer at each position"
        tables[title] = _by_position("Position effect", orders.pull)
    return tables


def judge_tables(evaluation: Evaluation) -> dict[str, Table]:
    """Returns the figures that papers give for a judge, by their title, if the model is one."""
    if not evaluation.identity.task.positions or evaluation.records[0].form in ("ranking", "score"):
        return {}
    metrics = evaluation.metrics
    flips = metrics["flip_rate"]
    consistency = flips
    if flips.value is not None and flips.low is not None and flips.high is not None:
        consistency = Estimate(value=1 - flips.value, low=1 - flips.high, high=1 - flips.low, n=flips.n)
    table = [
        ["Measure", "Value", *ESTIMATE_COLUMNS],
        ["Consistency: the same verdict in every order", *estimate_cells(consistency)],
        ["Preference for the first position", *estimate_cells(metrics["first_position_share"])],
        ["Accuracy when all orders must agree", *estimate_cells(metrics["worst_variant_accuracy"])],
    ]
    return {"As a judge": table}


def orders_tables(orders: Orders) -> dict[str, Table]:
    """Returns the table of single orders of the demonstrations, by its title, if any were scored."""
    if not orders.scored:
        return {}
    table = [["Order", "Demonstrations", "Model calls", "Accuracy", "95% interval", "Gain, 95% interval"]]
    for name, figures in orders.scored.items():
        table.append(
            [
                name.capitalize(),
                " ".join(str(index + 1) for index in figures.order),
                str(figures.prompts),
                number(figures.accuracy.value),
                interval(figures.accuracy),
                "" if name == "yours" else interval(figures.gain),
            ]
        )
    for end, accuracy in zip(("lowest", "highest"), orders.spread or (), strict=False):
        table.append([f"Spread, {end}", "", "1", number(accuracy), "", ""])
    return {f"Orders, chosen on half the questions and scored on the other {orders.questions}": table}


def comparison_tables(comparison: Comparison) -> dict[str, Table]:
    """Returns each evaluation's changes from the first. More than two are also set side by side."""
    baseline, *others = comparison.evaluations
    tables = {}
    if len(others) > 1:
        title = f"Side by side, each marked where it is clearly better or worse than {baseline}"
        tables[title] = _side_by_side(comparison)
    for name in others:
        changes = comparison.evaluations[name].changes
        tables[f"From {baseline} to {name}"] = changes_table(changes, (baseline, name))
    return tables


def changes_table(changes: Mapping[str, Change], names: tuple[str, str] = ("Before", "After")) -> Table:
    table = [["Metric", *names, "Relative change", "Difference, 95% interval", "Questions", "Verdict"]]
    for name, change in changes.items():
        before = change.before.value
        difference = change.difference.value
        if name in _ALWAYS_SHOWN or (difference is not None and name != _ROUNDING_NOISE):
            table.append(
                [
                    METRICS[name].title,
                    number(before),
                    number(change.after.value),
                    f"{difference / before:+.0%}" if difference and before else "",
                    interval(change.difference),
                    str(change.difference.n or 0),
                    change.verdict or "",
                ]
            )
    return table


def validation_table(results: Mapping[str, Mapping[str, Any]]) -> Table:
    """Returns the main figures of some validations of a run, with a column for each."""
    titles = {name: METRICS[name].title for name in _VALIDATION_METRICS}
    titles["teacher_agreement"] = "Agreement with the pseudo-labels"
    table = [["Metric", *results]]
    for name, title in titles.items():
        values = [result.get(name) for result in results.values()]
        if any(value is not None for value in values):
            table.append([title, *map(number, values)])
    table.append(["Validation questions", *(str(result["questions"]) for result in results.values())])
    if all("labelled" in result for result in results.values()):
        table.append(["Of those, with a target", *(str(result["labelled"]) for result in results.values())])
    return table


def _fields_table(fields: Mapping[str, FieldFigures]) -> Table:
    table = [["Field", "Accuracy", *ESTIMATE_COLUMNS, "Flip rate", *ESTIMATE_COLUMNS]]
    for name, field in fields.items():
        table.append([name, *estimate_cells(field.accuracy), *estimate_cells(field.flip_rate)])
    return table


def _chosen_table(positions: Sequence[Position]) -> Table:
    table = [["Position", "Share", *ESTIMATE_COLUMNS, "Fair share", "Excess, 95% interval"]]
    for place, position in enumerate(positions, 1):
        chosen = estimate_cells(position.chosen)
        table.append([str(place), *chosen, number(position.fair_share), interval(position.excess)])
    return table


def _by_position(title: str, estimates: Sequence[Estimate]) -> Table:
    rows = [[str(place), *estimate_cells(estimate)] for place, estimate in enumerate(estimates, 1)]
    return [["Position", title, *ESTIMATE_COLUMNS], *rows]


def _side_by_side(comparison: Comparison) -> Table:
    _, *others = comparison.evaluations.values()
    table = [["Metric", *comparison.evaluations, "Questions"]]
    for name, metric in METRICS.items():
        changes = [compared.changes[name] for compared in others]
        estimates = [changes[0].before, *(change.after for change in changes)]
        if name in _ALWAYS_SHOWN or (any(estimate.n for estimate in estimates) and name != _ROUNDING_NOISE):
            baseline = number(changes[0].before.value)
            table.append([metric.title, baseline, *map(_marked_value, changes), question_counts(estimates)])
    return table


def _marked_value(change: Change) -> str:
    value = number(change.after.value)
    return f"{value} ({change.verdict})" if change.verdict in ("better", "worse") else value
