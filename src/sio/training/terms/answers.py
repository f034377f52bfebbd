"""These terms teach the right answer, either from its reward (Section 3.3) or from the gold response."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.training.terms.term import LossDict, Need, Term

if TYPE_CHECKING:
    from torch import Tensor

    from sio.training.groups import TrainingGroup
    from sio.training.recipe import Recipe


class Gspo(Term):
    """Group Sequence Policy Optimization: the clipped policy gradient, with one ratio for each response."""

    weight: float = Field(1.0, ge=0, alias="gspo")
    clip_low: float = Field(0.2, gt=0, lt=1)
    clip_high: float = Field(0.2, gt=0)

    def unused_because(self, recipe: Recipe) -> str | None:
        return None if recipe.use_labels or recipe.rewards_only else "without labels there is no reward"

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> LossDict:
        from sio.losses.gspo import clipped_surrogate

        if group.kind == "gold":
            return {}
        ratios, shares = group.ratios(span, log_probs)
        advantages = group.advantages()[span]
        surrogate = clipped_surrogate(ratios, advantages, self.clip_low, self.clip_high)
        is_clipped = surrogate < ratios * advantages
        return {self.name: -(shares * surrogate).sum(), "clipped": (shares * is_clipped).sum()}


class FineTuning(Term):
    """The gold response's cross-entropy per token. It takes the place of GSPO, so nothing is sampled."""

    weight: float = Field(0.0, ge=0, alias="sft")
    worst_order: bool = False
    """Take the loss under the variant where it is highest, and not its mean over the variants."""
    self_taught: bool = False
    """Train on pseudo-labels from `training.teacher`, in a run without labels."""
    needs: ClassVar[frozenset[Need]] = frozenset({"gold"})

    def conflict(self, recipe: Recipe) -> str | None:
        if recipe.objective[Gspo].on:
            return (
                "objective.sft takes the place of gspo, so one of them must be 0. "
                "To train on a reward, name a recipe that does: sio train sio"
            )
        if self.self_taught and recipe.use_labels:
            return "objective.self_taught takes the place of the targets, so it needs --no-labels"
        if not self.self_taught and not recipe.use_labels:
            return "objective.sft trains on the targets, so it cannot go with --no-labels"
        return None

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> LossDict:
        if group.kind != "gold":
            return {}
        lengths = group.by_answer(group.lengths.expand(len(log_probs), -1))
        by_variant = -(log_probs / lengths)[:, group.gold]
        return {self.name: by_variant.max() if self.worst_order else by_variant.mean()}
