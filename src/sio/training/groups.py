"""The kinds of group. They differ in how responses arise, and so in how much each counts."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor

from sio.losses.gspo import group_advantages, sequence_ratio
from sio.model.packed.attention_probe import Spans
from sio.model.packed.prefix_tree import TokenIds
from sio.model.packed.scoring import ScoringGroup, response_log_probs
from sio.model.policy import Policy
from sio.model.prompt_encoder import TokenizedQuestion
from sio.storage.run import StoredGroup


class TrainingGroup(ScoringGroup):
    kind: ClassVar[Literal["sampled", "choice", "gold"]]
    gold: int | None = None
    """The right answer, where the responses are known beforehand."""

    def __init__(
        self, prompts: Sequence[TokenIds], responses: Sequence[TokenIds], rewards: Sequence[float]
    ) -> None:
        super().__init__(prompts, responses)
        self.rewards = torch.tensor(rewards, dtype=torch.float64)
        self.lengths = torch.tensor([len(response) for response in responses])
        self.temperatures = torch.ones_like(self.rewards)
        self.scored = torch.ones(len(prompts), len(responses), dtype=torch.bool)
        """Where a response's log-prob is needed."""
        self.positional = False
        """Whether responses name positions. A fair judge says A and then B, so tokens do not compare."""
        self.spoken: Tensor | None = None
        """Then, if the responses are the labels: [N, answers], the label that means each answer."""
        self.targets: dict[str, Tensor] = {}
        """What each term prepared at the rollout."""
        # Filled from the policy that made the rollout, before any step changes it.
        self.old = torch.zeros_like(self.scored, dtype=torch.float64)
        self.di_weights = torch.full_like(self.old, 1 / len(prompts))

    def watched(self) -> list[tuple[TokenIds, Spans]]:
        spans = self.targets["focus"].long().unflatten(1, (-1, 2)).tolist() if "focus" in self.targets else []
        return [(prompt, own) for prompt, own in zip(self.prompts, spans, strict=False) if any(own[0])]

    def shares(self) -> Tensor:
        """How much of the group each response is: [responses], summing to one."""
        return torch.full_like(self.rewards, 1 / len(self.responses))

    def meant(self, by_response: Tensor) -> Tensor:
        """[N, responses], with each column one answer however its variant spells that."""
        return by_response if self.spoken is None else by_response.gather(1, self.spoken)

    def token_shares(self) -> Tensor:
        return self.shares() if self.spoken is None else TrainingGroup.shares(self)

    def advantages(self) -> Tensor:
        return group_advantages(self.rewards, self.shares())

    def ratios(self, span: slice, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Of the policy to the old one, and how much each counts. `log_probs` is [N, responses in span]."""
        change = ((log_probs - self.old[:, span]) * self.scored[:, span]).sum(0)
        return sequence_ratio(change, self.lengths[span]), self.shares()[span]

    def stored(self) -> StoredGroup:
        fields = {name: v.tolist() if isinstance(v, Tensor) else v for name, v in vars(self).items()}
        targets = {name: target.tolist() for name, target in self.targets.items()}
        return StoredGroup.model_validate(fields | {"targets": targets, "supervised": self.kind == "gold"})


class SampledGroup(TrainingGroup):
    """Each response was drawn under one variant at one temperature, and its ratio is taken there."""

    kind = "sampled"

    def __init__(
        self,
        prompts: Sequence[TokenIds],
        responses: Sequence[TokenIds],
        rewards: Sequence[float],
        drawn_under: Sequence[int],
        temperatures: Sequence[float],
    ) -> None:
        super().__init__(prompts, responses, rewards)
        self.temperatures = torch.tensor(temperatures, dtype=torch.float64)
        self.scored = torch.arange(len(prompts))[:, None] == torch.tensor(drawn_under)


class ChoiceGroup(TrainingGroup):
    """Every label is a response under every variant, weighted by its old probability: the limit of sampling.

    A label is one action however many tokens spell it, so its ratio is that of its probability among the
    labels. The first gradient is then exactly that of the expected reward.
    """

    kind, divisible = "choice", False

    def __init__(
        self,
        prompts: Sequence[TokenIds],
        labels: Sequence[TokenIds],
        gold: int | None,
        gold_share: float,
        rewards: Sequence[float] | None = None,
    ) -> None:
        correct = [float(index == gold) for index in range(len(labels))]
        super().__init__(prompts, labels, correct if rewards is None else rewards)
        self.gold, self.correct = gold, torch.tensor(correct, dtype=torch.float64)
        self.gold_share = 0.0 if gold is None else gold_share

    def shares(self) -> Tensor:
        return self._weights().sum(0)

    def ratios(self, span: slice, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        return (log_probs.log_softmax(-1) - self.old.log_softmax(-1)).exp(), self._weights()

    def _weights(self) -> Tensor:
        """[N, labels]. Replay keeps a gradient on a gold label that the model has all but ruled out."""
        return torch.lerp(self.old.softmax(-1), self.correct, self.gold_share) / len(self.prompts)


class GoldGroup(TrainingGroup):
    """Supervised fine-tuning: the gold response under every variant. Where that names a position, it
    differs by variant, so every label is a response."""

    kind, divisible = "gold", False

    def __init__(self, prompts: Sequence[TokenIds], *responses: TokenIds, gold: int = 0) -> None:
        super().__init__(prompts, responses, [1.0] * len(responses))
        self.gold = gold

    def compared(self) -> int:
        return int(self.targets.get("hidden_si", 0))


def restore_group(stored: StoredGroup) -> TrainingGroup:
    prompts, responses = stored.prompts, stored.responses
    group: TrainingGroup
    if stored.supervised:
        group = GoldGroup(prompts, *responses, gold=stored.gold or 0)
    elif stored.gold_share is not None:
        group = ChoiceGroup(prompts, responses, stored.gold, stored.gold_share, stored.rewards)
    else:
        drawn_under = [column.index(True) for column in zip(*stored.scored, strict=True)]
        group = SampledGroup(prompts, responses, stored.rewards, drawn_under, stored.temperatures)
    group.old, group.di_weights = group.old.new_tensor(stored.old), group.old.new_tensor(stored.di_weights)
    group.positional, group.spoken = stored.positional, torch.tensor(stored.spoken) if stored.spoken else None
    group.targets = {name: group.old.new_tensor(target) for name, target in stored.targets.items()}
    return group


def spoken_labels(problem: TokenizedQuestion) -> Tensor:
    """[N, answers]: the label that means each answer under each variant."""
    labels = problem.prompt_encoder.data.answer_kind_for(problem.question).labels
    shown = (prompt.variant.question for prompt in problem.prompts)
    return torch.tensor([[labels.index(own.to_shown(answer)) for answer in labels] for own in shown])


def label_scores(policy: Policy, problems: Sequence[TokenizedQuestion], budget: int) -> list[Tensor | None]:
    """Each answer's log-prob, [N, answers], for each problem of a choice task."""
    groups = {
        n: ScoringGroup(own.ids, own.labels)
        for n, own in enumerate(problems)
        if own.prompt_encoder.data.task.kind == "choice"
    }
    scores = response_log_probs(policy, list(groups.values()), budget) if groups else []
    found = dict(zip(groups, scores, strict=True))
    return [
        found[n].double().gather(1, spoken_labels(own)) if n in found else None
        for n, own in enumerate(problems)
    ]
