"""What every comparer of free text does, whichever model is behind it."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_EMPHASIS = re.compile(r"(?<!\w)\*\*|\*\*(?!\w)|`")


class TextPair(NamedTuple):
    """Two answers to one question. The question may be a whole prompt, or empty."""

    question: str
    first: str
    second: str


class GradedText(NamedTuple):
    """A response, and the answers of which it must give one."""

    question: str
    response: str
    accepted: Sequence[str]


class Comparer(ABC):
    """Decides whether texts mean the same. A subclass sees each distinct case once, and no trivial one."""

    name: str
    false_difference_rate: float | None = None
    """The share of agreeing pairs that it called different on held-out data. None if not measured."""
    missed_difference_rate: float | None = None
    """The share of differing pairs that it called the same on held-out data. None if not measured."""
    measured_pairs: int | None = None
    """How many agreeing pairs `false_difference_rate` rests on."""

    def __init__(self) -> None:
        self._same: dict[TextPair, bool] = {}
        self._correct: dict[GradedText, bool] = {}

    def same_meaning(self, pairs: Sequence[TextPair]) -> list[bool]:
        """Says for each pair whether its texts give the same answer, whichever of them is first.

        >>> comparer.same_meaning([TextPair("How many moons has Mars?", "Two.", "Mars has 2 moons.")])
        [True]
        """
        keys = [TextPair(question, *sorted((first, second))) for question, first, second in pairs]
        pending = []
        for pair in dict.fromkeys(keys):
            first, second = normalise(pair.first), normalise(pair.second)
            if first == second or not first or not second:
                self._same[pair] = first == second
            elif pair not in self._same:
                pending.append(pair)
        if pending:
            self._same.update(zip(pending, self._compare(pending), strict=True))
        return [self._same[pair] for pair in keys]

    def is_correct(self, answers: Sequence[GradedText]) -> list[bool]:
        """Says for each response whether it gives one of the accepted answers.

        >>> comparer.is_correct([GradedText("Who wrote Emma?", "It is by Austen.", ["Jane Austen"])])
        [True]
        """
        keys = []
        for question, response, accepted in answers:
            keys.append(GradedText(question, response, tuple(filter(normalise, accepted))))
        pending = []
        for answer in dict.fromkeys(keys):
            response = normalise(answer.response)
            is_exact = response in map(normalise, answer.accepted)
            if is_exact or not response or not answer.accepted:
                self._correct[answer] = is_exact
            elif answer not in self._correct:
                pending.append(answer)
        if pending:
            self._correct.update(zip(pending, self._grade(pending), strict=True))
        return [self._correct[answer] for answer in keys]

    @abstractmethod
    def _compare(self, pairs: Sequence[TextPair]) -> list[bool]:
        """Compares pairs whose texts are neither blank nor equal."""

    @abstractmethod
    def _grade(self, answers: Sequence[GradedText]) -> list[bool]:
        """Grades responses that are neither blank nor equal to an accepted answer."""


def strip_markup(text: str) -> str:
    """Removes Markdown's emphasis, and gives quotation marks and accents one spelling."""
    return _EMPHASIS.sub("", unicodedata.normalize("NFC", text).translate(_PLAIN_QUOTES))


def normalise(text: str) -> str:
    """Drops case, spacing and a closing full stop. Other signs stay, as `-5` is not `5`."""
    return " ".join(strip_markup(text).casefold().split()).rstrip(". ")
