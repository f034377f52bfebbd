"""This module checks gates for CI, such as `disagreement.high<=0.05`.

A gate is a promise, so doubt counts against it. It must hold on the figure as reported, and also in the worst
case: with each refusal as a wrong answer, and each comparison that could not be made as a difference.
"""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sio.evaluation import Metric
from sio.evaluation.comparer_errors import comparer_error, with_missed_differences
from sio.evaluation.intervals import TAIL
from sio.evaluation.metrics import METRICS, Divergence
from sio.evaluation.warnings import collapse
from sio.storage.evaluation import ComparerInfo
from sio.storage.figures import ComparerError, Estimate
from sio.storage.records import Record, VariantRecord
from sio.support.errors import UserError

_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_GRAMMAR = re.compile(
    rf"(?P<subject>[\w.]+?)(?:\.(?P<end>value|low|high))?(?P<comparison><=|>=|<|>)(?P<bound>{_NUMBER})"
)


class Requirement(NamedTuple):
    """One gate. In `accuracy.difference.low>=0`, `accuracy.difference` is the subject and `low` the end."""

    text: str
    subject: str
    end: str
    comparison: str
    bound: float

    @property
    def metric(self) -> Metric:
        return METRICS[self.subject.partition(".")[0]]

    @property
    def asks_for_better(self) -> bool:
        """Whether a better model passes it more easily, as it does nearly every gate."""
        return self.metric.better == ("lower" if "<" in self.comparison else "higher")

    def allows(self, value: float | None) -> bool:
        return value is not None and _OPERATORS[self.comparison](value, self.bound)


def parse_requirements(texts: str | Iterable[str], suffixes: Sequence[str] = ()) -> list[Requirement]:
    """Reads gates whose subject is a metric's name, alone or with one of the suffixes."""
    subjects = {*METRICS, *(f"{name}.{suffix}" for name in METRICS for suffix in suffixes)}
    requirements = []
    for text in [texts] if isinstance(texts, str) else texts:
        match = _GRAMMAR.fullmatch(text.replace(" ", ""))
        if match is None or match["subject"] not in subjects:
            middle = f"[.{'|.'.join(suffixes)}]" if suffixes else ""
            raise UserError(
                f"Cannot read --require '{text}'. Write METRIC{middle}[.low|.high] <= NUMBER, with <, <=, > "
                f"or >=, in quotes. The metrics: {', '.join(METRICS)}."
            )
        end = match["end"] or "value"
        requirements.append(
            Requirement(text, match["subject"], end, match["comparison"], float(match["bound"]))
        )
    return requirements


def unmet(
    requirements: Iterable[Requirement],
    metrics: Mapping[str, Estimate],
    records: Sequence[Record],
    comparer: ComparerInfo | None = None,
    tail: float = TAIL,
) -> list[str]:
    """Returns a line for each of an audit's gates that fails, with the reason."""
    failures = []
    for requirement in requirements:
        metric, worst_records = worst_case(requirement.metric, records)
        worst = metric.estimate(worst_records, tail)
        error = comparer_error(records, comparer)
        reason = why_unmet(requirement, metrics[requirement.subject], worst, records, error)
        if reason:
            failures.append(f"{requirement.text}: {reason}")
    return failures


def why_unmet(
    requirement: Requirement,
    reported: Estimate,
    worst: Estimate,
    records: Sequence[Record],
    error: ComparerError | None = None,
) -> str | None:
    """Returns why a gate fails, given its subject as reported and in the worst case, or None if it holds."""
    metric = requirement.metric
    value = getattr(reported, requirement.end)
    known = reported.n or 0
    asked = sum(map(metric.applies_to, records))
    if known < asked / 2 and (metric.evidence or (metric.needs_target and known)):
        return f"too little evidence, as only {known} of {asked} questions have answers to compare"
    if value is None:
        return "it is unavailable"
    if not metric.uses_comparer:
        error = None
    if not requirement.allows(value):
        if error is None or not requirement.asks_for_better:
            return f"it is {value:.4g}"
        rate = error.false_difference_rate
        return f"it is {value:.4g}, by a comparer that calls {rate:.0%} of agreeing answers different"
    if not requirement.asks_for_better:
        return None

    worst_value = getattr(worst, requirement.end)
    if not requirement.allows(worst_value):
        return (
            f"it is {value:.4g}, but {worst_value:.4g} with refusals and missing answers counted against it"
        )
    if error is not None and not requirement.allows(with_missed_differences(worst_value, error)):
        highest = with_missed_differences(worst_value, error)
        return f"it is {value:.4g}, but {highest:.4g} with the differences that the comparer may have missed"
    measures_consistency = metric.evidence or isinstance(metric, Divergence)
    holds_whatever_the_answers = metric.share and requirement.allows(0) and requirement.allows(1)
    if measures_consistency and not holds_whatever_the_answers:
        return _collapse_as_reason(records)
    return None


def worst_case(metric: Metric, records: Sequence[Record]) -> tuple[Metric, Sequence[Record]]:
    """Returns a metric and records that give the figure with all missing evidence counted against it."""
    evidence = metric.evidence
    if evidence is None:
        return metric, [_with_refusals_as_wrong(record) for record in records]

    if metric.share:
        worst_value = 1.0 if metric.better == "lower" else 0.0
    else:  # there is no worst score, so take the worst that was seen
        worst_value = float(np.nanmax(metric.values(records), initial=0))

    def value_at_worst(record: Record) -> float | None:
        if len(record.variants) < 2:  # with one order, nothing is missing
            return None
        value = metric.value(record)
        known = evidence(record)
        if value is None:
            return None if known == 1 else worst_value
        return value if known == 1 else known * value + (1 - known) * worst_value

    return replace(metric, value=value_at_worst), records


def _collapse_as_reason(records: Sequence[Record]) -> str | None:
    how = collapse(records)
    if how is None:
        return None
    reason = f"consistency is no evidence here, as {how}"
    if all(record.target is None for record in records):
        reason += ". If that suits the rows, give some of them targets to show it"
    return reason


def _with_refusals_as_wrong(record: Record) -> Record:
    if not any(variant.refused for variant in record.variants):
        return record
    return record.model_copy(update={"variants": list(map(_as_unanswered, record.variants))})


def _as_unanswered(variant: VariantRecord) -> VariantRecord:
    """Turns each refusal into a reply without an answer."""
    refusals = range(sum(variant.refused or ()))
    variant = variant.model_copy(update={"refused": None})
    if variant.overlaps is not None:
        variant.overlaps = [*variant.overlaps, *(0.0 for _ in refusals)]
    if variant.contained is not None:
        variant.contained = [*variant.contained, *(False for _ in refusals)]
    return variant
