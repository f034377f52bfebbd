"""What to add to the labels' log-probs under one variant, to take out its bias."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax, logsumexp

_NO_SPREAD = 1e-9
_SOFTNESS = 0.15
"""Of the spread of the log-probs. A row counts almost wholly for its answer, however unsure the model is."""


def batch_shift(log_probs: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Batch calibration: the rows' mean is the bias. Under a skewed mix it holds the skew too."""
    return np.log(mix) - log_probs.mean(0)


def shift_to(log_probs: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """The one after which the rows' answers are mixed as `mix` is. [rows, labels], [labels]."""
    if (size := spread(log_probs)) <= _NO_SPREAD:  # nothing tells the rows apart
        return batch_shift(log_probs, mix)
    scale, usual = _SOFTNESS * size, log_probs.mean(0)
    return scale * matching((log_probs - usual) / scale, mix) - usual


def centred(scores: np.ndarray) -> np.ndarray:
    """Less what a label has in all rows, and what a row has for all labels."""
    scores = scores - scores.mean(0)
    return scores - scores.mean(1, keepdims=True)


def spread(scores: np.ndarray) -> float:
    return max(float(centred(scores).std()), _NO_SPREAD)


def matching(logits: np.ndarray, mix: np.ndarray, rounds: int = 200) -> np.ndarray:
    """The offsets that make `mix` the rows' mean probability, by Sinkhorn's iteration."""
    offsets = np.zeros(len(mix))
    for _ in range(rounds):
        gap = np.log(mix * len(logits)) - logsumexp(log_softmax(logits + offsets, 1), 0)
        offsets += gap
        if np.abs(gap).max() < 1e-3:
            break
    return offsets


def for_labels(count: int, mix: Sequence[float]) -> np.ndarray:
    """A row with fewer items has fewer positions, and those are alike."""
    return np.array(mix) if count == len(mix) else np.full(count, 1 / count)
