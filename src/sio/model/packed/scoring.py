"""Teacher forcing: each response under every variant of its group, with each prefix computed once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from sio.losses import generalized_jsd
from sio.model.packed.attention_probe import Spans
from sio.model.packed.backbone import Backbone, PrefixCache
from sio.model.packed.prefix_tree import TokenIds, shared_length
from sio.model.policy import Policy

T = TypeVar("T")
Case = tuple[TokenIds, tuple[TokenIds, ...]]
"""A prompt, and the responses to score under it."""


@dataclass(eq=False)
class ScoringGroup:
    """A question's N variants, and the responses to score under all of them."""

    prompts: Sequence[TokenIds]
    responses: Sequence[TokenIds]
    divisible: ClassVar[bool] = True
    """Whether the responses may fall in different micro-batches."""

    def watched(self) -> list[tuple[TokenIds, Spans]]:
        """The prompts whose attention on their items is wanted."""
        return []

    def compared(self) -> int:
        """How many of the prompts' last tokens have their inner states read, with the first response's."""
        return 0


class Part(NamedTuple):
    """The responses of one group that a micro-batch holds."""

    group: int
    span: slice


class MicroBatch(NamedTuple):
    parts: list[Part]
    responses: list[TokenIds]
    hidden: Tensor  # [N, response tokens, H]
    masses: Sequence[Tensor] = ()
    """Of each watched prompt, as `Gaze` gives them."""
    inner: Sequence[tuple[Tensor, int]] = ()
    """Of each compared group: its states, [layers, N, T, H], and how many predict no response token."""


def teacher_force(backbone: Backbone, groups: Sequence[ScoringGroup], budget: int) -> Iterator[MicroBatch]:
    """Yields micro-batches that hold about `budget` tokens' activations; always the same for the same groups.

    To train, call backward on each before asking for the next, and run the iterator to its end: that
    is when the gathered gradient goes back through the prompts.
    """
    whole = [Part(index, slice(0, len(group.responses))) for index, group in enumerate(groups)]

    def size(parts: Iterable[Part]) -> int:
        chosen = (groups[part.group] for part in parts)
        return backbone.cost(p + r[:-1] for group in chosen for p in group.prompts for r in group.responses)

    if any(group.watched() or group.compared() for group in groups):  # then prompts must be in the same pass
        for parts in _fill(whole, size, budget):
            with backbone.checkpointing() if size(parts) > budget else nullcontext():
                batch = _run(backbone, groups, parts, None)
            yield batch
        return
    if not backbone.holds(prompt for group in groups for prompt in group.prompts) and size(whole) <= budget:
        yield _run(backbone, groups, whole, None)
        return

    def prompts_of(indices: Iterable[int]) -> list[TokenIds]:
        return [prompt for index in indices for prompt in groups[index].prompts]

    def units_of(indices: Iterable[int]) -> list[Part]:
        return [part for index in indices for part in _units(index, groups[index])]

    def cost(parts: Iterable[Part]) -> int:
        return sum(
            _cost(backbone, groups[index].prompts, groups[index].responses[span]) for index, span in parts
        )

    def need(indices: Sequence[int]) -> int:
        """The prompts stay in memory beside each micro-batch, which gets at least a quarter of the budget."""
        return backbone.cost(prompts_of(indices)) + min(cost(units_of(indices)), budget // 4)

    for indices in _fill(range(len(groups)), need, budget):
        prefixes, room = None, budget
        if backbone.shares_prefixes:
            with backbone.checkpointing() if need(indices) > budget else nullcontext():
                prefixes = backbone.prefixes(prompts_of(indices))
            room = max(budget - backbone.cost(prompts_of(indices)), budget // 4)
        for parts in _fill(units_of(indices), cost, room):
            yield _run(backbone, groups, parts, prefixes)
        if prefixes is not None and torch.is_grad_enabled():
            prefixes.backward()


def label_log_probs(
    policy: Policy, prompts: Sequence[TokenIds], labels: Sequence[TokenIds], budget: int
) -> Tensor:
    """The posterior's log-prob of each whole label after each prompt: [prompts, labels], on the CPU."""
    return response_log_probs(policy, [ScoringGroup(prompts, labels)], budget)[0]


def response_log_probs(
    policy: Policy, groups: Sequence[ScoringGroup], budget: int, openings: PrefixCache | None = None
) -> list[Tensor]:
    """For each group, the posterior's log-prob of each whole response: [prompts, responses], on the CPU."""
    cases = [[(prompt, tuple(group.responses)) for prompt in group.prompts] for group in groups]
    scores = {
        case: log_probs for case, log_probs, _ in score_with_states(policy, chain(*cases), budget, openings)
    }
    return [torch.stack([scores[case] for case in own]) for own in cases]


@torch.no_grad()
def score_with_states(
    policy: Policy, asked: Iterable[Case], budget: int, openings: PrefixCache | None = None
) -> Iterator[tuple[Case, Tensor, Tensor]]:
    """Each case once, with its responses' log-probs and the hidden state at its prompt's last token.

    `openings` have been read already, and each prompt goes on from one of them.
    """
    backbone = policy.backbone
    cases = sorted(set(asked))  # so prompts that share demonstrations fall in the same pass
    first, last = cases[0][0], cases[-1][0]
    stem = shared_length(first[:-1], last[:-1]) if backbone.shares_prefixes and openings is None else 0
    costs = []
    for (before, _), (prompt, responses) in pairwise([(first[:stem], ()), *cases]):
        read = max(shared_length(before, prompt), len(openings.stem_of(prompt)) if openings else 0)
        own = len(prompt) - read if backbone.shares_prefixes else len(prompt) * len(responses)
        costs.append(own + backbone.cost(response[:-1] for response in responses))
    passes = list(_fill(range(len(cases)), lambda chosen: sum(costs[index] for index in chosen), budget))
    if stem and len(passes) > 1:  # what all prompts open with, such as a long list of labels, runs once
        openings = PrefixCache(backbone, [first[: stem + 1]])
    for indices in passes:
        own_cases = [cases[index] for index in indices]
        pairs = [(prompt, response) for prompt, responses in own_cases for response in responses]
        states, rows = backbone.states(pairs, openings)
        replies = [response for _, response in pairs]
        sums = sum_by_response(policy.head.log_probs(states, rows, flatten(replies, policy.device)), replies)
        starts = list(accumulate((sum(map(len, responses)) for _, responses in own_cases[:-1]), initial=0))
        by_case = sums.cpu().split([len(responses) for _, responses in own_cases])
        yield from zip(own_cases, by_case, states[rows[starts]], strict=True)


def self_inconsistency(policy: Policy, groups: Sequence[ScoringGroup], budget: int) -> list[float]:
    """Each group's JSD over variants: a mean over each response's tokens, then over responses."""
    return mean_divergence(policy, groups, budget, generalized_jsd)


@torch.no_grad()
def mean_divergence(
    policy: Policy, groups: Sequence[ScoringGroup], budget: int, divergence: Callable[[Tensor], Tensor]
) -> list[float]:
    """For each group, the mean of any function from log-probs [N, T, V] to [T]."""
    totals, head = [0.0] * len(groups), policy.head
    # A steady model gives one response under every variant, and it is scored once.
    counts = [Counter(map(tuple, group.responses)) for group in groups]
    distinct = [ScoringGroup(group.prompts, list(own)) for group, own in zip(groups, counts, strict=True)]
    for parts, responses, hidden, *_ in teacher_force(policy.backbone, distinct, budget):
        values = []
        for chunk in head.chunks(hidden.shape[1], len(hidden)):
            logits = head.posterior(hidden[:, chunk].contiguous())
            slices = head.slices(logits.shape[1], len(logits))
            values += [divergence(logits[:, span].log_softmax(-1)) for span in slices]
        owners = [part.group for part in parts for _ in range(part.span.start, part.span.stop)]
        sums = sum_by_response(torch.cat(values), responses).tolist()
        for owner, response, total in zip(owners, responses, sums, strict=True):
            totals[owner] += total / len(response) * counts[owner][response] / counts[owner].total()
    return totals


def flatten(responses: Iterable[TokenIds], device: torch.device) -> Tensor:
    return torch.tensor(list(chain.from_iterable(responses)), device=device)


def sum_by_response(values: Tensor, responses: Sequence[TokenIds]) -> Tensor:
    """[..., tokens] -> [..., responses]."""
    return torch.stack([piece.sum(-1) for piece in values.split([len(r) for r in responses], -1)], -1)


def _cost(backbone: Backbone, prompts: Sequence[TokenIds], responses: Sequence[TokenIds]) -> int:
    repeated = 0 if backbone.shares_prefixes else len(responses) * sum(map(len, prompts))
    return len(prompts) * sum(map(len, responses)) + repeated


def _units(index: int, group: ScoringGroup) -> list[Part]:
    count = len(group.responses)
    size = 1 if group.divisible else count
    return [Part(index, slice(start, start + size)) for start in range(0, count, size)]


def _run(
    backbone: Backbone, groups: Sequence[ScoringGroup], parts: list[Part], prefixes: PrefixCache | None
) -> MicroBatch:
    members = [
        (groups[index].prompts, reply) for index, span in parts for reply in groups[index].responses[span]
    ]
    variants = len(members[0][0])
    pairs = [(prompts[j], reply) for j in range(variants) for prompts, reply in members]
    watched = [own for index, _ in parts for own in groups[index].watched()]
    compared = [groups[index] for index, _ in parts if groups[index].compared()]
    endings = [
        ([(prompt, own.responses[0]) for prompt in own.prompts], own.compared() + len(own.responses[0]) - 1)
        for own in compared
    ]
    states, rows, masses, taps = (
        backbone.states_with_activations(pairs, watched, endings)
        if watched or endings
        else (*backbone.states(pairs, prefixes), [], [])
    )
    hidden = states.index_select(0, rows).unflatten(0, (variants, -1))
    inner = [(own, group.compared() - 1) for own, group in zip(taps, compared, strict=True)]
    return MicroBatch(parts, [reply for _, reply in members], hidden, masses, inner)


def _fill(items: Iterable[T], cost: Callable[[list[T]], int], budget: int) -> Iterator[list[T]]:
    """Consecutive runs of items that fit the budget. An item that alone exceeds it goes alone."""
    batch: list[T] = []
    for item in items:
        if batch and cost([*batch, item]) > budget:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch
