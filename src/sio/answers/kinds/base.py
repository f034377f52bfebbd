"""What every kind of answer can do: read a response, grade it, and compare, combine and write answers."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sio.answers.citations import cite_as_shown, read_citations
from sio.answers.labels import fold
from sio.answers.references import NO_ITEMS, ShownItems
from sio.answers.thoughts import after_thought


class Grade(NamedTuple):
    """What one response answers, and whether that is right. Items count from 0, in the order given."""

    answer: str | None
    """The whole answer in canonical form, so that equal answers are equal strings. None if unparsable."""
    correct: bool
    formatted: bool
    """Whether the response earns the format reward."""
    checker_failed: bool = False
    """Whether the math checker could not decide, which counts as wrong."""
    overlap: float | None = None
    """A span's token F1 against the closest target."""
    right_fields: float | None = None
    """The share of a JSON answer's fields that are right."""
    citations: tuple[int, ...] | None = None
    """The items that the response cites, sorted. None if there is no list, or the kind reads no citations."""
    ranking: tuple[int, ...] | None = None
    """The items that a ranking names, best first."""
    ndcg: float | None = None
    """A ranking's nDCG@10 against its target."""


UNPARSABLE = Grade(None, correct=False, formatted=False)


class AnswerKind:
    """The `text` kind, and the base of the others. Case, spacing and a final full stop do not count.

    An answer is canonical text in item space: it refers to items as the order given numbers them. A subclass
    overrides `extract`, and `_read` too if its answers refer to items in a way of their own.
    """

    reads_citations = True

    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.labels = labels

    def instruction(self) -> str:
        """Returns the instruction for a task that has none of its own."""
        return "Answer as in the examples."

    def extract(self, response: str) -> str | None:
        """Returns the one answer that a response gives, in canonical form, without regard to any order."""
        return fold(response).removesuffix(".").strip() or None

    def read_targets(self, cells: Sequence[str], column: str = "") -> list[str]:
        """Spells out the cells of a target column, where one alone would be ambiguous, ready for `gold`."""
        return list(cells)

    def gold(self, cell: str) -> tuple[str, str] | None:
        """Returns a target cell's answer, and the response that earns the full reward for it."""
        answer = self.extract(cell)
        return None if answer is None else (answer, cell)

    def response(self, label: str) -> str:
        """Returns the gold response that gives this label."""
        gold = self.gold(label)
        return label if gold is None else gold[1]

    def grade(
        self,
        response: str,
        target: str | None,
        thinking: bool = False,
        accepted: Sequence[str] = (),
        shown: ShownItems = NO_ITEMS,
    ) -> Grade:
        """Reads a response and grades it.

        Args:
            response: What the model wrote. Only what follows its last thought is read.
            target: The right answer, as `gold` returns it, or None if it is not known.
            thinking: Whether the chat template opened a thought, which the response must close.
            accepted: Other right answers. A response that gives one is recorded as giving the target.
            shown: The order that the model saw. The target and the result are in the order given.

        >>> AnswerKind().grade("Blue [2].", "blue", shown=ShownItems((1, 0), ("a", "b"))).citations
        (0,)
        """
        text = self._after_thought(response, thinking)
        targets = () if target is None else (target, *accepted)
        grade = UNPARSABLE if text is None else self._read(text, shown, targets)
        return self._check(grade, text or "", targets)

    def outcome(self, answer: str) -> str:
        """Returns the part of an answer whose change counts as a flip."""
        return answer

    def distance(self, a: str, b: str) -> float:
        """Returns how far apart two answers are, from 0 to 1."""
        return float(a != b)

    def texts_to_compare(self, a: str, b: str) -> list[tuple[str, str]] | None:
        """Returns the pairs of free texts that must each mean the same for two answers to agree.

        The list is empty if the answers surely agree. None means that they surely differ.
        """
        return [] if a == b else None

    def combine(self, answers: Sequence[str], shown: ShownItems = NO_ITEMS) -> str | None:
        """Merges the answers of several orders, starting with the order given. None if there are none.

        The commonest answer wins, and the earliest of those that are equally common.
        """
        return Counter(answers).most_common(1)[0][0] if answers else None

    def write(self, answer: str, shown: ShownItems = NO_ITEMS) -> str:
        """Returns a response that gives this answer to a prompt with the order `shown`."""
        response = self.response(answer)
        return cite_as_shown(response, shown) if self.reads_citations else response

    def _after_thought(self, response: str, thinking: bool) -> str | None:
        return after_thought(response, thinking)

    def _read(self, text: str, shown: ShownItems, targets: Sequence[str]) -> Grade:
        """Reads a response's final text into item space."""
        if not (self.reads_citations and shown.order):
            return ungraded(self.extract(text))
        cited = read_citations(text, shown)
        answer = self.extract(cited.claim)
        if cited.items and self.extract(cited.renumbered) in targets:  # the target has citations of its own
            answer = self.extract(cited.renumbered)
        return ungraded(answer)._replace(citations=cited.items)

    def _check(self, grade: Grade, text: str, targets: Sequence[str]) -> Grade:
        """Fills in how right an answer is. `targets` holds the target, and then the accepted answers."""
        if grade.answer is None:
            return grade
        matches = [self._matches(grade.answer, target) for target in targets]
        if any(matches):
            return grade._replace(answer=targets[0], correct=True)
        return grade._replace(checker_failed=None in matches)

    def _matches(self, answer: str, target: str) -> bool | None:
        """Says whether an answer is the target. None means that this could not be decided."""
        return answer == target


def ungraded(answer: str | None) -> Grade:
    """Returns the grade of an answer that has not been compared with a target."""
    return Grade(answer, correct=False, formatted=answer is not None)
