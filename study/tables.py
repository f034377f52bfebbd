"""The tables show the results as Markdown. They hold only the jobs that have been run."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from sio.evaluation.intervals import estimate_difference, estimate_ratio
from sio.storage.figures import Estimate
from study.plan import METRIC_TITLES, StudyComparison, StudyPlan
from study.results import JobResult, JobScores

ArmResults = Sequence[JobResult]
"""One arm's results, with one for each training seed and each draw of examples."""

_INTRODUCTION = """\
# The study's tables

`python -m study` writes this page from [the plan](plan.toml) and the stored results.
[The results page](../docs/results.md) says what they mean.

A figure is the mean over an arm's runs, which differ in the training seed or in the labelled examples.
A difference has a paired 95% interval over the questions, which does not cover the choice of seed or
examples. A collapsed model gives nearly all prompts one answer, so its consistency means little."""

_CHECKS_FOR_COLLAPSE = ("confidence", "top_answer_share")
"""Neither is better high or low, so they have no differences."""


def as_markdown(plan: StudyPlan, results: Mapping[str, JobResult]) -> str:
    blocks = [_INTRODUCTION]
    for comparison in plan.comparisons:
        blocks += _section(comparison, results, plan.notes)
    return "\n\n".join(blocks) + "\n"


def arm_results(comparison: StudyComparison, results: Mapping[str, JobResult]) -> dict[str, ArmResults]:
    """Returns the results of each arm that has any."""
    by_arm: dict[str, ArmResults] = {}
    for name in comparison.arms:
        finished = [results[job.key] for job in comparison.jobs(name) if job.key in results]
        if finished:
            by_arm[name] = finished
    return by_arm


def mean_of(metric: str, runs: ArmResults) -> float | None:
    """Returns None unless every run has the metric."""
    figures = [_figure(metric, run.scores) for run in runs]
    known = [figure for figure in figures if figure is not None]
    return fmean(known) if len(known) == len(runs) else None


def paired_difference(metric: str, runs: ArmResults, baseline: ArmResults) -> Estimate | None:
    """Compares two arms on the draws of examples that both have. Returns None if they cannot be paired."""
    shared_draws = {run.job.draw for run in runs} & {run.job.draw for run in baseline}
    arm_values = [_values(metric, run.scores) for run in runs if run.job.draw in shared_draws]
    baseline_values = [_values(metric, run.scores) for run in baseline if run.job.draw in shared_draws]
    lengths = {len(values) for values in (*arm_values, *baseline_values)}
    scores = runs[0].scores
    same_questions = all(
        (run.scores.unit, run.scores.clusters) == (scores.unit, scores.clusters) for run in (*runs, *baseline)
    )
    if len(lengths) != 1 or min(lengths) < 2 or not same_questions:
        return None

    arm_mean = np.mean(arm_values, axis=0)
    baseline_mean = np.mean(baseline_values, axis=0)
    if metric == "macro_f1":
        return estimate_ratio(arm_mean, scores.clusters, less=baseline_mean)
    # A share on one question can differ by 1. A divergence, or a mean over a draw, has no useful bound.
    is_unbounded = metric == "self_inconsistency" or scores.unit == "draw"
    return estimate_difference(arm_mean - baseline_mean, scores.clusters, reach=None if is_unbounded else 1)


def _values(metric: str, scores: JobScores) -> np.ndarray:
    """It is empty if the scores lack the metric, and holds NaN for a question without a value."""
    values = scores.f1_parts if metric == "macro_f1" else scores.values.get(metric)
    return np.array(values or [], float)


def _figure(metric: str, scores: JobScores) -> float | None:
    values = _values(metric, scores)
    if not len(values):
        return None
    if metric == "macro_f1":
        numerator, denominator = np.nansum(values, axis=0)
        return float(numerator / denominator)
    return fmean(values[~np.isnan(values)])


def _section(
    comparison: StudyComparison, results: Mapping[str, JobResult], notes: Mapping[str, str]
) -> list[str]:
    arms = arm_results(comparison, results)
    if not arms:
        return []
    blocks = [f"## {comparison.title}", _figures_table(comparison.metrics, arms)]
    for baseline in comparison.baselines:
        if baseline in arms:
            blocks += _differences(comparison.metrics, arms, baseline)
    return [*blocks, *_how_measured(arms, notes)]


def _figures_table(metrics: Sequence[str], arms: Mapping[str, ArmResults]) -> str:
    rows = {}
    for name, runs in arms.items():
        cells = {"Runs": str(len(runs)), "Tokens in training": _training_tokens(runs)}
        for metric in metrics:
            cells[METRIC_TITLES[metric]] = _format(metric, mean_of(metric, runs))
        accuracies = [mean_of("accuracy", [run]) or 0 for run in runs]
        for title, extreme in (("Lowest run's accuracy", min), ("Highest run's accuracy", max)):
            cells[title] = _format("accuracy", extreme(accuracies)) if len(runs) > 1 else ""
        cells["Collapsed"] = "yes" if any(run.scores.collapsed for run in runs) else ""
        rows[name] = cells
    return _table(rows)


def _differences(metrics: Sequence[str], arms: Mapping[str, ArmResults], baseline: str) -> list[str]:
    rows = {}
    for name, runs in arms.items():
        if name == baseline:
            continue
        cells = {
            METRIC_TITLES[metric]: _format_difference(metric, paired_difference(metric, runs, arms[baseline]))
            for metric in metrics
            if metric not in _CHECKS_FOR_COLLAPSE
        }
        if any(cells.values()):
            rows[name] = cells
    return [f'Differences from "{baseline}":', _table(rows)] if rows else []


def _how_measured(arms: Mapping[str, ArmResults], notes: Mapping[str, str]) -> list[str]:
    lines = []
    for note, text in notes.items():
        names = [name for name, runs in arms.items() if any(note in run.notes for run in runs)]
        if names:
            subject = "Every arm" if len(names) == len(arms) else "; ".join(names)
            lines.append(f"- *{subject}.* {text}")
    return ["How these were measured:", "\n".join(lines)] if lines else []


def _table(rows: Mapping[str, Mapping[str, str]]) -> str:
    """Every row has the same columns. Those that are empty in all rows are left out."""
    first_row = next(iter(rows.values()))
    columns = [column for column in first_row if any(cells[column] for cells in rows.values())]
    lines = [["Arm", *columns], ["---"] * (1 + len(columns))]
    for name, cells in rows.items():
        lines.append([name, *(cells[column] for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _training_tokens(runs: ArmResults) -> str:
    counts = [run.training_tokens for run in runs if run.training_tokens is not None]
    return f"{fmean(counts):,.0f}" if counts else ""


def _format_difference(metric: str, difference: Estimate | None) -> str:
    if difference is None or difference.value is None:
        return ""
    value, low, high = (
        _format(metric, end, "+") for end in (difference.value, difference.low, difference.high)
    )
    return f"{value} [{low}, {high}]"


def _format(metric: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    decimals = 4 if metric == "self_inconsistency" else 3
    return f"{value:{sign}.{decimals}f}"
