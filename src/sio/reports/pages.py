"""report.html: one file that opens offline, with no script. Every value is escaped."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sio.evaluation.results import Comparison, Evaluation
from sio.folders.records import Record
from sio.folders.run import Run, describe
from sio.reports.plots import curves_plot, positions_plot, shares_plot
from sio.reports.tables import changes_table, comparison_verdict, evaluation_tables, evaluation_verdict
from sio.support.files import write_text

_MOST_QUESTIONS = 50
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
    task, first = evaluation.identity.task, evaluation.records[0]
    noise = ", ".join(kind.rpartition(":")[2] for kind in task.noise)
    accuracies = [position.accuracy for position in evaluation.orders.positions]
    _write(
        path,
        title=f"{evaluation.identity.model} on {task.name}",
        subtitle=f"{evaluation.identity.protocol.variants} variants ({noise}), {task.shots} demonstrations",
        rounding=evaluation.metrics["numeric_floor"].value,
        by_position=positions_plot(accuracies) if any(own.n for own in accuracies) else None,
        verdict=evaluation_verdict(evaluation),
        warnings=evaluation.warnings,
        plot=shares_plot({"": evaluation.metrics}),
        tables=evaluation_tables(evaluation),
        cases=_flipped([{"": record} for record in evaluation.records]),
        prompt=first.variants[0].prompt,
    )


def write_comparison_report(path: Path, comparison: Comparison) -> None:
    changes = comparison.metrics.items()
    _write(
        path,
        title="Before and after",
        subtitle=" \N{RIGHTWARDS ARROW} ".join(comparison.models),
        verdict=comparison_verdict(comparison),
        warnings=comparison.warnings,
        plot=shares_plot(
            {"Before": {n: c.before for n, c in changes}, "After": {n: c.after for n, c in changes}}
        ),
        tables={"Metrics": changes_table(comparison.metrics)},
        cases=_flipped([{"Before": before, "After": after} for before, after in comparison.pairs]),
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
        verdict=verdict,
        warnings=summary.warnings,
        plot=plot,
    )


def _flipped(cases: list[dict[str, Record]]) -> list[dict[str, Record]]:
    flipped = [case for case in cases if any(record.flipped for record in case.values())]
    return sorted(flipped, key=lambda case: -max(record.self_inconsistency or 0 for record in case.values()))


def _write(path: Path, **context: Any) -> None:
    environment = Environment(
        loader=PackageLoader("sio.reports", "."), autoescape=True, undefined=StrictUndefined
    )
    blank: dict[str, Any] = {"tables": {}, "cases": [], "most": _MOST_QUESTIONS}
    blank |= dict.fromkeys(("prompt", "rounding", "by_position"))
    write_text(path, environment.get_template("report.html.jinja").render(blank | context))
