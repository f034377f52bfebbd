"""`sio compare`: two evaluations of the same questions, question by question."""

from collections.abc import Iterable
from pathlib import Path

from sio.answers.expressions import without_unit
from sio.evaluation.gates import parse_requirements, unmet
from sio.evaluation.metrics import METRICS
from sio.evaluation.results import Comparison, Evaluation
from sio.folders import REPORT, claim_folder
from sio.folders.evaluation import COMPARISON, SETTINGS, Changes
from sio.folders.records import Record
from sio.support.errors import UserError
from sio.support.files import bulk_reading


@bulk_reading()
def compare(
    before: str | Path | Evaluation,
    after: str | Path | Evaluation,
    *,
    require: str | Iterable[str] = (),
    out: str | Path | None = None,
) -> Comparison:
    """Each metric's paired change. A requirement is on `after`, unless it names `METRIC.difference`."""
    sides = ("before", "after", "difference")
    requirements = parse_requirements(require, sides)
    old, new = (e if isinstance(e, Evaluation) else Evaluation.load(e) for e in (before, after))
    old_records, new_records = _pair(old, new)
    if any(record.own_self_inconsistency is not None for record in (*old_records, *new_records)):
        old_records, new_records = ([_with_own(r) for r in records] for records in (old_records, new_records))
    changes = {name: metric.change(old_records, new_records) for name, metric in METRICS.items()}
    estimates = {f"{name}.{side}": getattr(changes[name], side) for name in METRICS for side in sides}
    estimates |= {name: changes[name].after for name in METRICS}
    warnings = [
        *(f"Before: {warning}" for warning in old.warnings),
        *(f"After: {warning}" for warning in new.warnings),
        *_caveats(old, new, old_records, new_records),
    ]
    models = (old.identity.model, new.identity.model)
    pairs = list(zip(old_records, new_records, strict=True))
    comparison = Comparison(changes, warnings, unmet(requirements, estimates, new_records), models, pairs)
    if out is not None:
        _save(Path(out), comparison)
    return comparison


def _pair(old: Evaluation, new: Evaluation) -> tuple[list[Record], list[Record]]:
    """Both sides' records in one order, less the questions that either run was trained on."""
    left_out = {*old.identity.left_out, *new.identity.left_out}
    a, b = ({r.key: r for r in e.records if r.key not in left_out} for e in (old, new))
    if a.keys() != b.keys() or not a:
        raise UserError(
            f"The evaluations are of different questions ({len(a)} and {len(b)}, with "
            f"{len(a.keys() & b.keys())} in common). Run both with the same data, --limit and --seed."
        )
    if other := next((key for key in a if _bare(a[key].target) != _bare(b[key].target)), None):
        raise UserError(
            f"The evaluations have different targets, such as {a[other].target!r} and {b[other].target!r} "
            f"for {a[other].question[:60]!r}. Run both with the same data and --labels."
        )
    # More variants mean more flips, and more samples a higher pass@m, whatever the model.
    if other := next((key for key in a if _shape(a[key]) != _shape(b[key])), None):
        (n, m), (n2, m2) = _shape(a[other]), _shape(b[other])
        raise UserError(
            f"The evaluations have {n} variants x {m} answers and {n2} x {m2}, so their metrics differ in "
            "meaning. Run both with the same --variants, --samples and --kind."
        )
    return list(a.values()), [b[key] for key in a]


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
    Changes(
        questions=len(comparison.pairs),
        metrics=comparison.metrics,
        warnings=comparison.warnings,
        unmet=comparison.unmet,
    ).write(folder / COMPARISON)
    write_comparison_report(folder / REPORT, comparison)
