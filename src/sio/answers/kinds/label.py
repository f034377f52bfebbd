"""Answers that are one of a fixed set of labels, given at once or as a verdict after reasoning.

A label may name a position, as a judge's `A` and `B` do. It is then mapped to the item that stood there.
"""

import re
from collections import Counter
from collections.abc import Sequence

from sio.answers.citations import read_citations
from sio.answers.kinds.base import AnswerKind, Grade, ungraded
from sio.answers.labels import fold, label_key
from sio.answers.references import NO_ITEMS, ShownItems
from sio.answers.verdicts import VerdictParser, tie_label

_DECORATION = "\"'`*. "
# `B)` or `(B)`, and then perhaps the option's text, but not `or (C)`.
_LETTERED = re.compile(r"\(?(\w)\**[.)](?:[\s*]++(?!(?:or|and|/) ?\(?\w\b).*)?")


class LabelKind(AnswerKind):
    """The first line is a label, give or take case, quotes, emphasis and a full stop."""

    def instruction(self) -> str:
        return f"Label the text as one of: {', '.join(self.labels)}."

    def extract(self, response: str) -> str | None:
        line = response.strip().split("\n")[0].strip()
        for exact in (line, line.strip(_DECORATION)):  # labels may differ in case alone
            if exact in self.labels:
                return exact

        line = fold(line)
        bare_line = line.strip(_DECORATION)
        by_key = {label_key(label): label for label in self.labels}
        by_bare_key = {
            key.strip(_DECORATION): label for key, label in by_key.items() if key.strip(_DECORATION)
        }
        if label := by_key.get(line) or by_key.get(bare_line) or by_bare_key.get(bare_line):
            return label
        lettered = _LETTERED.fullmatch(bare_line)
        return by_key.get(lettered[1]) if lettered else None

    def combine(self, answers: Sequence[str], shown: ShownItems = NO_ITEMS) -> str | None:
        return combine_labels(answers, self.labels, shown) if shown.positions else super().combine(answers)

    def write(self, answer: str, shown: ShownItems = NO_ITEMS) -> str:
        return shown.to_shown(answer, self.labels)

    def _read(self, text: str, shown: ShownItems, targets: Sequence[str]) -> Grade:
        label = self.extract(text)
        if label is None and shown.order and not shown.positions:  # as in `yes [2]`
            cited = read_citations(text, shown)
            return ungraded(self.extract(cited.claim))._replace(citations=cited.items or None)
        return read_label(label, self.labels, shown, targets)


class VerdictKind(AnswerKind):
    """The label that a response settles on after its reasoning."""

    def __init__(self, labels: Sequence[str] = ()) -> None:
        super().__init__(labels)
        self._parser = VerdictParser(labels)

    def instruction(self) -> str:
        return (
            "Reason briefly. Then end with the line `Verdict: <label>`, "
            f"where <label> is one of: {', '.join(self.labels)}."
        )

    def extract(self, response: str) -> str | None:
        return self._parser.find(response)

    def gold(self, cell: str) -> tuple[str, str] | None:
        answer = cell if cell in self.labels else self.extract(cell)
        return None if answer is None else (answer, f"Verdict: {answer}")

    def combine(self, answers: Sequence[str], shown: ShownItems = NO_ITEMS) -> str | None:
        return combine_labels(answers, self.labels, shown)

    def write(self, answer: str, shown: ShownItems = NO_ITEMS) -> str:
        return self.response(shown.to_shown(answer, self.labels))

    def _read(self, text: str, shown: ShownItems, targets: Sequence[str]) -> Grade:
        return read_label(self.extract(text), self.labels, shown, targets)


def read_label(label: str | None, labels: Sequence[str], shown: ShownItems, targets: Sequence[str]) -> Grade:
    """Takes a label that may name a position into item space."""
    if label is None:
        return ungraded(None)
    return ungraded(shown.to_given(label, targets[0] if targets else None, labels))


def combine_labels(answers: Sequence[str], labels: Sequence[str], shown: ShownItems) -> str | None:
    """Returns the commonest label. If two are equally common, it is the tie label, or else the earlier."""
    leaders = Counter(answers).most_common(2)
    if not leaders:
        return None
    is_split = len(leaders) > 1 and leaders[0][1] == leaders[1][1]
    tie = tie_label(labels)
    if tie is None and list(shown.positions) == ["A", "B"] and "C" in labels:  # as in MT-Bench
        tie = "C"
    return tie if is_split and tie else leaders[0][0]
