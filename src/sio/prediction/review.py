"""Chooses the rows that go to a person, and shows what that buys where the right answers are known."""

from array import array
from typing import NamedTuple

import numpy as np

from sio.evaluation.intervals import estimate_mean
from sio.storage.figures import Estimate

_SHARES_SHOWN = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5)
_NO_TARGET = -1


class ReviewTradeoff(NamedTuple):
    """What reviewing a share of the labelled rows would give."""

    share: float
    accuracy: Estimate
    """The accuracy on the rows that are not reviewed."""
    errors: Estimate
    """The share of the wrong answers that are reviewed."""


class ReviewQueue:
    """Ranks rows by confidence. Its 18 bytes for each are all of a row that stays in memory."""

    def __init__(self) -> None:
        self._confidences = array("d")
        self._required = array("b")
        self._tie_breakers = array("q")
        self._correct = array("b")

    def add(self, confidence: float, needs_review: bool, tie_breaker: int, correct: bool | None) -> None:
        """Repeated rows have the same `tie_breaker`, so they are treated alike."""
        self._confidences.append(confidence)
        self._required.append(needs_review)
        self._tie_breakers.append(tie_breaker)
        self._correct.append(_NO_TARGET if correct is None else correct)

    def marks(self, share: float) -> np.ndarray:
        """Marks every row that needs review, and then the least confident until `share` of all are marked.

        A row that is as confident as any other is not marked for that.
        """
        required = np.asarray(self._required, bool)
        confidences = np.where(required, 0.0, self._confidences)
        tie_breakers = np.asarray(self._tie_breakers)
        count = round(share * len(confidences))
        if not count:
            return required
        last = np.lexsort((tie_breakers, confidences))[count - 1]
        ties_with_last = (confidences == confidences[last]) & (tie_breakers <= tie_breakers[last])
        marked = (confidences < confidences[last]) | ties_with_last
        if share < 1:
            marked &= confidences < confidences.max()
        return required | marked

    def accuracy(self) -> Estimate | None:
        correct = np.asarray(self._correct)
        labelled = correct != _NO_TARGET
        return estimate_mean(correct[labelled]) if labelled.any() else None

    def tradeoff(self, chosen_share: float) -> list[ReviewTradeoff]:
        labelled = np.asarray(self._correct) != _NO_TARGET
        if not labelled.any():
            return []
        correct = np.asarray(self._correct)[labelled]
        by_count = {}  # shares that mark the same rows are shown once
        for share in sorted({*_SHARES_SHOWN, chosen_share}):
            marked = self.marks(share)[labelled]
            by_count[marked.sum()] = ReviewTradeoff(
                share=float(marked.mean()),
                accuracy=estimate_mean(correct[~marked]),
                errors=estimate_mean(marked[correct == 0]),
            )
        return list(by_count.values())
