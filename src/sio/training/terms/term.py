"""What a term of the objective is. Terms are settings too, so their files import torch only as they run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from sio.support.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import TokenizedQuestion
    from sio.training.groups import TrainingGroup

Need = Literal["gold", "reference", "support", "states"]
"""The gold response in place of the model's own; the reference's logits; the item that holds the answer; the
hidden states of inner layers."""

Readings = dict[str, "Tensor"]
"""Scalars for the log. The one under the term's name is its loss, before its weight."""


class Tokens(NamedTuple):
    """What each response token brings to the objective. Tokens lie along the last dimension."""

    ids: Tensor
    shares: Tensor  # of the step's loss
    compared: Tensor  # the same, but zero where the variants should not agree token by token
    temperatures: Tensor
    slopes: Tensor  # [N, T]: d(losses on responses) / d(log-prob)
    di_weights: Tensor  # [N, T]

    def at(self, span: slice) -> Tokens:
        return Tokens(*(values[..., span] for values in self))


class Views(NamedTuple):
    """Logits of a few tokens, [N, T, V]."""

    prior: Tensor
    posterior: Tensor
    reference: Tensor | None
    gradients: dict[Literal["prior", "posterior"], Tensor]

    def add_gradient(self, view: Literal["prior", "posterior"], gradient: Tensor) -> None:
        """For a loss that works out its own, with its weight, and so is returned without one."""
        self.gradients[view] = gradient.add_(self.gradients[view]) if view in self.gradients else gradient


class Term(Settings):
    """A weight, and a loss in one of five places. A term of weight 0 is logged where that costs no pass.

    Each field is a key of a recipe's [objective]. The weight's key is its alias, which is the term's name.
    """

    weight: float
    needs: ClassVar[frozenset[Need]] = frozenset()
    auxiliary: ClassVar[bool] = False
    """Whether it only holds the other terms in check, and alone trains nothing."""

    @property
    def name(self) -> str:
        return self.recipe_keys()[0]

    @property
    def on(self) -> bool:
        return self.weight > 0

    @classmethod
    def recipe_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    def prepare(
        self, policy: Policy, problems: Sequence[TokenizedQuestion], budget: int
    ) -> Sequence[Tensor | None]:
        """At each rollout, on every process: for each problem, what its group keeps in `targets`."""
        return [None] * len(problems)

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> Readings:
        """From the log-probs of the answers in `span`, [N, answers]. The spans' losses are summed."""
        return {}

    def on_tokens(self, views: Views, tokens: Tokens) -> Readings:
        """A sum over the tokens, each by its share."""
        return {}

    def on_value_head(self, activations: Tensor, up: Tensor, tokens: Tokens) -> Readings:
        """The same from z_v = activations @ up.T, for a loss that has no need to form it."""
        return {}

    def on_attention(self, masses: Tensor) -> Readings:
        """From one watched prompt's `Gaze.masses`. The mean is taken over a group's variants."""
        return {}

    def on_states(self, states: Tensor, asking: int) -> Readings:
        """From one group's, [layers, N, T, H]. Those after the first `asking` predict its response."""
        return {}
