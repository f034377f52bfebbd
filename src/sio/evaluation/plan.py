"""What a job would do, worked out without loading any weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sio.model.codec import Item


@dataclass(frozen=True)
class Plan:
    examples: Sequence[str]
    """Two variants of one question, exactly as the model would get them."""
    questions: int
    prompts: int
    prompt_tokens: int
    """Before prefixes are shared. Zero for a server, whose tokenizer is unknown."""
    longest_prompt: int
    responses: int
    response_tokens: int
    """At most."""
    settings: Mapping[str, Any]


def plan_of(items: Sequence[Item], samples: int, max_new_tokens: int, settings: Mapping[str, Any]) -> Plan:
    lengths = [len(variant.ids) for item in items for variant in item.variants]
    responses = tokens = 0
    for item in items:
        choice = item.codec.data.task.kind == "choice"
        responses += len(item.variants) * (len(item.labels) if choice else samples)
        tokens += len(item.variants) * (sum(map(len, item.labels)) if choice else samples * max_new_tokens)
    examples = [variant.text for variant in items[0].variants[:2]]
    return Plan(examples, len(items), len(lengths), sum(lengths), max(lengths), responses, tokens, settings)
