"""This term is the Self-Inconsistency of the hidden states, at the tokens that all variants end with.

A model can lower a divergence between output distributions by growing unsure, while its answers flip as
before. This loss is a share of variance, so shrinking the states gains nothing. It also reaches every token
of the question in several layers, where a response has only a few tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.training.terms.term import LossDict, Term, TermInput

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import TokenizedQuestion
    from sio.training.recipe import Recipe

_MAX_PROMPT_TOKENS = 48
_NORM_EPSILON = 1e-6
_VARIANCE_EPSILON = 1e-9
_LOG_FLOOR = 1e-3
"""Under `hidden_log`, little is gained by taking the share below this."""


class SharedEnding(TermInput):
    tokens: int
    """How many tokens all of a question's prompts end with."""

    def compared_tokens(self) -> int:
        return self.tokens


class HiddenSi(Term):
    weight: float = Field(0.0, ge=0, alias="hidden_si")
    hidden_log: bool = False
    """Take the share's logarithm, so that halving it is worth the same in any task."""
    auxiliary: ClassVar[bool] = True
    input_type: ClassVar[type[TermInput]] = SharedEnding

    def unused_because(self, recipe: Recipe) -> str | None:
        if not recipe.objective.needs("gold"):
            return "it is taken on the gold response of objective.sft"
        if recipe.rollout.variants == 1:
            return "there is one variant"
        if all(task.positions or task.answer == "ranking" for task in recipe.tasks):
            return "a response that names a position should differ between orders"
        return None

    def supports(self, policy: Policy) -> bool:
        return policy.backbone.can_capture_hidden_states

    def prepare(
        self, policy: Policy, questions: Sequence[TokenizedQuestion], batch_tokens: int
    ) -> list[SharedEnding | None]:
        return [_shared_ending(tokenized) for tokenized in questions]

    def on_states(self, states: Tensor, prompt_tokens: int) -> LossDict:
        """The variance between variants, as a share of the variance over variants and tokens."""
        from torch.nn.functional import rms_norm

        states = rms_norm(states, states.shape[-1:], eps=_NORM_EPSILON)
        total_variance = states.flatten(1, 2).var(1, keepdim=True) + _VARIANCE_EPSILON
        by_token = (states.var(1) / total_variance).mean((0, 2))
        share = (by_token[:prompt_tokens].mean() + by_token[prompt_tokens:].mean()) / 2
        return {self.name: (share / _LOG_FLOOR).log1p() if self.hidden_log else share}


def _shared_ending(tokenized: TokenizedQuestion) -> SharedEnding | None:
    from sio.model.packed.prefix_tree import shared_length
    from sio.training.numbering import gold_names_positions

    question = tokenized.question
    is_positional = question.positions or gold_names_positions(tokenized.prompt_encoder.data, question)
    if len(tokenized.prompts) == 1 or is_positional:
        return None
    endings = [ids[::-1][:_MAX_PROMPT_TOKENS] for ids in tokenized.ids]
    tokens = min(shared_length(endings[0], ending) for ending in endings)
    return SharedEnding(tokens=tokens) if tokens > 1 else None
