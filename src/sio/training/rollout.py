"""A rollout turns an iteration's questions into groups of responses with rewards (Section 3.2)."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sio.backends.sampling import SampledResponse, Sampler, SamplingRequest
from sio.inference.positions import names_positions
from sio.model.packed.prefix_tree import TokenIds
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.prompts.question import Question
from sio.support import processes
from sio.support.seeds import seed_of
from sio.training.comparer import TrainingComparer
from sio.training.groups import ChoiceGroup, GoldGroup, SampledGroup, TrainingGroup, label_of_answer
from sio.training.numbering import gold_by_variant, gold_names_positions
from sio.training.recipe import Recipe
from sio.training.rewards import Completion, built_in_reward, grade_completions, users_rewards
from sio.training.terms.term import TermInput

_REPLAY_TEMPERATURE = 1.0

ResponsesByVariant = list[list[SampledResponse]]


class Replay:
    """Keeps correct responses, so that a group whose samples are all wrong still has a gradient."""

    def __init__(self, size: int, correct: dict[str, list[TokenIds]]) -> None:
        """`correct` holds the responses by the question's key, and is updated in place."""
        self.size = size
        self.correct = correct

    def add(self, key: str, response: TokenIds) -> None:
        """Keeps a question's most recent distinct responses."""
        self.correct[key] = list(dict.fromkeys([response, *self.correct.get(key, [])]))[: self.size]

    def responses(self, prompt_encoder: PromptEncoder, question: Question, max_tokens: int) -> list[TokenIds]:
        """The gold solution and then earlier samples, each with its stop token."""
        responses = self.correct.get(question.key, [])
        data = prompt_encoder.data
        if question.solution is not None:
            # Where the task asks for a thought, a solution without one would teach the model to skip it.
            graded = data.answer_kind_for(question).grade(
                question.solution, question.target, data.task.thinking
            )
            if graded.correct:
                responses = [prompt_encoder.response(question.solution), *responses]
        return [ids for ids in dict.fromkeys(responses) if len(ids) <= max_tokens][: self.size]


class _RewardedResponse(NamedTuple):
    completion: Completion
    reward: float
    temperature: float


class RolloutCollector:
    """Collects one iteration's rollout."""

    def __init__(
        self, recipe: Recipe, policy: Policy, sampler: Sampler, replay: Replay, iteration: int
    ) -> None:
        self.recipe = recipe
        self.settings = recipe.rollout
        self.policy = policy
        self.sampler = sampler
        self.replay = replay
        self.iteration = iteration
        low, high = self.settings.temperatures
        self.temperatures: list[float] = np.linspace(low, high, self.settings.samples).tolist()
        self.comparer = TrainingComparer()
        self._counts: Counter[str] = Counter()
        self._correct: list[tuple[int, str, TokenIds]] = []
        """Each correct sample, after its question's position in the iteration and its question's key."""

    def roll_out(self, batches: Sequence[Sequence[TokenizedQuestion]]) -> list[list[TrainingGroup]]:
        """Returns this process's groups for each batch. A question with no usable response has none."""
        places = []
        questions = []
        for number, batch in enumerate(batches):
            for offset, tokenized in processes.shard(list(enumerate(batch))):
                places.append((number, number * len(batches[0]) + offset))
                questions.append(tokenized)
        sampled = {} if self.recipe.objective.needs("gold") else self._sample(questions)
        term_inputs = self._term_inputs(questions)

        groups: list[list[TrainingGroup]] = [[] for _ in batches]
        for index, (number, position) in enumerate(places):
            tokenized = questions[index]
            group: TrainingGroup | None
            if index in sampled:
                group = self._sampled_group(tokenized, sampled[index], position)
            elif self.recipe.objective.needs("gold"):
                group = _gold_group(tokenized)
            else:
                group = self._choice_group(tokenized)
            if group is None:
                continue
            group.term_inputs = term_inputs[index]
            groups[number].append(group)

        # Sorting by position gives the same replay on any number of processes.
        for _, key, response in sorted(processes.gather(self._correct), key=lambda entry: entry[0]):
            self.replay.add(key, response)
        return groups

    def statistics(self) -> dict[str, float]:
        """Shares of the sampled responses. Replayed ones are not counted."""
        counts = sum(processes.gather([self._counts]), Counter[str]())
        if not counts["sampled"]:
            return {}
        names = ("accuracy_reward", "format_reward", "discarded", "checker_failed")
        return {name: counts[name] / counts["sampled"] for name in names}

    def _term_inputs(self, questions: Sequence[TokenizedQuestion]) -> list[list[TermInput]]:
        by_question: list[list[TermInput]] = [[] for _ in questions]
        for term in self.recipe.objective.terms:
            if not term.on:
                continue
            if not term.supports(self.policy):
                continue  # a run cannot begin so, but one that is under way keeps the method that it had
            prepared = term.prepare(self.policy, questions, self.recipe.memory.batch_tokens)
            for inputs, term_input in zip(by_question, prepared, strict=True):
                if term_input is not None:
                    inputs.append(term_input)
        return by_question

    def _sample(self, questions: Sequence[TokenizedQuestion]) -> dict[int, ResponsesByVariant]:
        """Samples for each question of a generation task. The result's keys are indices of `questions`."""
        by_task: dict[PromptEncoder, list[int]] = {}
        for index, tokenized in enumerate(questions):
            if tokenized.prompt_encoder.data.task.kind == "generation":
                by_task.setdefault(tokenized.prompt_encoder, []).append(index)
        sampled: dict[int, ResponsesByVariant] = {}
        for prompt_encoder, indices in by_task.items():
            requests = [request for index in indices for request in self._requests(questions[index])]
            responses = iter(self.sampler.sample(requests, prompt_encoder, self.settings.max_new_tokens))
            for index in indices:
                sampled[index] = [next(responses) for _ in questions[index].prompts]
        return sampled

    def _requests(self, tokenized: TokenizedQuestion) -> list[SamplingRequest]:
        seed = ("rollout", (self.recipe.seed, self.iteration), tokenized.question.key)
        requests = []
        for variant, prompt in enumerate(tokenized.prompts):
            seeds = [seed_of(*seed, variant, sample) for sample in range(self.settings.samples)]
            requests.append(SamplingRequest(prompt.ids, self.temperatures, seeds))
        return requests

    def _choice_group(self, tokenized: TokenizedQuestion) -> ChoiceGroup:
        target = tokenized.question.target
        labels = tokenized.prompt_encoder.data.answer_kind_for(tokenized.question).labels
        first_variant = tokenized.prompts[0].variant.question
        completions = [Completion(ids, variant=0) for ids in tokenized.labels]
        rewards = users_rewards(self.settings, tokenized, completions, self.iteration)
        for index, label in enumerate(labels):
            if first_variant.to_given(label) == target:
                rewards[index] += self.settings.accuracy_reward
        gold = None if target is None else labels.index(target)
        group = ChoiceGroup(tokenized.ids, tokenized.labels, gold, self.settings.gold_share, rewards)
        if tokenized.question.positions:
            group.positional = True
            group.label_of_answer = label_of_answer(tokenized)
        return group

    def _sampled_group(
        self, tokenized: TokenizedQuestion, sampled: ResponsesByVariant, position: int
    ) -> SampledGroup | None:
        members = self._reward_samples(tokenized, sampled, position) + self._replayed(tokenized, position)
        if not members:
            return None
        completions, built_in_rewards, temperatures = zip(*members, strict=True)
        added_rewards = users_rewards(self.settings, tokenized, completions, self.iteration)
        rewards = [sum(pair) for pair in zip(built_in_rewards, added_rewards, strict=True)]
        responses = [completion.ids for completion in completions]
        variants = [completion.variant for completion in completions]
        group = SampledGroup(tokenized.ids, responses, rewards, variants, temperatures)
        group.positional = _names_positions(tokenized, responses)
        return group

    def _reward_samples(
        self, tokenized: TokenizedQuestion, sampled: ResponsesByVariant, position: int
    ) -> list[_RewardedResponse]:
        """Grades and counts the samples, and returns those that were not cut off."""
        completions = []
        for variant, responses in enumerate(sampled):
            completions += [Completion(response.ids, variant, response.finished) for response in responses]
        grades = grade_completions(tokenized, completions, self.comparer)
        temperatures = self.temperatures * len(sampled)
        members = []
        for completion, graded, temperature in zip(completions, grades, temperatures, strict=True):
            self._counts.update(
                sampled=1,
                discarded=not completion.finished,
                accuracy_reward=graded.correct,
                format_reward=graded.formatted,
                checker_failed=graded.checker_failed,
            )
            if completion.finished:
                members.append(
                    _RewardedResponse(completion, built_in_reward(self.settings, graded), temperature)
                )
            # A response that names a position is right in one order only, so it is never replayed.
            if graded.correct and not _names_positions(tokenized, [completion.ids]):
                self._correct.append((position, tokenized.question.key, completion.ids))
        return members

    def _replayed(self, tokenized: TokenizedQuestion, position: int) -> list[_RewardedResponse]:
        prompt_encoder = tokenized.prompt_encoder
        question = tokenized.question
        if question.positions:
            return []
        completions = []
        for turn, ids in enumerate(
            self.replay.responses(prompt_encoder, question, self.settings.max_new_tokens)
        ):
            # The turns start at a different variant for each question, so that none gets every gold.
            variant = (position + turn) % len(tokenized.prompts)
            if gold_names_positions(prompt_encoder.data, question) and ids == tokenized.gold():
                completions.append(
                    Completion(prompt_encoder.response(gold_by_variant(tokenized)[variant]), variant)
                )
            else:
                completions.append(Completion(ids, variant))
        grades = grade_completions(tokenized, completions, self.comparer)
        return [
            _RewardedResponse(completion, built_in_reward(self.settings, graded), _REPLAY_TEMPERATURE)
            for completion, graded in zip(completions, grades, strict=True)
            if graded.correct
        ]


def _gold_group(tokenized: TokenizedQuestion) -> GoldGroup:
    prompt_encoder = tokenized.prompt_encoder
    question = tokenized.question
    if gold_names_positions(prompt_encoder.data, question):
        by_variant = list(map(prompt_encoder.response, gold_by_variant(tokenized)))
        responses = list(dict.fromkeys(by_variant))
        group = GoldGroup(tokenized.ids, *responses)
        group.label_of_answer = torch.tensor([[responses.index(ids)] for ids in by_variant])
    elif question.positions:
        kind = prompt_encoder.data.answer_kind_for(question)
        responses = [prompt_encoder.response(kind.response(label)) for label in kind.labels]
        group = GoldGroup(tokenized.ids, *responses, gold=kind.labels.index(question.target))
        group.label_of_answer = label_of_answer(tokenized)
    else:
        return GoldGroup(tokenized.ids, tokenized.gold())
    group.positional = True
    return group


def _names_positions(tokenized: TokenizedQuestion, responses: Sequence[TokenIds]) -> bool:
    prompt_encoder = tokenized.prompt_encoder
    return names_positions(prompt_encoder.data, tokenized.prompts, map(prompt_encoder.decode, responses))
