"""This module decides which questions each iteration asks, and each step's learning rate.

Neither depends on anything that happens during training, so a resumed run gets the same.
"""

import math
from collections.abc import Sequence
from itertools import cycle, islice

from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.prompts.question import Question, sample
from sio.support.errors import InvalidRow
from sio.support.seeds import rng_of
from sio.training.numbering import gold_names_positions, shuffled_with_citations
from sio.training.recipe import OptimizerConfig, Recipe
from sio.training.shared_lists import share_lists


class Schedule:
    def __init__(
        self, recipe: Recipe, prompt_encoders: Sequence[PromptEncoder], right_items_known: bool = False
    ) -> None:
        """Questions share lists only once the teacher has said which item holds each answer."""
        self.recipe = recipe
        self.prompt_encoders = prompt_encoders
        self.invalid: dict[str, str] = {}
        """Why each question was left out, by its key."""
        self._shares_lists = right_items_known and recipe.rollout.questions_per_list > 1
        self._current_pass: dict[PromptEncoder, tuple[int, list[Question]]] = {}

    def batches(self, iteration: int) -> list[list[TokenizedQuestion]]:
        """The iteration's questions, step by step. Tasks take turns, one draw of demonstrations at a time."""
        rollout = self.recipe.rollout
        variants = self._variants(iteration)
        by_task = {encoder: self._questions(encoder, iteration) for encoder in self.prompt_encoders}
        tokenized = []
        for first in range(0, rollout.questions, rollout.questions_per_draw):
            for prompt_encoder, questions in by_task.items():
                draw = ("train", self.recipe.seed, iteration, first, prompt_encoder.data.task.name)
                for question in questions[first : first + rollout.questions_per_draw]:
                    tokenized.append(self._tokenize(prompt_encoder, question, variants, draw))
        # Invalid questions are dropped last, so that every iteration has the same number of steps.
        size = self.recipe.optimizer.groups
        batches = [tokenized[start : start + size] for start in range(0, len(tokenized), size)]
        return [list(filter(None, batch)) for batch in batches]

    def _variants(self, iteration: int) -> int:
        rollout = self.recipe.rollout
        return 1 if iteration + 1 <= rollout.single_share * rollout.iterations else rollout.variants

    def _tokenize(
        self, prompt_encoder: PromptEncoder, question: Question, variants: int, draw: tuple[object, ...]
    ) -> TokenizedQuestion | None:
        # Unless it is shuffled, the file's order would be in every group. A shared list is shuffled already.
        if "items" in prompt_encoder.data.task.noise and question.origin is None:
            question = shuffled_with_citations(
                prompt_encoder.data, question, rng_of("given order", draw, question.key)
            )
        max_new_tokens = self.recipe.rollout.max_new_tokens
        try:
            tokenized = prompt_encoder.tokenize_question(question, variants, max_new_tokens, *draw)
        except InvalidRow as error:
            self.invalid[question.key] = str(error)
            return None
        # A step's groups all have the same number of variants, so a list with few orders repeats them.
        return tokenized._replace(prompts=list(islice(cycle(tokenized.prompts), variants)))

    def _questions(self, prompt_encoder: PromptEncoder, iteration: int) -> list[Question]:
        """The iteration's part of an endless series of shuffled passes over the training split."""
        total = len(prompt_encoder.data.train)
        count = min(self.recipe.rollout.questions, total)
        questions = []
        for index in range(iteration * count, (iteration + 1) * count):
            pass_number, position = divmod(index, total)
            questions.append(self._shuffled_pass(prompt_encoder, pass_number)[position])
        return questions

    def _shuffled_pass(self, prompt_encoder: PromptEncoder, number: int) -> list[Question]:
        cached_number, questions = self._current_pass.get(prompt_encoder, (None, []))
        if cached_number != number:
            seed = (self.recipe.seed, "pass", number)
            questions = sample(prompt_encoder.data.train, None, *seed)
            if self._shares_lists:
                # What a gold response ranks or cites would not be there in another list.
                tied = {q.key for q in questions if gold_names_positions(prompt_encoder.data, q)}
                rollout = self.recipe.rollout
                questions = share_lists(
                    questions, rollout.questions_per_list, rng_of(*seed), tied, rollout.list_growth
                )
            self._current_pass[prompt_encoder] = (number, questions)
        return questions


def learning_rate(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    """Linear warm-up, then cosine decay. No step gets a rate of zero, which would waste it."""
    warmup = round(optimizer.warmup * steps)
    if step < warmup:
        return optimizer.learning_rate * (step + 1) / warmup
    return optimizer.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
