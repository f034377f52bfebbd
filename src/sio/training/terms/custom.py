"""This term calls the user's loss function, which returns a value for each response token."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.support import functions
from sio.support.errors import UserError
from sio.training.terms.term import LossDict, Need, Term, TokenInputs, ViewLogits

if TYPE_CHECKING:
    from sio.training.recipe import Recipe


class CustomLoss(Term):
    weight: float = Field(1.0, ge=0, alias="extra")
    token_loss: functions.Function | None = None
    needs: ClassVar[frozenset[Need]] = frozenset({"reference"})

    @property
    def on(self) -> bool:
        return self.weight > 0 and self.token_loss is not None

    def unused_because(self, recipe: Recipe) -> str | None:
        return "objective.token_loss is not set" if self.token_loss is None else None

    def on_tokens(self, logits: ViewLogits, tokens: TokenInputs) -> LossDict:
        if not self.on:
            return {}
        assert self.token_loss is not None and logits.reference is not None
        loss = functions.call(
            self.token_loss,
            prior=logits.prior.log_softmax(-1),
            posterior=logits.posterior.log_softmax(-1),
            reference=logits.reference.log_softmax(-1),
            ids=tokens.ids,
        )
        if not getattr(loss, "requires_grad", False) or loss.shape != tokens.ids.shape:
            raise UserError(
                f"{self.token_loss} must return a tensor with one value for each token, and with a gradient."
            )
        return {self.name: tokens.shares @ loss.to(tokens.shares.dtype)}
