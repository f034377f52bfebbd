"""These terms keep the posterior from drifting in ways that the other terms would not notice."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.training.terms.term import LossDict, Term, TokenInputs

if TYPE_CHECKING:
    from torch import Tensor

    from sio.training.groups import TrainingGroup
    from sio.training.recipe import Recipe


class ValueL2(Term):
    """The squared norm of the value head's logits."""

    weight: float = Field(5e-6, ge=0, alias="l2")
    auxiliary: ClassVar[bool] = True

    def unused_because(self, recipe: Recipe) -> str | None:
        return None if recipe.adapter.value_head else "there is no value head"

    def on_value_head(self, activations: Tensor, up: Tensor, tokens: TokenInputs) -> LossDict:
        from sio.losses.penalties import value_l2

        return {self.name: tokens.shares @ value_l2(activations, up.T @ up).mean(0)}


class OffLabel(Term):
    """In a choice task, -log P(any label), averaged over the variants."""

    weight: float = Field(0.1, ge=0, alias="off_label")
    auxiliary: ClassVar[bool] = True

    def unused_because(self, recipe: Recipe) -> str | None:
        if recipe.objective.needs("gold"):
            return "objective.sft trains on the gold response alone"
        return None if recipe.has_task("choice") else "it is for choice tasks"

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> LossDict:
        from sio.losses.penalties import off_label_loss

        if group.kind == "gold":
            return {}
        return {self.name: off_label_loss(log_probs) if group.kind == "choice" else log_probs.new_zeros(())}
