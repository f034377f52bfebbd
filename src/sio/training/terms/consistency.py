"""The two consistency losses of Section 3.3: Self-Inconsistency (SI) and Distributional Inconsistency (DI).

Both are taken over the whole vocabulary at each response token. Where the labels name positions, a fair model
changes its label with the order, so they are taken over the items that the labels stand for. A ranking, or a
response that cites items, rightly changes with the order too, and neither loss is taken on it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from sio.training.terms.term import LossDict, Need, Term, TermInput, TokenInputs, ViewLogits

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import TokenizedQuestion
    from sio.training.groups import TrainingGroup
    from sio.training.recipe import Recipe


class SelfInconsistency(Term):
    """The Jensen-Shannon divergence between the posterior's variants.

    With one variant it is left out of the log, where its zero would read as perfect consistency.
    """

    weight: float = Field(3.0, ge=0, alias="si")

    def conflict(self, recipe: Recipe) -> str | None:
        if recipe.rollout.variants < 2:
            return "objective.si compares variants, so rollout.variants must be 2 or more"
        return None

    def unused_because(self, recipe: Recipe) -> str | None:
        return _why_tokens_do_not_compare(recipe)

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> LossDict:
        from sio.losses import generalized_jsd

        if group.label_of_answer is None or len(log_probs) == 1:
            return {}
        return {self.name: generalized_jsd(log_probs.log_softmax(-1))}

    def on_tokens(self, logits: ViewLogits, tokens: TokenInputs) -> LossDict:
        from sio.losses.gradients import jsd_and_gradient

        variants = len(logits.posterior)
        if variants == 1:
            return {}
        kl, gradient = jsd_and_gradient(logits.posterior.detach())
        scale = self.weight / variants * tokens.consistency_shares
        logits.add_gradient("posterior", gradient.mul_(scale[:, None]))
        return {self.name: tokens.consistency_shares @ kl.mean(0).clamp_min(0)}


class ReferenceLogProbs(TermInput):
    by_variant: list[list[float]]
    """The reference's log-prob of each answer, [N, answers], where the labels name positions."""


class DistributionalInconsistency(Term):
    """The KL divergence from each of the prior's variants to the mixture of the reference's variants."""

    weight: float = Field(0.1, ge=0, alias="di")
    weights: Literal["uniform", "reward_aligned"] = "uniform"
    """How the variants are weighted."""
    needs: ClassVar[frozenset[Need]] = frozenset({"reference"})
    input_type: ClassVar[type[TermInput]] = ReferenceLogProbs

    def unused_because(self, recipe: Recipe) -> str | None:
        return _why_tokens_do_not_compare(recipe)

    def prepare(
        self, policy: Policy, questions: Sequence[TokenizedQuestion], batch_tokens: int
    ) -> list[ReferenceLogProbs | None]:
        from sio.training.groups import answer_log_probs

        inputs: list[ReferenceLogProbs | None] = [None] * len(questions)
        positional = [index for index, tokenized in enumerate(questions) if tokenized.question.positions]
        if not positional:
            return inputs
        with policy.reference():
            scores = answer_log_probs(policy, [questions[index] for index in positional], batch_tokens)
        for index, log_probs in zip(positional, scores, strict=True):
            if log_probs is not None:
                inputs[index] = ReferenceLogProbs(by_variant=log_probs.tolist())
        return inputs

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> LossDict:
        from sio.losses import distributional_inconsistency

        reference = group.term_input(ReferenceLogProbs)
        if reference is None:
            return {}
        reference_log_probs = log_probs.new_tensor(reference.by_variant).log_softmax(-1)
        return {self.name: distributional_inconsistency(log_probs.log_softmax(-1), reference_log_probs)}

    def on_tokens(self, logits: ViewLogits, tokens: TokenInputs) -> LossDict:
        from sio.losses.gradients import di_and_gradient

        if logits.reference is None:
            return {}
        kl, gradient = di_and_gradient(logits.prior.detach(), logits.reference, tokens.di_weights)
        scale = self.weight * tokens.consistency_shares * tokens.di_weights
        logits.add_gradient("prior", gradient.mul_(scale[..., None]))
        return {self.name: tokens.consistency_shares @ (tokens.di_weights * kl).sum(0).clamp_min(0)}


def _why_tokens_do_not_compare(recipe: Recipe) -> str | None:
    ranks = all(task.answer == "ranking" for task in recipe.tasks)
    reasons_about_positions = all(task.positions and task.kind == "generation" for task in recipe.tasks)
    if ranks or (reasons_about_positions and not recipe.objective.needs("gold")):
        return "responses that name positions do not compare token by token"
    return None
