"""The consistency losses of Section 3.3, over the whole vocabulary at each response token.

Where the labels name positions, they are taken over the items that those mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from sio.training.terms.term import Need, Readings, Term, Tokens, Views

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import TokenizedQuestion
    from sio.training.groups import TrainingGroup


class SelfInconsistency(Term):
    """Between the posterior's variants."""

    weight: float = Field(3.0, ge=0, alias="si")

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> Readings:
        from sio.losses import generalized_jsd

        return {} if group.spoken is None else {self.name: generalized_jsd(log_probs.log_softmax(-1))}

    def on_tokens(self, views: Views, tokens: Tokens) -> Readings:
        from sio.losses.gradients import jsd_and_gradient

        kl, gradient = jsd_and_gradient(views.posterior.detach())
        views.add_gradient("posterior", gradient.mul_((self.weight / len(kl) * tokens.compared)[:, None]))
        return {self.name: tokens.compared @ kl.mean(0).clamp_min(0)}


class DistributionalInconsistency(Term):
    """From each of the prior's variants to the mixture of the reference's."""

    weight: float = Field(0.1, ge=0, alias="di")
    weights: Literal["uniform", "reward_aligned"] = "uniform"
    """The variants' weights."""
    needs: ClassVar[frozenset[Need]] = frozenset({"reference"})

    def prepare(
        self, policy: Policy, problems: Sequence[TokenizedQuestion], budget: int
    ) -> list[Tensor | None]:
        from sio.training.groups import label_scores

        positional = [problem for problem in problems if problem.question.positions]
        with policy.reference() if positional else nullcontext():
            scores = iter(label_scores(policy, positional, budget))
        return [next(scores) if problem.question.positions else None for problem in problems]

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> Readings:
        from sio.losses import distributional_inconsistency

        if self.name not in group.targets:
            return {}
        own, reference = log_probs.log_softmax(-1), group.targets[self.name].log_softmax(-1)
        return {self.name: distributional_inconsistency(own, reference)}

    def on_tokens(self, views: Views, tokens: Tokens) -> Readings:
        from sio.losses.gradients import di_and_gradient

        if views.reference is None:
            return {}
        kl, gradient = di_and_gradient(views.prior.detach(), views.reference, tokens.di_weights)
        views.add_gradient(
            "prior", gradient.mul_((self.weight * tokens.compared * tokens.di_weights)[..., None])
        )
        return {self.name: tokens.compared @ (tokens.di_weights * kl).sum(0).clamp_min(0)}
