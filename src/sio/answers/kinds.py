"""Answer rules. A task has one, shared by rewards, grading and flips."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from sio.answers import calls, expressions, fields, maths, spans
from sio.answers.calls import called_tool as called_tool
from sio.answers.labels import label_key
from sio.answers.verdicts import Verdicts
from sio.support import functions
from sio.support.errors import UserError

THOUGHTS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>", "<|channel|>final<|message|>"),  # gpt-oss: every channel but the final one
)
"""What opens a thought, and what ends it."""

_DECORATION = "\"'`*. "
_LETTERED = re.compile(r"\(?(\w)\**[.)](?:[\s*]++(?!(?:or|and|/) ?\(?\w\b).*)?")
_MANY_MARKS = re.compile(r"(?:[^\w\s\0-\x7f]|[\uff9e\uff9f]){100}")


class Grade(NamedTuple):
    answer: str | None  # canonical, so equal answers are equal strings; None if unparsable
    correct: bool
    formatted: bool
    checker_failed: bool = False
    overlap: float | None = None  # token F1, under the span rule
    right_fields: float | None = None  # their share, under the json rule


class AnswerKind:
    """Normalised text: case, spacing and a final full stop do not count."""

    thought_ends: tuple[str, ...] = ()
    """What else ends a thought, in this model's chat template."""

    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.labels = labels

    def instruction(self) -> str:
        return "Answer as in the examples."

    def extract(self, response: str) -> str | None:
        """The one answer that a response gives, in canonical form."""
        return _fold(response).removesuffix(".").strip() or None

    def gold(self, cell: str) -> tuple[str, str] | None:
        """A target cell's answer, and the response that earns the full reward for it."""
        answer = self.extract(cell)
        return None if answer is None else (answer, cell)

    def response(self, label: str) -> str:
        """The gold response that gives this label."""
        gold = self.gold(label)
        return label if gold is None else gold[1]

    def grade(
        self, response: str, target: str | None, thinking: bool = False, accepted: Sequence[str] = ()
    ) -> Grade:
        """Only what follows a finished thought is graded. `accepted` answers count as the target."""
        said = self._after_thought(response, thinking)
        answer = None if said is None else self.extract(said)
        targets = () if target is None else (target, *accepted)
        same = [answer is not None and self._same(answer, right) for right in targets]
        grade = Grade(target if any(same) else answer, any(same), answer is not None)
        return self._complete(grade._replace(checker_failed=None in same and not any(same)), said, targets)

    def _after_thought(self, response: str, thinking: bool) -> str | None:
        enders = (*(ender for _, ender in THOUGHTS), *self.thought_ends)
        start = max((response.rfind(end) + len(end) for end in enders if end and end in response), default=0)
        said = response[start:]
        if (thinking and not start) or any(opener in said for opener, _ in THOUGHTS):
            return None
        return said.strip().removesuffix("<|return|>").removesuffix("<|end|>").strip()

    def _same(self, answer: str, target: str) -> bool | None:
        """None if that cannot be decided."""
        return answer == target

    def _complete(self, grade: Grade, said: str | None, targets: Sequence[str]) -> Grade:
        return grade


class LabelKind(AnswerKind):
    """The first line is a label, give or take case, quotes, emphasis and a full stop."""

    def instruction(self) -> str:
        return f"Label the text as one of: {', '.join(self.labels)}."

    def extract(self, response: str) -> str | None:
        line = response.strip().split("\n")[0].strip()
        for exact in (line, line.strip(_DECORATION)):  # labels may differ in case alone
            if exact in self.labels:
                return exact
        line = _fold(line)
        spelled = {label_key(label): label for label in self.labels}
        bare = {text: label for key, label in spelled.items() if (text := key.strip(_DECORATION))}
        if label := spelled.get(line) or (bare | spelled).get(line.strip(_DECORATION)):
            return label
        lettered = _LETTERED.fullmatch(line.strip(_DECORATION))  # B) or (B), then perhaps the option's text
        return spelled.get(lettered[1]) if lettered else None


class VerdictKind(AnswerKind):
    """The label that a response settles on after its reasoning."""

    def __init__(self, labels: Sequence[str] = ()) -> None:
        super().__init__(labels)
        self.verdicts = Verdicts(labels)

    def instruction(self) -> str:
        return (
            "Reason briefly. Then end with the line `Verdict: <label>`, "
            f"where <label> is one of: {', '.join(self.labels)}."
        )

    def extract(self, response: str) -> str | None:
        return self.verdicts.find(response)

    def gold(self, cell: str) -> tuple[str, str] | None:
        answer = cell if cell in self.labels else self.extract(cell)
        return None if answer is None else (answer, f"Verdict: {answer}")


class SpanKind(AnswerKind):
    """A few words, matched as by SQuAD's exact match, with its token F1 beside it."""

    def instruction(self) -> str:
        return "Answer with a short phrase, and nothing else."

    def extract(self, response: str) -> str | None:
        return spans.normalise(response) or None

    def _complete(self, grade: Grade, said: str | None, targets: Sequence[str]) -> Grade:
        scores = (spans.token_f1(grade.answer, target) if grade.answer else 0.0 for target in targets)
        return grade._replace(overlap=max(scores, default=None))


class ToolKind(AnswerKind):
    """The tools called, with their arguments. A target that is a bare name accepts any arguments."""

    def instruction(self) -> str:
        return ""

    def extract(self, response: str) -> str | None:
        return calls.canonical_calls(response)

    def gold(self, cell: str) -> tuple[str, str] | None:
        name = cell.strip()
        if name.lower() != "none" and re.fullmatch(r"[\w.:/-]*\w", name):
            return name, json.dumps({"name": name, "arguments": {}}, ensure_ascii=False)
        return super().gold(cell) if name else None

    def _after_thought(self, response: str, thinking: bool) -> str | None:
        call = calls.CHANNEL_CALL.search(response)  # such a turn has no final channel
        return response[call.start() :] if call else super()._after_thought(response, thinking)

    def _same(self, answer: str, target: str) -> bool:
        return answer == target or set(calls.called_tools(answer)) == {target}


class JsonKind(AnswerKind):
    """One JSON value, bare or in a code fence. Key order and spacing do not count."""

    def instruction(self) -> str:
        return "Answer with JSON, as in the examples."

    def extract(self, response: str) -> str | None:
        return calls.canonical_json(response)

    def _complete(self, grade: Grade, said: str | None, targets: Sequence[str]) -> Grade:
        shares = (fields.share_right(grade.answer, target) for target in targets)
        return grade._replace(right_fields=max(shares, default=None))


class MathKind(AnswerKind):
    """See `maths.final_answer` for what is extracted, and `expressions.canonical` for what is equal."""

    def instruction(self) -> str:
        return r"Solve the problem step by step, and put the final answer in \boxed{}."

    def extract(self, response: str) -> str | None:
        answer = maths.final_answer(response)
        return None if answer is None else expressions.canonical(answer)

    def gold(self, cell: str) -> tuple[str, str] | None:
        if either := re.fullmatch(r"(\d{1,9}) or (\d{1,9}) \(both.*", cell):  # AIME 2022 II, problem 8
            return f"{int(either[1])} or {int(either[2])}", maths.boxed_solution(either[1])
        solution = maths.boxed_solution(cell)
        answer = self.extract(solution)
        return None if answer is None else (answer, solution)

    def _same(self, answer: str, target: str) -> bool | None:
        return expressions.equivalent(answer, target)

    def _complete(self, grade: Grade, said: str | None, targets: Sequence[str]) -> Grade:
        """Only a box is formatted. `6 cm` and `6` are one answer, unless the unit is what is wrong."""
        if grade.answer and not grade.correct:
            value = expressions.without_unit(grade.answer)
            if value not in map(expressions.without_unit, targets):
                grade = grade._replace(answer=value)
        return grade._replace(formatted=maths.last_box(said or "") is not None)


class FunctionKind(AnswerKind):
    """The user's own function, from a response to its answer or None. It reads the targets too."""

    def __init__(self, name: str) -> None:
        super().__init__()
        functions.load(name)
        self.name = name

    def extract(self, response: str) -> str | None:
        answer = functions.call(self.name, response)
        if not isinstance(answer, str | None):
            raise UserError(f"The answer rule {self.name} must return text or None, not {answer!r}.")
        return answer


def make_answer_kind(name: str, labels: Sequence[str] = ()) -> AnswerKind:
    return ANSWER_KINDS[name](labels) if name in ANSWER_KINDS else FunctionKind(name)


def _fold(text: str) -> str:
    """Unicode sorts a run of accents in quadratic time, so a joiner breaks up any absurdly long one."""
    return label_key(_MANY_MARKS.sub("\\g<0>\N{COMBINING GRAPHEME JOINER}", text))


ANSWER_KINDS: dict[str, type[AnswerKind]] = {
    "text": AnswerKind,
    "label": LabelKind,
    "json": JsonKind,
    "math": MathKind,
    "span": SpanKind,
    "tool": ToolKind,
    "verdict": VerdictKind,
}
