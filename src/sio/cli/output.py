"""Results on the terminal. Users' and models' text is printed as text, never as markup."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Exit

from sio.support.progress import console, log, printable

_console = Console(markup=False, emoji=False, highlight=False)
_MOST_ROWS = 25


def show(result: Any, out: Path | None) -> None:
    """Prints any command's result, and exits with 1 if it failed a requirement."""
    if console.quiet:
        return
    # By name, since importing the classes would import torch for commands that need none.
    _PRINTERS[type(result).__name__](result, out)
    for warning in getattr(result, "warnings", ()):
        log.warning(warning)
    for failure in getattr(result, "unmet", ()):
        _say(f"Requirement not met: {failure}")
    if getattr(result, "unmet", ()):
        raise Exit(1)


def _evaluation(evaluation: Any, out: Path) -> None:
    """The verdict comes last, where a terminal leaves it in view."""
    from sio.reports import labels, remedies, tables, verdicts

    shown = tables.evaluation_tables(evaluation)
    if evaluation.confusion:
        shown["Each label, the weakest first"] = labels.labels_table(evaluation.answers)
    elif all(record.target is None for record in evaluation.records):
        shown["The commonest answers"] = labels.shares_table(evaluation.answers)
        shown["Rows to check by eye"] = labels.rows_to_check(evaluation.records)
    _tables(shown)
    if len(evaluation.remedies) > 1:
        _tables({"Remedies": remedies.remedies_table(evaluation)})
        _console.print(" ".join(remedies.remedy_notes(evaluation)), style="dim")
    _say(f"\n{verdicts.headline(evaluation)} {verdicts.evaluation_verdict(evaluation)}")
    if advice := evaluation.advice:
        _say("\n  ".join([f"\nWhat to do next. {advice.reason}", *advice.commands.values()]))
    _say(f"\nReport: {out / 'report.html'}")


def _comparison(comparison: Any, out: Path | None) -> None:
    from sio.reports import labels, tables, verdicts

    mixes = labels.mixes_table(comparison)
    _tables(tables.comparison_tables(comparison) | ({labels.MIXES: mixes} if mixes[1:] else {}))
    _say("\n".join(["", *verdicts.comparison_verdicts(comparison)]))
    if comparison.folder:
        _say(f"Report: {comparison.folder / 'report.html'}")


def _prediction(prediction: Any, _: Path | None) -> None:
    _say(str(prediction))


def _training(training: Any, out: Path) -> None:
    from sio.storage.run import describe

    _say(f"Kept the checkpoint after iteration {training.best}. On validation questions:")
    _say(f"  before: {describe(training.before)}\n  after:  {describe(training.after)}")
    _say(f"Report: {out / 'report.html'}\nNext: sio eval --model {out} --out after")


def _plan(plan: Any, _: Path | None) -> None:
    for number, example in enumerate(plan.examples, 1):
        _console.rule(f"Variant {number}")
        _say(example)
    _console.rule("The job")
    tokens = f" of {plan.prompt_tokens:,} tokens (the longest has {plan.longest_prompt:,})"
    tokens += ", before prefixes are shared"
    _say(
        f"{plan.questions:,} questions in {plan.prompts:,} prompts{tokens if plan.prompt_tokens else ''}.\n"
        f"{plan.responses:,} responses of at most {plan.response_tokens:,} tokens in all."
    )
    for section, values in plan.settings.items():
        if isinstance(values, dict) and section != "task":
            _say(f"{section}: " + ", ".join(f"{key}={value}" for key, value in values.items()))


def _export(export: Any, out: Path) -> None:
    _say(
        f"Wrote {out}. On a probe its logits are within {export.gap:.1e} of the trained policy's; "
        f"training moved them by up to {export.update:.2g}."
    )


def _grading(grading: Any, _: Path | None) -> None:
    _say(
        f"{grading.share_correct:.4f} correct of {len(grading.rows)} rows; {grading.unparsable} unparsable, "
        f"{grading.checker_failures} checker failures."
        + ("" if grading.overlap is None else f" Token F1 {grading.overlap:.4f}.")
        + ("" if grading.ndcg is None else f" nDCG@10 {grading.ndcg:.4f}.")
    )


def _reproduction(reproduction: Any, _: Path | None) -> None:
    for title, rows in reproduction.tables.items():
        _say(f"\n{title}")
        _table(rows)


def _tables(tables: Mapping[str, Sequence[Sequence[str]]]) -> None:
    for title, rows in tables.items():
        _say(f"\n{title}")
        _table(rows[: 1 + _MOST_ROWS])
        if len(rows) > 1 + _MOST_ROWS:
            _say(f"The report has {len(rows) - 1 - _MOST_ROWS} more rows.")


def _table(rows: Sequence[Sequence[str]]) -> None:
    table = Table(*map(printable, rows[0]), box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    (_console if _console.is_terminal else Console(markup=False, emoji=False, width=120)).print(table)


def _say(text: str) -> None:
    _console.print(printable(text), soft_wrap=True)


_PRINTERS: dict[str, Any] = {
    "Evaluation": _evaluation,
    "Comparison": _comparison,
    "Prediction": _prediction,
    "Training": _training,
    "Plan": _plan,
    "Export": _export,
    "Grading": _grading,
    "Reproduction": _reproduction,
}
