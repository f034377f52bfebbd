"""This module gives figures label by label. A question counts once, shared equally among its replies."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from sio.evaluation import clusters_of
from sio.evaluation.intervals import estimate_mean
from sio.storage.figures import NO_ANSWER, AnswerFigures
from sio.storage.records import Record

_MAX_ANSWERS = 10
_ROUNDING_ERROR = 1e-9

Shares = dict[str, float]
"""The share of a question's replies that give each answer."""


def recall_parts(records: Sequence[Record]) -> np.ndarray:
    """Returns each question's part of the labels' summed recall, and of their number, as [questions, 2]."""
    graded = _graded_questions(records)
    support = Counter(target for target, _ in graded.values())
    parts = np.full((len(records), 2), np.nan)
    for index, (target, shares) in graded.items():
        parts[index] = shares.get(target, 0) / support[target], 1 / support[target]
    return parts


def f1_parts(records: Sequence[Record]) -> np.ndarray:
    """Does the same for F1: twice a label's true positives, over its mentions as a target or an answer."""
    graded = _graded_questions(records)
    mentions: dict[str, float] = defaultdict(float)
    for target, shares in graded.values():
        mentions[target] += 1
        for label, share in shares.items():
            mentions[label] += share
    parts = np.full((len(records), 2), np.nan)
    for index, (target, shares) in graded.items():
        as_answer = sum(share / mentions[label] for label, share in shares.items() if label != NO_ANSWER)
        parts[index] = 2 * shares.get(target, 0) / mentions[target], 1 / mentions[target] + as_answer
    return parts


def f1_bias(records: Sequence[Record]) -> float:
    """Estimates by the jackknife how far macro-F1 is off. It is too low with few questions for each label."""
    fractions = [_f1_fractions(target, shares) for target, shares in _graded_questions(records).values()]
    if len(fractions) < 2:
        return 0.0
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for by_label in fractions:
        for label, fraction in by_label.items():
            totals[label] += fraction
    scores = {label: numerator / denominator for label, (numerator, denominator) in totals.items()}
    summed = sum(scores.values())

    leave_one_out = []
    for by_label in fractions:
        remainders = [totals[label] - fraction for label, fraction in by_label.items()]
        new_scores = [top / bottom for top, bottom in remainders if bottom > _ROUNDING_ERROR]
        change = sum(new_scores) - sum(scores[label] for label in by_label)
        leave_one_out.append((summed + change) / (len(scores) - len(by_label) + len(new_scores)))
    return float((len(fractions) - 1) * (np.mean(leave_one_out) - summed / len(scores)))


def confusion(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """Returns for each target how many questions got each answer."""
    rows: dict[str, dict[str, float]] = {}
    for target, shares in _graded_questions(records).values():
        row = rows.setdefault(target, {})
        for answer, share in shares.items():
            row[answer] = row.get(answer, 0) + share
    return rows


def study_answers(records: Sequence[Record], labels: Sequence[str] = ()) -> dict[str, AnswerFigures]:
    """Returns the figures of every label, in order.

    Where answers are not labels, it gives the commonest few, and only if no question has a target.
    """
    shares_by_question = [_answer_shares(record) for record in records]
    clusters = clusters_of(records)
    rows = confusion(records)
    figures = {}
    for name in _answers_to_list(records, shares_by_question, labels):
        given = [shares.get(name, 0) if shares else None for shares in shares_by_question]
        figures[name] = AnswerFigures(share=estimate_mean(given, clusters))
        if rows and name != NO_ANSWER:
            recalls = [
                share if record.target == name else None for share, record in zip(given, records, strict=True)
            ]
            figures[name].recall = estimate_mean(recalls, clusters)
            _add_precision_and_f1(figures[name], name, rows)
    return figures


def _answers_to_list(
    records: Sequence[Record], shares_by_question: Sequence[Shares], labels: Sequence[str]
) -> list[str]:
    totals: dict[str, float] = defaultdict(float)
    for shares in shares_by_question:
        for answer, share in shares.items():
            totals[answer] += share
    if records[0].form == "label":
        targets = {target for target, _ in _graded_questions(records).values()}
        seen = sorted({*targets, *totals}, key=lambda name: (name == NO_ANSWER, name))
        return list(dict.fromkeys([*labels, *seen]))
    if any(record.target is not None for record in records):
        return []
    return sorted(totals, key=lambda name: -totals[name])[:_MAX_ANSWERS]


def _add_precision_and_f1(figures: AnswerFigures, label: str, rows: Mapping[str, Shares]) -> None:
    questions = round(sum(sum(row.values()) for row in rows.values()))
    true_positives = rows.get(label, {}).get(label, 0)
    support = round(sum(rows.get(label, {}).values()))
    predicted = sum(row.get(label, 0) for row in rows.values())
    figures.target_share = support / questions
    figures.precision = true_positives / predicted if predicted else None
    figures.f1 = 2 * true_positives / (support + predicted) if support + predicted else None


def _f1_fractions(target: str, shares: Shares) -> dict[str, np.ndarray]:
    """Returns what one question adds to the numerator and the denominator of each label's F1."""
    fractions = {label: np.array([0.0, share]) for label, share in shares.items() if label != NO_ANSWER}
    share_right = shares.get(target, 0)
    fractions[target] = np.array([2 * share_right, 1 + share_right])
    return fractions


def _answer_shares(record: Record) -> Shares:
    """An answer that is right without being the target, such as an identical item, counts as the target."""
    answers = [answer for variant in record.variants for answer in variant.not_refused]
    names = [(record.target if record.is_correct(answer) else answer) or NO_ANSWER for answer in answers]
    return {name: count / len(names) for name, count in Counter(names).items()}


def _graded_questions(records: Sequence[Record]) -> dict[int, tuple[str, Shares]]:
    """Returns by its index the target and answers of each question that has a label for a target."""
    graded = {}
    for index, record in enumerate(records):
        if record.form == "label" and record.target is not None and record.not_refused:
            graded[index] = record.target, _answer_shares(record)
    return graded
