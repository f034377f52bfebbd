"""What sampling alone would show.

Two sets of samples differ even under one prompt, so a perfectly invariant model has flips too. The control
is each metric again, with fresh samples of the first variant in place of every other variant.
"""

from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from sio.evaluation.intervals import Estimate, estimate_mean
from sio.evaluation.metrics import accuracy_difference, jaccard_distance
from sio.folders.records import Record, VariantRecord

_SAMPLED = {
    "flip_rate": lambda record: record.flipped,
    "accuracy_difference": accuracy_difference,
    "jaccard_distance": jaccard_distance,
}


class Control(BaseModel):
    value: float
    """The metric when the prompt never changes."""
    excess: Estimate
    """The measured metric less the control, question by question."""

    @property
    def exceeded(self) -> bool:
        return self.excess.low is not None and self.excess.low > 0


def sampling_controls(records: Sequence[Record]) -> dict[str, Control]:
    pairs = [(record, _same_prompt(record)) for record in records if record.repeats]
    controls = {}
    for name, metric in _SAMPLED.items():
        own = [pair for pair in pairs if pair[0].target is not None or metric is not accuracy_difference]
        if own:
            excess = estimate_mean([metric(record) - metric(control) for record, control in own])
            controls[name] = Control(value=fmean(metric(control) for _, control in own), excess=excess)
    return controls


def _same_prompt(record: Record) -> Record:
    repeats = [VariantRecord(prompt="", answers=answers) for answers in record.repeats]
    return Record(question="", target=record.target, variants=[record.variants[0], *repeats])
