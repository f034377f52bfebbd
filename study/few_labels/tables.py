"""The results as Markdown. A table shows what has run so far."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from pydantic import BaseModel

from sio.support.seeds import seed_of
from study.few_labels.plan import Plan

Draws = dict[int, tuple[np.ndarray, np.ndarray]]
"""For each draw of examples, the targets and the answers, [orders, rows]."""
_OURS, _RESAMPLES = "`sorted`", 2000


class Result(BaseModel):
    """It holds no text of the data. Each letter is a label, one for each test row."""

    task: str
    draw: int
    arm: str
    seconds: int
    """Of processor time, with the exam."""
    targets: str
    answers: dict[str, list[str]]
    """By method, then by order."""


def as_letters(numbers: Iterable[int]) -> str:
    return "".join(chr(ord("a") + number) for number in numbers)


def _f1_by_weighting(targets: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Macro-F1 for each row of `weights`, which says how often each test row counts."""
    labels = np.unique(targets)
    given, due = (answers[..., None] == labels).mean(0), targets[:, None] == labels
    return np.nanmean(2 * (weights @ (given * due)) / _or_nan(weights @ (given + due)), 1)


def _or_nan(counts: np.ndarray) -> np.ndarray:
    return np.where(counts > 0, counts, np.nan)


def _macro_f1(targets: np.ndarray, answers: np.ndarray) -> float:
    return float(_f1_by_weighting(targets, answers, np.ones((1, len(targets))))[0])


def _lead(ours: Draws, theirs: Draws, task: str) -> np.ndarray | None:
    """In macro-F1, over the draws that both have: as found, and then on each resampling of the test rows."""
    if not (shared := sorted(ours.keys() & theirs.keys())):
        return None
    count = len(ours[shared[0]][0])
    resampled = np.random.default_rng(seed_of(task)).multinomial(count, np.ones(count) / count, _RESAMPLES)
    weights = np.vstack([np.ones(count), resampled])
    return np.mean(
        [_f1_by_weighting(*ours[n], weights) - _f1_by_weighting(*theirs[n], weights) for n in shared], 0
    )


def _in_points(lead: np.ndarray | None) -> str:
    if lead is None:
        return ""
    low, high = 100 * np.quantile(lead[1:], [0.025, 0.975])
    return f"{100 * lead[0]:+.1f} [{low:+.1f}, {high:+.1f}]"


def _leads(found: dict[str, dict[str, Draws]], tasks: Sequence[str]) -> list[str]:
    rows = []
    for method in (name for name in found if name != _OURS):
        leads = [_lead(found[_OURS][task], found[method][task], task) for task in tasks]
        known = [lead for lead in leads if lead is not None]
        mean = np.mean(known, 0) if len(known) == len(tasks) else None
        rows.append([method, *map(_in_points, [*leads, mean])])
    return [
        f"## The lead of {_OURS}",
        "Points of macro-F1, on the draws that both methods have. A 95% interval is from a paired bootstrap "
        "of the test rows, with the draws held fixed.",
        _table([*tasks, "Mean"], rows),
    ]


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [["", *columns], ["---"] * (1 + len(columns)), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float | None]] = {
    "Macro-F1": _macro_f1,
    "Accuracy": lambda targets, answers: float((answers == targets).mean()),
    "Flip rate": lambda _, answers: (
        float((answers != answers[0]).any(0).mean()) if len(answers) > 1 else None
    ),
}


def markdown(plan: Plan, results: Sequence[Result]) -> str:
    found: dict[str, dict[str, Draws]] = defaultdict(lambda: defaultdict(dict))
    for result in sorted(results, key=lambda own: (plan.arms.index(own.arm), own.draw)):
        for method, orders in result.answers.items():
            answers = np.array([[*own] for own in orders])
            found[method][result.task][result.draw] = np.array([*result.targets]), answers
    tasks = [task for task in plan.tasks if any(task in own for own in found.values())]
    parts = [
        "# The tables for few labels",
        "`python -m study.few_labels` writes this page. [The method](../../docs/results.md#a-few-labels). "
        "Each figure is a mean over draws of examples, whose number is in brackets. "
        "An empty cell has not been run.",
    ]
    for title, metric in _METRICS.items():
        rows = []
        for method, by_task in found.items():
            values = [
                [v for pair in by_task[task].values() if (v := metric(*pair)) is not None] for task in tasks
            ]
            cells = [f"{np.mean(own):.3f} ({len(own)})" if own else "" for own in values]
            rows += [[method, *cells]] * any(cells)
        parts += [f"## {title}", _table(tasks, rows)]
    parts += _leads(found, tasks) if _OURS in found else []
    return "\n\n".join(parts) + "\n"
