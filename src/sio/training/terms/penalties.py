"""The terms that hold the posterior in place."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.training.terms.term import Readings, Term, Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from sio.training.groups import TrainingGroup


class ValueL2(Term):
    weight: float = Field(5e-6, ge=0, alias="l2")
    auxiliary: ClassVar[bool] = True

    def on_value_head(self, activations: Tensor, up: Tensor, tokens: Tokens) -> Readings:
        from sio.losses.penalties import value_l2

        return {self.name: tokens.shares @ value_l2(activations, up.T @ up).mean(0)}


class OffLabel(Term):
    """In a choice task, -log P(any label), averaged over variants."""

    weight: float = Field(0.1, ge=0, alias="off_label")
    auxiliary: ClassVar[bool] = True

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> Readings:
        from sio.losses.penalties import off_label_loss

        return {self.name: off_label_loss(log_probs)} if group.kind == "choice" else {}
