"""DI over a choice task's labels, against the reference less its label bias.

A few-shot model favours a label whatever the question is. Made consistent around that bias, it gives the one
label to nearly everything; with no reward, nothing pulls it back. Questions that share a prompt share its
bias, so their mean log-probs measure it, and no target is needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from pydantic import Field

from sio.support import processes
from sio.training.terms.term import Readings, Term

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import TokenizedQuestion
    from sio.training.groups import TrainingGroup


class CalibratedDi(Term):
    weight: float = Field(0.0, ge=0, alias="calibrated_di")
    moving_reference: bool = False
    """The reference is the policy at each rollout, and not the base model."""
    forward_kl: bool = False
    """KL(mixture || policy), and not the reverse."""
    sharpen: float = Field(1.0, gt=0)
    """The power that the mixture is raised to."""

    def prepare(
        self, policy: Policy, problems: Sequence[TokenizedQuestion], budget: int
    ) -> list[Tensor | None]:
        """[N, labels] for each problem of a choice task."""
        from sio.training.groups import label_scores

        with nullcontext() if self.moving_reference else policy.reference():
            scores = label_scores(policy, problems, budget)
        peers: dict[str, list[Tensor]] = defaultdict(list)
        for draw, own in processes.gather(zip([problem.draw for problem in problems], scores, strict=True)):
            peers[draw] += [] if own is None else [own]
        return [
            None if own is None else _calibrated(problem, own, peers[problem.draw])
            for problem, own in zip(problems, scores, strict=True)
        ]

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> Readings:
        from sio.losses import distributional_inconsistency

        if self.name not in group.targets:
            return {}
        own = log_probs.log_softmax(-1)
        mixture = (self.sharpen * group.targets[self.name].logsumexp(0)).log_softmax(-1)
        if self.forward_kl:
            return {self.name: (mixture.exp() * (mixture - own)).sum(-1).mean()}
        return {self.name: distributional_inconsistency(own, mixture.expand_as(own))}


def calibrate(log_probs: Tensor, peers: Sequence[Tensor], label_counts: Sequence[float]) -> Tensor:
    """Swaps each variant's mean over questions for the labels' frequencies. [N, C], Q of those, [C]."""
    return (log_probs - sum(peers) / len(peers) + log_probs.new_tensor(label_counts).log()).log_softmax(-1)


def _calibrated(problem: TokenizedQuestion, log_probs: Tensor, peers: Sequence[Tensor]) -> Tensor:
    if problem.question.options or problem.question.positions:  # its answers are its own
        return log_probs.log_softmax(-1)
    data = problem.prompt_encoder.data
    # Plus one, so that no label is ruled out.
    counts = {stratum[0].target: len(stratum) for stratum in data.strata}
    return calibrate(log_probs, peers, [counts.get(label, 0) + 1 for label in data.answer_kind.labels])
