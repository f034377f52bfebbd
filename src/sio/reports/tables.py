"""Results as table cells, the same in the terminal and in reports."""

from collections.abc import Mapping

from sio.evaluation.metrics import METRICS
from sio.evaluation.results import Comparison, Evaluation
from sio.storage.figures import Change, Estimate

Table = list[list[str]]
"""The first row is the header."""
BY_POSITION = "Accuracy by the position of the right item"
_ALWAYS = ("accuracy", "flip_rate")


def metrics_table(evaluation: Evaluation) -> Table:
    table = [["Metric", "Value", "95% interval", "Questions", "Sampling alone"]]
    for name, estimate in evaluation.metrics.items():
        if (estimate.value is not None and name != "numeric_floor") or name in _ALWAYS:
            control = number(evaluation.controls[name].value) if name in evaluation.controls else ""
            table.append([METRICS[name].title, *_cells(estimate), control])
    return table if evaluation.controls else [row[:-1] for row in table]


def evaluation_tables(evaluation: Evaluation) -> dict[str, Table]:
    tables, orders = {"Metrics": metrics_table(evaluation)}, evaluation.orders
    if evaluation.identity.task.positions:
        tables["As a judge"] = _judge_table(evaluation.metrics)
    if fields := evaluation.fields:
        tables["Each field"] = [
            ["Field", "Accuracy", "95% interval", "Questions", "Flip rate", "95% interval", "Questions"],
            *([name, *_cells(own.accuracy), *_cells(own.flip_rate)] for name, own in fields.items()),
        ]
    if any(own.chosen.n for own in orders.positions):
        tables["How often the answer is, or comes from, the item at each position"] = [
            ["Position", "Share", "95% interval", "Fair share", "Excess (95%)", "Questions"],
            *(
                [
                    str(n),
                    *_cells(own.chosen)[:2],
                    number(own.fair_share),
                    interval(own.excess),
                    str(own.chosen.n or 0),
                ]
                for n, own in enumerate(orders.positions, 1)
            ),
        ]
    if any(own.accuracy.n for own in orders.positions):
        tables[BY_POSITION] = [
            ["Position", "Accuracy", "95% interval", "Questions"],
            *([str(n), *_cells(own.accuracy)] for n, own in enumerate(orders.positions, 1)),
        ]
    if orders.scored:
        lowest, highest = orders.spread or (None, None)
        tables[f"Orders, chosen on half the questions and scored on the other {orders.questions}"] = [
            ["Order", "Demonstrations", "Accuracy", "95% interval", "Less yours (95%)", "Prompts a question"],
            *(
                [
                    name.capitalize(),
                    " ".join(str(index + 1) for index in own.order),
                    number(own.accuracy.value),
                    interval(own.accuracy),
                    "" if name == "yours" else interval(own.gain),
                    str(own.prompts),
                ]
                for name, own in orders.scored.items()
            ),
            ["Spread", "", f"{number(lowest)} to {number(highest)}", "", "", ""],
        ]
    if any(effect.value for effect in orders.pull):
        tables[
            "How much likelier a demonstration's label is to be the answer when it stands at each position"
        ] = [
            ["Position", "Position effect", "95% interval"],
            *([str(n), f"{pull.value:+.3f}", interval(pull)] for n, pull in enumerate(orders.pull, 1)),
        ]
    return tables


def _judge_table(metrics: Mapping[str, Estimate]) -> Table:
    flips = steady = metrics["flip_rate"]
    if flips.value is not None and flips.low is not None and flips.high is not None:
        steady = Estimate(value=1 - flips.value, low=1 - flips.high, high=1 - flips.low, n=flips.n)
    return [
        ["Measure", "Value", "95% interval", "Questions"],
        ["Consistency: the same verdict in every order", *_cells(steady)],
        ["Preference for the first position", *_cells(metrics["first_position_share"])],
        ["Accuracy when all orders must agree", *_cells(metrics["worst_variant_accuracy"])],
    ]


def _cells(estimate: Estimate) -> list[str]:
    return [number(estimate.value), interval(estimate), str(estimate.n or 0)]


def comparison_tables(comparison: Comparison) -> dict[str, Table]:
    """Every evaluation side by side if there are several, and each one's change from the first."""
    (first, _), *rest = comparison.evaluations.items()
    tables = {f"From {first} to {name}": changes_table(own.changes, (first, name)) for name, own in rest}
    if len(rest) == 1:
        return tables
    together = [["Metric", *comparison.evaluations]]
    for name, metric in METRICS.items():
        changes = [own.changes[name] for _, own in rest]
        if name != "numeric_floor" and (
            name in _ALWAYS or any(own.after.n or own.before.n for own in changes)
        ):
            marks = (f" ({own.verdict})" if own.verdict in ("better", "worse") else "" for own in changes)
            cells = (number(own.after.value) + mark for own, mark in zip(changes, marks, strict=True))
            together.append([metric.title, number(changes[0].before.value), *cells])
    return {f"Side by side, each marked where it is clearly better or worse than {first}": together, **tables}


def changes_table(metrics: Mapping[str, Change], names: tuple[str, str] = ("Before", "After")) -> Table:
    rows = [
        [
            METRICS[name].title,
            number(item.before.value),
            number(item.after.value),
            f"{item.difference.value / item.before.value:+.0%}"
            if item.difference.value and item.before.value
            else "",
            interval(item.difference),
            str(item.difference.n or 0),
            item.verdict or "",
        ]
        for name, item in metrics.items()
        if item.difference.value is not None or name in _ALWAYS
        if name != "numeric_floor"
    ]
    return [["Metric", *names, "Change", "Difference (95%)", "Questions", "Verdict"], *rows]


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.3f}" if value == 0 or abs(value) >= 0.01 else f"{value:.2g}"


def interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{number(estimate.low)} to {number(estimate.high)}"
