"""Scores are sio's metrics, kept question by question so that any two arms can be paired later."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from sio.evaluation.labels import f1_parts
from sio.evaluation.metrics import METRICS
from sio.evaluation.results import Evaluation
from sio.evaluation.warnings import collapsed
from sio.prompts.question import Question
from sio.storage.records import Record, VariantRecord
from study.plan import METRIC_TITLES
from study.results import JobScores

_SIGNIFICANT_DIGITS = 6


def score_evaluation(evaluation: Evaluation, questions: Sequence[Question]) -> JobScores:
    """The scores follow the order of `questions`. One that the evaluation left out has no values."""
    return _score_records(evaluation.records, questions)


def score_remedy(evaluation: Evaluation, name: str) -> JobScores:
    """An evaluation gives a remedy's figures only as a whole."""
    remedy = evaluation.remedies[name]
    figures = {"accuracy": remedy.accuracy.value, "remedy_flips": remedy.flips.value}
    values = {metric: [_rounded(value)] for metric, value in figures.items() if value is not None}
    return JobScores(values=values, collapsed=remedy.collapsed)


def score_labels(answers: Sequence[str | None], questions: Sequence[Question]) -> JobScores:
    """Scores a method that gives one label to each question."""
    records = [
        Record(
            question=question.text,
            key=question.key,
            target=question.target,
            form="label",
            variants=[VariantRecord(prompt="", answers=[answer])],
        )
        for question, answer in zip(questions, answers, strict=True)
    ]
    scores = _score_records(records, questions)
    scores.values = {name: scores.values[name] for name in ("accuracy", "top_answer_share")}
    return scores


def _score_records(records: Sequence[Record], questions: Sequence[Question]) -> JobScores:
    positions = {record.key: position for position, record in enumerate(records)}

    def by_question(by_record: np.ndarray) -> list[float | None]:
        return [
            _rounded(by_record[positions[question.key]]) if question.key in positions else None
            for question in questions
        ]

    measured = {name: METRICS[name].values(records) for name in METRIC_TITLES if name in METRICS}
    measured["confidence"] = np.array([_confidence(record) for record in records])
    del measured["macro_f1"]  # it is stored as its parts
    scores = JobScores(
        values={name: by_question(values) for name, values in measured.items() if not np.isnan(values).all()},
        collapsed=collapsed(records),
    )
    numerators, denominators = f1_parts(records).T
    if not np.isnan(denominators).all():
        scores.f1_parts = list(zip(by_question(numerators), by_question(denominators), strict=True))
    if any(question.cluster for question in questions):
        scores.clusters = [question.cluster for question in questions]
    return scores


def _confidence(record: Record) -> float:
    """The likeliest label's probability. A model that is unsure of everything is consistent for free."""
    highest = [max(variant.probabilities.values()) for variant in record.variants if variant.probabilities]
    return fmean(highest) if highest else math.nan


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
