"""Results in words and table cells, the same in the terminal and in reports."""

from collections.abc import Mapping

from sio.evaluation.fields import study_fields
from sio.evaluation.metrics import METRICS
from sio.evaluation.results import Comparison, Evaluation
from sio.evaluation.warnings import collapse
from sio.folders.evaluation import Change, Estimate

Table = list[list[str]]
"""The first row is the header."""
_ALWAYS = ("accuracy", "flip_rate")


def evaluation_verdict(evaluation: Evaluation) -> str:
    flips, correct, count = (
        evaluation.metrics["flip_rate"],
        evaluation.metrics["pass_at_1"],
        len(evaluation.records),
    )
    sentence = f"No question of {count} has answers to compare, so the flip rate is unknown"
    if flips.value is not None:
        sentence = (
            f"The answer changes between variants on {flips.value:.0%} of {flips.n or count} questions "
            f"(95% interval {flips.low:.0%} to {flips.high:.0%})"
        )
    if correct.value is not None:
        sentence += f", and {correct.value:.0%} of answers are right"
        sentence += f" on the {correct.n} with a target" if (correct.n or count) < count else ""
    sentence += "."
    if (decisive := evaluation.metrics.get("decisive_flip_rate")) and decisive.value:
        sentence += f" On {decisive.value:.0%}, the variant decides whether the answer is right."
    if control := evaluation.controls.get("flip_rate"):
        reading = "the rest is due to the variants" if control.exceeded else "the two cannot be told apart"
        sentence += f" Sampling alone would change it on {control.value:.0%}: {reading}."
    return sentence + (f" The model has collapsed: {how}." if (how := collapse(evaluation.records)) else "")


def comparison_verdict(comparison: Comparison) -> str:
    def moved(name: str, title: str) -> str:
        item = comparison.metrics[name]
        if item.verdict is None:
            return f"{title} is unavailable"
        return f"{title} went from {item.before.value:.0%} to {item.after.value:.0%} ({item.verdict})"

    flips, accuracy = moved("flip_rate", "the flip rate"), moved("accuracy", "accuracy")
    sentence = f"On {len(comparison.pairs)} questions, {flips} and {accuracy}."
    how = collapse([after for _, after in comparison.pairs])
    return sentence + (f" But the second model has collapsed: {how}." if how else "")


def metrics_table(evaluation: Evaluation) -> Table:
    table = [["Metric", "Value", "95% interval", "Questions", "Sampling alone"]]
    for name, estimate in evaluation.metrics.items():
        if (estimate.value is not None and name != "numeric_floor") or name in _ALWAYS:
            control = _number(evaluation.controls[name].value) if name in evaluation.controls else ""
            table.append([METRICS[name].title, *_cells(estimate), control])
    return table if evaluation.controls else [row[:-1] for row in table]


def evaluation_tables(evaluation: Evaluation) -> dict[str, Table]:
    tables, orders = {"Metrics": metrics_table(evaluation)}, evaluation.orders
    if evaluation.identity.task.positions:
        tables["As a judge"] = _judge_table(evaluation.metrics)
    if fields := study_fields(evaluation.records):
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
                    _number(own.fair_share),
                    _interval(own.excess),
                    str(own.chosen.n or 0),
                ]
                for n, own in enumerate(orders.positions, 1)
            ),
        ]
    if any(own.accuracy.n for own in orders.positions):
        tables["Accuracy by the position of the right item"] = [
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
                    _number(own.accuracy.value),
                    _interval(own.accuracy),
                    "" if name == "yours" else _interval(own.gain),
                    str(own.prompts),
                ]
                for name, own in orders.scored.items()
            ),
            ["Spread", "", f"{_number(lowest)} to {_number(highest)}", "", "", ""],
        ]
    if any(effect.value for effect in orders.pull):
        tables[
            "How much likelier a demonstration's label is to be the answer when it stands at each position"
        ] = [
            ["Position", "Position effect", "95% interval"],
            *([str(n), f"{pull.value:+.3f}", _interval(pull)] for n, pull in enumerate(orders.pull, 1)),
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
    return [_number(estimate.value), _interval(estimate), str(estimate.n or 0)]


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
            str(item.difference.n or 0),
            item.verdict or "",
        ]
        for name, item in metrics.items()
        if item.difference.value is not None or name in _ALWAYS
        if name != "numeric_floor"
    ]
    return [["Metric", "Before", "After", "Change", "Difference (95%)", "Questions", "Verdict"], *rows]


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.3f}" if value == 0 or abs(value) >= 0.01 else f"{value:.2g}"


def _interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{_number(estimate.low)} to {_number(estimate.high)}"
