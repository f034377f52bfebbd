"""Answers in the model's own words: a short span, or sentences that are compared by what they mean."""

from collections.abc import Sequence

from sio.answers import spans
from sio.answers.kinds.base import AnswerKind, Grade
from sio.answers.labels import fold


class SpanKind(AnswerKind):
    """A few words, matched as by SQuAD's exact match, with token F1 beside it."""

    def instruction(self) -> str:
        return "Answer with a short phrase, and nothing else."

    def extract(self, response: str) -> str | None:
        return spans.canonical(response) or None

    def texts_to_compare(self, a: str, b: str) -> list[tuple[str, str]] | None:
        return [] if spans.equivalent(a, b) else None

    def _matches(self, answer: str, target: str) -> bool:
        return spans.equivalent(answer, target)

    def _check(self, grade: Grade, text: str, targets: Sequence[str]) -> Grade:
        grade = super()._check(grade, text, targets)
        overlaps = [spans.token_f1(grade.answer, target) if grade.answer else 0.0 for target in targets]
        return grade._replace(overlap=max(overlaps, default=None))


class MeaningKind(AnswerKind):
    """What a response claims, without its citations.

    Only equal wording matches here, and `sio.meaning` compares the rest. The answer keeps its case, which
    tells that comparer what is a name.
    """

    def instruction(self) -> str:
        return "Answer in a sentence or two."

    def extract(self, response: str) -> str | None:
        return " ".join(response.split()) or None

    def distance(self, a: str, b: str) -> float:
        return float(not self._matches(a, b))

    def texts_to_compare(self, a: str, b: str) -> list[tuple[str, str]] | None:
        return [] if self._matches(a, b) else [(a, b)]

    def _matches(self, answer: str, target: str) -> bool:
        return fold(answer).removesuffix(".") == fold(target).removesuffix(".")
