"""Answers that are one JSON value."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sio.answers import fields
from sio.answers.citations import cite_as_shown, read_citations
from sio.answers.json_values import canonical_json, dump
from sio.answers.kinds.base import AnswerKind, Grade, ungraded
from sio.answers.references import NO_ITEMS, ShownItems

_CITATION_KEY = re.compile(
    r"citations?|(?:cited_|supporting_)?(?:source|reference|passage|document|doc)(?:s|_numbers?)?",
    re.IGNORECASE,
)


class JsonKind(AnswerKind):
    """One JSON value, bare or in a code fence. Key order and spacing do not count.

    Values are compared exactly, so citations in them are renumbered and never removed.
    """

    def instruction(self) -> str:
        return "Answer with JSON, as in the examples."

    def extract(self, response: str) -> str | None:
        return canonical_json(response)

    def write(self, answer: str, shown: ShownItems = NO_ITEMS) -> str:
        return _rewrite_citations(answer, lambda text: cite_as_shown(text, shown)) if shown.order else answer

    def _read(self, text: str, shown: ShownItems, targets: Sequence[str]) -> Grade:
        answer = self.extract(text)
        if answer is None or not shown.order:
            return ungraded(answer)
        items: set[int] = set()

        def to_given(text: str) -> str:
            cited = read_citations(text, shown)
            items.update(cited.items)
            return cited.renumbered

        answer = _rewrite_citations(answer, to_given)
        return ungraded(answer)._replace(citations=tuple(sorted(items)))

    def _check(self, grade: Grade, text: str, targets: Sequence[str]) -> Grade:
        grade = super()._check(grade, text, targets)
        shares = [fields.share_right(grade.answer, target) for target in targets]
        return grade._replace(right_fields=max(shares, default=None))


def _rewrite_citations(answer: str, renumber: Callable[[str], str]) -> str:
    with suppress(RecursionError):
        return dump(_rewrite("", json.loads(answer), renumber))
    return answer


def _rewrite(key: str, value: Any, renumber: Callable[[str], str]) -> Any:
    """A bare number is a citation only under a key that says so. `"sources": 2` may be a count."""
    if isinstance(value, dict):
        return {name: _rewrite(name, inner, renumber) for name, inner in value.items()}
    if isinstance(value, str):
        return renumber(value)
    holds_citations = _CITATION_KEY.fullmatch(key)
    if isinstance(value, list):
        entries = [_rewrite(key.removesuffix("s"), inner, renumber) for inner in value]
        were_renumbered = holds_citations and all(_is_reference(entry) for entry in entries)
        return (
            sorted(entries, key=lambda entry: (len(str(entry)), str(entry))) if were_renumbered else entries
        )
    if holds_citations and type(value) is int and not key.endswith("s"):
        return int(renumber(f"[{value}]").strip("[]"))
    return value


def _is_reference(entry: Any) -> bool:
    return isinstance(entry, int | str) and bool(re.fullmatch(r"\D{0,12}\d{1,4}\]?", str(entry)))
