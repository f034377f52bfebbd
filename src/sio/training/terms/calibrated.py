"""Distributional Inconsistency over a choice task's labels, against a reference with its label bias removed.

A few-shot model favours one label whatever the question is. If it is made consistent around that bias, it
gives that label to nearly everything, and without a reward nothing pulls it back. Questions that share their
demonstrations share the bias, so their mean log-probs measure it without any target.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.support import processes
from sio.training.terms.term import LossDict, Term, TermInput

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import TokenizedQuestion
    from sio.training.groups import TrainingGroup
    from sio.training.recipe import Recipe


class CalibratedLogProbs(TermInput):
    by_variant: list[list[float]]
    """The reference's calibrated log-prob of each label, [N, labels]."""


class CalibratedDi(Term):
    weight: float = Field(0.0, ge=0, alias="calibrated_di")
    moving_reference: bool = False
    """Use the policy at each rollout as the reference, and not the base model."""
    forward_kl: bool = False
    """Take KL(mixture || policy), and not the reverse."""
    sharpen: float = Field(1.0, gt=0)
    """The power that the reference's mixture is raised to."""
    input_type: ClassVar[type[TermInput]] = CalibratedLogProbs

    def conflict(self, recipe: Recipe) -> str | None:
        if recipe.objective.needs("gold"):
            return (
                "objective.sft takes the place of calibrated_di, so one of them must be 0. "
                "To train on calibrated_di, name a recipe that does: sio train unlabelled"
            )
        if min(recipe.rollout.questions, recipe.rollout.questions_per_draw) < 2:
            return "calibrated_di needs rollout.questions and questions_per_draw of 2 or more"
        return None

    def unused_because(self, recipe: Recipe) -> str | None:
        return None if recipe.has_task("choice") else "it is for choice tasks"

    def prepare(
        self, policy: Policy, questions: Sequence[TokenizedQuestion], batch_tokens: int
    ) -> list[CalibratedLogProbs | None]:
        from sio.training.groups import answer_log_probs

        with nullcontext() if self.moving_reference else policy.reference():
            scores = answer_log_probs(policy, questions, batch_tokens)
        draws = [question.draw for question in questions]
        by_draw: dict[str, list[Tensor]] = defaultdict(list)
        for draw, log_probs in processes.gather(zip(draws, scores, strict=True)):
            if log_probs is not None:
                by_draw[draw].append(log_probs)
        return [
            None if log_probs is None else _calibrate_question(question, log_probs, by_draw[question.draw])
            for question, log_probs in zip(questions, scores, strict=True)
        ]

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> LossDict:
        from sio.losses import distributional_inconsistency

        if group.kind == "gold":
            return {}
        reference = group.term_input(CalibratedLogProbs)
        if reference is None:
            return {self.name: log_probs.new_zeros(())}
        log_probs = log_probs.log_softmax(-1)
        mixture = (self.sharpen * log_probs.new_tensor(reference.by_variant).logsumexp(0)).log_softmax(-1)
        if self.forward_kl:
            return {self.name: (mixture.exp() * (mixture - log_probs)).sum(-1).mean()}
        return {self.name: distributional_inconsistency(log_probs, mixture.expand_as(log_probs))}


def calibrate(log_probs: Tensor, peers: Sequence[Tensor], label_counts: Sequence[float]) -> Tensor:
    """Replaces each variant's mean over the `peers` with the labels' frequencies. Tensors are [N, labels]."""
    bias = sum(peers) / len(peers)
    return (log_probs - bias + log_probs.new_tensor(label_counts).log()).log_softmax(-1)


def _calibrate_question(
    tokenized: TokenizedQuestion, log_probs: Tensor, peers: Sequence[Tensor]
) -> CalibratedLogProbs:
    if tokenized.question.options or tokenized.question.positions:  # no other question has these answers
        return CalibratedLogProbs(by_variant=log_probs.log_softmax(-1).tolist())
    data = tokenized.prompt_encoder.data
    demonstrations = {stratum[0].target: len(stratum) for stratum in data.strata}
    # Adding one means that no label is ruled out.
    counts = [demonstrations.get(label, 0) + 1 for label in data.answer_kind.labels]
    return CalibratedLogProbs(by_variant=calibrate(log_probs, peers, counts).tolist())
