"""From questions to groups of rewarded responses (Section 3.2)."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import TrainerState

from sio.answers.rules import Grade
from sio.backends import Request, Response, Sampler
from sio.evaluation.protocol import grade_text
from sio.model.codec import Codec, Item
from sio.model.packed.forest import Ids
from sio.model.policy import Policy
from sio.prompts.question import Question
from sio.support import functions, processes
from sio.support.errors import UserError
from sio.support.seeds import seed_of
from sio.training.calibration import calibrated_references
from sio.training.groups import ChoiceGroup, GoldGroup, SampledGroup, TrainingGroup
from sio.training.recipe import Recipe


class Replay:
    def __init__(self, size: int, correct: dict[str, list[Ids]]) -> None:
        """`correct` holds the responses by question key, and is updated in place."""
        self.size, self.correct = size, correct

    def add(self, key: str, response: Ids) -> None:
        """Keeps a question's most recent distinct responses."""
        self.correct[key] = list(dict.fromkeys([response, *self.correct.get(key, [])]))[: self.size]

    def responses(self, codec: Codec, question: Question, max_tokens: int) -> list[Ids]:
        """The gold solution, then earlier rollouts. Each ends in a stop token."""
        known = self.correct.get(question.key, [])
        if question.solution is not None:
            known = [codec.response(question.solution), *known]
        return [ids for ids in dict.fromkeys(known) if len(ids) <= max_tokens][: self.size]


class Roller:
    """One iteration's rollout."""

    def __init__(
        self, recipe: Recipe, policy: Policy, sampler: Sampler, replay: Replay, iteration: int
    ) -> None:
        self.settings, self.sampler, self.replay = recipe.rollout, sampler, replay
        self.recipe, self.policy = recipe, policy
        self.seed = (recipe.seed, iteration)
        self.progress = TrainerState(global_step=iteration, max_steps=self.settings.iterations)
        low, high = self.settings.temperatures
        self.temperatures: list[float] = np.linspace(low, high, self.settings.samples).tolist()
        self.counts: Counter[str] = Counter()
        self._correct: list[tuple[int, str, Ids]] = []

    def roll_out(self, batches: Sequence[Sequence[Item]]) -> list[list[TrainingGroup]]:
        """This process's groups for each batch, less those left with no response. No group is ever split."""
        own = [
            (number, position, item)
            for number, batch in enumerate(batches)
            for position, item in processes.shard(list(enumerate(batch)))
        ]
        if self.recipe.objective.sft:
            return [
                [_gold_group(item) for at, _, item in own if at == number] for number in range(len(batches))
            ]
        items = [item for *_, item in own]
        drawn = self._sample(items)
        choices = iter(self._choice_groups([item for index, item in enumerate(items) if index not in drawn]))
        groups: list[list[TrainingGroup]] = [[] for _ in batches]
        for index, (number, position, item) in enumerate(own):
            if index not in drawn:
                groups[number].append(next(choices))
            elif group := self._sampled_group(item, drawn[index], number * len(batches[0]) + position):
                groups[number].append(group)
        for _, key, response in sorted(processes.gather(self._correct), key=lambda found: found[0]):
            self.replay.add(key, response)
        return groups

    def statistics(self) -> dict[str, float]:
        """Shares of the sampled responses, replay apart."""
        counts = sum(processes.gather([self.counts]), Counter[str]())
        if not counts["sampled"]:
            return {}
        names = ("accuracy_reward", "format_reward", "discarded", "checker_failed")
        return {name: counts[name] / counts["sampled"] for name in names}

    def _sample(self, items: Sequence[Item]) -> dict[int, list[list[Response]]]:
        """For each item of a generation task, by its index: the responses under each variant."""
        by_codec: dict[Codec, list[int]] = {}
        for index, item in enumerate(items):
            if item.codec.data.task.kind == "generation":
                by_codec.setdefault(item.codec, []).append(index)
        drawn: dict[int, list[list[Response]]] = {}
        for codec, indices in by_codec.items():
            requests = [request for index in indices for request in self._requests(items[index])]
            responses = iter(self.sampler.sample(requests, codec, self.settings.max_new_tokens))
            drawn |= {index: [next(responses) for _ in items[index].variants] for index in indices}
        return drawn

    def _requests(self, item: Item) -> list[Request]:
        key, samples = item.question.key, range(self.settings.samples)
        return [
            Request(
                variant.ids, self.temperatures, [seed_of("rollout", self.seed, key, j, i) for i in samples]
            )
            for j, variant in enumerate(item.variants)
        ]

    def _choice_groups(self, items: Sequence[Item]) -> list[ChoiceGroup]:
        groups = [self._choice_group(item) for item in items]
        if self.recipe.objective.calibrated_di:
            references = calibrated_references(
                self.policy, items, self.recipe.memory.batch_tokens, self.recipe.objective.moving_reference
            )
            for group, reference in zip(groups, references, strict=True):
                group.calibrated_reference = reference
        return groups

    def _choice_group(self, item: Item) -> ChoiceGroup:
        labels, target = item.codec.data.rule_for(item.question).labels, item.question.target
        extra = users_rewards(self.settings.rewards, item, item.labels, [0] * len(labels), self.progress)
        rewards = [
            self.settings.accuracy_reward * (label == target) + more
            for label, more in zip(labels, extra, strict=True)
        ]
        gold = None if target is None else labels.index(target)
        return ChoiceGroup(
            [v.ids for v in item.variants], item.labels, gold, self.settings.gold_share, rewards
        )

    def _sampled_group(self, item: Item, drawn: list[list[Response]], place: int) -> SampledGroup | None:
        codec, question, variants = item.codec, item.question, item.variants
        members: list[tuple[Ids, float, int, float]] = []
        for under, responses in enumerate(drawn):
            for response, temperature in zip(responses, self.temperatures, strict=True):
                graded = grade_text(codec.data, question, codec.decode(response.ids), response.finished)
                self.counts.update(
                    sampled=1,
                    discarded=not response.finished,
                    accuracy_reward=graded.correct,
                    format_reward=graded.formatted,
                    checker_failed=graded.checker_failed,
                )
                if response.finished:
                    members.append((response.ids, self._reward(graded), under, temperature))
                if graded.correct:
                    self._correct.append((place, question.key, response.ids))
        for turn, ids in enumerate(self.replay.responses(codec, question, self.settings.max_new_tokens)):
            graded = grade_text(codec.data, question, codec.decode(ids), finished=True)
            if graded.correct:  # a gold solution is not, where the task asks for a thought before it
                # The first variant rotates with the question, so a lone gold does not always go to one.
                members.append((ids, self._reward(graded), (place + turn) % len(variants), 1.0))
        if not members:
            return None
        kept, earned, drawn_under, temperatures = zip(*members, strict=True)
        extra = users_rewards(self.settings.rewards, item, kept, drawn_under, self.progress)
        rewards = [own + more for own, more in zip(earned, extra, strict=True)]
        return SampledGroup([variant.ids for variant in variants], kept, rewards, drawn_under, temperatures)

    def _reward(self, graded: Grade) -> float:
        return self.settings.accuracy_reward * graded.correct + self.settings.format_reward * graded.formatted


def _gold_group(item: Item) -> GoldGroup:
    return GoldGroup([variant.ids for variant in item.variants], item.gold())


def users_rewards(
    names: Sequence[str],
    item: Item,
    responses: Sequence[Ids],
    drawn_under: Sequence[int],
    state: TrainerState,
) -> list[float]:
    """For each response of one question, the sum of the functions' values. None counts as nothing."""
    totals, codec, question = [0.0] * len(responses), item.codec, item.question
    for name in names:
        variants, texts = [item.variants[index] for index in drawn_under], map(codec.decode, responses)
        columns = {"target": question.target, **question.row}
        arguments: dict[str, Any] = {column: [cell] * len(responses) for column, cell in columns.items()} | {
            "prompts": [variant.variant.messages() if codec.chat else variant.text for variant in variants],
            "completions": [[{"role": "assistant", "content": t}] if codec.chat else t for t in texts],
            "completion_ids": list(map(list, responses)),
            "trainer_state": state,
        }
        values = functions.load(name)(**arguments)
        try:
            totals = [total + float(value or 0) for total, value in zip(totals, values, strict=True)]
        except (TypeError, ValueError):
            raise UserError(f"The reward {name} must return a number or None for each completion.") from None
        if not all(map(math.isfinite, totals)):
            raise UserError(f"The reward {name} is not finite for {question.place}.")
    return totals
