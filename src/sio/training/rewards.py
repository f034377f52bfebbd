"""This module grades responses as an audit does, and calls the user's reward functions on them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import TrainerState

from sio.answers.kinds import Grade
from sio.inference.meanings import accept_equivalent_answers
from sio.inference.recording import grade
from sio.meaning import Comparer
from sio.model.packed.prefix_tree import TokenIds
from sio.model.prompt_encoder import TokenizedQuestion
from sio.storage.records import Record, VariantRecord
from sio.support import functions
from sio.support.errors import UserError
from sio.training.recipe import RolloutConfig


class Completion(NamedTuple):
    """A response to one of a question's variants."""

    ids: TokenIds
    variant: int
    finished: bool = True


def grade_completions(
    tokenized: TokenizedQuestion, completions: Sequence[Completion], comparer: Comparer
) -> list[Grade]:
    """A sentence, or a tool call with free text in it, is correct if it means what the target does."""
    prompt_encoder = tokenized.prompt_encoder
    question = tokenized.question
    grades = []
    for ids, variant, finished in completions:
        shown = tokenized.prompts[variant].variant.question
        grades.append(grade(prompt_encoder.data, shown, prompt_encoder.decode(ids), finished))

    wrong = VariantRecord(prompt="", answers=[graded.answer for graded in grades if not graded.correct])
    record = Record(question=question.text, target=question.target, variants=[wrong], key=question.key)
    accept_equivalent_answers(prompt_encoder.data, [question], [record], comparer)
    return [graded._replace(correct=graded.correct or graded.answer in record.accepted) for graded in grades]


def built_in_reward(settings: RolloutConfig, graded: Grade) -> float:
    return (
        settings.accuracy_reward * graded.correct
        + settings.format_reward * graded.formatted
        + settings.field_reward * (graded.right_fields or 0)
    )


def users_rewards(
    settings: RolloutConfig, tokenized: TokenizedQuestion, completions: Sequence[Completion], iteration: int
) -> list[float]:
    """For each completion, the sum of the user's reward functions. A value of None counts as 0."""
    totals = [0.0] * len(completions)
    for name in settings.rewards:
        state = TrainerState(global_step=iteration, max_steps=settings.iterations)
        values = functions.call(name, **_trl_arguments(tokenized, completions, state))
        try:
            totals = [total + float(value or 0) for total, value in zip(totals, values, strict=True)]
        except (TypeError, ValueError):
            raise UserError(f"The reward {name} must return a number or None for each completion.") from None
        if not all(map(math.isfinite, totals)):
            raise UserError(f"The reward {name} is not finite for {tokenized.question.place}.")
    return totals


def _trl_arguments(
    tokenized: TokenizedQuestion, completions: Sequence[Completion], state: TrainerState
) -> dict[str, Any]:
    """The keywords that TRL gives a reward function: a list for each column, and the responses."""
    columns = {"target": tokenized.question.target, **tokenized.question.row}
    arguments: dict[str, Any] = {column: [cell] * len(completions) for column, cell in columns.items()}
    prompts = [tokenized.prompts[completion.variant] for completion in completions]
    texts = [tokenized.prompt_encoder.decode(completion.ids) for completion in completions]
    if tokenized.prompt_encoder.chat:
        arguments["prompts"] = [prompt.variant.messages() for prompt in prompts]
        arguments["completions"] = [[{"role": "assistant", "content": text}] for text in texts]
    else:
        arguments["prompts"] = [prompt.text for prompt in prompts]
        arguments["completions"] = texts
    completion_ids = [list(completion.ids) for completion in completions]
    return arguments | {"completion_ids": completion_ids, "trainer_state": state}
