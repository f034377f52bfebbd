"""The results as Markdown. A table shows what has run so far."""

from collections.abc import Mapping, Sequence

import numpy as np

from sio.evaluation.intervals import estimate_difference
from sio.evaluation.metrics import METRICS
from study.generation.jobs import Result
from study.generation.plan import Comparison, Plan


def markdown(plan: Plan, results: Mapping[str, Result]) -> str:
    parts = [
        "# The tables for generation",
        "`python -m study.generation` writes this page. [The method](../../docs/results.md#passages). "
        "Under each figure is its difference from the first column's, with a paired 95% interval.",
    ]
    for comparison in plan.comparisons:
        parts += [f"## {comparison.title}", _table(comparison, results)]
    return "\n\n".join(parts) + "\n"


def _table(comparison: Comparison, results: Mapping[str, Result]) -> str:
    found = {
        name: [results[job.key] for job in comparison.jobs(arm) if job.key in results]
        for name, arm in comparison.arms.items()
    }
    first, waiting = next(iter(found.values())), ", ".join(name for name, own in found.items() if not own)
    if not first:
        return "Not run."
    arms = {name: own for name, own in found.items() if own}
    rows = [
        ["", *arms],
        ["---"] * (1 + len(arms)),
        ["Seeds", *(str(len(own)) for own in arms.values())],
        ["Tokens in training", *(f"{np.mean([r.tokens for r in own]):,.0f}" for own in arms.values())],
        *([METRICS[m].title, *(_cell(m, own, first) for own in arms.values())] for m in first[0].scores),
    ]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    return f"{table}\n\nNot run: {waiting}." if waiting else table


def _cell(metric: str, own: Sequence[Result], first: Sequence[Result]) -> str:
    if any(metric not in result.scores for result in own):
        return ""
    ours, theirs = (np.array([r.scores[metric] for r in side], float).mean(0) for side in (own, first))
    cell, change = (
        f"{np.nanmean(ours):.3f}",
        estimate_difference(ours - theirs, own[0].clusters, METRICS[metric].share or None),
    )
    if own is first or change.low is None:
        return cell
    return f"{cell}<br>{change.value:+.3f} [{change.low:+.3f}, {change.high:+.3f}]"
