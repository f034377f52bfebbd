"""The interface of a term of the objective, and the types of its inputs.

Shapes name N variants, T tokens, V entries of the vocabulary and H hidden dimensions. Terms are also
settings, which are read without torch, so a term's file imports torch only inside its methods.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from pydantic import BaseModel

from sio.support.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import TokenizedQuestion
    from sio.training.groups import TrainingGroup
    from sio.training.recipe import Recipe

Need = Literal["gold", "reference", "right_item"]
"""What a term asks of the trainer:

- `gold`: the gold response, in place of the model's samples.
- `reference`: the base model's logits.
- `right_item`: which item of each question's list holds its answer.
"""

LossDict = dict[str, "Tensor"]
"""Scalars for the log. The one under the term's name is its loss, before its weight is applied."""

TokenSpan = tuple[int, int]
"""The start and the end of some tokens of a prompt."""


class TermInput(BaseModel):
    """What a term works out for one question at the rollout. It is saved with the question's group."""

    def attention_spans(self) -> Sequence[Sequence[TokenSpan] | None]:
        """For each variant, the spans whose attention `Term.on_attention` gets. The first is the target."""
        return ()

    def compared_tokens(self) -> int:
        """How many of the prompts' last tokens `Term.on_states` gets the hidden states of."""
        return 0


class TokenInputs(NamedTuple):
    """What each response token brings to the objective. Tokens lie along the last dimension."""

    ids: Tensor
    shares: Tensor
    """Each token's share of the step's loss."""
    consistency_shares: Tensor
    """The same, but zero where the variants are not meant to agree token by token."""
    temperatures: Tensor
    logprob_grads: Tensor
    """[N, T]: the gradient of the losses on whole responses, with respect to the token's log-prob."""
    di_weights: Tensor
    """[N, T]: each variant's weight in Distributional Inconsistency."""

    def at(self, span: slice) -> TokenInputs:
        return TokenInputs(*(values[..., span] for values in self))


class ViewLogits(NamedTuple):
    """The logits of a few tokens under each view of the model, [N, T, V]."""

    prior: Tensor
    posterior: Tensor
    reference: Tensor | None
    gradients: dict[Literal["prior", "posterior"], Tensor]

    def add_gradient(self, view: Literal["prior", "posterior"], gradient: Tensor) -> None:
        """Takes a gradient that a term worked out by hand, weight included. Its loss is then detached."""
        if view in self.gradients:
            gradient.add_(self.gradients[view])
        self.gradients[view] = gradient


class Term(Settings):
    """A weight and a loss. A subclass overrides whichever `on_...` methods give it the values it reads.

    Each field is a key of a recipe's [objective] table. The weight's key is its alias, which names the term.
    A term of weight 0 is still logged if that costs no extra pass through the model.
    """

    weight: float
    needs: ClassVar[frozenset[Need]] = frozenset()
    auxiliary: ClassVar[bool] = False
    """Whether it only supports the other terms, and trains nothing useful alone."""
    input_type: ClassVar[type[TermInput] | None] = None
    """The type that `prepare` returns."""

    @property
    def name(self) -> str:
        return self.recipe_keys()[0]

    @property
    def on(self) -> bool:
        return self.weight > 0

    @classmethod
    def recipe_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    def conflict(self, recipe: Recipe) -> str | None:
        """The error message, if the term is on and the rest of the recipe contradicts it."""
        return None

    def unused_because(self, recipe: Recipe) -> str | None:
        """The reason, if the term can have no effect under this recipe."""
        return None

    def supports(self, policy: Policy) -> bool:
        """Whether this model shows what the term reads from inside it."""
        return True

    def prepare(
        self, policy: Policy, questions: Sequence[TokenizedQuestion], batch_tokens: int
    ) -> Sequence[TermInput | None]:
        """Returns the term's input for each question. Every process calls it at every rollout."""
        return [None] * len(questions)

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> LossDict:
        """The loss from the log-probs of the answers in `span`, [N, answers]. A group's spans are summed."""
        return {}

    def on_tokens(self, logits: ViewLogits, tokens: TokenInputs) -> LossDict:
        """The loss from a few tokens' logits, summed with each token weighted by its share."""
        return {}

    def on_value_head(self, activations: Tensor, up: Tensor, tokens: TokenInputs) -> LossDict:
        """The same from the value head's logits, given as their factors: `activations @ up.T`."""
        return {}

    def on_attention(self, masses: Tensor) -> LossDict:
        """The loss from one prompt's attention on the target span and on all its spans, [layers, T, 2]."""
        return {}

    def on_states(self, states: Tensor, prompt_tokens: int) -> LossDict:
        """The loss from a group's hidden states, [layers, N, T, H].

        The states after the first `prompt_tokens` are those that predict the response.
        """
        return {}
