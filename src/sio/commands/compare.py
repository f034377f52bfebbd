"""`sio compare` puts evaluations side by side, on the questions that they share."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from sio.evaluation.comparing import SIDES, SharedQuestions
from sio.evaluation.gates import parse_requirements
from sio.evaluation.results import Comparison, Evaluation
from sio.storage import REPORT, claim_folder
from sio.storage.evaluation import COMPARISON, SETTINGS
from sio.storage.figures import ComparedFigures, ComparisonFigures
from sio.support.files import bulk_reading, user_path


@bulk_reading()
def compare(
    before: str | Path | Evaluation,
    after: str | Path | Evaluation,
    *others: str | Path | Evaluation,
    require: str | Iterable[str] = (),
    out: str | Path | None = None,
) -> Comparison:
    """Show each metric's paired change from the first evaluation to each of the rest.

    Args:
        before: The evaluation that the rest are compared with, or its folder.
        after: A second evaluation.
        *others: Any further evaluations.
        require: A gate such as 'accuracy.difference.low>=-0.01'. A bare metric means each later evaluation's.
        out: The folder to write the comparison and its report to.

    Returns:
        The `Comparison`, on the questions that all of the evaluations share.

    Example:
        >>> sio.compare("before", "after").metrics["disagreement"].verdict
    """
    requirements = parse_requirements(require, SIDES)
    evaluations = [_opened(source) for source in (before, after, *others)]
    shared = SharedQuestions(dict(zip(_names(evaluations), evaluations, strict=True)))
    compared = {name: shared.compared(name) for name in shared.evaluations}
    first, second, *_ = compared.values()
    comparison = Comparison(
        metrics=second.changes,
        warnings=shared.warnings(),
        unmet=shared.unmet(requirements, compared),
        models=(first.model, second.model),
        pairs=list(zip(first.records, second.records, strict=True)),
        evaluations=compared,
        folder=None if out is None else user_path(out),
    )
    if comparison.folder is not None:
        _save(comparison.folder, comparison)
    return comparison


def _opened(source: str | Path | Evaluation) -> Evaluation:
    return source if isinstance(source, Evaluation) else Evaluation.load(source)


def _names(evaluations: Sequence[Evaluation]) -> list[str]:
    """Names each evaluation after its folder, or else its place. A name that recurs gets a number."""
    folders = [evaluation.folder.resolve() if evaluation.folder else None for evaluation in evaluations]
    names: list[str] = []
    for index, folder in enumerate(folders):
        if folder is not None:
            stem = _shortest_distinct_ending(
                folder, [other for other in folders if other and other != folder]
            )
        elif len(folders) == 2:
            stem = ("Before", "After")[index]
        else:
            stem = f"Evaluation {index + 1}"
        name = stem
        copies = 1
        while name in names:
            copies += 1
            name = f"{stem} ({copies})"
        names.append(name)
    return names


def _shortest_distinct_ending(folder: Path, others: Sequence[Path]) -> str:
    length = 1
    while any(other.parts[-length:] == folder.parts[-length:] for other in others):
        length += 1
    return str(Path(*folder.parts[1:][-length:]))  # never from the root, since a report may be shared


def _save(folder: Path, comparison: Comparison) -> None:
    from sio.reports.pages import write_comparison_report  # matplotlib is slow to import

    holds_only_a_comparison = (folder / COMPARISON).exists() and not (folder / SETTINGS).exists()
    if not holds_only_a_comparison:
        claim_folder(folder)
    ComparisonFigures(
        questions=len(comparison.pairs),
        metrics=comparison.metrics,
        warnings=comparison.warnings,
        unmet=comparison.unmet,
        evaluations={
            name: ComparedFigures(model=compared.model, changes=compared.changes, answers=compared.answers)
            for name, compared in comparison.evaluations.items()
        },
    ).write(folder / COMPARISON)
    write_comparison_report(folder / REPORT, comparison)
