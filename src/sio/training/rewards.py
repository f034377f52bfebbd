"""Users' own rewards. They are called as TRL's GRPOTrainer calls its own, so one function serves both."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import TrainerState

from sio import functions
from sio.errors import UserError
from sio.model.codec import Item
from sio.model.forest import Ids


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
            "prompts": [variant.prompt.messages() if codec.chat else variant.text for variant in variants],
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
