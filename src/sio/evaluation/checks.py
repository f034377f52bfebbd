"""Two readings that say how far a low Self-Inconsistency can be trusted."""

import torch
from torch import Tensor

from sio.evaluation.records import Record
from sio.losses import generalized_jsd
from sio.model.body import Prefixes
from sio.model.codec import Item
from sio.model.policy import Policy
from sio.model.scoring import Group, label_log_probs, mean_divergence
from sio.tasks.variants import relabelled

_FLOOR_TOKENS = 64


@torch.no_grad()
def numeric_floor(policy: Policy, item: Item, record: Record, budget: int) -> float:
    """The JSD between a prompt and itself, computed in batches of two shapes."""
    prompt, seen = item.variants[0].ids, record.variants[0]
    if seen.probabilities is not None:
        alone = label_log_probs(policy, [prompt], item.labels, budget)[0].double().log_softmax(-1)
        batched = alone.new_tensor(list(seen.probabilities.values())).log()
        return float(generalized_jsd(torch.stack([alone, batched])))
    body, pair = policy.body, (prompt, tuple((seen.response_ids or [])[0][:_FLOOR_TOKENS]))
    routes = (None, Prefixes(body, [prompt]) if body.shares_prefixes else None)
    hidden = torch.stack([states[rows] for states, rows in (body.states([pair], route) for route in routes)])
    return float(generalized_jsd(policy.head.posterior(hidden).log_softmax(-1)).mean())


def demonstration_reliance(policy: Policy, item: Item, record: Record, budget: int) -> float | None:
    """The share of probability that moves when the demonstrations' answers are made wrong."""
    codec, variant, seen = item.codec, item.variants[0], record.variants[0]
    if (wrong := relabelled(variant.prompt)) is None:
        return None
    prompt = codec.encode(codec.render(wrong))
    responses = [tuple(ids) for ids in seen.response_ids or ()] or item.labels
    if codec.context is not None and len(prompt) + max(map(len, responses)) > codec.context:
        return None
    if seen.probabilities is None:
        return mean_divergence(policy, [Group([variant.ids, prompt], responses)], budget, _moved)[0]
    after = label_log_probs(policy, [prompt], responses, budget)[0].double().log_softmax(-1)
    return float(_moved(torch.stack([after.new_tensor(list(seen.probabilities.values())).log(), after])))


def _moved(log_probs: Tensor) -> Tensor:
    """Total variation distance. [2, ..., V] -> [...]."""
    return (log_probs[0].exp() - log_probs[1].exp()).abs().sum(-1) / 2
