"""The result of comparing two evaluations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sio.evaluation.intervals import Change
from sio.folders.records import Record


@dataclass(frozen=True)
class Comparison:
    metrics: Mapping[str, Change]
    warnings: Sequence[str]
    unmet: Sequence[str]
    """The requirements that failed."""
    models: tuple[str, str]
    pairs: Sequence[tuple[Record, Record]] = field(repr=False)
