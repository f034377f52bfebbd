"""What sampling alone would show.

Two sets of samples differ even under one prompt, so a perfectly invariant model has flips too. The control
is each metric again, with fresh samples of the first variant in place of every other variant.
"""

from collections.abc import Sequence

import numpy as np

from sio.evaluation.intervals import estimate_difference
from sio.evaluation.metrics import METRICS
from sio.storage.figures import Control
from sio.storage.records import Record, VariantRecord


def sampling_controls(records: Sequence[Record]) -> dict[str, Control]:
    records = [record for record in records if record.repeats]
    unvaried, controls = list(map(_same_prompt, records)), {}
    for metric in (metric for metric in METRICS.values() if metric.control):
        alone = metric.values(unvaried)
        excess = estimate_difference(metric.values(records) - alone, [record.cluster for record in records])
        if excess.n:
            controls[metric.name] = Control(value=np.nanmean(alone), excess=excess)
    return controls


def _same_prompt(record: Record) -> Record:
    repeats = [VariantRecord(prompt="", answers=answers) for answers in record.repeats]
    return Record(
        question="",
        target=record.target,
        accepted=record.accepted,
        form=record.form,
        variants=[record.variants[0], *repeats],
    )
