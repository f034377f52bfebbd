"""Answers that rank a list's items. The canonical form is `[2] > [1] > [3]`, in item space."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from sio.answers.json_values import as_list, dump, load_value
from sio.answers.kinds.base import AnswerKind, Grade, ungraded
from sio.answers.rank_measures import borda, kendall_distance, ndcg
from sio.answers.rankings import find_ranking, write_ranking
from sio.answers.references import NO_ITEMS, ShownItems

_RELEVANCE_COLUMN = re.compile(r"relevan|grade|score|gain|qrel", re.IGNORECASE)
_RANKING_COLUMN = re.compile(r"ranking|order|permutation", re.IGNORECASE)
_TOP_GRADE = 4
"""Relevance is seldom graded higher, so distinct numbers that go beyond this are a ranking."""


class RankingKind(AnswerKind):
    """A ranking, which may be partial. It is correct if its top item is a best one.

    A target is a ranking too, or each item's relevance, whose canonical form is `{"relevance": [0, 2, 1]}`.
    """

    def instruction(self) -> str:
        return "Rank the items from best to worst, in the form [2] > [1] > [3], and write nothing else."

    def extract(self, response: str) -> str | None:
        return self._read(response, NO_ITEMS, ()).answer

    def read_targets(self, cells: Sequence[str], column: str = "") -> list[str]:
        """`[2, 0, 1]` may be a ranking or relevance grades, but a column is all one or the other."""
        lists = {cell: numbers for cell in cells if (numbers := _numbers(cell))}
        if _are_grades(list(lists.values()), column):
            spelled = {cell: dump({"relevance": numbers}) for cell, numbers in lists.items()}
        else:
            first = 0 if any(0 in numbers for numbers in lists.values()) else 1
            spelled = {
                cell: write_ranking([int(n) - first for n in numbers]) for cell, numbers in lists.items()
            }
        return [spelled.get(cell, cell) for cell in cells]

    def gold(self, cell: str) -> tuple[str, str] | None:
        [cell] = self.read_targets([cell])
        grades = _stated_grades(cell)
        target = dump({"relevance": grades}) if grades else self.extract(cell)
        return None if target is None else (target, self.write(target))

    def ranked_items(self, answer: str) -> list[int]:
        """Returns the items of a canonical answer or target, best first, counted from 0."""
        if not answer.startswith("{"):
            return [int(number) - 1 for number in re.findall(r"\d+", answer)]
        grades = json.loads(answer)["relevance"]
        return sorted(range(len(grades)), key=lambda item: -grades[item])

    def outcome(self, answer: str) -> str:
        return write_ranking(self.ranked_items(answer)[:1])

    def distance(self, a: str, b: str) -> float:
        return kendall_distance(self.ranked_items(a), self.ranked_items(b))

    def combine(self, answers: Sequence[str], shown: ShownItems = NO_ITEMS) -> str | None:
        return write_ranking(borda([self.ranked_items(answer) for answer in answers])) or None

    def write(self, answer: str, shown: ShownItems = NO_ITEMS) -> str:
        items = self.ranked_items(answer)
        if not shown.order:
            return write_ranking(items)
        return write_ranking([shown.position_of[i] for i in items if i < len(shown.order)], shown.positions)

    def _read(self, text: str, shown: ShownItems, targets: Sequence[str]) -> Grade:
        ranking = find_ranking(text, shown)
        return ungraded(write_ranking(ranking) if ranking else None)._replace(ranking=ranking)

    def _check(self, grade: Grade, text: str, targets: Sequence[str]) -> Grade:
        ranking = grade.ranking or ()
        relevances = [self._relevance(target) for target in targets]
        best_items = {i for grades in relevances for i in _best_items(grades)}
        ndcgs = [value for grades in relevances if (value := ndcg(ranking, grades)) is not None]
        return grade._replace(
            correct=bool(ranking) and ranking[0] in best_items, ndcg=max(ndcgs, default=None)
        )

    def _relevance(self, target: str) -> list[float]:
        """In a target ranking of n items, the best has relevance n and the worst has 1."""
        if target.startswith("{"):
            return json.loads(target)["relevance"]
        items = self.ranked_items(target)
        grades = {item: len(items) - rank for rank, item in enumerate(items)}
        return [grades.get(item, 0) for item in range(max(items, default=-1) + 1)]


def _best_items(grades: Sequence[float]) -> list[int]:
    best = max(grades, default=0)
    return [item for item, grade in enumerate(grades) if grade == best]


def _numbers(cell: str) -> list[float]:
    """Returns the numbers of a cell that is a number or a list of them, and nothing for any other cell."""
    with suppress(ValueError):
        values = as_list(load_value(cell))
        if all(isinstance(value, int | float) and abs(value) < float("inf") for value in values):
            return [int(value) if isinstance(value, bool) else value for value in values]
    return []


def _stated_grades(cell: str) -> list[float]:
    with suppress(ValueError):
        match load_value(cell):
            case {"relevance": list(grades)}:
                return _numbers(dump(grades))
    return []


def _are_grades(lists: Sequence[Sequence[float]], column: str) -> bool:
    numbers = [number for values in lists for number in values]
    if any(len(set(values)) < len(values) for values in lists):
        return True
    if any(not isinstance(number, int) or number < 0 for number in numbers):
        return True
    if _RANKING_COLUMN.search(column) or all(len(values) == 1 for values in lists):
        return False
    return bool(_RELEVANCE_COLUMN.search(column)) or (0 in numbers and max(numbers) <= _TOP_GRADE)
