"""Equal compute, counted and not timed, so that it is the same on every machine."""

from collections.abc import Sequence
from itertools import count

from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig

from sio.model.codec import Item
from sio.model.packed.forest import packed_size
from sio.training.recipe import Objective
from sio.training.schedule import Schedule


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


def tokens_passed(batch: Sequence[Item], objective: Objective) -> tuple[int, int]:
    """In one step, through the layers and through the head.

    The base weights are frozen, so a backward pass costs what a forward pass does. The head has one more
    forward pass, for the responses' log-probs.
    """
    pairs = [
        (variant.ids, response)
        for item in batch
        for variant in item.variants
        for response in ([item.gold()] if objective.sft else item.labels)
    ]
    passes = 2 + objective.needs_reference + bool(objective.calibrated_di)
    packed = packed_size(prompt + response[:-1] for prompt, response in pairs)
    return passes * packed, (passes + 1) * sum(len(response) for _, response in pairs)
