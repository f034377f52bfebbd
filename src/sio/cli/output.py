"""This module prints results on the terminal. Users' and models' text is printed as text, never as markup.

The reports' modules are imported only when they are needed, so that `sio --help` starts quickly.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Exit

from sio.support.progress import console, log, printable

if TYPE_CHECKING:
    from sio.commands.export import Export
    from sio.commands.grade import Grading
    from sio.commands.reproduce import Reproduction
    from sio.commands.train import Training
    from sio.evaluation.results import Comparison, Evaluation, Plan
    from sio.prediction.results import Prediction

    Result = Evaluation | Comparison | Prediction | Training | Plan | Export | Grading | Reproduction

Rows = Sequence[Sequence[str]]

_console = Console(markup=False, emoji=False, highlight=False)

_REPORT = "report.html"
_MAX_ROWS = 25
_MAX_FLIPPED_QUESTIONS = 2
_MAX_TEXT_CHARACTERS = 160
_WIDTH_IN_A_FILE = 120

# The report has every metric. These are printed where they apply.
_SUMMARY_METRICS = (
    "flip_rate",
    "self_inconsistency",
    "macro_f1",
    "token_f1",
    "contains_answer",
    "field_accuracy",
    "wording_flip_rate",
    "citation_flip_rate",
    "tool_flip_rate",
    "kendall_distance",
    "input_copy_rate",
    "ndcg",
    "score_range",
)


def show(result: Result, out: Path | None) -> None:
    """Prints any command's result, and exits with 1 if it failed a requirement."""
    if console.quiet:
        return
    _PRINTERS[type(result).__name__](result, out)
    for warning in getattr(result, "warnings", ()):
        log.warning(warning)
    unmet = getattr(result, "unmet", ())
    for failure in unmet:
        _print(f"Requirement not met: {failure}")
    if unmet:
        raise Exit(1)


def _print_evaluation(evaluation: Evaluation, out: Path | None) -> None:
    """Follows the report: the verdict, the flipped questions, other figures, and what to do next."""
    from sio.reports import labels, remedies, tables, verdicts

    _print(f"\n{verdicts.describe_audit(evaluation)}")
    _print(f"\n{verdicts.headline(evaluation)}", style="bold")
    _print(verdicts.evaluation_verdict(evaluation))
    _print_flips(evaluation)
    _print_tables({"Other figures": tables.metrics_table(evaluation, _SUMMARY_METRICS)})
    _print_tables(tables.judge_tables(evaluation) | tables.orders_tables(evaluation.orders))
    if all(record.target is None for record in evaluation.records):
        _print_tables({"Rows to check by eye": labels.rows_to_check(evaluation.records)})

    if evaluation.advice:
        _print(f"\nWhat to do next. {evaluation.advice.reason}")
        for command in evaluation.advice.commands.values():
            _print(f"  {command}")
    if len(evaluation.remedies) > 1:
        _print_tables({"Remedies": remedies.remedies_table(evaluation)})
        _print(" ".join(remedies.remedy_notes(evaluation)), style="dim")
    if evaluation.folder:
        _print(f"\nReport: {(out or evaluation.folder) / _REPORT}")


def _print_flips(evaluation: Evaluation) -> None:
    from sio.reports.flips import flipped_questions
    from sio.reports.formatting import counted, shorten
    from sio.reports.verdicts import variant_noun

    def one_line(text: str) -> str:
        return shorten(" ".join(text.split()), _MAX_TEXT_CHARACTERS)

    unit = variant_noun(evaluation.identity.task)
    flips = flipped_questions({"": evaluation.records}, _MAX_FLIPPED_QUESTIONS, unit)
    if flips.shown:
        _print(f"\n{flips.flipped:,} of {counted(flips.questions, 'question')} flipped, such as:")
    for question in flips.shown:
        _print(f"  {one_line(question.summary)}")
        for answer in question.by_evaluation[""].answers:
            mark = {True: ", right", False: ", wrong", None: ""}[answer.correct]
            reading = f"  ({one_line(answer.reading)})" if answer.reading else ""
            _print(f"    {answer.frequency}{mark}: {one_line(answer.written)}{reading}")


def _print_comparison(comparison: Comparison, out: Path | None) -> None:
    from sio.reports import labels, tables, verdicts

    for verdict in verdicts.comparison_verdicts(comparison):
        _print(verdict, style="bold")
    _print_tables(tables.comparison_tables(comparison))
    _print_tables({labels.CLASS_PROPORTIONS: labels.proportions_table(comparison)})
    if comparison.folder:
        _print(f"\nReport: {comparison.folder / _REPORT}")


def _print_prediction(prediction: Prediction, out: Path | None) -> None:
    _print(str(prediction))


def _print_training(training: Training, out: Path | None) -> None:
    from sio.reports.tables import validation_table
    from sio.reports.verdicts import run_headline

    folder = out or training.folder
    results = {"Base model": training.before}
    if training.best > 0:
        results[f"Checkpoint {training.best}"] = training.after
    _print(run_headline(training.best), style="bold")
    _print_table(validation_table(results))
    _print(f"\nReport: {folder / _REPORT}")
    if training.best > 0:
        _print(f"Next: sio eval --model {shlex.quote(str(folder))} --out after")


def _print_plan(plan: Plan, out: Path | None) -> None:
    for number, example in enumerate(plan.examples, 1):
        _console.rule(f"Variant {number}")
        _print(example)
    _console.rule("The job")
    prompts = f"{plan.questions:,} questions in {plan.prompts:,} prompts"
    if plan.prompt_tokens:
        prompts += (
            f" of {plan.prompt_tokens:,} tokens (the longest has {plan.longest_prompt:,}), before prefixes "
            "are shared"
        )
    _print(f"{prompts}.")
    _print(f"{plan.responses:,} responses of at most {plan.response_tokens:,} tokens in all.")
    for section, values in plan.settings.items():
        if isinstance(values, dict) and section != "task":
            _print(f"{section}: " + ", ".join(f"{key}={value}" for key, value in values.items()))


def _print_export(export: Export, out: Path | None) -> None:
    _print(
        f"Wrote {out or export.folder}. On a test prompt, its logits are within {export.gap:.1e} of the "
        f"trained model's. Training moved them by up to {export.update:.2g}."
    )
    _print(f"The prompt, with its demonstrations, is in {export.prompt_file}.")


def _print_grading(grading: Grading, out: Path | None) -> None:
    summary = (
        f"{grading.share_correct:.4f} correct of {len(grading.rows)} rows; {grading.unparsable} unparsable, "
        f"{grading.checker_failures} checker failures."
    )
    if grading.overlap is not None:
        summary += f" Token F1 {grading.overlap:.4f}."
    if grading.ndcg is not None:
        summary += f" nDCG@10 {grading.ndcg:.4f}."
    _print(summary)


def _print_reproduction(reproduction: Reproduction, out: Path | None) -> None:
    for title, rows in reproduction.tables.items():
        _print(f"\n{title}")
        _print_table(rows)


def _print_tables(tables: Mapping[str, Rows]) -> None:
    """Prints the first rows of each table that has any, under its title."""
    for title, (header, *rows) in tables.items():
        if rows:
            _print(f"\n{title}")
            _print_table([header, *rows[:_MAX_ROWS]])
        if len(rows) > _MAX_ROWS:
            _print(f"{len(rows) - _MAX_ROWS} more rows are not shown.")


def _print_table(rows: Rows) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in rows[0]:
        table.add_column(printable(heading), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    if _console.is_terminal:
        _console.print(table)
    else:
        Console(markup=False, emoji=False, width=_WIDTH_IN_A_FILE).print(table)


def _print(text: str, style: str | None = None) -> None:
    _console.print(printable(text), style=style, soft_wrap=True)


# The keys are the classes' names, since importing the classes would import torch for commands that need none.
_PRINTERS: dict[str, Callable[[Any, Path | None], None]] = {
    "Evaluation": _print_evaluation,
    "Comparison": _print_comparison,
    "Prediction": _print_prediction,
    "Training": _print_training,
    "Plan": _print_plan,
    "Export": _print_export,
    "Grading": _print_grading,
    "Reproduction": _print_reproduction,
}
