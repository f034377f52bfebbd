"""The user's own loss, with a value for each response token."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.support import functions
from sio.support.errors import UserError
from sio.training.terms.term import Need, Readings, Term, Tokens, Views

if TYPE_CHECKING:
    pass


class CustomLoss(Term):
    weight: float = Field(1.0, ge=0, alias="extra")
    token_loss: functions.Function | None = None
    needs: ClassVar[frozenset[Need]] = frozenset({"reference"})

    @property
    def on(self) -> bool:
        return self.token_loss is not None

    def on_tokens(self, views: Views, tokens: Tokens) -> Readings:
        if self.token_loss is None:
            return {}
        log_probs = {
            view: getattr(views, view).log_softmax(-1) for view in ("prior", "posterior", "reference")
        }
        loss = functions.call(self.token_loss, **log_probs, ids=tokens.ids)
        if not getattr(loss, "requires_grad", False) or loss.shape != tokens.ids.shape:
            raise UserError(
                f"{self.token_loss} must return a tensor with one value for each token, and with a gradient."
            )
        return {self.name: tokens.shares @ loss.to(tokens.shares.dtype)}
