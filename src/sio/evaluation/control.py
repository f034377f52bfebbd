"""What sampling alone would show.

Two sets of samples differ even under one prompt, so a perfectly invariant model has flips too. If the
variant made no difference, a question's responses could be dealt among its variants at random and the
metrics would not change. So that is the control, and it needs no more sampling.
"""

import random
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from sio.evaluation.intervals import Estimate, estimate_mean
from sio.evaluation.metrics import accuracy_difference, jaccard_distance
from sio.evaluation.records import Record, VariantRecord

_DEALS = 20
_SAMPLED = {
    "flip_rate": lambda record: record.flipped,
    "accuracy_difference": accuracy_difference,
    "jaccard_distance": jaccard_distance,
}


class Control(BaseModel):
    value: float
    """The metric with responses dealt at random."""
    excess: Estimate
    """The measured metric less the control, question by question."""

    @property
    def exceeded(self) -> bool:
        return self.excess.low is not None and self.excess.low > 0


def sampling_controls(records: Sequence[Record]) -> dict[str, Control]:
    rng = random.Random(0)
    dealt: dict[str, list[float]] = {name: [] for name in _SAMPLED}
    excess: dict[str, list[float]] = {name: [] for name in _SAMPLED}
    for record in records:
        deals = [_deal(record, rng) for _ in range(_DEALS)]
        for name, metric in _SAMPLED.items():
            if record.target is not None or metric is not accuracy_difference:
                dealt[name].append(fmean(map(metric, deals)))
                excess[name].append(round(metric(record) - dealt[name][-1], 12))
    return {
        name: Control(value=fmean(own), excess=estimate_mean(excess[name]))
        for name, own in dealt.items()
        if own
    }


def _deal(record: Record, rng: random.Random) -> Record:
    answers = [answer for variant in record.variants for answer in variant.answers]
    rng.shuffle(answers)
    count = len(record.variants)
    variants = [VariantRecord(prompt="", answers=answers[hand::count]) for hand in range(count)]
    return Record(question="", target=record.target, variants=variants)
