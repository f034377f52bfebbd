"""The results as Markdown. A table shows what has run so far."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from pydantic import BaseModel

from study.few_labels.plan import Plan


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


def _macro_f1(targets: np.ndarray, answers: np.ndarray) -> float:
    def f1(label: str) -> float:
        given, due = answers == label, np.broadcast_to(targets == label, answers.shape)
        return float(2 * (given & due).sum() / (given.sum() + due.sum()))

    return float(np.mean(list(map(f1, np.unique(targets)))))


_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float | None]] = {
    "Macro-F1": _macro_f1,
    "Accuracy": lambda targets, answers: float((answers == targets).mean()),
    "Flip rate": lambda _, answers: (
        float((answers != answers[0]).any(0).mean()) if len(answers) > 1 else None
    ),
}


def markdown(plan: Plan, results: Sequence[Result]) -> str:
    found: dict[str, dict[str, list[tuple[np.ndarray, np.ndarray]]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(results, key=lambda own: (plan.arms.index(own.arm), own.draw)):
        for method, orders in result.answers.items():
            found[method][result.task].append(
                (np.array([*result.targets]), np.array([[*own] for own in orders]))
            )
    tasks = [task for task in plan.tasks if any(task in own for own in found.values())]
    parts = [
        "# The tables for few labels",
        "`python -m study.few_labels` writes this page. [The method](../../docs/results.md#a-few-labels). "
        "Each figure is a mean over draws of examples, whose number is in brackets. "
        "An empty cell has not been run.",
    ]
    for title, metric in _METRICS.items():
        rows = [["", *tasks], ["---"] * (1 + len(tasks))]
        for method, by_task in found.items():
            values = [[v for pair in by_task[task] if (v := metric(*pair)) is not None] for task in tasks]
            cells = [f"{np.mean(own):.3f} ({len(own)})" if own else "" for own in values]
            rows += [[method, *cells]] * any(cells)
        parts += [f"## {title}", "\n".join(f"| {' | '.join(cells)} |" for cells in rows)]
    return "\n\n".join(parts) + "\n"
