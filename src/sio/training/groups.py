"""A group is one question's variants and the responses that are trained on under them.

The three kinds of group differ in where their responses come from, and so in how much each response counts.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from sio.losses.gspo import group_advantages, sequence_ratio
from sio.model.packed.attention_probe import Spans
from sio.model.packed.prefix_tree import TokenIds
from sio.model.packed.scoring import ScoringGroup, response_log_probs
from sio.model.policy import Policy
from sio.model.prompt_encoder import TokenizedQuestion
from sio.storage.run import StoredGroup
from sio.training.terms import TERMS
from sio.training.terms.term import TermInput

Input = TypeVar("Input", bound=TermInput)

_INPUT_TYPES = {term.recipe_keys()[0]: term.input_type for term in TERMS if term.input_type}
_TERM_NAMES = {input_type: name for name, input_type in _INPUT_TYPES.items()}


class TrainingGroup(ScoringGroup):
    kind: ClassVar[Literal["sampled", "choice", "gold"]]
    gold: int | None = None
    """The index of the right answer, where the responses are known beforehand."""
    gold_share: float | None = None

    def __init__(
        self, prompts: Sequence[TokenIds], responses: Sequence[TokenIds], rewards: Sequence[float]
    ) -> None:
        super().__init__(prompts, responses)
        self.rewards = torch.tensor(rewards, dtype=torch.float64)
        self.lengths = torch.tensor([len(response) for response in responses])
        self.temperatures = torch.ones_like(self.rewards)
        self.scored = torch.ones(len(prompts), len(responses), dtype=torch.bool)
        """[N, responses]: under which variants each response's log-prob is needed."""
        self.positional = False
        """Whether the responses name positions, as verdicts, rankings and citations do.

        A fair judge says A and then B, so the variants' tokens do not compare.
        """
        self.label_of_answer: Tensor | None = None
        """[N, answers]: which response stands for each answer, where they are known and positional."""
        self.term_inputs: list[TermInput] = []
        self.old = torch.zeros_like(self.scored, dtype=torch.float64)
        """[N, responses]: the log-probs of the policy that made the rollout, filled in before any step."""
        self.di_weights = torch.full_like(self.old, 1 / len(prompts))

    def term_input(self, kind: type[Input]) -> Input | None:
        return next((prepared for prepared in self.term_inputs if isinstance(prepared, kind)), None)

    def watched(self) -> list[tuple[TokenIds, Spans]]:
        watched: list[tuple[TokenIds, Spans]] = []
        for prepared in self.term_inputs:
            by_variant = zip(self.prompts, prepared.attention_spans(), strict=False)
            watched += [(prompt, spans) for prompt, spans in by_variant if spans is not None]
        return watched

    def by_answer(self, by_response: Tensor) -> Tensor:
        """Reorders [N, responses] so that each column is one answer, whatever label its variant gives it."""
        if self.label_of_answer is None:
            return by_response
        return by_response.gather(1, self.label_of_answer)

    def shares(self) -> Tensor:
        """Each response's share of the group. They sum to one."""
        return self._equal_shares()

    def token_shares(self) -> Tensor:
        """Each response's share of the losses on tokens, where responses are labels and not answers."""
        return self.shares() if self.label_of_answer is None else self._equal_shares()

    def advantages(self) -> Tensor:
        return group_advantages(self.rewards, self.shares())

    def mean_reward(self) -> float:
        return (self.shares() @ self.rewards).item()

    def ratios(self, span: slice, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's ratios to the old one, and their shares. `log_probs` is [N, responses in span]."""
        change = ((log_probs - self.old[:, span]) * self.scored[:, span]).sum(0)
        return sequence_ratio(change, self.lengths[span]), self.shares()[span]

    def stored(self) -> StoredGroup:
        return StoredGroup(
            prompts=list(self.prompts),
            responses=list(self.responses),
            rewards=self.rewards.tolist(),
            temperatures=self.temperatures.tolist(),
            scored=self.scored.tolist(),
            old=self.old.tolist(),
            di_weights=self.di_weights.tolist(),
            supervised=self.kind == "gold",
            gold=self.gold,
            gold_share=self.gold_share,
            positional=self.positional,
            spoken=None if self.label_of_answer is None else self.label_of_answer.tolist(),
            term_inputs={_TERM_NAMES[type(prepared)]: prepared.model_dump() for prepared in self.term_inputs},
        )

    def _equal_shares(self) -> Tensor:
        return torch.full_like(self.rewards, 1 / len(self.responses))


class SampledGroup(TrainingGroup):
    """Each response was sampled under one variant at one temperature, and its ratio is taken there."""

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
    """Every label is a response under every variant, weighted by its old probability in place of sampling.

    A label is one action however many tokens spell it, so its ratio is that of its probability among the
    labels. The first gradient is then exactly that of the expected reward.
    """

    kind = "choice"
    divisible = False
    gold_share: float
    """The share of the group that goes to the gold label. It keeps a gradient on a label that is unlikely."""

    def __init__(
        self,
        prompts: Sequence[TokenIds],
        labels: Sequence[TokenIds],
        gold: int | None,
        gold_share: float,
        rewards: Sequence[float] | None = None,
    ) -> None:
        is_gold = [float(index == gold) for index in range(len(labels))]
        super().__init__(prompts, labels, is_gold if rewards is None else rewards)
        self.gold = gold
        self.gold_share = 0.0 if gold is None else gold_share
        self._is_gold = torch.tensor(is_gold, dtype=torch.float64)

    def shares(self) -> Tensor:
        return self._shares_by_variant().sum(0)

    def ratios(self, span: slice, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        return (log_probs.log_softmax(-1) - self.old.log_softmax(-1)).exp(), self._shares_by_variant()

    def _shares_by_variant(self) -> Tensor:
        return torch.lerp(self.old.softmax(-1), self._is_gold, self.gold_share) / len(self.prompts)


class GoldGroup(TrainingGroup):
    """The gold response under every variant, for fine-tuning.

    A gold response that names a position differs between variants, so each form of it is then a response.
    """

    kind = "gold"
    divisible = False

    def __init__(self, prompts: Sequence[TokenIds], *responses: TokenIds, gold: int = 0) -> None:
        super().__init__(prompts, responses, [1.0] * len(responses))
        self.gold = gold

    def compared(self) -> int:
        return max((prepared.compared_tokens() for prepared in self.term_inputs), default=0)


def restore_group(stored: StoredGroup) -> TrainingGroup:
    group: TrainingGroup
    if stored.supervised:
        group = GoldGroup(stored.prompts, *stored.responses, gold=stored.gold or 0)
    elif stored.gold_share is not None:
        group = ChoiceGroup(stored.prompts, stored.responses, stored.gold, stored.gold_share, stored.rewards)
    else:
        drawn_under = [column.index(True) for column in zip(*stored.scored, strict=True)]
        group = SampledGroup(
            stored.prompts, stored.responses, stored.rewards, drawn_under, stored.temperatures
        )
    group.old = torch.tensor(stored.old, dtype=torch.float64)
    group.di_weights = torch.tensor(stored.di_weights, dtype=torch.float64)
    group.positional = stored.positional
    group.label_of_answer = torch.tensor(stored.spoken) if stored.spoken else None
    group.term_inputs = [_INPUT_TYPES[name](**fields) for name, fields in stored.term_inputs.items()]
    return group


def label_of_answer(tokenized: TokenizedQuestion) -> Tensor:
    """[N, answers]: the index of the label that stands for each answer under each variant."""
    labels = tokenized.prompt_encoder.data.answer_kind_for(tokenized.question).labels
    rows = []
    for prompt in tokenized.prompts:
        rows.append([labels.index(prompt.variant.question.to_shown(answer)) for answer in labels])
    return torch.tensor(rows)


def answer_log_probs(
    policy: Policy, questions: Sequence[TokenizedQuestion], batch_tokens: int
) -> list[Tensor | None]:
    """Each answer's log-prob, [N, answers], for each question of a choice task; and None for the others."""
    groups = {
        index: ScoringGroup(tokenized.ids, tokenized.labels)
        for index, tokenized in enumerate(questions)
        if tokenized.prompt_encoder.data.task.kind == "choice"
    }
    results: list[Tensor | None] = [None] * len(questions)
    if groups:
        scores = response_log_probs(policy, list(groups.values()), batch_tokens)
        for index, by_label in zip(groups, scores, strict=True):
            results[index] = by_label.double().gather(1, label_of_answer(questions[index]))
    return results
