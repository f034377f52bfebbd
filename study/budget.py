"""Equal compute, counted and not timed, so that it is the same on every machine."""

from collections.abc import Sequence
from itertools import count

from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig

from sio.model.packed.prefix_tree import packed_size
from sio.model.prompt_encoder import TokenizedQuestion
from sio.training.schedule import Schedule
from sio.training.terms import CalibratedDi, Objective


def iterations_within(flop: float, schedule: Schedule, config: PreTrainedConfig) -> tuple[int, float]:
    """The number of iterations that comes closest to `flop`, and what they take."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    layers = 2 * sum(weight.numel() for weight in model.get_decoder().layers.parameters() if weight.ndim == 2)
    head = 2 * model.get_output_embeddings().weight.numel()
    spent = 0.0
    for done in count():
        passes = [tokens_passed(batch, schedule.recipe.objective) for batch in schedule.batches(done)]
        cost = sum(layers * through_layers + head * through_head for through_layers, through_head in passes)
        if done and spent + cost / 2 > flop:
            break
        spent += cost
    return done, spent


def tokens_passed(batch: Sequence[TokenizedQuestion], objective: Objective) -> tuple[int, int]:
    """In one step, through the layers and through the head.

    The base weights are frozen, so a backward pass costs what a forward pass does. The head has one more
    forward pass, for the responses' log-probs.
    """
    pairs = [
        (prompt, response)
        for problem in batch
        for prompt in problem.ids
        for response in ([problem.gold()] if objective.needs("gold") else problem.labels)
    ]
    passes = 2 + objective.needs("reference") + objective[CalibratedDi].on
    packed = packed_size(prompt + response[:-1] for prompt, response in pairs)
    return passes * packed, (passes + 1) * sum(len(response) for _, response in pairs)
