"""This module lists every metric: the paper's four (Section 2.2), and their companions.

A metric's function gives its value on one question, or None if the question has none.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from sio.evaluation import Metric, clusters_of, kind_metrics, paired_clusters
from sio.evaluation.fields import field_accuracy, field_flip_rate, valid_json_share
from sio.evaluation.intervals import TAIL, estimate_mean, estimate_ratio
from sio.evaluation.labels import f1_bias, f1_parts, recall_parts
from sio.evaluation.pairs import complete_answers, mean_distance, mean_or_none, pairs_between, pairs_within
from sio.inference.voting import voted_answer
from sio.storage.figures import Change, Estimate
from sio.storage.records import Record, VariantRecord


def disagreement(record: Record) -> float | None:
    """Returns the chance that two replies, drawn from two different variants, give different answers.

    It depends on neither the number of variants nor the number of samples. A reply that was cut off or
    refused is left out, since its answer is unknown.
    """
    return pairs_between(complete_answers(record)).share


def flip_rate(record: Record) -> bool | None:
    return record.flipped


def decisive_flip_rate(record: Record) -> bool | None:
    """Says whether a right answer flips to a wrong one. Other flips change only which wrong answer it is."""
    marks = {record.is_correct(variant.top_answer) for variant in record.variants if variant.completed}
    return record.flipped and len(marks) > 1


def accuracy(record: Record) -> float | None:
    """Returns pass@m, averaged over the variants."""
    return mean_or_none(any(map(record.is_correct, variant.answers)) for variant in record.not_refused)


def accuracy_difference(record: Record) -> float | None:
    answer_sets = _answer_sets(record)
    right = sum(any(map(record.is_correct, answers)) for answers in answer_sets)
    pairs = _comparable_pairs(answer_sets)
    return right * (len(answer_sets) - right) / pairs if pairs else None


def jaccard_distance(record: Record) -> float | None:
    answer_sets = _answer_sets(record)
    pairs = _comparable_pairs(answer_sets)
    if not pairs:
        return None
    answered = [answers for answers in answer_sets if answers]
    distance = mean_distance(answered, lambda a, b: 1 - len(a & b) / len(a | b)) or 0
    pairs_with_one_empty = len(answered) * (len(answer_sets) - len(answered))
    return (distance * math.comb(len(answered), 2) + pairs_with_one_empty) / pairs


def pass_at_1(record: Record) -> float | None:
    answers = (answer for variant in record.variants for answer in variant.not_refused)
    return mean_or_none(map(record.is_correct, answers))


def token_f1(record: Record) -> float | None:
    return mean_or_none(overlap for variant in record.variants for overlap in variant.overlaps or ())


def contains_answer(record: Record) -> float | None:
    return mean_or_none(flag for variant in record.variants for flag in variant.contained or ())


def worst_variant_accuracy(record: Record) -> float | None:
    return min(_top_answer_marks(record), default=None)


def best_variant_accuracy(record: Record) -> float | None:
    return max(_top_answer_marks(record), default=None)


def vote_accuracy(record: Record) -> float | None:
    if not record.not_refused:
        return None
    samples = range(len(record.variants[0].answers))
    return mean_or_none(record.is_correct(voted_answer(record, sample)) for sample in samples)


def first_position_share(record: Record) -> float | None:
    choosing = [variant for variant in record.variants if len(variant.item_order) > 1]
    return mean_or_none(variant.picked == 0 for variant in choosing if variant.picked is not None)


def unparsable_share(record: Record) -> float | None:
    generated = [variant for variant in record.variants if variant.responses is not None]
    return mean_or_none(answer is None for variant in generated for answer in variant.not_refused)


def cut_off_share(record: Record) -> float | None:
    return mean_or_none(flag for variant in record.variants for flag in variant.cut_off or ())


def label_mass(record: Record) -> float | None:
    masses = [variant.label_mass for variant in record.variants]
    return mean_or_none(min(mass, 1) for mass in masses if mass is not None)


class TopAnswerShare(Metric):
    """This is the share of prompts that get the commonest answer. Near 1, the model has collapsed."""

    def values(self, records: Sequence[Record]) -> np.ndarray:
        answers_by_question = [_answers_as_written(record) for record in records]
        counts = Counter(answer for answers in answers_by_question for answer in answers)
        commonest = max(counts, key=counts.__getitem__, default=None)
        shares = [mean_or_none(answer == commonest for answer in answers) for answers in answers_by_question]
        return np.array(shares, float)

    def _estimate(self, values: np.ndarray, records: Sequence[Record], tail: float) -> Estimate:
        # The highest of many shares is high by luck, so its lower end allows for each rival.
        rivals = len({answer for record in records for answer in _answers_as_written(record)})
        estimate = super()._estimate(values, records, tail)
        estimate.low = estimate_mean(values, clusters_of(records), tail=tail / max(1, rivals)).low
        return estimate


@dataclass(frozen=True)
class LabelMean(Metric):
    """A mean over labels is a mean over questions, in which those of a rare label weigh more."""

    parts: Callable[[Sequence[Record]], np.ndarray] = field(kw_only=True)
    """Gives each question's part of the numerator and of the denominator."""
    bias: Callable[[Sequence[Record]], float] = lambda records: 0

    def values(self, records: Sequence[Record]) -> np.ndarray:
        """The values are scaled, so that their plain mean is the metric."""
        numerators, weights = self.parts(records).T
        return numerators if np.isnan(weights).all() else numerators / np.nanmean(weights)

    def estimate(self, records: Sequence[Record], tail: float = TAIL) -> Estimate:
        estimate = estimate_ratio(self.parts(records), clusters_of(records), tail=tail)
        return _widened(estimate, self.bias(records), lowest=0)

    def change(self, before: Sequence[Record], after: Sequence[Record]) -> Change:
        pairs = [
            (old, new) for old, new in zip(before, after, strict=True) if old.not_refused and new.not_refused
        ]
        before = [old for old, _ in pairs]
        after = [new for _, new in pairs]
        difference = estimate_ratio(
            self.parts(after), paired_clusters(before, after), less=self.parts(before)
        )
        difference = _widened(difference, self.bias(after) - self.bias(before), lowest=-1)
        return self._judged(self.estimate(before), self.estimate(after), difference)


class Divergence(Metric):
    """A Jensen-Shannon divergence between N variants is at most ln N, and so is its interval."""

    def _estimate(self, values: np.ndarray, records: Sequence[Record], tail: float) -> Estimate:
        estimate = super()._estimate(values, records, tail)
        if estimate.high is not None and estimate.value is not None:
            ceiling = math.log(max(len(record.variants) for record in records))
            estimate.high = max(estimate.value, min(estimate.high, ceiling))
        return estimate


def _widened(estimate: Estimate, bias: float, lowest: float) -> Estimate:
    """Stretches an interval to hold the value with its bias taken out."""
    if estimate.low is not None and estimate.high is not None:
        estimate.low = max(lowest, estimate.low - max(0, bias))
        estimate.high = min(1, estimate.high - min(0, bias))
    return estimate


def _answers_as_written(record: Record) -> list[str | int | None]:
    """Returns each variant's top answer. A ranking's is the position that it puts first."""
    if record.form == "ranking":
        return [variant.picked for variant in record.not_refused]
    return [variant.top_raw_answer for variant in record.not_refused]


def _top_answer_marks(record: Record) -> list[bool]:
    return [record.is_correct(variant.top_answer) for variant in record.not_refused]


def _answer_sets(record: Record) -> list[frozenset[str | None]]:
    return [frozenset(variant.answers) - {None} for variant in record.variants if variant.completed]


def _comparable_pairs(answer_sets: Sequence[frozenset[str | None]]) -> int:
    """Two variants without an answer neither agree nor differ."""
    return pairs_within([[answers or None for answers in answer_sets]]).compared


# Each of these gives the share of a question's comparisons that could be made. See `Metric.evidence`.


def _reply_pairs_compared(record: Record) -> float:
    samples = len(record.variants[0].answers)
    return pairs_between(complete_answers(record)).compared / (
        math.comb(len(record.variants), 2) * samples**2
    )


def _variant_pairs_compared(record: Record) -> float:
    return _comparable_pairs(_answer_sets(record)) / math.comb(len(record.variants), 2)


def _answered_pairs(record: Record) -> float:
    return math.comb(sum(map(_has_answer, record.variants)), 2) / math.comb(len(record.variants), 2)


def _all_answered(record: Record) -> float:
    """A question is known not to flip only if every variant gave an answer."""
    return float(all(map(_has_answer, record.variants)))


def _all_completed(record: Record) -> float:
    return float(all(variant.completed for variant in record.variants) and record.flipped is not None)


def _has_answer(variant: VariantRecord) -> bool:
    return variant.top_answer is not None


_accuracy = partial(Metric, better="higher", needs_target=True)
_flips = partial(Metric, better="lower", evidence=_all_completed)
_distance = partial(
    Metric, better="lower", evidence=_variant_pairs_compared, control=True, uses_comparer=True
)

_LISTED = [
    _distance("disagreement", "Disagreement", value=disagreement, evidence=_reply_pairs_compared),
    # How often the answers are right.
    _accuracy("accuracy", "Accuracy (pass@m)", value=accuracy),
    _accuracy("pass_at_1", "pass@1", value=pass_at_1),
    LabelMean("macro_f1", "Macro-F1", "higher", needs_target=True, parts=f1_parts, bias=f1_bias),
    LabelMean("balanced_accuracy", "Balanced accuracy", "higher", needs_target=True, parts=recall_parts),
    _accuracy("token_f1", "Token F1", value=token_f1),
    _accuracy("contains_answer", "Responses that contain the answer", value=contains_answer),
    _accuracy("field_accuracy", "Field accuracy", value=field_accuracy),
    _accuracy("ndcg", "nDCG@10", value=kind_metrics.ndcg),
    _accuracy("worst_variant_accuracy", "Worst-variant accuracy", value=worst_variant_accuracy),
    _accuracy("best_variant_accuracy", "Best-variant accuracy", value=best_variant_accuracy),
    _accuracy("vote_accuracy", "Accuracy of a vote over variants", value=vote_accuracy),
    # How much the answers change.
    _flips("flip_rate", "Flip rate", value=flip_rate, control=True, uses_comparer=True),
    _flips(
        "decisive_flip_rate", "Flips between right and wrong", value=decisive_flip_rate, needs_target=True
    ),
    _flips("field_flip_rate", "Field flip rate", value=field_flip_rate, control=True),
    _flips("tool_flip_rate", "Tool flip rate", value=kind_metrics.tool_flip_rate),
    _flips("wording_flip_rate", "Wording flip rate", value=kind_metrics.wording_flip_rate),
    _flips(
        "citation_flip_rate",
        "Citation flip rate",
        value=kind_metrics.citation_flip_rate,
        evidence=_all_answered,
    ),
    _distance(
        "accuracy_difference",
        "Accuracy difference",
        value=accuracy_difference,
        needs_target=True,
        uses_comparer=False,
    ),
    _distance("jaccard_distance", "Jaccard distance", value=jaccard_distance),
    Metric(
        "kendall_distance",
        "Kendall distance",
        "lower",
        kind_metrics.kendall_distance,
        evidence=_answered_pairs,
    ),
    Metric("top_k_overlap", "Top-3 overlap", "higher", kind_metrics.top_k_overlap, evidence=_answered_pairs),
    Metric(
        "score_range", "Score range", "lower", kind_metrics.score_range, evidence=_all_answered, share=False
    ),
    Divergence(
        "self_inconsistency",
        "Self-Inconsistency",
        "lower",
        lambda record: record.self_inconsistency,
        share=False,
    ),
    Divergence(
        "own_self_inconsistency",
        "Self-Inconsistency on its own responses",
        "lower",
        lambda record: record.own_self_inconsistency,
        share=False,
    ),
    # How far the figures above can be trusted.
    Metric("numeric_floor", "Rounding noise", None, lambda record: record.numeric_floor, share=False),
    Metric(
        "demonstration_reliance",
        "Reliance on demonstrations",
        None,
        lambda record: record.demonstration_reliance,
    ),
    TopAnswerShare("top_answer_share", "Top answer's share", None),
    Metric("first_position_share", "First position's share", None, first_position_share),
    Metric("input_copy_rate", "Rankings that copy the input order", "lower", kind_metrics.input_copy_rate),
    Metric(
        "input_order_agreement", "Agreement with the input order", None, kind_metrics.input_order_agreement
    ),
    Metric("label_mass", "Probability on the labels", "higher", label_mass),
    Metric("valid_json_share", "Valid JSON", "higher", valid_json_share),
    Metric("unparsable_share", "Unparsable responses", "lower", unparsable_share),
    Metric("cut_off_share", "Cut-off responses", "lower", cut_off_share),
]
METRICS = {metric.name: metric for metric in _LISTED}
DISAGREEMENT = METRICS["disagreement"]


def estimate_all(records: Sequence[Record], tail: float = TAIL) -> dict[str, Estimate]:
    return {name: metric.estimate(records, tail) for name, metric in METRICS.items()}
