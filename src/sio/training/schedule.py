"""What each iteration asks, and how fast it learns: both are functions of the recipe alone."""

import math
from collections.abc import Sequence
from itertools import cycle, islice

from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.prompts.orders import shuffled
from sio.prompts.question import Question, sample
from sio.support.errors import InvalidRow
from sio.support.seeds import rng_of
from sio.training.recipe import OptimizerConfig, Recipe
from sio.training.shared_lists import sharing_lists


class Schedule:
    def __init__(
        self, recipe: Recipe, prompt_encoders: Sequence[PromptEncoder], taught: bool = False
    ) -> None:
        """Lists are shared only once the questions are `taught`, which says where their answers are."""
        self.recipe, self.prompt_encoders, self.taught = recipe, prompt_encoders, taught
        self.odd: dict[str, str] = {}
        """By key, why a question was left out."""
        self._passes: dict[PromptEncoder, tuple[int, list[Question]]] = {}

    def batches(self, iteration: int) -> list[list[TokenizedQuestion]]:
        """The iteration's questions, step by step. Tasks take turns, a draw of demonstrations at a time."""
        rollout, size = self.recipe.rollout, self.recipe.optimizer.groups
        problems, variants = [], self.variants(iteration)
        for first in range(0, rollout.questions, rollout.questions_per_draw):
            for prompt_encoder in self.prompt_encoders:
                draw = ("train", self.recipe.seed, iteration, first, prompt_encoder.data.task.name)
                for question in self._questions(prompt_encoder, iteration)[
                    first : first + rollout.questions_per_draw
                ]:
                    problems.append(self._problem(prompt_encoder, question, variants, draw))
        return [list(filter(None, problems[start : start + size])) for start in range(0, len(problems), size)]

    def variants(self, iteration: int) -> int:
        rollout = self.recipe.rollout
        return 1 if iteration + 1 <= rollout.single_share * rollout.iterations else rollout.variants

    def _problem(
        self, prompt_encoder: PromptEncoder, question: Question, variants: int, draw: tuple[object, ...]
    ) -> TokenizedQuestion | None:
        rollout = self.recipe.rollout
        # Or the order given would be in every group. A shared list is shuffled already, and once for all.
        if "items" in prompt_encoder.data.task.noise and question.origin is None:
            question = shuffled(question, rng_of("given order", draw, question.key))
        try:
            problem = prompt_encoder.tokenize_question(question, variants, rollout.max_new_tokens, *draw)
        except InvalidRow as error:
            self.odd[question.key] = str(error)
            return None
        # A step's groups are all of one size, and a short list has few orders.
        return problem._replace(prompts=list(islice(cycle(problem.prompts), variants)))

    def _questions(self, prompt_encoder: PromptEncoder, iteration: int) -> list[Question]:
        """The next questions of an endless series of shuffled passes over the training split."""
        train = prompt_encoder.data.train
        count = min(self.recipe.rollout.questions, len(train))
        questions = []
        for index in range(iteration * count, (iteration + 1) * count):
            number, place = divmod(index, len(train))
            if prompt_encoder not in self._passes or self._passes[prompt_encoder][0] != number:
                self._passes[prompt_encoder] = number, self._pass(train, number)
            questions.append(self._passes[prompt_encoder][1][place])
        return questions

    def _pass(self, train: Sequence[Question], number: int) -> list[Question]:
        seed, per_list = (self.recipe.seed, "pass", number), self.recipe.rollout.questions_per_list
        questions = sample(train, None, *seed)
        return (
            sharing_lists(questions, per_list, rng_of(*seed)) if self.taught and per_list > 1 else questions
        )


def learning_rate(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    """Linear warm-up, then cosine decay. No step gets zero, which would waste it."""
    warmup = round(optimizer.warmup * steps)
    if step < warmup:
        return optimizer.learning_rate * (step + 1) / warmup
    return optimizer.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
