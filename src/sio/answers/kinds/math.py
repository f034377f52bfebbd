"""Answers that are a number or a mathematical expression at the end of a worked solution."""

import re
from collections.abc import Sequence

from sio.answers import expressions, maths
from sio.answers.kinds.base import AnswerKind, Grade

_EITHER_ANSWER = re.compile(r"(\d{1,9}) or (\d{1,9}) \(both.*")  # AIME 2022 II, problem 8


class MathKind(AnswerKind):
    """`maths.final_answer` says what is extracted, and `expressions.equivalent` what is equal."""

    reads_citations = False

    def instruction(self) -> str:
        return r"Solve the problem step by step, and put the final answer in \boxed{}."

    def extract(self, response: str) -> str | None:
        answer = maths.final_answer(response)
        return None if answer is None else expressions.canonical(answer)

    def gold(self, cell: str) -> tuple[str, str] | None:
        if either := _EITHER_ANSWER.fullmatch(cell):
            return f"{int(either[1])} or {int(either[2])}", maths.boxed_solution(either[1])
        solution = maths.boxed_solution(cell)
        answer = self.extract(solution)
        return None if answer is None else (answer, solution)

    def _matches(self, answer: str, target: str) -> bool | None:
        return expressions.equivalent(answer, target)

    def _check(self, grade: Grade, text: str, targets: Sequence[str]) -> Grade:
        """Only a box is formatted. `6 cm` and `6` are one answer, unless the unit is what is wrong."""
        grade = super()._check(grade, text, targets)
        if grade.answer and not grade.correct:
            value = expressions.without_unit(grade.answer)
            if value not in map(expressions.without_unit, targets):
                grade = grade._replace(answer=value)
        return grade._replace(formatted=maths.last_box(text) is not None)
