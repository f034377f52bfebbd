"""Calibration: measuring a model's bias for some labels or positions once, and taking it out row by row."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import scipy  # it loads each submodule on first use, which keeps the start quick

from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.storage.records import Record, VariantRecord
from sio.storage.remedy import Calibration

MIN_ROWS_PER_LABEL = 2
"""With fewer, a calibration says more about the rows than about the model."""

_UNSEEN = 1e-6
"""The probability of a label that is not among a server's top tokens."""
_NO_SPREAD = 1e-9
_SOFTNESS = 0.15
"""A temperature, in units of the log-probs' spread. A row counts almost wholly for its likeliest label."""
_SINKHORN_TOLERANCE = 1e-3


def can_calibrate(task: Task) -> bool:
    """Whether all rows share their labels, and the model gives one at once."""
    return task.answer == "label" and bool(task.labels) and not task.thinking


def assumed_proportions(data: TaskData) -> dict[str, float]:
    """Returns the class proportions that the user gave, or else those of the demonstrations."""
    labels = data.task.labels or ()
    counts = Counter(question.target for question in data.demonstration if not question.positions)
    weights = data.task.shares or [counts[label] + 1 for label in labels]  # so that none is ruled out
    return {label: weight / sum(weights) for label, weight in zip(labels, weights, strict=True)}


def measure_label_bias(records: Sequence[Record], proportions: Mapping[str, float]) -> Calibration:
    """Finds, for each variant, the shifts under which these records' answers have these proportions."""
    labels = list(proportions)
    wanted = np.array(list(proportions.values())) / sum(proportions.values())
    label_shifts = []
    for index in range(max(len(record.variants) for record in records)):
        variants = [record.variants[index] for record in records if index < len(record.variants)]
        log_probs = [label_log_probs(variant, labels) for variant in variants if variant.probabilities]
        shifts = shift_to(np.array(log_probs), wanted) if log_probs else np.zeros(len(labels))
        label_shifts.append(dict(zip(labels, shifts.tolist(), strict=True)))
    return Calibration(label_shifts=label_shifts)


def measure_position_bias(records: Sequence[Record], positions: Sequence[str]) -> Calibration:
    """Measures how much a judge favours each position, from records in which the items trade places.

    Once each item has stood in each position, what is left of a position's mean log-prob is bias. So nothing
    is assumed about which column holds the better item.
    """
    by_length: dict[int, list[np.ndarray]] = defaultdict(list)
    for record in records:
        length = len(record.variants[0].item_order)
        variants = record.variants[:length]  # they form a Latin square
        if len(variants) == length and all(variant.probabilities for variant in variants):
            log_probs = np.array([label_log_probs(v, _labels_by_position(v, positions)) for v in variants])
            if np.isfinite(log_probs).all():  # items with the same text share one probability
                by_length[length].append(log_probs.mean(0))
    position_shifts = {}
    for length, rows in by_length.items():
        bias = np.mean(rows, 0)
        position_shifts[length] = (bias.mean() - bias).tolist()
    return Calibration(positions=list(positions), position_shifts=position_shifts)


def calibrated(variant: VariantRecord, index: int, calibration: Calibration) -> dict[str, float]:
    """Returns the label probabilities of a question's variant number `index`, with the bias taken out."""
    if calibration.positions:
        position_shifts = calibration.position_shifts.get(len(variant.item_order), ())
        shifts = dict(zip(_labels_by_position(variant, calibration.positions), position_shifts, strict=False))
    else:
        shifts = calibration.label_shifts[index]
    labels = list(variant.probabilities or ())
    log_probs = label_log_probs(variant, labels) + [shifts.get(label, 0.0) for label in labels]
    return dict(zip(labels, scipy.special.softmax(log_probs).tolist(), strict=True))


def label_log_probs(variant: VariantRecord, labels: Sequence[str]) -> np.ndarray:
    assert variant.probabilities is not None
    probabilities = np.array([variant.probabilities[label] for label in labels])
    if variant.responses is not None:  # they are a server's, so zero means only that a label was not shown
        probabilities = np.maximum(probabilities * (variant.label_mass or 1), _UNSEEN)
    with np.errstate(divide="ignore"):
        return np.log(probabilities / probabilities.sum())


def shift_to(log_probs: np.ndarray, proportions: np.ndarray) -> np.ndarray:
    """Returns the shifts under which the rows' answers have these proportions.

    `log_probs` is [rows, labels].
    """
    mean = log_probs.mean(0)
    size = spread(log_probs)
    if size <= _NO_SPREAD:  # nothing tells the rows apart
        return batch_shift(log_probs, proportions)
    temperature = _SOFTNESS * size
    return temperature * matching((log_probs - mean) / temperature, proportions) - mean


def batch_shift(log_probs: np.ndarray, proportions: np.ndarray) -> np.ndarray:
    """Takes the rows' mean for the bias, as batch calibration does. Skewed classes pass for bias too."""
    return np.log(proportions) - log_probs.mean(0)


def centred(scores: np.ndarray) -> np.ndarray:
    """Takes out of [rows, labels] scores what a label has in all rows, and what a row has for all labels."""
    scores = scores - scores.mean(0)
    return scores - scores.mean(1, keepdims=True)


def spread(scores: np.ndarray) -> float:
    """Returns the standard deviation of the centred scores, which is never quite zero."""
    return max(float(centred(scores).std()), _NO_SPREAD)


def matching(logits: np.ndarray, proportions: np.ndarray, rounds: int = 200) -> np.ndarray:
    """Returns the offsets that make `proportions` the rows' mean probabilities, by Sinkhorn's iteration."""
    offsets = np.zeros(len(proportions))
    for _ in range(rounds):
        log_probs = scipy.special.log_softmax(logits + offsets, 1)
        gap = np.log(proportions * len(logits)) - scipy.special.logsumexp(log_probs, 0)
        offsets += gap
        if np.abs(gap).max() < _SINKHORN_TOLERANCE:
            break
    return offsets


def _labels_by_position(variant: VariantRecord, positions: Sequence[str]) -> list[str]:
    """Returns the label that a record gives to the item at each position of this variant."""
    return [positions[item] for item in variant.item_order]
