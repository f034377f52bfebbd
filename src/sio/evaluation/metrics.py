"""The paper's four metrics (Section 2.2) and their companions."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from sio.evaluation import Metric
from sio.evaluation.fields import field_accuracy, field_flip_rate, valid_json_share
from sio.evaluation.intervals import TAIL, estimate_mean, estimate_ratio
from sio.evaluation.labels import f1_bias, f1_parts, recall_parts
from sio.inference.voting import voted_answer
from sio.storage.figures import Change, Estimate
from sio.storage.records import Record


def accuracy(record: Record) -> float | None:
    """pass@m, averaged over variants."""
    return _mean(any(map(record.is_correct, variant.answers)) for variant in record.not_refused)


def accuracy_difference(record: Record) -> float | None:
    return _mean(
        any(map(record.is_correct, a)) != any(map(record.is_correct, b)) for a, b in _answer_sets(record)
    )


def jaccard_distance(record: Record) -> float | None:
    return _mean(1 - len(a & b) / len(a | b) for a, b in _answer_sets(record))


def pass_at_1(record: Record) -> float | None:
    return _mean(record.is_correct(answer) for variant in record.variants for answer in variant.not_refused)


def token_f1(record: Record) -> float | None:
    return _mean(overlap for variant in record.variants for overlap in variant.overlaps or ())


def contains_answer(record: Record) -> float | None:
    return _mean(flag for variant in record.variants for flag in variant.contained or ())


def worst_variant_accuracy(record: Record) -> float | None:
    return min(_rights(record), default=None)


def best_variant_accuracy(record: Record) -> float | None:
    return max(_rights(record), default=None)


def vote_accuracy(record: Record) -> float | None:
    samples = range(len(record.variants[0].answers))
    return _mean(record.is_correct(voted_answer(record, n)) for n in samples) if record.not_refused else None


def decisive_flip_rate(record: Record) -> float | None:
    """Flips between a right answer and a wrong one. The others change the wording, or the wrong answer."""
    return (
        record.flipped and len({record.is_correct(v.top_answer) for v in record.variants if v.completed}) > 1
    )


def first_position_share(record: Record) -> float | None:
    return _mean(v.picked == 0 for v in record.variants if v.picked is not None and len(v.item_order) > 1)


def unparsable_share(record: Record) -> float | None:
    return _mean(
        answer is None for v in record.variants if v.responses is not None for answer in v.not_refused
    )


def cut_off_share(record: Record) -> float | None:
    return _mean(flag for variant in record.variants for flag in variant.cut_off or ())


def label_mass(record: Record) -> float | None:
    return _mean(min(v.label_mass, 1) for v in record.variants if v.label_mass is not None)


class TopAnswerShare(Metric):
    """The share of prompts that get the commonest answer. Near 1, the model has collapsed."""

    def values(self, records: Sequence[Record]) -> np.ndarray:
        tops = [[variant.top_raw_answer for variant in record.not_refused] for record in records]
        counts = Counter(answer for own in tops for answer in own)
        commonest = max(counts, key=counts.__getitem__, default=None)
        return np.array([_mean(answer == commonest for answer in own) for own in tops], float)

    def _estimate(self, values: np.ndarray, records: Sequence[Record]) -> Estimate:
        # The highest of many shares is high by luck, so its lower end allows for each rival.
        rivals = len({variant.top_raw_answer for record in records for variant in record.not_refused})
        return estimate_mean(values, [record.cluster for record in records], tail=TAIL / max(1, rivals))


@dataclass(frozen=True)
class LabelMean(Metric):
    """A mean over labels, which is one over questions in which those of a rare label weigh more."""

    parts: Callable[[Sequence[Record]], np.ndarray] = field(kw_only=True)
    bias: Callable[[Sequence[Record]], float] = lambda records: 0

    def values(self, records: Sequence[Record]) -> np.ndarray:
        """Scaled, so that their plain mean is the metric."""
        earned, weights = self.parts(records).T
        return earned if np.isnan(weights).all() else earned / np.nanmean(weights)

    def estimate(self, records: Sequence[Record]) -> Estimate:
        found = estimate_ratio(self.parts(records), [record.cluster for record in records])
        return _widened(found, self.bias(records), least=0)

    def change(self, before: Sequence[Record], after: Sequence[Record]) -> Change:
        both = [(a, b) for a, b in zip(before, after, strict=True) if a.not_refused and b.not_refused]
        old, new = ([pair[side] for pair in both] for side in (0, 1))
        found = estimate_ratio(
            self.parts(new), [a.cluster or b.cluster for a, b in both], less=self.parts(old)
        )
        found = _widened(found, self.bias(new) - self.bias(old), least=-1)
        return self._judged(self.estimate(before), self.estimate(after), found)


class Divergence(Metric):
    def _estimate(self, values: np.ndarray, records: Sequence[Record]) -> Estimate:
        found = super()._estimate(values, records)
        if found.high is not None and found.value is not None:  # a JSD is ln N at most
            found.high = max(found.value, min(found.high, math.log(max(len(r.variants) for r in records))))
        return found


def _widened(found: Estimate, bias: float, least: float) -> Estimate:
    if found.low is not None and found.high is not None:
        found.low, found.high = max(least, found.low - max(0, bias)), min(1, found.high - min(0, bias))
    return found


def _rights(record: Record) -> list[bool]:
    return [record.is_correct(variant.top_answer) for variant in record.not_refused]


def _answer_sets(record: Record) -> list[tuple[set[str | None], set[str | None]]]:
    """Each pair of variants that can be compared. Two without an answer neither agree nor differ."""
    sets = [set(variant.answers) - {None} for variant in record.variants if variant.completed]
    return [(a, b) for a, b in combinations(sets, 2) if a or b]


def _mean(values: Iterable[float]) -> float | None:
    own = list(values)
    return sum(own) / len(own) if own else None


_LISTED = [
    Metric("accuracy", "Accuracy (pass@m)", "higher", accuracy, needs_target=True),
    Metric("pass_at_1", "pass@1", "higher", pass_at_1, needs_target=True),
    LabelMean(
        "macro_f1", "Macro-F1", "higher", lambda r: None, needs_target=True, parts=f1_parts, bias=f1_bias
    ),
    LabelMean(
        "balanced_accuracy",
        "Balanced accuracy",
        "higher",
        lambda r: None,
        needs_target=True,
        parts=recall_parts,
    ),
    Metric("token_f1", "Token F1", "higher", token_f1, needs_target=True),
    Metric(
        "contains_answer", "Responses that contain the answer", "higher", contains_answer, needs_target=True
    ),
    Metric("field_accuracy", "Field accuracy", "higher", field_accuracy, needs_target=True),
    Metric(
        "worst_variant_accuracy",
        "Worst-variant accuracy",
        "higher",
        worst_variant_accuracy,
        needs_target=True,
    ),
    Metric(
        "best_variant_accuracy", "Best-variant accuracy", "higher", best_variant_accuracy, needs_target=True
    ),
    Metric("vote_accuracy", "Accuracy of a vote over variants", "higher", vote_accuracy, needs_target=True),
    Metric("flip_rate", "Flip rate", "lower", lambda r: r.flipped, compares_answers=True, control=True),
    Metric(
        "decisive_flip_rate",
        "Flips between right and wrong",
        "lower",
        decisive_flip_rate,
        needs_target=True,
        compares_answers=True,
    ),
    Metric(
        "field_flip_rate", "Field flip rate", "lower", field_flip_rate, compares_answers=True, control=True
    ),
    Metric(
        "accuracy_difference",
        "Accuracy difference",
        "lower",
        accuracy_difference,
        needs_target=True,
        compares_answers=True,
        control=True,
    ),
    Metric(
        "jaccard_distance", "Jaccard distance", "lower", jaccard_distance, compares_answers=True, control=True
    ),
    Divergence(
        "self_inconsistency", "Self-Inconsistency", "lower", lambda r: r.self_inconsistency, share=False
    ),
    Divergence(
        "own_self_inconsistency",
        "Self-Inconsistency on its own responses",
        "lower",
        lambda r: r.own_self_inconsistency,
        share=False,
    ),
    Metric("numeric_floor", "Rounding noise", None, lambda r: r.numeric_floor, share=False),
    Metric("demonstration_reliance", "Reliance on demonstrations", None, lambda r: r.demonstration_reliance),
    TopAnswerShare("top_answer_share", "Top answer's share", None, lambda r: None),
    Metric("first_position_share", "First position's share", None, first_position_share),
    Metric("label_mass", "Probability on the labels", "higher", label_mass),
    Metric("valid_json_share", "Valid JSON", "higher", valid_json_share),
    Metric("unparsable_share", "Unparsable responses", "lower", unparsable_share),
    Metric("cut_off_share", "Cut-off responses", "lower", cut_off_share),
]
METRICS = {metric.name: metric for metric in _LISTED}


def estimate_all(records: Sequence[Record]) -> dict[str, Estimate]:
    return {name: metric.estimate(records) for name, metric in METRICS.items()}
