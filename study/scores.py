"""An exam's metrics, draw by draw."""

from collections.abc import Sequence
from statistics import fmean
from typing import Self

from pydantic import BaseModel

from sio.evaluation import Metric
from sio.evaluation.metrics import METRICS
from sio.evaluation.warnings import collapsed
from sio.storage.records import Record

_CONFIDENCE = Metric(
    "confidence",
    "Confidence",
    None,
    lambda r: fmean(max((v.probabilities or {}).values()) for v in r.variants),
)
_KEPT = [
    *map(METRICS.__getitem__, ("accuracy", "flip_rate", "self_inconsistency", "vote_accuracy")),
    _CONFIDENCE,
]


class Scores(BaseModel):
    by_draw: dict[str, list[float]]
    top_answer_share: float
    collapsed: bool

    def mean(self, metric: str) -> float:
        return fmean(self.by_draw[metric])

    @classmethod
    def pooled(cls, exams: Sequence[Self]) -> Self:
        """Several exams as one. A collapse in any of them counts."""
        return cls(
            by_draw={name: [v for exam in exams for v in exam.by_draw[name]] for name in exams[0].by_draw},
            top_answer_share=max(exam.top_answer_share for exam in exams),
            collapsed=any(exam.collapsed for exam in exams),
        )

    @classmethod
    def of(cls, draws: Sequence[Sequence[Record]], wrong: Sequence[Sequence[Record]] | None = None) -> Self:
        """`wrong` is the first few orders again, with mislabelled demonstrations."""
        by_draw = {metric.name: [metric.values(own).mean() for own in draws] for metric in _KEPT}
        if wrong is not None:
            orders, right = len(wrong[0][0].variants), METRICS["accuracy"].values
            led = [[r.model_copy(update={"variants": r.variants[:orders]}) for r in own] for own in draws]
            by_draw["demonstration_gain"] = [
                (right(a) - right(b)).mean() for a, b in zip(led, wrong, strict=True)
            ]
        records = [record for own in draws for record in own]
        return cls(
            by_draw={name: [float(f"{value:.6g}") for value in values] for name, values in by_draw.items()},
            top_answer_share=round(METRICS["top_answer_share"].values(records).mean(), 4),
            collapsed=collapsed(records),
        )
