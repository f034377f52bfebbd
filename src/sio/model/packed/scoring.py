"""Scores given responses under every variant of their question, by teacher forcing.

`teacher_force` yields hidden states in micro-batches, for training and for divergences between variants.
`response_log_probs` and `score_with_states` give only each response's log-prob, without gradients.

A `budget` is the number of tokens whose activations may be in memory at once.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from sio.losses import generalized_jsd
from sio.model.head import Head
from sio.model.packed.attention_probe import Spans
from sio.model.packed.backbone import Backbone, Ending, Pair
from sio.model.packed.prefix_cache import PrefixCache
from sio.model.packed.prefix_tree import TokenIds, families, shared_length
from sio.model.policy import Policy

T = TypeVar("T")
Case = tuple[TokenIds, tuple[TokenIds, ...]]
"""A prompt, and the responses to score under it."""


@dataclass(eq=False)
class ScoringGroup:
    """The prompts of a question's N variants, and the responses to score under all of them."""

    prompts: Sequence[TokenIds]
    responses: Sequence[TokenIds]
    divisible: ClassVar[bool] = True
    """Whether the responses may fall in different micro-batches."""

    def watched(self) -> list[tuple[TokenIds, Spans]]:
        """Returns the prompts whose attention on their items is measured, with the items' spans."""
        return []

    def compared(self) -> int:
        """Returns how many of each prompt's last tokens have their hidden states captured in inner layers.

        If any do, the first response's states are captured with them.
        """
        return 0


class Part(NamedTuple):
    """The responses of one group that a micro-batch holds."""

    group: int  # the group's index
    span: slice  # of the group's responses


class MicroBatch(NamedTuple):
    """The result of one forward pass over some responses, under all N variants."""

    parts: list[Part]
    responses: list[TokenIds]
    hidden: Tensor
    """[N, response tokens, H]: the state that predicts each token, response after response."""
    masses: Sequence[Tensor] = ()
    """For each prompt that a group's `watched` names, the result of `AttentionProbe.masses`."""
    inner: Sequence[tuple[Tensor, int]] = ()
    """For each group whose `compared` is not zero, its captured states, [layers, N, T, H], and how many of
    those T come before the one that predicts the response's first token."""


def teacher_force(backbone: Backbone, groups: Sequence[ScoringGroup], budget: int) -> Iterator[MicroBatch]:
    """Yields micro-batches that cover every response. The same groups are always split in the same way.

    To train, call backward on each micro-batch before asking for the next, and run the iterator to its end.
    That is when the gathered gradient goes back through the prompts.
    """
    whole_groups = [Part(index, slice(0, len(group.responses))) for index, group in enumerate(groups)]

    def one_pass_cost(parts: Iterable[Part]) -> int:
        pairs = chain.from_iterable(_all_pairs(groups[part.group]) for part in parts)
        return backbone.cost(prompt + response[:-1] for prompt, response in pairs)

    prompts = chain.from_iterable(group.prompts for group in groups)
    if any(group.watched() or group.compared() for group in groups):
        # Activations are read at the prompts' tokens, so the prompts must run in the responses' pass.
        for parts in _split_by_budget(whole_groups, one_pass_cost, budget):
            with backbone.checkpointing() if one_pass_cost(parts) > budget else nullcontext():
                batch = _run_micro_batch(backbone, groups, parts, None)
            yield batch
    elif not backbone.holds(prompts) and one_pass_cost(whole_groups) <= budget:
        yield _run_micro_batch(backbone, groups, whole_groups, None)
    else:
        yield from _teacher_force_from_cache(backbone, groups, budget)


def _teacher_force_from_cache(
    backbone: Backbone, groups: Sequence[ScoringGroup], budget: int
) -> Iterator[MicroBatch]:
    """Runs a few groups' prompts into a `PrefixCache`, then their responses in micro-batches, and repeats."""
    # The prompts stay in memory beside each micro-batch, which gets at least this many tokens.
    min_response_budget = budget // 4

    def prompts_of(indices: Iterable[int]) -> list[TokenIds]:
        return [prompt for index in indices for prompt in groups[index].prompts]

    def parts_of(indices: Iterable[int]) -> list[Part]:
        return [part for index in indices for part in _smallest_parts(index, groups[index])]

    def response_cost(parts: Iterable[Part]) -> int:
        return sum(_response_cost(backbone, groups[index], span) for index, span in parts)

    def peak_cost(indices: Sequence[int]) -> int:
        return backbone.cost(prompts_of(indices)) + min(response_cost(parts_of(indices)), min_response_budget)

    everything = range(len(groups))
    if backbone.holds(prompts_of(everything)):  # they have no activations, so responses get the whole budget
        held = backbone.prefixes(prompts_of(everything))
        for parts in _split_by_budget(parts_of(everything), response_cost, budget):
            yield _run_micro_batch(backbone, groups, parts, held)
        return

    for indices in _split_by_budget(everything, peak_cost, budget):
        cache = None
        response_budget = budget
        if backbone.shares_prefixes:
            prompts = prompts_of(indices)
            with backbone.checkpointing() if peak_cost(indices) > budget else nullcontext():
                cache = backbone.prefixes(prompts)
            response_budget = max(budget - backbone.cost(prompts), min_response_budget)
        for parts in _split_by_budget(parts_of(indices), response_cost, response_budget):
            yield _run_micro_batch(backbone, groups, parts, cache)
        if cache is not None and torch.is_grad_enabled():
            cache.backward()


def _all_pairs(group: ScoringGroup) -> list[Pair]:
    return [(prompt, response) for prompt in group.prompts for response in group.responses]


def _response_cost(backbone: Backbone, group: ScoringGroup, span: slice) -> int:
    responses = group.responses[span]
    cost = len(group.prompts) * sum(map(len, responses))
    if not backbone.shares_prefixes:  # every prompt runs again for each response
        cost += len(responses) * sum(map(len, group.prompts))
    return cost


def _smallest_parts(index: int, group: ScoringGroup) -> list[Part]:
    count = len(group.responses)
    size = 1 if group.divisible else count
    return [Part(index, slice(start, start + size)) for start in range(0, count, size)]


def _run_micro_batch(
    backbone: Backbone, groups: Sequence[ScoringGroup], parts: list[Part], cache: PrefixCache | None
) -> MicroBatch:
    variant_count = len(groups[parts[0].group].prompts)
    pairs: list[Pair] = []
    for variant in range(variant_count):
        for index, span in parts:
            pairs += [
                (groups[index].prompts[variant], response) for response in groups[index].responses[span]
            ]

    responses: list[TokenIds] = []
    probed: list[tuple[TokenIds, Spans]] = []
    endings: list[Ending] = []
    leading_counts = []
    for index, span in parts:
        group = groups[index]
        responses += group.responses[span]
        probed += group.watched()
        if group.compared():
            response = group.responses[0]
            leading_counts.append(group.compared() - 1)
            ending_pairs = [(prompt, response) for prompt in group.prompts]
            endings.append((ending_pairs, leading_counts[-1] + len(response)))

    masses: list[Tensor] = []
    layer_states: list[Tensor] = []
    if probed or endings:
        states, rows, masses, layer_states = backbone.states_with_activations(pairs, probed, endings)
    else:
        states, rows = backbone.states(pairs, cache)
    hidden = states.index_select(0, rows).unflatten(0, (variant_count, -1))
    return MicroBatch(parts, responses, hidden, masses, list(zip(layer_states, leading_counts, strict=True)))


def response_log_probs(
    policy: Policy, groups: Sequence[ScoringGroup], budget: int, openings: PrefixCache | None = None
) -> list[Tensor]:
    """Returns each group's posterior log-probs of whole responses, [prompts, responses], on the CPU."""
    cases_by_group = []
    for group in groups:
        cases_by_group.append([(prompt, tuple(group.responses)) for prompt in group.prompts])
    scored = score_with_states(policy, chain.from_iterable(cases_by_group), budget, openings)
    by_case = {case: log_probs for case, log_probs, _ in scored}
    return [torch.stack([by_case[case] for case in cases]) for cases in cases_by_group]


@torch.no_grad()
def score_with_states(
    policy: Policy, asked: Iterable[Case], budget: int, openings: PrefixCache | None = None
) -> Iterator[tuple[Case, Tensor, Tensor]]:
    """Yields each distinct case, its responses' log-probs, and the hidden state, [H], at its prompt's end.

    If `openings` is given, each prompt continues from one of the prefixes in that cache.
    """
    backbone = policy.backbone
    cases = sorted(set(asked))  # so that prompts with the same demonstrations fall in the same pass
    prompts = [prompt for prompt, _ in cases]
    finds_openings = backbone.shares_prefixes and openings is None
    common_opening = _common_opening(prompts) if finds_openings else ()
    costs = _added_costs(backbone, cases, common_opening, openings)

    def cost(indices: Iterable[int]) -> int:
        return sum(costs[index] for index in indices)

    # A pass that ended inside a family would leave its opening to be run again by the next.
    runs = list(_split_by_budget(families(prompts), lambda run: sum(map(cost, run)), budget))
    if common_opening and len(runs) > 1:  # such as a long list of labels
        openings = PrefixCache(backbone, [prompts[0][: len(common_opening) + 1]])
    for run in runs:
        passes = list(_split_by_budget(chain.from_iterable(run), cost, budget))
        cache = openings
        if finds_openings and len(passes) > 1:
            (family,) = run
            opening = _common_opening(prompts[family.start : family.stop])
            if opening:
                cache = PrefixCache(backbone, [prompts[family.start][: len(opening) + 1]])
        for indices in passes:
            yield from _score_in_one_pass(policy, [cases[index] for index in indices], cache)


def _common_opening(prompts: Sequence[TokenIds]) -> TokenIds:
    """Returns what all of the sorted prompts start with, short of any one's last token."""
    shortest = min(map(len, prompts))
    return prompts[0][: min(shortest - 1, shared_length(prompts[0], prompts[-1]))]


def _added_costs(
    backbone: Backbone, cases: Sequence[Case], common_prefix: TokenIds, openings: PrefixCache | None
) -> list[int]:
    """Returns how many tokens each of the sorted cases adds to a pass that holds the one before it."""
    costs = []
    previous = common_prefix
    for prompt, responses in cases:
        if backbone.shares_prefixes:
            cached = len(openings.longest_prefix(prompt)) if openings else 0
            prompt_cost = len(prompt) - max(shared_length(previous, prompt), cached)
        else:
            prompt_cost = len(prompt) * len(responses)
        costs.append(prompt_cost + backbone.cost(response[:-1] for response in responses))
        previous = prompt
    return costs


def _score_in_one_pass(
    policy: Policy, cases: Sequence[Case], openings: PrefixCache | None
) -> Iterator[tuple[Case, Tensor, Tensor]]:
    pairs = [(prompt, response) for prompt, responses in cases for response in responses]
    all_responses = [response for _, response in pairs]
    states, rows = policy.backbone.states(pairs, openings)
    token_log_probs = policy.head.log_probs(states, rows, flatten(all_responses, policy.device))
    log_probs = sum_by_response(token_log_probs, all_responses).cpu()
    by_case = log_probs.split([len(responses) for _, responses in cases])
    # The state that predicts a case's first response token is that of its prompt's last token.
    token_counts = [sum(map(len, responses)) for _, responses in cases]
    first_tokens = list(accumulate(token_counts[:-1], initial=0))
    return zip(cases, by_case, states[rows[first_tokens]], strict=True)


def self_inconsistency(policy: Policy, groups: Sequence[ScoringGroup], budget: int) -> list[float]:
    """Returns each group's Self-Inconsistency: the mean Jensen-Shannon divergence between its variants."""
    return mean_divergence(policy, groups, budget, generalized_jsd)


@torch.no_grad()
def mean_divergence(
    policy: Policy, groups: Sequence[ScoringGroup], budget: int, divergence: Callable[[Tensor], Tensor]
) -> list[float]:
    """Returns each group's mean divergence, first over each response's tokens and then over responses.

    `divergence` maps the posterior's log-probs, [N, T, V], to one number for each token, [T].
    """
    # A consistent model gives the same response many times. It is scored once, and weighted by its count.
    counts = [Counter(map(tuple, group.responses)) for group in groups]
    distinct = [ScoringGroup(group.prompts, list(count)) for group, count in zip(groups, counts, strict=True)]
    means = [0.0] * len(groups)
    for group_indices, responses, hidden in _response_states(policy.backbone, distinct, budget):
        sums = sum_by_response(_token_divergences(policy.head, hidden, divergence), responses).tolist()
        for index, response, total in zip(group_indices, responses, sums, strict=True):
            means[index] += total / len(response) * counts[index][response] / counts[index].total()
    return means


def _response_states(
    backbone: Backbone, groups: Sequence[ScoringGroup], budget: int
) -> Iterator[tuple[list[int], list[TokenIds], Tensor]]:
    """Yields responses in batches: each one's group, the responses, and their states, [N, T, H].

    A response that every variant has just written is not run again, since decoding has computed its states.
    """
    unknown: dict[int, ScoringGroup] = {}
    for index, group in enumerate(groups):
        to_run = []
        for response in group.responses:
            decoded = backbone.decoded_states(group.prompts, response)
            if decoded is None:
                to_run.append(response)
            else:
                yield [index], [response], decoded
        if to_run:
            unknown[index] = ScoringGroup(group.prompts, to_run)
    if not unknown:
        return
    indices = list(unknown)
    for batch in teacher_force(backbone, list(unknown.values()), budget):
        owners = [indices[group] for group, span in batch.parts for _ in range(span.start, span.stop)]
        yield owners, batch.responses, batch.hidden


def _token_divergences(head: Head, hidden: Tensor, divergence: Callable[[Tensor], Tensor]) -> Tensor:
    """Maps [N, T, H] to [T], a few tokens at a time, so that all [N, T, V] logits never exist at once."""
    variant_count, token_count, _ = hidden.shape
    values = []
    for chunk in head.chunks(token_count, variant_count):
        logits = head.posterior(hidden[:, chunk].contiguous())
        for span in head.slices(logits.shape[1], variant_count):
            values.append(divergence(logits[:, span].log_softmax(-1)))
    return torch.cat(values)


def flatten(responses: Iterable[TokenIds], device: torch.device) -> Tensor:
    """Concatenates the responses' token ids into one tensor, [T]."""
    return torch.tensor(list(chain.from_iterable(responses)), device=device)


def sum_by_response(values: Tensor, responses: Sequence[TokenIds]) -> Tensor:
    """Sums [..., T] over each response's tokens, which gives [..., responses]."""
    pieces = values.split([len(response) for response in responses], -1)
    return torch.stack([piece.sum(-1) for piece in pieces], -1)


def _split_by_budget(items: Iterable[T], cost: Callable[[list[T]], int], budget: int) -> Iterator[list[T]]:
    """Yields consecutive runs of items that fit the budget. An item that alone exceeds it goes alone."""
    batch: list[T] = []
    for item in items:
        if batch and cost([*batch, item]) > budget:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch
