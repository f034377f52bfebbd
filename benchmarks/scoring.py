"""The `scoring` benchmark computes the log-probability of a prompt's responses, and its gradient."""

import torch
from torch.nn.functional import cross_entropy

from benchmarks.sizes import BenchmarkSize, random_sequences
from benchmarks.timing import Contenders, Workload, flops_per_token
from sio.model.packed.prefix_tree import TokenIds
from sio.model.packed.scoring import ScoringGroup, flatten, teacher_force
from sio.model.policy import Policy


def with_sio(size: BenchmarkSize, policy: Policy | None = None) -> Workload:
    policy = policy or size.load_policy()
    group = _random_group(size)

    def run() -> list[float]:
        loss = 0.0
        for batch in teacher_force(policy.backbone, [group], size.memory.batch_tokens):
            loss += _backward(policy, batch.hidden[0], batch.responses)
        return [loss, _take_gradient_norm(policy)]

    per_token = flops_per_token(policy.model)
    response_tokens = size.responses * size.response_tokens
    forward_flops = size.prompt_tokens * per_token.layers + response_tokens * per_token.total
    # The base weights are frozen, so the backward pass costs what the forward pass does.
    return Workload(run, flops=2 * forward_flops)


def with_one_row_per_response(size: BenchmarkSize, policy: Policy | None = None) -> Workload:
    """This is the ordinary way, in which every row repeats the prompt."""
    policy = policy or size.load_policy()
    group = _random_group(size)
    (prompt,) = group.prompts

    @policy.backbone.without_tree_attention()
    def run() -> list[float]:
        loss = 0.0
        for start in range(0, size.responses, size.peer_rows):
            responses = list(group.responses[start : start + size.peer_rows])
            rows = torch.tensor([prompt + response[:-1] for response in responses], device=size.device)
            hidden = policy.backbone.decoder(input_ids=rows, use_cache=False)[0]
            loss += _backward(policy, hidden[:, -size.response_tokens :].flatten(0, 1), responses)
        return [loss, _take_gradient_norm(policy)]

    return Workload(run)


def _random_group(size: BenchmarkSize) -> ScoringGroup:
    prompts = random_sequences(1, size.prompt_tokens)
    responses = random_sequences(size.responses, size.response_tokens, seed=1)
    return ScoringGroup(prompts, responses)


def _backward(policy: Policy, hidden: torch.Tensor, responses: list[TokenIds]) -> float:
    """Both contenders use this head, on response tokens alone, so that only the backbone's work differs."""
    head_input = hidden.detach().requires_grad_()
    targets = flatten(responses, policy.device)
    total = 0.0
    for chunk in policy.head.chunks(len(targets)):
        loss = cross_entropy(policy.head.posterior(head_input[chunk]), targets[chunk], reduction="sum")
        loss.backward()
        total += loss.item()
    hidden.backward(head_input.grad)
    return total


def _take_gradient_norm(policy: Policy) -> float:
    """Returns the gradient's norm, and clears the gradient for the next run."""
    weights = list(policy.trainable().values())
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
    for weight in weights:
        weight.grad = None
    return norm.item()


CONTENDERS: Contenders = {"sio": with_sio, "a row for each response": with_one_row_per_response}
