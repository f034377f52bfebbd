"""Results in words and table cells, the same in the terminal and in reports."""

from collections.abc import Mapping

from sio.evaluation.comparison import Comparison
from sio.evaluation.folder import Evaluation
from sio.evaluation.guards import collapsed
from sio.evaluation.intervals import Change, Estimate
from sio.evaluation.metrics import METRICS

Table = list[list[str]]
"""The first row is the header."""


def evaluation_verdict(evaluation: Evaluation) -> str:
    flips, correct = evaluation.metrics["flip_rate"], evaluation.metrics["pass_at_1"].value
    sentence = (
        f"The answer changes between variants on {flips.value:.0%} of {len(evaluation.records)} questions "
        f"(95% interval {flips.low:.0%} to {flips.high:.0%})"
    )
    sentence += "." if correct is None else f", and {correct:.0%} of answers are right."
    if control := evaluation.controls.get("flip_rate"):
        reading = "the rest is due to the variants" if control.exceeded else "the two cannot be told apart"
        sentence += f" Sampling alone would change it on {control.value:.0%}: {reading}."
    return sentence + (" The model has collapsed onto one answer." if collapsed(evaluation.records) else "")


def comparison_verdict(comparison: Comparison) -> str:
    def moved(name: str, title: str) -> str:
        item = comparison.metrics[name]
        if item.verdict is None:
            return f"{title} is unavailable"
        return f"{title} went from {item.before.value:.0%} to {item.after.value:.0%} ({item.verdict})"

    flips, accuracy = moved("flip_rate", "the flip rate"), moved("accuracy", "accuracy")
    sentence = f"On {len(comparison.pairs)} questions, {flips} and {accuracy}."
    ruined = collapsed([after for _, after in comparison.pairs])
    return sentence + (" But the second model has collapsed onto one answer." if ruined else "")


def metrics_table(evaluation: Evaluation) -> Table:
    table = [["Metric", "Value", "95% interval", "Sampling alone"]]
    for name, estimate in evaluation.metrics.items():
        if estimate.value is not None or name == "accuracy":
            control = _number(evaluation.controls[name].value) if name in evaluation.controls else ""
            table.append([METRICS[name].title, _number(estimate.value), _interval(estimate), control])
    return table if evaluation.controls else [row[:-1] for row in table]


def evaluation_tables(evaluation: Evaluation) -> dict[str, Table]:
    tables, orders = {"Metrics": metrics_table(evaluation)}, evaluation.orders
    if orders.scored:
        lowest, highest = orders.spread or (None, None)
        tables[f"Orders, chosen on half the questions and scored on the other {orders.questions}"] = [
            ["Order", "Demonstrations", "Accuracy", "95% interval", "Less yours (95%)", "Prompts a question"],
            *(
                [
                    name.capitalize(),
                    " ".join(str(index + 1) for index in own.order),
                    _number(own.accuracy.value),
                    _interval(own.accuracy),
                    "" if name == "yours" else _interval(own.gain),
                    str(own.prompts),
                ]
                for name, own in orders.scored.items()
            ),
            ["Spread", "", f"{_number(lowest)} to {_number(highest)}", "", "", ""],
        ]
    if orders.pull:
        tables["How much more often than the average the answer is each position's label"] = [
            ["Position", "Pull", "95% interval"],
            *([str(n), f"{pull.value:+.3f}", _interval(pull)] for n, pull in enumerate(orders.pull, 1)),
        ]
    return tables


def changes_table(metrics: Mapping[str, Change]) -> Table:
    rows = [
        [
            METRICS[name].title,
            _number(item.before.value),
            _number(item.after.value),
            f"{item.difference.value / item.before.value:+.0%}"
            if item.difference.value and item.before.value
            else "",
            _interval(item.difference),
            item.verdict or "",
        ]
        for name, item in metrics.items()
        if item.difference.value is not None or name == "accuracy"
    ]
    return [["Metric", "Before", "After", "Change", "Difference (95%)", "Verdict"], *rows]


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.3f}" if value == 0 or abs(value) >= 0.01 else f"{value:.2g}"


def _interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{_number(estimate.low)} to {_number(estimate.high)}"
