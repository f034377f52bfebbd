"""Results in words and table cells, the same in the terminal and in reports."""

from collections.abc import Mapping, Sequence

from sio.evaluation.metrics import METRICS, accuracy_difference, jaccard_distance
from sio.evaluation.results import Comparison, Evaluation
from sio.evaluation.warnings import collapsed
from sio.folders.evaluation import Change, Estimate
from sio.folders.records import Record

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
    table = [["Metric", "Value", "95% interval", "Questions", "Sampling alone"]]
    for name, estimate in evaluation.metrics.items():
        if estimate.value is not None or name in _ALWAYS:
            control = _number(evaluation.controls[name].value) if name in evaluation.controls else ""
            table.append(
                [
                    METRICS[name].title,
                    _number(estimate.value),
                    _interval(estimate),
                    str(estimate.n or 0),
                    control,
                ]
            )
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
    if any(effect.value for effect in orders.pull):
        tables[
            "How much likelier a demonstration's label is to be the answer when it stands at each position"
        ] = [
            ["Position", "Position effect", "95% interval"],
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
            str(item.difference.n or 0),
            item.verdict or "",
        ]
        for name, item in metrics.items()
        if item.difference.value is not None or name in _ALWAYS
    ]
    return [["Metric", "Before", "After", "Change", "Difference (95%)", "Questions", "Verdict"], *rows]


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.3f}" if value == 0 or abs(value) >= 0.01 else f"{value:.2g}"


def _interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{_number(estimate.low)} to {_number(estimate.high)}"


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
