"""From questions to groups of rewarded responses (Section 3.2)."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import TrainerState

from sio.answers.kinds import Grade
from sio.backends.sampling import SampledResponse, Sampler, SamplingRequest
from sio.inference.recording import grade
from sio.model.packed.prefix_tree import TokenIds
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.prompts.question import Question
from sio.support import functions, processes
from sio.support.errors import UserError
from sio.support.seeds import seed_of
from sio.training.groups import ChoiceGroup, GoldGroup, SampledGroup, TrainingGroup, spoken_labels
from sio.training.recipe import Recipe


class Replay:
    def __init__(self, size: int, correct: dict[str, list[TokenIds]]) -> None:
        """`correct` holds the responses by question key, and is updated in place."""
        self.size, self.correct = size, correct

    def add(self, key: str, response: TokenIds) -> None:
        """Keeps a question's most recent distinct responses."""
        self.correct[key] = list(dict.fromkeys([response, *self.correct.get(key, [])]))[: self.size]

    def responses(self, prompt_encoder: PromptEncoder, question: Question, max_tokens: int) -> list[TokenIds]:
        """The gold solution, then earlier rollouts. Each ends in a stop token."""
        known = self.correct.get(question.key, [])
        solution, rule = question.solution, prompt_encoder.data.answer_kind_for(question)
        # Where the task asks for a thought, a solution without one would teach the model to skip it.
        if (
            solution is not None
            and rule.grade(solution, question.target, prompt_encoder.data.task.thinking).correct
        ):
            known = [prompt_encoder.response(solution), *known]
        return [ids for ids in dict.fromkeys(known) if len(ids) <= max_tokens][: self.size]


class RolloutCollector:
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
        self._correct: list[tuple[int, str, TokenIds]] = []

    def roll_out(self, batches: Sequence[Sequence[TokenizedQuestion]]) -> list[list[TrainingGroup]]:
        """This process's groups for each batch, less those left with no response. No group is ever split."""
        own = [
            (number, number * len(batches[0]) + position, problem)
            for number, batch in enumerate(batches)
            for position, problem in processes.shard(list(enumerate(batch)))
        ]
        objective, problems = self.recipe.objective, [problem for *_, problem in own]
        drawn = {} if objective.needs("gold") else self._sample(problems)
        budget = self.recipe.memory.batch_tokens
        targets = {
            term.name: term.prepare(self.policy, problems, budget) for term in objective.terms if term.on
        }
        groups: list[list[TrainingGroup]] = [[] for _ in batches]
        for index, (number, place, problem) in enumerate(own):
            group = (
                self._sampled_group(problem, drawn[index], place) if index in drawn else self._known(problem)
            )
            if group is not None:
                group.targets = {
                    name: t for name, prepared in targets.items() if (t := prepared[index]) is not None
                }
                group.positional = bool(problem.question.positions)
                if group.positional and index not in drawn:
                    group.spoken = spoken_labels(problem)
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

    def _sample(self, problems: Sequence[TokenizedQuestion]) -> dict[int, list[list[SampledResponse]]]:
        """For each problem of a generation task, by its index: the responses under each variant."""
        by_codec: dict[PromptEncoder, list[int]] = {}
        for index, problem in enumerate(problems):
            if problem.prompt_encoder.data.task.kind == "generation":
                by_codec.setdefault(problem.prompt_encoder, []).append(index)
        drawn: dict[int, list[list[SampledResponse]]] = {}
        for prompt_encoder, indices in by_codec.items():
            requests = [request for index in indices for request in self._requests(problems[index])]
            responses = iter(self.sampler.sample(requests, prompt_encoder, self.settings.max_new_tokens))
            drawn |= {index: [next(responses) for _ in problems[index].prompts] for index in indices}
        return drawn

    def _requests(self, problem: TokenizedQuestion) -> list[SamplingRequest]:
        key, samples = problem.question.key, range(self.settings.samples)
        return [
            SamplingRequest(
                prompt.ids, self.temperatures, [seed_of("rollout", self.seed, key, j, i) for i in samples]
            )
            for j, prompt in enumerate(problem.prompts)
        ]

    def _known(self, problem: TokenizedQuestion) -> TrainingGroup:
        """The group of a problem whose responses need no sampling."""
        prompt_encoder, target = problem.prompt_encoder, problem.question.target
        rule = prompt_encoder.data.answer_kind_for(problem.question)
        labels = rule.labels
        if self.recipe.objective.needs("gold"):
            if not problem.question.positions:
                return GoldGroup(problem.ids, problem.gold())
            responses = [prompt_encoder.response(rule.response(label)) for label in labels]
            return GoldGroup(problem.ids, *responses, gold=labels.index(target))
        extra = users_rewards(
            self.settings.rewards, problem, problem.labels, [0] * len(labels), self.progress
        )
        rewards = [
            self.settings.accuracy_reward * (problem.prompts[0].variant.question.to_given(label) == target)
            + more
            for label, more in zip(labels, extra, strict=True)
        ]
        gold = None if target is None else labels.index(target)
        return ChoiceGroup(problem.ids, problem.labels, gold, self.settings.gold_share, rewards)

    def _sampled_group(
        self, problem: TokenizedQuestion, drawn: list[list[SampledResponse]], place: int
    ) -> SampledGroup | None:
        prompt_encoder, question, prompts = problem.prompt_encoder, problem.question, problem.prompts
        members: list[tuple[TokenIds, float, int, float]] = []
        for under, responses in enumerate(drawn):
            for response, temperature in zip(responses, self.temperatures, strict=True):
                graded = grade(
                    prompt_encoder.data,
                    prompts[under].variant.question,
                    prompt_encoder.decode(response.ids),
                    response.finished,
                )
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
        # A response that names a position is right in one order only.
        known = (
            []
            if question.positions
            else self.replay.responses(prompt_encoder, question, self.settings.max_new_tokens)
        )
        for turn, ids in enumerate(known):
            graded = grade(
                prompt_encoder.data, prompts[0].variant.question, prompt_encoder.decode(ids), finished=True
            )
            if graded.correct:
                # The first variant rotates with the question, so a lone gold does not always go to one.
                members.append((ids, self._reward(graded), (place + turn) % len(prompts), 1.0))
        if not members:
            return None
        kept, earned, drawn_under, temperatures = zip(*members, strict=True)
        extra = users_rewards(self.settings.rewards, problem, kept, drawn_under, self.progress)
        rewards = [own + more for own, more in zip(earned, extra, strict=True)]
        return SampledGroup(problem.ids, kept, rewards, drawn_under, temperatures)

    def _reward(self, graded: Grade) -> float:
        return (
            self.settings.accuracy_reward * graded.correct
            + self.settings.format_reward * graded.formatted
            + self.settings.field_reward * (graded.right_fields or 0)
        )


def users_rewards(
    names: Sequence[str],
    problem: TokenizedQuestion,
    responses: Sequence[TokenIds],
    drawn_under: Sequence[int],
    state: TrainerState,
) -> list[float]:
    """For each response of one question, the sum of the functions' values. None counts as nothing."""
    totals, prompt_encoder, question = [0.0] * len(responses), problem.prompt_encoder, problem.question
    for name in names:
        prompts, texts = (
            [problem.prompts[index] for index in drawn_under],
            map(prompt_encoder.decode, responses),
        )
        columns = {"target": question.target, **question.row}
        arguments: dict[str, Any] = {column: [cell] * len(responses) for column, cell in columns.items()} | {
            "prompts": [
                prompt.variant.messages() if prompt_encoder.chat else prompt.text for prompt in prompts
            ],
            "completions": [
                [{"role": "assistant", "content": t}] if prompt_encoder.chat else t for t in texts
            ],
            "completion_ids": list(map(list, responses)),
            "trainer_state": state,
        }
        values = functions.call(name, **arguments)
        try:
            totals = [total + float(value or 0) for total, value in zip(totals, values, strict=True)]
        except (TypeError, ValueError):
            raise UserError(f"The reward {name} must return a number or None for each completion.") from None
        if not all(map(math.isfinite, totals)):
            raise UserError(f"The reward {name} is not finite for {question.place}.")
    return totals
