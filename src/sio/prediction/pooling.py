"""From what the model said under each variant to one answer, and how far to trust it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sio.data.dataset import TaskData
from sio.inference.calibration import for_labels
from sio.prediction.asking import Said

Shifts = Mapping[tuple[int, int], np.ndarray]
"""What calibration adds to the labels' log-probs, by the variant's number and how many labels it has."""


class Pooled(NamedTuple):
    answer: str | None = None
    confidence: float = 0.0
    agreement: float = 0.0
    """The share of the variants that give `answer`."""
    response: str = ""
    """The surest of those that give it."""


def pool(variants: Sequence[Said], shifts: Shifts, calibrate: bool) -> Pooled:
    """The answer with the highest mean probability; or of free-form answers, the commonest.

    An answer that rests on label bias, or on taking it out, is often wrong however likely. So confidence is
    the geometric mean of that probability with the `shifts` and without.
    """
    plain = [_shares(said, None) for said in variants]
    shifted = [_shares(said, shifts.get((n, len(said.labels)))) for n, said in enumerate(variants)]
    shares, others = (shifted, plain) if calibrate else (plain, shifted)
    votes = Counter(max(own, key=own.__getitem__) for own in shares if own)
    if not votes:
        return Pooled()
    mean = {answer: sum(own.get(answer, 0) for own in shares) / len(shares) for s in shares for answer in s}
    by_vote = not any(said.labels for said in variants)
    answer = max(mean, key=lambda own: (votes[own] * by_vote, mean[own]))
    responses = [(said.sureness or 1, said.response) for said in variants if said.answer == answer]
    response = max(responses, key=lambda pair: pair[0], default=(0, ""))[1]
    confidence = math.sqrt(mean[answer] * sum(own.get(answer, 0) for own in others) / len(others))
    return Pooled(answer, confidence, votes[answer] / len(variants), response)


def assumed_mix(data: TaskData) -> dict[str, float]:
    """The user's; or the demonstrations', where nothing is estimated."""
    labels = data.task.labels or ()
    counts = Counter(question.target for question in data.demonstration if not question.positions)
    weights = data.task.shares or [counts[label] + 1 for label in labels]  # so that none is ruled out
    return {label: weight / sum(weights) for label, weight in zip(labels, weights, strict=True)}


def calibration(
    rows: Iterable[Sequence[Said]],
    mix: Sequence[float],
    shift: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Shifts:
    peers = defaultdict(list)
    for variants in rows:
        for number, said in enumerate(variants):
            if said.labels:
                peers[number, len(said.labels)].append(said.log_probs)
    return {key: shift(np.array(own), for_labels(key[1], mix)) for key, own in peers.items()}


def _shares(said: Said, shift: np.ndarray | None) -> dict[str, float]:
    if not said.labels:
        return {} if said.answer is None else {said.answer: said.sureness or 1.0}
    shares: dict[str, float] = defaultdict(float)
    own = map(math.exp, said.log_probs) if shift is None else softmax(said.log_probs + shift).tolist()
    for label, share in zip(said.labels, own, strict=True):
        shares[label] += share
    return shares
