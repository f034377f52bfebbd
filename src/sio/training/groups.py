"""The kinds of group. They differ in how responses arise, and so in how the policy terms weigh them.

Each method takes the slice of responses that a micro-batch holds, and log-probs of shape [N, responses].
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sio.losses.divergences import distributional_inconsistency
from sio.losses.gspo import clipped_surrogate, group_advantages, sequence_ratio
from sio.losses.penalties import off_label_loss
from sio.model.packed.forest import Ids
from sio.model.packed.scoring import Group
from sio.training.recipe import Objective

PolicyTerms = dict[str, Tensor]
"""What depends on whole responses' log-probs. Over a group's slices, each sums to the group's value."""


class TrainingGroup(Group, ABC):
    rewards: Tensor  # [responses]
    temperatures: Tensor  # [responses]
    scored: Tensor  # [N, responses]: where the policy terms need a log-prob

    def __init__(self, prompts: Sequence[Ids], responses: Sequence[Ids], rewards: Sequence[float]) -> None:
        super().__init__(prompts, responses)
        self.rewards = torch.tensor(rewards, dtype=torch.float64)
        self.lengths = torch.tensor([len(response) for response in responses])
        # Filled from the policy that made the rollout, before any step changes it.
        self.old = torch.zeros(len(prompts), len(responses), dtype=torch.float64)
        self.di_weights = torch.full_like(self.old, 1 / len(prompts))

    @abstractmethod
    def shares(self) -> Tensor:
        """How much of the group each response is: [responses], summing to one."""

    @abstractmethod
    def policy_terms(self, span: slice, log_probs: Tensor, objective: Objective) -> PolicyTerms: ...

    def stored(self) -> dict[str, Any]:
        """As JSON can hold it, for `restore_group`."""
        return {name: v.tolist() if isinstance(v, Tensor) else v for name, v in vars(self).items()}

    def advantages(self) -> Tensor:
        return group_advantages(self.rewards, self.shares())


class SampledGroup(TrainingGroup):
    """Each response was drawn under one variant at one temperature, and its ratio is taken there."""

    def __init__(
        self,
        prompts: Sequence[Ids],
        responses: Sequence[Ids],
        rewards: Sequence[float],
        drawn_under: Sequence[int],
        temperatures: Sequence[float],
    ) -> None:
        super().__init__(prompts, responses, rewards)
        self.temperatures = torch.tensor(temperatures, dtype=torch.float64)
        self.scored = torch.arange(len(prompts))[:, None] == torch.tensor(drawn_under)

    def shares(self) -> Tensor:
        return torch.full_like(self.rewards, 1 / len(self.responses))

    def policy_terms(self, span: slice, log_probs: Tensor, objective: Objective) -> PolicyTerms:
        change = ((log_probs - self.old[:, span]) * self.scored[:, span]).sum(0)
        ratio = sequence_ratio(change, self.lengths[span])
        return _policy_terms(ratio, self.advantages()[span], self.shares()[span], objective)


class ChoiceGroup(TrainingGroup):
    """Every label is a response under every variant, weighted by its old probability: the limit of sampling.

    A label is one action however many tokens spell it, so its ratio is that of its probability among the
    labels. The first gradient is then exactly that of the expected reward.
    """

    divisible = False

    def __init__(
        self,
        prompts: Sequence[Ids],
        labels: Sequence[Ids],
        gold: int | None,
        gold_share: float,
        rewards: Sequence[float] | None = None,
    ) -> None:
        correct = [float(index == gold) for index in range(len(labels))]
        super().__init__(prompts, labels, correct if rewards is None else rewards)
        self.gold, self.correct = gold, torch.tensor(correct, dtype=torch.float64)
        self.gold_share = 0.0 if gold is None else gold_share
        self.temperatures = torch.ones_like(self.rewards)
        self.scored = torch.ones_like(self.old, dtype=torch.bool)
        self.calibrated_reference: Tensor | None = None

    def shares(self) -> Tensor:
        return self._weights().sum(0)

    def policy_terms(self, span: slice, log_probs: Tensor, objective: Objective) -> PolicyTerms:
        among_labels = log_probs.log_softmax(-1)
        ratio = (among_labels - self.old.log_softmax(-1)).exp()
        terms = _policy_terms(ratio, self.advantages(), self._weights(), objective)
        terms["off_label"] = off_label_loss(log_probs)
        if self.calibrated_reference is not None:
            mixture = (objective.sharpen * self.calibrated_reference.logsumexp(0)).log_softmax(-1)
            if objective.forward_kl:
                terms["calibrated_di"] = (mixture.exp() * (mixture - among_labels)).sum(-1).mean()
            else:
                terms["calibrated_di"] = distributional_inconsistency(among_labels, mixture.expand_as(ratio))
        return terms

    def _weights(self) -> Tensor:
        """[N, labels]. Replay keeps a gradient on a gold label that the model has all but ruled out."""
        return torch.lerp(self.old.softmax(-1), self.correct, self.gold_share) / len(self.prompts)


class GoldGroup(TrainingGroup):
    """The gold response alone, under every variant: supervised fine-tuning."""

    def __init__(self, prompts: Sequence[Ids], gold: Ids) -> None:
        super().__init__(prompts, [gold], [1.0])
        self.supervised = True  # tells a stored group's kind
        self.temperatures = torch.ones_like(self.rewards)
        self.scored = torch.ones_like(self.old, dtype=torch.bool)

    def shares(self) -> Tensor:
        return torch.ones_like(self.rewards)

    def policy_terms(self, span: slice, log_probs: Tensor, objective: Objective) -> PolicyTerms:
        losses = -log_probs / self.lengths
        return {"sft": losses.max() if objective.worst_order else losses.mean()}


def restore_group(stored: Mapping[str, Any]) -> TrainingGroup:
    prompts, responses = ([tuple(ids) for ids in stored[name]] for name in ("prompts", "responses"))
    group: TrainingGroup
    if "supervised" in stored:
        group = GoldGroup(prompts, *responses)
    elif "gold" in stored:
        group = ChoiceGroup(prompts, responses, stored["gold"], stored["gold_share"], stored["rewards"])
    else:
        drawn_under = [column.index(True) for column in zip(*stored["scored"], strict=True)]
        group = SampledGroup(prompts, responses, stored["rewards"], drawn_under, stored["temperatures"])
    for name in ("old", "di_weights", "calibrated_reference"):
        if stored.get(name) is not None:
            setattr(group, name, torch.tensor(stored[name], dtype=torch.float64))
    return group


def _policy_terms(ratio: Tensor, advantages: Tensor, weights: Tensor, objective: Objective) -> PolicyTerms:
    surrogate = clipped_surrogate(ratio, advantages, objective.clip_low, objective.clip_high)
    gspo, clipped = -(weights * surrogate).sum(), (weights * (surrogate < ratio * advantages)).sum()
    return {"gspo": gspo, "clipped": clipped} | dict.fromkeys(
        ("off_label", "calibrated_di"), gspo.new_zeros(())
    )
