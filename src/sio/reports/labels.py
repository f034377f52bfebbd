"""Tables of the answers that were given, and of rows for a person to check."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sio.evaluation.results import Comparison
from sio.inference.voting import voted_answer
from sio.reports.tables import Table, interval, number
from sio.storage.figures import NO_ANSWER, AnswerFigures
from sio.storage.records import Record

Confusion = Mapping[str, Mapping[str, float]]
MIXES = "Each label's share of the targets, and of the answers"
_MOST_MISTAKES, _MOST_IN_MATRIX = 10, 160
_MOST_ROWS, _LONGEST_TEXT = 6, 240


class Matrix(NamedTuple):
    answers: list[str]
    rows: dict[str, list[float]]
    """By target, each answer's share of its questions. Empty if there are too many to draw."""


def named(answer: str | None) -> str:
    return answer or "(no answer)"


def labels_table(answers: Mapping[str, AnswerFigures]) -> Table:
    """The lowest F1 first."""
    table = [["Label", "Of targets", "Of answers", "Recall", "95% interval", "Precision", "F1", "Questions"]]
    for name, own in sorted(answers.items(), key=lambda pair: 2 if pair[1].f1 is None else pair[1].f1):
        shares = map(number, (own.target_share, own.share.value, own.recall.value))
        scores = map(number, (own.precision, own.f1))
        table.append([named(name), *shares, interval(own.recall), *scores, str(own.recall.n or 0)])
    return table


def commonest(answers: Mapping[str, AnswerFigures]) -> list[tuple[str, AnswerFigures]]:
    given = [(_short(named(name)), own) for name, own in answers.items() if own.share.value is not None]
    return sorted(given, key=lambda pair: -(pair[1].share.value or 0))


def shares_table(answers: Mapping[str, AnswerFigures]) -> Table:
    rows = ([name, number(own.share.value), interval(own.share)] for name, own in commonest(answers))
    return [["Answer", "Share", "95% interval"], *rows]


def mixes_table(comparison: Comparison) -> Table:
    each = [own.answers for own in comparison.evaluations.values()]
    table = [["Label", "Targets", *comparison.evaluations]]
    for name in dict.fromkeys(name for own in each for name in own):
        due = next(own[name].target_share for own in each if name in own)
        shares = (own[name].share.value if name in own else 0 if own else None for own in each)
        table.append([named(name), number(due), *map(number, shares)])
    return table


def mistakes_table(confusion: Confusion) -> Table:
    cells = [
        (count, due, said) for due, row in confusion.items() for said, count in row.items() if said != due
    ]
    return [
        ["Target", "Answer", "Questions", "Share"],
        *(
            [due, named(said), f"{count:.1f}", f"{count / sum(confusion[due].values()):.0%}"]
            for count, due, said in sorted(cells, key=lambda cell: -cell[0])[:_MOST_MISTAKES]
        ),
    ]


def matrix(confusion: Confusion, answers: Sequence[str]) -> Matrix:
    used = [name for name in answers if name in confusion or any(name in row for row in confusion.values())]
    rows = {}
    for target in used if len(used) <= _MOST_IN_MATRIX else ():
        row = confusion.get(target, {})
        if target != NO_ANSWER:
            total = sum(row.values()) or 1
            rows[target] = [row.get(answer, 0) / total for answer in used]
    return Matrix(used, rows)


def rows_to_check(records: Sequence[Record]) -> Table:
    """Those that the variants disagree on most, then steady ones: a model can be steady and wrong."""
    flipped = sorted((r for r in records if r.flipped), key=lambda r: -(r.self_inconsistency or 0))
    flipped.sort(key=lambda r: sum(v.top_answer == voted_answer(r) for v in r.variants) / len(r.variants))
    steady: dict[str | None, Record] = {}
    for record in (record for record in records if not record.flipped):
        steady.setdefault(voted_answer(record), record)  # one for each answer
    table = [["Question", "Answers"]]
    for record in (*flipped[:_MOST_ROWS], *list(steady.values())[:_MOST_ROWS]):
        tops = [variant.top_answer for variant in record.variants]
        counted = (f"{_short(named(top))} ({tops.count(top)} of {len(tops)})" for top in dict.fromkeys(tops))
        table.append([_short(record.question), ", ".join(counted)])
    return table


def _short(text: str) -> str:
    """A question's own words often come last, after its passages."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} \N{HORIZONTAL ELLIPSIS} {text[-half:]}"
