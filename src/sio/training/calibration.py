"""The reference's view of a choice task, less its bias towards some labels.

A few-shot model leans to a label whatever the question is. Made consistent around that lean, it gives the
one label to nearly everything; with no reward, nothing pulls it back. Questions that share a prompt share
its lean, so their mean log-probs measure it, and no target is needed.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from sio import distributed
from sio.model.codec import Codec, Item
from sio.model.policy import Policy
from sio.model.scoring import label_log_probs


def calibrated_references(policy: Policy, items: Sequence[Item], budget: int) -> list[Tensor]:
    """For each of this process's items, [N, labels]. Every process must call it."""
    by_draw: dict[str, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        by_draw[item.draw].append(index)
    scores: dict[int, Tensor] = {}
    with policy.reference():
        for indices in by_draw.values():
            prompts = [variant.ids for index in indices for variant in items[index].variants]
            log_probs = label_log_probs(policy, prompts, items[indices[0]].codec.labels, budget).double()
            scores.update(zip(indices, log_probs.unflatten(0, (len(indices), -1)), strict=True))
    peers: dict[str, list[Tensor]] = defaultdict(list)
    for draw, own in distributed.gather((item.draw, scores[index]) for index, item in enumerate(items)):
        peers[draw].append(own)
    return [
        calibrate(scores[index], torch.stack(peers[item.draw]), _label_counts(item.codec))
        for index, item in enumerate(items)
    ]


def calibrate(log_probs: Tensor, peers: Tensor, label_counts: Tensor) -> Tensor:
    """Swaps each variant's mean over questions for the labels' frequencies. [N, C], [Q, N, C], [C]."""
    return (log_probs - peers.mean(0) + label_counts.log()).log_softmax(-1)


def _label_counts(codec: Codec) -> Tensor:
    """Among the demonstrations, plus one so that no label is ruled out."""
    counts = Counter(question.target for question in codec.data.demonstration)
    return torch.tensor([counts[label] + 1.0 for label in codec.data.rule.labels])
