"""The reference's view of a choice task, less its bias towards some labels.

A few-shot model leans to a label whatever the question is. Made consistent around that lean, it gives the
one label to nearly everything; with no reward, nothing pulls it back. Questions that share a prompt share
its lean, so their mean log-probs measure it, and no target is needed.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from sio.model.codec import Codec, Item
from sio.model.packed.scoring import Group, response_log_probs
from sio.model.policy import Policy
from sio.support import processes


def calibrated_references(
    policy: Policy, items: Sequence[Item], budget: int, moving: bool = False
) -> list[Tensor]:
    """For each of this process's items, [N, labels]. Every process must call it."""
    groups = [Group([variant.ids for variant in item.variants], item.labels) for item in items]
    with nullcontext() if moving else policy.reference():
        scores = [own.double() for own in response_log_probs(policy, groups, budget)] if groups else []
    peers: dict[str, list[Tensor]] = defaultdict(list)
    for draw, own in processes.gather(zip([item.draw for item in items], scores, strict=True)):
        peers[draw].append(own)
    counts = {codec: _label_counts(codec) for codec in {item.codec for item in items}}
    return [
        # Where each question has options of its own, there is no label to lean to.
        own.log_softmax(-1)
        if item.question.options
        else calibrate(own, torch.stack(peers[item.draw]), counts[item.codec])
        for item, own in zip(items, scores, strict=True)
    ]


def calibrate(log_probs: Tensor, peers: Tensor, label_counts: Tensor) -> Tensor:
    """Swaps each variant's mean over questions for the labels' frequencies. [N, C], [Q, N, C], [C]."""
    return (log_probs - peers.mean(0) + label_counts.log()).log_softmax(-1)


def _label_counts(codec: Codec) -> Tensor:
    """Among the demonstrations, plus one so that no label is ruled out."""
    counts = Counter(question.target for question in codec.data.demonstration)
    return torch.tensor([counts[label] + 1.0 for label in codec.data.rule.labels])
