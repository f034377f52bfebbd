"""This module writes report.html: one file that opens offline and has no script.

Every value is escaped, and the page's size is bounded. Reports are passed around, so they name a file
without its folder.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sio.evaluation.results import Comparison, Evaluation
from sio.reports import formatting, labels, verdicts
from sio.reports.charts import charts_for
from sio.reports.flips import flipped_questions
from sio.reports.formatting import counted, short_name
from sio.reports.plots import training_curves
from sio.reports.remedies import remedies_table, remedy_notes
from sio.reports.tables import Table, comparison_tables, evaluation_tables, validation_table
from sio.storage.run import Run
from sio.support.files import write_text

_MAX_FLIPPED_QUESTIONS = 100

_FILTERS = (
    formatting.command_without_folders,
    formatting.counted,
    formatting.percent,
    formatting.percent_interval,
    formatting.shorten,
    formatting.without_folders,
)


def write_evaluation_report(path: Path, evaluation: Evaluation) -> None:
    identity = evaluation.identity
    records = evaluation.records
    unit = verdicts.variant_noun(identity.task)
    is_labelled = any(record.target is not None for record in records)
    tables = evaluation_tables(evaluation)
    if evaluation.confusion:
        tables["Each label, the weakest first"] = labels.labels_table(evaluation.answers)
    elif evaluation.answers and not is_labelled:
        tables["Each answer's share"] = labels.shares_table(evaluation.answers)
    tables["Settings"] = _settings_table(evaluation)

    # A collapse is among the warnings, so the page does not state it twice.
    _write(
        path,
        "evaluation",
        title=f"{short_name(identity.model)} on {short_name(identity.task.name or 'its questions')}",
        subtitle=verdicts.describe_audit(evaluation),
        headline=verdicts.headline(evaluation),
        figures=verdicts.main_figures({"": evaluation.metrics}, unit),
        explanation=evaluation.verdict.explanation,
        unmet=evaluation.unmet,
        warnings=evaluation.warnings,
        flips=flipped_questions({"": records}, _MAX_FLIPPED_QUESTIONS, unit),
        charts=charts_for(evaluation),
        advice=evaluation.advice,
        remedy_names=list(evaluation.remedies),
        remedies=remedies_table(evaluation),
        remedy_notes=remedy_notes(evaluation),
        rows_to_check=[] if is_labelled else labels.rows_to_check(records),
        confusion=labels.confusion_matrix(evaluation.confusion, list(evaluation.answers)),
        mistakes=labels.mistakes_table(evaluation.confusion),
        tables=tables,
        prompt=records[0].variants[0].prompt,
        rounding_noise=evaluation.metrics["numeric_floor"].value,
    )


def write_comparison_report(path: Path, comparison: Comparison) -> None:
    evaluations = comparison.evaluations
    baseline, *others = evaluations
    metrics = {baseline: {metric: change.before for metric, change in comparison.metrics.items()}}
    for name in others:
        metrics[name] = {metric: change.after for metric, change in evaluations[name].changes.items()}
    tables = comparison_tables(comparison)
    if any(compared.answers for compared in evaluations.values()):
        tables[labels.CLASS_PROPORTIONS] = labels.proportions_table(comparison)
    records = {name: compared.records for name, compared in evaluations.items()}

    _write(
        path,
        "comparison",
        title=f"A comparison on {counted(len(comparison.pairs), 'question')}",
        subtitle="; ".join(f"{name}: {short_name(compared.model)}" for name, compared in evaluations.items()),
        headline=f"{', '.join(others)} against {baseline}",
        figures=verdicts.main_figures(metrics),
        verdicts=verdicts.comparison_verdicts(comparison),
        unmet=comparison.unmet,
        warnings=comparison.warnings,
        flips=flipped_questions(records, max(1, _MAX_FLIPPED_QUESTIONS // len(records))),
        tables=tables,
        rounding_noise=None,
    )


def write_run_report(path: Path, run: Run, log: Sequence[Mapping[str, Any]]) -> None:
    """Writes which checkpoint a run kept, with its validation figures and the curves in its metrics `log`."""
    summary = run.summary()
    results: dict[str, Mapping[str, Any]] = {"Base model": summary.before}
    if summary.best > 0:
        results[f"Checkpoint {summary.best} (kept)"] = summary.after
    else:
        results = {"Base model (kept)": summary.before}
    validations = [line for line in log if line["event"] == "validation"]
    if validations and validations[-1]["iteration"] > summary.best:
        results[f"Checkpoint {validations[-1]['iteration']} (last)"] = validations[-1]

    _write(
        path,
        "run",
        title=f"Training {short_name(run.recipe.model)}",
        subtitle=f"{summary.completed:,} of {counted(summary.iterations, 'iteration')} were run.",
        headline=verdicts.run_headline(summary.best),
        warnings=summary.warnings,
        validation=validation_table(results),
        curves=training_curves(log, summary.best),
    )


def _settings_table(evaluation: Evaluation) -> Table:
    identity = evaluation.identity
    settings: dict[str, object] = {
        "Model": short_name(identity.model),
        "Data": ", ".join(map(short_name, identity.task.sources)),
        "Demonstrations": identity.task.shots,
        "Seed": identity.seed,
    }
    if evaluation.records[0].variants[0].responses is not None:
        settings["Samples of each prompt"] = identity.protocol.samples
        settings["Temperature"] = identity.protocol.temperature
        settings["Most tokens in a reply"] = identity.protocol.max_new_tokens
    if identity.comparer:
        settings["Comparer of meanings"] = formatting.without_folders(identity.comparer.name)
    return [["Setting", "Value"], *([name, str(value)] for name, value in settings.items())]


def _write(path: Path, page: str, **context: object) -> None:
    environment = Environment(
        loader=PackageLoader("sio.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({function.__name__: function for function in _FILTERS})
    write_text(path, environment.get_template(f"{page}.html.jinja").render(context))
