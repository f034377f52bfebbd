"""Two readings that say how far a low Self-Inconsistency can be trusted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sio.folders.records import Record, VariantRecord
from sio.losses import generalized_jsd
from sio.model.codec import Item
from sio.model.packed.body import Prefixes
from sio.model.packed.scoring import Group, label_log_probs, mean_divergence, response_log_probs
from sio.model.policy import Policy

_FLOOR_TOKENS = 64


@torch.no_grad()
def numeric_floor(policy: Policy, item: Item, record: Record, budget: int) -> float:
    """The JSD between a prompt and itself, computed in batches of two shapes."""
    prompt, seen = item.variants[0].ids, record.variants[0]
    if seen.probabilities is not None:
        alone = label_log_probs(policy, [prompt], item.labels, budget)[0].double().log_softmax(-1)
        return float(generalized_jsd(torch.stack([alone, _recorded(seen)])))
    body, pair = policy.body, (prompt, tuple((seen.response_ids or [])[0][:_FLOOR_TOKENS]))
    routes = (None, Prefixes(body, [prompt]) if body.shares_prefixes else None)
    hidden = torch.stack([states[rows] for states, rows in (body.states([pair], route) for route in routes)])
    return float(generalized_jsd(policy.head.posterior(hidden).log_softmax(-1)).mean())


def demonstration_reliance(
    policy: Policy, cases: Sequence[tuple[Item, Record]], budget: int
) -> list[float | None]:
    """For each question, the share of probability that moves when the demonstrations are made wrong."""
    seen = [record.variants[0] for _, record in cases]
    found = [_right_and_wrong(item, own) for (item, _), own in zip(cases, seen, strict=True)]
    groups = {index: group for index, group in enumerate(found) if group is not None}
    if not groups:
        shares = []
    elif seen[0].probabilities is None:
        shares = mean_divergence(policy, list(groups.values()), budget, _moved)
    else:
        wrong = [Group(group.prompts[1:], group.responses) for group in groups.values()]
        shares = [
            float(_moved(torch.stack([_recorded(seen[index]), scores[0].double().log_softmax(-1)])))
            for index, scores in zip(groups, response_log_probs(policy, wrong, budget), strict=True)
        ]
    by_index = dict(zip(groups, shares, strict=True))
    return [by_index.get(index) for index in range(len(cases))]


def _right_and_wrong(item: Item, seen: VariantRecord) -> Group | None:
    """The first variant, and the same with wrong answers. None if there are none, or they do not fit."""
    codec, variant = item.codec, item.variants[0]
    if (wrong := variant.variant.mislabelled()) is None:
        return None
    prompt = codec.encode(codec.render(wrong))
    responses = [tuple(ids) for ids in seen.response_ids or ()] or item.labels
    if codec.context is not None and len(prompt) + max(map(len, responses)) > codec.context:
        return None
    return Group([variant.ids, prompt], responses)


def _recorded(seen: VariantRecord) -> Tensor:
    return torch.tensor(list((seen.probabilities or {}).values()), dtype=torch.float64).log()


def _moved(log_probs: Tensor) -> Tensor:
    """Total variation distance. [2, ..., V] -> [...]."""
    return (log_probs[0].exp() - log_probs[1].exp()).abs().sum(-1) / 2
