"""The consistency losses of Section 3.3, over the whole vocabulary at each response token."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from sio.training.terms.term import Need, Readings, Term, Tokens, Views

if TYPE_CHECKING:
    pass


class SelfInconsistency(Term):
    """Between the posterior's variants."""

    weight: float = Field(3.0, ge=0, alias="si")

    def on_tokens(self, views: Views, tokens: Tokens) -> Readings:
        from sio.losses.gradients import jsd_and_gradient

        kl, gradient = jsd_and_gradient(views.posterior.detach())
        views.add_gradient("posterior", gradient.mul_((self.weight / len(kl) * tokens.shares)[:, None]))
        return {self.name: tokens.shares @ kl.mean(0).clamp_min(0)}


class DistributionalInconsistency(Term):
    """From each of the prior's variants to the mixture of the reference's."""

    weight: float = Field(0.1, ge=0, alias="di")
    weights: Literal["uniform", "reward_aligned"] = "uniform"
    """The variants' weights."""
    needs: ClassVar[frozenset[Need]] = frozenset({"reference"})

    def on_tokens(self, views: Views, tokens: Tokens) -> Readings:
        from sio.losses.gradients import di_and_gradient

        if views.reference is None:
            return {}
        kl, gradient = di_and_gradient(views.prior.detach(), views.reference, tokens.di_weights)
        views.add_gradient(
            "prior", gradient.mul_((self.weight * tokens.shares * tokens.di_weights)[..., None])
        )
        return {self.name: tokens.shares @ (tokens.di_weights * kl).sum(0).clamp_min(0)}
