"""report.html: one file that opens offline, with no script. Every value is escaped."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sio.evaluation.results import Comparison, Evaluation
from sio.reports.labels import (
    MIXES,
    commonest,
    labels_table,
    matrix,
    mistakes_table,
    mixes_table,
    rows_to_check,
    shares_table,
)
from sio.reports.plots import curves_plot, positions_plot
from sio.reports.remedies import remedies_table, remedy_notes
from sio.reports.tables import BY_POSITION, comparison_tables, evaluation_tables
from sio.reports.verdicts import comparison_verdicts, evaluation_verdict, figures, headline, unit_of
from sio.storage.figures import Estimate
from sio.storage.records import Record
from sio.storage.run import Run, describe
from sio.support.files import write_text

_MOST_QUESTIONS, _MOST_BARS = 50, 12
_CURVES = {
    "Self-Inconsistency, training": ("step", "si"),
    "Self-Inconsistency, validation": ("validation", "self_inconsistency"),
    "Mean reward, training": ("step", "reward"),
    "Cross-entropy, training": ("step", "sft"),
    "Accuracy, validation": ("validation", "accuracy"),
    "Accuracy reward, sampled": ("iteration", "accuracy_reward"),
    "Format reward, sampled": ("iteration", "format_reward"),
    "Distributional inconsistency, training": ("step", "di"),
    "Calibrated DI, training": ("step", "calibrated_di"),
    "Top answer's share, validation": ("validation", "top_answer_share"),
}


def write_evaluation_report(path: Path, evaluation: Evaluation) -> None:
    identity, confusion, advice = evaluation.identity, evaluation.confusion, evaluation.advice
    noise = ", ".join(kind.rpartition(":")[2] for kind in identity.task.noise)
    accuracies = [position.accuracy for position in evaluation.orders.positions]
    unlabelled = all(record.target is None for record in evaluation.records)
    by_label = {"Each label, the weakest first": labels_table(evaluation.answers)} if confusion else {}
    given = commonest(evaluation.answers) * unlabelled
    by_label |= {"Every answer's share": shares_table(evaluation.answers)} if given[_MOST_BARS:] else {}
    _write(
        path,
        title=f"{identity.model} on {identity.task.name}",
        subtitle=f"{identity.protocol.variants} variants ({noise}), {identity.task.shots} demonstrations",
        headline=headline(evaluation),
        verdicts=[evaluation_verdict(evaluation)],
        figures=figures({"": evaluation.metrics}, unit_of(identity.task)),
        warnings=evaluation.warnings,
        advice=advice,
        remedies=remedies_table(evaluation),
        chosen=next(
            (n for n, name in enumerate(evaluation.remedies) if advice and name == advice.remedy), None
        ),
        notes=remedy_notes(evaluation),
        answers=[(name, own.share) for name, own in given[:_MOST_BARS]],
        to_check=rows_to_check(evaluation.records) if unlabelled else None,
        confusion=matrix(confusion, list(evaluation.answers)) if confusion else None,
        mistakes=mistakes_table(confusion),
        tables=by_label | evaluation_tables(evaluation),
        plots={BY_POSITION: positions_plot(accuracies)} if any(own.n for own in accuracies) else {},
        rounding=evaluation.metrics.get("numeric_floor", Estimate()).value,
        cases=_flipped([{"": record} for record in evaluation.records]),
        prompt=evaluation.records[0].variants[0].prompt,
    )


def write_comparison_report(path: Path, comparison: Comparison) -> None:
    each = comparison.evaluations
    first, *rest = each
    metrics = {first: {name: change.before for name, change in comparison.metrics.items()}}
    metrics |= {side: {name: change.after for name, change in each[side].changes.items()} for side in rest}
    mixes = mixes_table(comparison)
    questions = zip(*(own.records for own in each.values()), strict=True)
    _write(
        path,
        title="A comparison",
        subtitle="; ".join(f"{name}: {own.model}" for name, own in each.items()),
        headline=f"{', '.join(rest)} against {first}",
        verdicts=comparison_verdicts(comparison),
        figures=figures(metrics),
        warnings=comparison.warnings,
        tables=comparison_tables(comparison) | ({MIXES: mixes} if mixes[1:] else {}),
        cases=_flipped([dict(zip(each, records, strict=True)) for records in questions]),
    )


def write_run_report(path: Path, run: Run, log: Sequence[Mapping[str, Any]]) -> None:
    """The paper's Figures 3 and 4, from a run's metrics log."""
    panels = {
        title: [
            (line["iteration"], line[key])
            for line in log
            if line["event"] == event and line.get(key) is not None
        ]
        for title, (event, key) in _CURVES.items()
    }
    plot = curves_plot(
        {title: points for title, points in panels.items() if any(value for _, value in points)}
    )
    summary = run.summary()
    verdict = (
        f"On validation questions. Before: {describe(summary.before)}. After: {describe(summary.after)}."
    )
    _write(
        path,
        title="Training run",
        subtitle=run.recipe.model,
        headline=f"The checkpoint after iteration {summary.best} was kept.",
        verdicts=[verdict],
        warnings=summary.warnings,
        curves=plot,
    )


def _flipped(cases: list[dict[str, Record]]) -> list[dict[str, Record]]:
    flipped = [case for case in cases if any(record.flipped for record in case.values())]
    return sorted(flipped, key=lambda case: -max(record.self_inconsistency or 0 for record in case.values()))


def _write(path: Path, **context: Any) -> None:
    environment = Environment(
        loader=PackageLoader("sio.reports", "."), autoescape=True, undefined=StrictUndefined
    )
    blank: dict[str, Any] = {"tables": {}, "plots": {}, "cases": [], "most": _MOST_QUESTIONS}
    blank |= dict.fromkeys(
        ("figures", "curves", "advice", "answers", "to_check", "confusion", "prompt", "rounding")
    )
    write_text(path, environment.get_template("report.html.jinja").render(blank | context))
