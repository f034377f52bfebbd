"""`sio compare`: evaluations side by side, on the questions that they share."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from sio.answers.expressions import without_unit
from sio.evaluation.gates import Requirement, parse_requirements, unmet
from sio.evaluation.labels import study_answers
from sio.evaluation.metrics import METRICS
from sio.evaluation.results import Compared, Comparison, Evaluation
from sio.storage import REPORT, claim_folder
from sio.storage.evaluation import COMPARISON, SETTINGS
from sio.storage.figures import ComparedFigures, ComparisonFigures
from sio.storage.records import Record
from sio.support.errors import UserError
from sio.support.files import bulk_reading, user_path

_SIDES = ("before", "after", "difference")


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
        >>> sio.compare("before", "after").metrics["flip_rate"].verdict
    """
    requirements = parse_requirements(require, _SIDES)
    loaded = [e if isinstance(e, Evaluation) else Evaluation.load(e) for e in (before, after, *others)]
    evaluations = dict(zip(_names(loaded), loaded, strict=True))
    shared, sizes = _shared(evaluations)
    (first, old), *rest = shared.items()
    columns = {
        name: Compared(
            model=evaluations[name].identity.model,
            changes={} if name == first else {m.name: m.change(old, own) for m in METRICS.values()},
            answers=study_answers(own, loaded[0].identity.task.labels or ())
            if own[0].form == "label"
            else {},
            records=own,
        )
        for name, own in shared.items()
    }
    titles = list(evaluations) if others else ["Before", "After"]
    warnings = [f"{title}: {text}" for title, e in zip(titles, loaded, strict=True) for text in e.warnings]
    if len(old) < max(sizes.values()):
        warnings.append(
            f"The evaluations are of different questions ({_listed(sizes)}), so they are compared on the "
            f"{len(old)} that they share."
        )
    failures = []
    for name, new in rest:
        lead = f"{name}: " if others else ""
        warnings += [lead + text for text in _caveats(loaded[0], evaluations[name], old, new)]
        failures += [lead + text for text in _unmet(requirements, columns[name], min(sizes.values()))]
    second = columns[rest[0][0]]
    models, pairs = (columns[first].model, second.model), list(zip(old, second.records, strict=True))
    comparison = Comparison(
        second.changes, warnings, failures, models, pairs, columns, None if out is None else user_path(out)
    )
    if out is not None:
        _save(user_path(out), comparison)
    return comparison


def _names(evaluations: Sequence[Evaluation]) -> list[str]:
    """Each folder's name, with as much of its path as tells it from the others."""
    paths = [own.folder.resolve().parts if own.folder else () for own in evaluations]
    names, seen = [], Counter[str]()
    for index, parts in enumerate(paths):
        name = ("Before", "After")[index] if len(paths) == 2 else f"Evaluation {index + 1}"
        for size in range(1, len(parts) + 1):
            name = str(Path(*parts[-size:]))
            if all(other == parts or other[-size:] != parts[-size:] for other in paths):
                break
        seen[name] += 1
        while (unique := f"{name} ({seen[name]})" if seen[name] > 1 else name) in names:
            seen[name] += 1
        names.append(unique)
    return names


def _shared(evaluations: Mapping[str, Evaluation]) -> tuple[dict[str, list[Record]], dict[str, int]]:
    """The records that all have, in one order; and how many each has. What any run has seen is left out."""
    left_out = {key for own in evaluations.values() for key in own.identity.left_out}
    by_key = {name: {r.key: r for r in e.records if r.key not in left_out} for name, e in evaluations.items()}
    sizes = {name: len(own) for name, own in by_key.items()}
    keys = [key for key in next(iter(by_key.values())) if all(key in own for own in by_key.values())]
    if not keys:
        raise UserError(
            f"The evaluations are of different questions ({_listed(sizes)}), with none in common. "
            "Run each with the same data and --seed."
        )
    shared = {name: [own[key] for key in keys] for name, own in by_key.items()}
    (first, old), *rest = shared.items()
    for name, new in rest:
        for a, b in zip(old, new, strict=True):
            _check_alike(f"The evaluations {first} and {name}", a, b)
    if any(record.own_self_inconsistency is not None for own in shared.values() for record in own):
        shared = {name: list(map(_with_own, own)) for name, own in shared.items()}
    return shared, sizes


def _check_alike(subject: str, a: Record, b: Record) -> None:
    if _bare(a.target) != _bare(b.target):
        raise UserError(
            f"{subject} have different targets, such as {a.target!r} and {b.target!r} "
            f"for {a.question[:60]!r}. Run both with the same data and --labels."
        )
    # More variants mean more flips, and more samples a higher pass@m, whatever the model.
    if _shape(a) != _shape(b):
        (n, m), (n2, m2) = _shape(a), _shape(b)
        raise UserError(
            f"{subject} have {n} variants x {m} answers and {n2} x {m2}, so their metrics differ in "
            "meaning. Run both with the same --variants, --samples and --kind."
        )


def _unmet(requirements: Sequence[Requirement], own: Compared, smallest: int) -> list[str]:
    if (count := len(own.records)) < smallest / 2:
        cause = f"too little evidence, as the evaluations share only {count} of {smallest} questions"
        return [f"{requirement.text}: {cause}" for requirement in requirements]
    estimates = {f"{name}.{side}": getattr(own.changes[name], side) for name in METRICS for side in _SIDES}
    return unmet(requirements, estimates | {name: own.changes[name].after for name in METRICS}, own.records)


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} has {size}" for name, size in sizes.items())


def _bare(target: str | None) -> str | None:
    """Earlier evaluations hold a math target without its unit."""
    return target and without_unit(target)


def _shape(record: Record) -> tuple[int, int]:
    return len(record.variants), len(record.variants[0].answers)


def _with_own(record: Record) -> Record:
    """The evaluation that lent its responses took Self-Inconsistency on its own."""
    if record.own_self_inconsistency is not None:
        return record
    return record.model_copy(update={"own_self_inconsistency": record.self_inconsistency})


def _caveats(old: Evaluation, new: Evaluation, a: list[Record], b: list[Record]) -> list[str]:
    caveats = []
    if any(x.variants[0].prompt != y.variants[0].prompt for x, y in zip(a, b, strict=True)):
        caveats.append("The prompts differ, so a change may come from them and not from the model.")
    for name, was, now in [
        ("dtype", old.identity.dtype, new.identity.dtype),
        ("noise", old.identity.task.noise, new.identity.task.noise),
        *((key, value, getattr(new.identity.protocol, key)) for key, value in old.identity.protocol),
    ]:
        if was != now:
            caveats.append(f"The evaluations differ in {name}: {was} and {now}.")
    sampled = all(r.variants[0].response_ids and r.self_inconsistency is not None for r in (a[0], b[0]))
    if sampled and not (old.identity.responses_from or new.identity.responses_from):
        caveats.append(
            "Self-Inconsistency was taken on each model's own responses. To compare on the same text, "
            "evaluate with --responses-from."
        )
    return caveats


def _save(folder: Path, comparison: Comparison) -> None:
    from sio.reports.pages import write_comparison_report  # matplotlib is slow to import

    if (folder / SETTINGS).exists() or not (folder / COMPARISON).exists():
        claim_folder(folder)
    ComparisonFigures(
        questions=len(comparison.pairs),
        metrics=comparison.metrics,
        warnings=comparison.warnings,
        unmet=comparison.unmet,
        evaluations={
            name: ComparedFigures(model=own.model, changes=own.changes, answers=own.answers)
            for name, own in comparison.evaluations.items()
        },
    ).write(folder / COMPARISON)
    write_comparison_report(folder / REPORT, comparison)
