"""These are the tables of the answers that were given, and of rows for a person to check."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sio.evaluation.results import Comparison
from sio.reports.flips import summarise
from sio.reports.formatting import interval, number, percent, shorten
from sio.reports.tables import ESTIMATE_COLUMNS, Table, estimate_cells
from sio.storage.figures import NO_ANSWER, AnswerFigures, Estimate
from sio.storage.records import Record

Confusion = Mapping[str, Mapping[str, float]]
"""For each target, how many questions got each answer."""

CLASS_PROPORTIONS = "Each label's share of the targets, and of the answers"

_MAX_MISTAKES = 10
_MAX_MATRIX_LABELS = 160
_MAX_ROWS_TO_CHECK = 6
_MAX_TEXT_CHARACTERS = 240


class ConfusionMatrix(NamedTuple):
    answers: list[str]
    shares: dict[str, list[float]]
    """For each target, each answer's share of its questions. It is empty if there are too many to draw."""
    questions: dict[str, int]
    """How many questions have each target."""


def labels_table(answers: Mapping[str, AnswerFigures]) -> Table:
    """Returns each label's figures, the lowest F1 first."""
    table = [["Label", "Of targets", "Of answers", "Recall", "95% interval", "Precision", "F1", "Questions"]]
    for name in sorted(
        answers, key=lambda name: math.inf if answers[name].f1 is None else answers[name].f1 or 0
    ):
        label = answers[name]
        table.append(
            [
                _answer_name(name),
                number(label.target_share),
                number(label.share.value),
                number(label.recall.value),
                interval(label.recall),
                number(label.precision),
                number(label.f1),
                str(label.recall.n or 0),
            ]
        )
    return table


def commonest_answers(answers: Mapping[str, AnswerFigures]) -> list[tuple[str, Estimate]]:
    """Returns each answer with its share, the commonest first."""
    shares = [(_answer_name(name), answer.share) for name, answer in answers.items() if answer.share.n]
    return sorted(shares, key=lambda pair: pair[1].value or 0, reverse=True)


def shares_table(answers: Mapping[str, AnswerFigures]) -> Table:
    rows = [[name, *estimate_cells(share)] for name, share in commonest_answers(answers)]
    return [["Answer", "Share", *ESTIMATE_COLUMNS], *rows]


def proportions_table(comparison: Comparison) -> Table:
    """Returns each label's share of the targets, beside its share of each evaluation's answers."""
    by_evaluation = [compared.answers for compared in comparison.evaluations.values()]
    table = [["Label", "Targets", *comparison.evaluations, "Questions"]]
    for name in dict.fromkeys(name for answers in by_evaluation for name in answers):
        label = next(answers[name] for answers in by_evaluation if name in answers)
        shares = [number(_share_of(name, answers)) for answers in by_evaluation]
        table.append([_answer_name(name), number(label.target_share), *shares, str(label.share.n or 0)])
    return table


def mistakes_table(confusion: Confusion) -> Table:
    """Returns the commonest pairs of a target and a wrong answer."""
    mistakes = []
    for target, counts in confusion.items():
        mistakes += [(count, target, answer) for answer, count in counts.items() if answer != target]
    mistakes.sort(key=lambda mistake: mistake[0], reverse=True)

    table = [["Target", "Answer", "Share", "Questions with this target"]]
    for count, target, answer in mistakes[:_MAX_MISTAKES]:
        total = sum(confusion[target].values())
        table.append([_answer_name(target), _answer_name(answer), percent(count / total), f"{total:.0f}"])
    return table


def confusion_matrix(confusion: Confusion, answers: Sequence[str]) -> ConfusionMatrix:
    seen = {*confusion, *(answer for counts in confusion.values() for answer in counts)}
    matrix = ConfusionMatrix([name for name in answers if name in seen], {}, {})
    if len(matrix.answers) > _MAX_MATRIX_LABELS:
        return matrix
    for target in matrix.answers:
        if target != NO_ANSWER:
            counts = confusion.get(target, {})
            total = sum(counts.values())
            matrix.shares[target] = [counts.get(answer, 0) / (total or 1) for answer in matrix.answers]
            matrix.questions[target] = round(total)
    return matrix


def rows_to_check(records: Sequence[Record]) -> Table:
    """Returns a question that did not flip for each of a few answers, as a model can be steady and wrong."""
    by_answer: dict[str | None, list[str]] = {}
    for record in records:
        if len(by_answer) == _MAX_ROWS_TO_CHECK:
            break
        if not record.flipped:
            ((answer, count),) = Counter(variant.top_answer for variant in record.variants).most_common(1)
            question = shorten(summarise(record), _MAX_TEXT_CHARACTERS)
            cell = f"{_answer_name(answer)} ({count} of {len(record.variants)})"
            by_answer.setdefault(answer, [question, cell])
    return [["Question", "Answer"], *by_answer.values()]


def _answer_name(answer: str | None) -> str:
    return shorten(answer, _MAX_TEXT_CHARACTERS) if answer else "(no answer)"


def _share_of(name: str, answers: Mapping[str, AnswerFigures]) -> float | None:
    if name in answers:
        return answers[name].share.value
    return 0 if answers else None
