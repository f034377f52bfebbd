"""Self-Inconsistency of the hidden states, at the tokens that the variants have in common.

Between output distributions, a model can lower the divergence by growing unsure, and its answers then flip as
before. This loss is a share of variance, so shrinking gains nothing. It also speaks at every token of the
question, in several layers, where the response has a few tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.training.terms.term import Need, Readings, Term

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import TokenizedQuestion

MOST_TOKENS = 48
"""Of a prompt."""
_FLOOR = 1e-3
"""A share below it gains little under `hidden_log`."""


class HiddenSi(Term):
    weight: float = Field(0.0, ge=0, alias="hidden_si")
    hidden_log: bool = False
    """Take the share's logarithm, so that halving it is worth the same in any task."""
    needs: ClassVar[frozenset[Need]] = frozenset({"states"})
    auxiliary: ClassVar[bool] = True

    def prepare(
        self, policy: Policy, problems: Sequence[TokenizedQuestion], budget: int
    ) -> list[Tensor | None]:
        """[1, 1]: how many tokens all of a problem's prompts end with."""
        import torch

        from sio.model.packed.prefix_tree import shared_length

        def ending(problem: TokenizedQuestion) -> Tensor | None:
            ends = [ids[::-1][:MOST_TOKENS] for ids in problem.ids]
            count = min(shared_length(ends[0], other) for other in ends)
            # A response that names a position should differ between orders.
            usable = (
                min(count, len(ends)) > 1
                and policy.backbone.can_capture_activations
                and not problem.question.positions
            )
            return torch.tensor([[count]], dtype=torch.float64) if usable else None

        return list(map(ending, problems))

    def on_states(self, states: Tensor, asking: int) -> Readings:
        """The variance between variants, as a share of that over variants and tokens."""
        from torch.nn.functional import rms_norm

        states = rms_norm(states, states.shape[-1:], eps=1e-6)
        shares = (states.var(1) / (states.flatten(1, 2).var(1, keepdim=True) + 1e-9)).mean((0, 2))
        share = (shares[:asking].mean() + shares[asking:].mean()) / 2
        return {self.name: (share / _FLOOR).log1p() if self.hidden_log else share}
