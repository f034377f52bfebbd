"""Figures label by label. A question counts once, shared equally among its responses."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from sio.evaluation.intervals import estimate_mean
from sio.storage.figures import NO_ANSWER, AnswerFigures
from sio.storage.records import Record

_MOST_ANSWERS = 10


def recall_parts(records: Sequence[Record]) -> np.ndarray:
    """Each question's part of the labels' summed recall, and of their number: [questions, 2]."""
    shares = list(map(_scored, records))
    due = Counter(record.target for record, own in zip(records, shares, strict=True) if own)
    parts = np.full((len(records), 2), np.nan)
    for index, (record, own) in enumerate(zip(records, shares, strict=True)):
        if own and record.target is not None:
            parts[index] = own.get(record.target, 0) / due[record.target], 1 / due[record.target]
    return parts


def f1_parts(records: Sequence[Record]) -> np.ndarray:
    """The same for F1, which is twice a label's hits over the times that it is a target or an answer."""
    shares, named = list(map(_scored, records)), defaultdict[str | None, float](float)
    for record, own in zip(records, shares, strict=True):
        for label, share in [(record.target, 1), *own.items()] if own else ():
            named[label] += share
    parts = np.full((len(records), 2), np.nan)
    for index, (record, own) in enumerate(zip(records, shares, strict=True)):
        if own and record.target is not None:
            said = sum(share / named[label] for label, share in own.items() if label != NO_ANSWER)
            parts[index] = (
                2 * own.get(record.target, 0) / named[record.target],
                1 / named[record.target] + said,
            )
    return parts


def f1_bias(records: Sequence[Record]) -> float:
    """The jackknife's estimate. With few questions for each label, macro-F1 comes out too low."""
    parts, totals = [], defaultdict[str, np.ndarray](lambda: np.zeros(2))
    for record in records:
        if (own := _scored(record)) and (target := record.target):
            part = {label: np.array([0.0, share]) for label, share in own.items() if label != NO_ANSWER}
            parts.append(part | {target: np.array([2 * own.get(target, 0), 1 + own.get(target, 0)])})
            for label, counts in parts[-1].items():
                totals[label] += counts
    if len(parts) < 2:
        return 0.0
    scores = {label: hits / named for label, (hits, named) in totals.items()}
    summed, without = sum(scores.values()), []
    for part in parts:
        left = [own for label, counts in part.items() if (own := totals[label] - counts)[1] > 1e-9]
        change = sum(hits / named for hits, named in left) - sum(scores[label] for label in part)
        without.append((summed + change) / (len(scores) - len(part) + len(left)))
    return float((len(parts) - 1) * (np.mean(without) - summed / len(scores)))


def confusion(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """By target, how many questions got each answer."""
    rows = defaultdict[str, dict[str, float]](dict)
    for record in records:
        for answer, share in _scored(record).items():
            row = rows[record.target or ""]
            row[answer] = row.get(answer, 0) + share
    return dict(rows)


def study_answers(records: Sequence[Record], labels: Sequence[str] = ()) -> dict[str, AnswerFigures]:
    """Every label, in order. Of other answers the commonest few, and only if no question has a target."""
    shares, clusters = list(map(_shares, records)), [record.cluster for record in records]
    totals = defaultdict[str, float](float)
    for answer, share in (pair for own in shares for pair in own.items()):
        totals[answer] += share
    rows = confusion(records)
    if records[0].form == "label":
        names = list(dict.fromkeys([*labels, *sorted({*rows, *totals}, key=lambda name: (not name, name))]))
    else:
        names = sorted(totals, key=lambda name: -totals[name])[:_MOST_ANSWERS]
        names *= all(record.target is None for record in records)
    scored, figures = round(sum(sum(row.values()) for row in rows.values())), {}
    for name in names:
        given = [own.get(name, 0) if own else None for own in shares]
        found = figures[name] = AnswerFigures(share=estimate_mean(given, clusters))
        if scored and name != NO_ANSWER:
            row, said = rows.get(name, {}), sum(row.get(name, 0) for row in rows.values())
            hits, due = row.get(name, 0), round(sum(row.values()))
            found.recall = estimate_mean(
                [g if r.target == name else None for g, r in zip(given, records, strict=True)], clusters
            )
            found.target_share, found.precision = due / scored, hits / said if said else None
            found.f1 = 2 * hits / (due + said) if due + said else None
    return figures


def _shares(record: Record) -> dict[str, float]:
    answers = [answer or NO_ANSWER for variant in record.variants for answer in variant.not_refused]
    return {answer: count / len(answers) for answer, count in Counter(answers).items()}


def _scored(record: Record) -> dict[str, float]:
    return _shares(record) if record.form == "label" and record.target is not None else {}
