"""From log-probs among the labels, [draws, questions, orders, labels], to each draw's metrics."""

from collections.abc import Sequence
from statistics import fmean
from typing import Self

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import one_hot

from sio.losses import generalized_jsd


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


def score(seen: Tensor, targets: Tensor, wrong: Tensor | None = None) -> Scores:
    """The metrics of `sio eval`. `wrong` is the first few orders again, with mislabelled demonstrations."""
    answers = seen.argmax(-1)
    right, votes = answers == targets[..., None], one_hot(answers, seen.shape[-1]).sum(-2)
    metrics = {
        "accuracy": right,
        "flip_rate": (answers != answers[..., :1]).any(-1),
        "self_inconsistency": generalized_jsd(seen.movedim(-2, 0)),
        # A tie goes to the likelier label: the mean probability is under one vote.
        "vote_accuracy": (votes + seen.exp().mean(-2)).argmax(-1) == targets,
        "confidence": seen.exp().amax(-1),
    }
    if wrong is not None:
        misled = wrong.argmax(-1) == targets[..., None]
        metrics["demonstration_gain"] = right[..., : wrong.shape[-2]].double() - misled.double()
    share, top = (votes.sum((0, 1)) / answers.numel()).max(0)
    by_draw = {name: values.double().flatten(1).mean(1).tolist() for name, values in metrics.items()}
    return Scores(
        by_draw={name: [float(f"{value:.6g}") for value in values] for name, values in by_draw.items()},
        top_answer_share=round(share.item(), 4),
        collapsed=bool(1 - share < 0.2 * (1 - (targets == top).double().mean())),
    )


def contextual_calibration(seen: Tensor, content_free: Tensor) -> Tensor:
    """Zhao et al. 2021: each prompt's probabilities, divided by their mean over inputs that say nothing."""
    return (seen - torch.logsumexp(content_free, 1, keepdim=True)).log_softmax(-1)


def batch_calibration(seen: Tensor) -> Tensor:
    """Zhou et al. 2024: each prompt's log-probs, less their mean over the questions that share it."""
    return (seen - seen.mean(1, keepdim=True)).log_softmax(-1)
