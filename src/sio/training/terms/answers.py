"""The terms that teach the right answer: from its reward (Section 3.3), or from the gold response."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.training.terms.term import Need, Readings, Term

if TYPE_CHECKING:
    from torch import Tensor

    from sio.training.groups import TrainingGroup


class Gspo(Term):
    weight: float = Field(1.0, ge=0, alias="gspo")
    clip_low: float = Field(0.2, gt=0, lt=1)
    clip_high: float = Field(0.2, gt=0)

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> Readings:
        from sio.losses.gspo import clipped_surrogate

        if group.kind == "gold":
            return {}
        (ratio, weights), advantages = group.ratios(span, log_probs), group.advantages()[span]
        surrogate = clipped_surrogate(ratio, advantages, self.clip_low, self.clip_high)
        return {
            self.name: -(weights * surrogate).sum(),
            "clipped": (weights * (surrogate < ratio * advantages)).sum(),
        }


class FineTuning(Term):
    """The gold response's cross-entropy, in place of GSPO. Nothing is then sampled."""

    weight: float = Field(0.0, ge=0, alias="sft")
    worst_order: bool = False
    """Take it under the variant where it is highest, and not the mean over variants."""
    self_taught: bool = False
    """Without labels: the response is a teacher's. `training.teacher` says how it comes by one."""
    needs: ClassVar[frozenset[Need]] = frozenset({"gold"})

    def on_responses(self, group: TrainingGroup, span: slice, log_probs: Tensor) -> Readings:
        if group.kind != "gold":
            return {}
        losses = -(log_probs / group.meant(group.lengths.expand_as(log_probs)))[:, group.gold]
        return {self.name: losses.max() if self.worst_order else losses.mean()}
