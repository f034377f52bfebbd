"""Gates for CI, such as `flip_rate.high<=0.05`. A gate without evidence fails."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sio.evaluation.metrics import METRICS
from sio.storage.figures import Estimate
from sio.storage.records import Record
from sio.support.errors import UserError

_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_GRAMMAR = re.compile(r"([\w.]+?)(?:\.(value|low|high))?(<=|>=|<|>)([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)")


class Requirement(NamedTuple):
    text: str
    subject: str
    end: str
    comparison: str
    bound: float


def parse_requirements(texts: str | Iterable[str], suffixes: Sequence[str] = ()) -> list[Requirement]:
    """A subject is a metric's name, alone or with one of the suffixes."""
    subjects = {*METRICS, *(f"{name}.{suffix}" for name in METRICS for suffix in suffixes)}
    requirements = []
    for text in [texts] if isinstance(texts, str) else texts:
        match = _GRAMMAR.fullmatch(text.replace(" ", ""))
        if match is None or match[1] not in subjects:
            middle = f"[.{'|.'.join(suffixes)}]" if suffixes else ""
            raise UserError(
                f"Cannot read --require '{text}'. Write METRIC{middle}[.low|.high] <= NUMBER, with <, <=, > "
                f"or >=, in quotes. The metrics: {', '.join(METRICS)}."
            )
        requirements.append(Requirement(text, match[1], match[2] or "value", match[3], float(match[4])))
    return requirements


def unmet(
    requirements: Iterable[Requirement], estimates: Mapping[str, Estimate], records: Sequence[Record]
) -> list[str]:
    failures = []
    for text, subject, end, comparison, bound in requirements:
        value, known = getattr(estimates[subject], end), estimates[subject].n or 0
        metric = METRICS[subject.partition(".")[0]]
        asked = sum(record.target is not None or not metric.needs_target for record in records)
        if known < asked / 2 and (metric.compares_answers or (metric.needs_target and known)):
            failures.append(
                f"{text}: too little evidence, as only {known} of {asked} questions have answers to compare"
            )
        elif value is None or not _OPERATORS[comparison](value, bound):
            failures.append(f"{text}: it is {'unavailable' if value is None else format(value, '.4g')}")
    return failures
