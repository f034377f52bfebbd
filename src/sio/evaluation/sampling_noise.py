"""This module measures what sampling alone would show.

Two sets of samples differ even under one prompt, so a perfectly invariant model has flips too. The control
is each metric again, with fresh samples of the first variant in place of every other variant.
"""

from collections.abc import Sequence

import numpy as np

from sio.evaluation import clusters_of
from sio.evaluation.comparer_errors import comparer_error, uncontrolled_share, with_uncertain_rate
from sio.evaluation.intervals import TAIL, estimate_difference
from sio.evaluation.metrics import DISAGREEMENT, METRICS
from sio.evaluation.pairs import complete_answers, complete_samples, pairs_between, pairs_within
from sio.storage.evaluation import ComparerInfo
from sio.storage.figures import Control
from sio.storage.records import Record, VariantRecord


def sampling_controls(
    records: Sequence[Record], comparer: ComparerInfo | None = None, tail: float = TAIL
) -> dict[str, Control]:
    """Returns each metric's control. That of `disagreement` allows for the comparer's errors too."""
    controls = {}
    main_control = disagreement_control(records, comparer, tail)
    if main_control is not None:
        controls[DISAGREEMENT.name] = main_control

    repeated = [record for record in records if record.repeats]
    unvaried = [_with_the_same_prompt(record) for record in repeated]
    for metric in METRICS.values():
        if not metric.control or metric is DISAGREEMENT:
            continue
        alone = metric.values(unvaried)
        excess = estimate_difference(metric.values(repeated) - alone, clusters_of(repeated), tail=tail)
        if excess.n:
            controls[metric.name] = Control(value=np.nanmean(alone), excess=excess)
    return controls


def disagreement_control(
    records: Sequence[Record], comparer: ComparerInfo | None = None, tail: float = TAIL
) -> Control | None:
    """Returns how much disagreement sampling and the comparer explain, or None if neither had a part."""
    was_sampled = any(record.repeats for record in records)
    if was_sampled:
        records = [record for record in records if record.repeats]
    error = comparer_error(records, comparer)
    if not was_sampled and error is None:
        return None

    sampling = np.array([_sampling_disagreement(record) if was_sampled else 0 for record in records], float)
    unexplained = DISAGREEMENT.values(records) - sampling
    if error is not None and error.allowance:
        # The error rate is of the comparer's own verdicts, and grouping has since mended some of those.
        unexplained += [r.regrouped_share if len(r.variants[0].answers) == 1 else 0 for r in records]
        unexplained -= error.false_difference_rate * np.array(list(map(uncontrolled_share, records)))
    if error is not None:
        tail *= 2  # only the lower end is tested, and the comparer's errors leave no power to spare
    excess = estimate_difference(unexplained, clusters_of(records), tail=tail)
    if not excess.n:
        return None
    return Control(
        value=float(sampling[~np.isnan(unexplained)].mean()) if was_sampled else None,
        excess=excess if error is None else with_uncertain_rate(excess, error, tail),
        comparer=error,
    )


def _sampling_disagreement(record: Record) -> float | None:
    """Returns the chance that two replies to the same prompt differ.

    Where each variant has several samples they give this for every prompt, and not for the first alone.
    """
    if len(record.variants[0].answers) > 1:
        return pairs_within(complete_answers(record)).share
    first = record.variants[0]
    return pairs_between([complete_samples(first, first.answers), *record.repeats]).share


def _with_the_same_prompt(record: Record) -> Record:
    repeats = [VariantRecord(prompt="", answers=answers) for answers in record.repeats]
    return record.model_copy(update={"variants": [record.variants[0], *repeats]})
