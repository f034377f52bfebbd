"""Answer rules. A task has one, shared by rewards, grading and flips."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from sio.answers import maths
from sio.answers.labels import label_key
from sio.support import functions
from sio.support.errors import UserError

_DECORATION = "\"'`*. "


class Grade(NamedTuple):
    answer: str | None  # canonical, so equal answers are equal strings; None if unparsable
    correct: bool
    formatted: bool
    checker_failed: bool = False


class Rule:
    """Normalised text: case, spacing and a final full stop do not count."""

    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.labels = labels

    def instruction(self) -> str:
        return "Answer as in the examples."

    def extract(self, response: str) -> str | None:
        """The one answer that a response gives, in canonical form."""
        return label_key(response).removesuffix(".").strip() or None

    def gold(self, cell: str) -> tuple[str, str] | None:
        """A target cell's answer, and the response that earns the full reward for it."""
        answer = self.extract(cell)
        return None if answer is None else (answer, cell)

    def grade(self, response: str, target: str | None, thinking: bool = False) -> Grade:
        """Only what follows a finished thought is graded."""
        _, closed, final = response.rpartition("</think>")
        if "<think>" in final or (thinking and not closed):
            return Grade(None, False, False)
        return self._grade(final.strip(), target)

    def _grade(self, response: str, target: str | None) -> Grade:
        answer = self.extract(response)
        return Grade(answer, answer is not None and answer == target, answer is not None)


class LabelRule(Rule):
    """The first line is a label, give or take case, quotes, emphasis and a full stop."""

    def instruction(self) -> str:
        return f"Label the text as one of: {', '.join(self.labels)}."

    def extract(self, response: str) -> str | None:
        line = label_key(response.strip().split("\n")[0])
        spelled = {label_key(label): label for label in self.labels}
        bare = {text: label for key, label in spelled.items() if (text := key.strip(_DECORATION))}
        return spelled.get(line) or (bare | spelled).get(line.strip(_DECORATION))


class JsonRule(Rule):
    """One JSON value, bare or in a code fence. Key order and spacing do not count."""

    def instruction(self) -> str:
        return "Answer with JSON, as in the examples."

    def extract(self, response: str) -> str | None:
        fenced = re.search(r"```(?:json)?(.*?)```", response, re.DOTALL)
        try:
            value = json.loads(fenced[1] if fenced else response, parse_float=_plain_number)
        except (ValueError, RecursionError):
            return None
        return json.dumps(value, sort_keys=True, ensure_ascii=False)


class MathRule(Rule):
    """See `maths.final_answer` for what is extracted, and `maths.canonical` for what is equal."""

    def instruction(self) -> str:
        return r"Solve the problem step by step, and put the final answer in \boxed{}."

    def extract(self, response: str) -> str | None:
        answer = maths.final_answer(response)
        return None if answer is None else maths.canonical(answer)

    def gold(self, cell: str) -> tuple[str, str] | None:
        if either := re.fullmatch(r"(\d+) or (\d+) \(both.*", cell):  # AIME 2022 II, problem 8
            return f"{int(either[1])} or {int(either[2])}", maths.boxed_solution(either[1])
        solution = maths.boxed_solution(cell)
        answer = self.extract(solution)
        return None if answer is None else (answer, solution)

    def _grade(self, response: str, target: str | None) -> Grade:
        answer, formatted = self.extract(response), maths.last_box(response) is not None
        if answer is None or target is None:
            return Grade(answer, False, formatted)
        same = maths.equivalent(answer, target)
        return Grade(target if same else answer, bool(same), formatted, checker_failed=same is None)


class FunctionRule(Rule):
    """The user's own function, from a response to its answer or None. It reads the targets too."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.function = name, functions.load(name)

    def extract(self, response: str) -> str | None:
        answer = self.function(response)
        if not isinstance(answer, str | None):
            raise UserError(f"The answer rule {self.name} must return text or None, not {answer!r}.")
        return answer


def make_rule(name: str, labels: Sequence[str] = ()) -> Rule:
    return RULES[name](labels) if name in RULES else FunctionRule(name)


def _plain_number(text: str) -> float | int:
    number = float(text)
    return int(number) if number.is_integer() else number


RULES: dict[str, type[Rule]] = {"text": Rule, "label": LabelRule, "json": JsonRule, "math": MathRule}
