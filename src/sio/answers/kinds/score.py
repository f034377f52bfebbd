"""Answers that are a score, which a judge gives after its reasoning."""

from collections.abc import Sequence
from decimal import Decimal

from sio.answers.kinds.base import AnswerKind
from sio.answers.references import NO_ITEMS, ShownItems
from sio.answers.scores import find_score, format_score

_DECIMALS_OF_A_MEAN = 4


class ScoreKind(AnswerKind):
    """A number, which `float` can read. Its scale is not part of it, so `8/10` is 8."""

    reads_citations = False

    def instruction(self) -> str:
        return "Reason briefly. Then end with the line `Score: <number>`."

    def extract(self, response: str) -> str | None:
        return find_score(response)

    def gold(self, cell: str) -> tuple[str, str] | None:
        score = self.extract(cell)
        return None if score is None else (score, f"Score: {score}")

    def combine(self, answers: Sequence[str], shown: ShownItems = NO_ITEMS) -> str | None:
        """Returns the mean."""
        if len(set(answers)) <= 1:
            return super().combine(answers)
        mean = sum(map(Decimal, answers), Decimal()) / len(answers)
        return format_score(round(mean, _DECIMALS_OF_A_MEAN))
