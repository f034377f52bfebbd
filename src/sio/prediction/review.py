"""Which rows go to a person, and what that buys where the right answers are known."""

from array import array
from typing import NamedTuple

import numpy as np

from sio.evaluation.intervals import estimate_mean
from sio.storage.evaluation import Estimate

_SHARES = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5)


class Reviewed(NamedTuple):
    """Of the labelled rows."""

    share: float
    accuracy: Estimate
    """Of those that are not reviewed."""
    errors: Estimate
    """The share of the wrong answers that are."""


class Ranking:
    """All that is held in memory of a row: 17 bytes."""

    def __init__(self) -> None:
        self._confidence, self._lots, self._correct = array("d"), array("q"), array("b")

    def add(self, confidence: float, lot: int, correct: bool | None) -> None:
        """`lot` breaks ties. Repeated rows have the same, so they are reviewed alike."""
        self._confidence.append(confidence)
        self._lots.append(lot)
        self._correct.append(-1 if correct is None else correct)

    def doubtful(self, share: float) -> np.ndarray:
        """The least confident rows. Always those with no answer, and never those as sure as any."""
        confidence, lots = np.asarray(self._confidence), np.asarray(self._lots)
        if not (count := round(share * len(confidence))):
            return confidence == 0
        last = np.lexsort((lots, confidence))[count - 1]
        below = (confidence < confidence[last]) | ((confidence == confidence[last]) & (lots <= lots[last]))
        return (confidence == 0) | (below & ((confidence < confidence.max()) | (share == 1)))

    def accuracy(self) -> Estimate | None:
        correct = np.asarray(self._correct)
        return estimate_mean(correct[correct >= 0]) if (correct >= 0).any() else None

    def tradeoff(self, asked: float) -> list[Reviewed]:
        correct, found = np.asarray(self._correct), {}
        for share in sorted({*_SHARES, asked}) if (correct >= 0).any() else ():
            sent, own = self.doubtful(share)[correct >= 0], correct[correct >= 0]
            found[sent.sum()] = Reviewed(
                float(sent.mean()), estimate_mean(own[~sent]), estimate_mean(sent[own == 0])
            )
        return list(found.values())
