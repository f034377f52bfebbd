"""The log-prob of a prompt's responses, and its gradient."""

import torch
from torch.nn.functional import cross_entropy

from benchmarks.sizes import Size, token_ids
from benchmarks.timing import Contenders, Job, flops_a_token
from sio.model.packed.prefix_tree import TokenIds
from sio.model.packed.scoring import ScoringGroup, flatten, teacher_force
from sio.model.policy import Policy


def _group(size: Size) -> ScoringGroup:
    return ScoringGroup(
        token_ids(1, size.prompt_tokens), token_ids(size.responses, size.response_tokens, seed=1)
    )


def _backward(policy: Policy, hidden: torch.Tensor, responses: list[TokenIds]) -> float:
    """The same head for both, on response tokens alone, so that only the backbone's work differs."""
    states, ids, total = hidden.detach().requires_grad_(), flatten(responses, policy.device), 0.0
    for chunk in policy.head.chunks(len(ids)):
        loss = cross_entropy(policy.head.posterior(states[chunk]), ids[chunk], reduction="sum")
        loss.backward()
        total += loss.item()
    hidden.backward(states.grad)
    return total


def _gradient_norm(policy: Policy) -> float:
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in policy.trainable().values()])
    for weight in policy.trainable().values():
        weight.grad = None
    return norm.item()


def ours(size: Size, given: Policy | None = None) -> Job:
    policy, group = given or size.policy(), _group(size)

    def run() -> list[float]:
        batches = teacher_force(policy.backbone, [group], size.memory.batch_tokens)
        return [sum(_backward(policy, b.hidden[0], b.responses) for b in batches), _gradient_norm(policy)]

    layers, head = flops_a_token(policy.model)
    tokens = size.responses * size.response_tokens
    return Job(run, 2 * (size.prompt_tokens * layers + tokens * (layers + head)))


def row_each(size: Size, given: Policy | None = None) -> Job:
    policy, group = given or size.policy(), _group(size)

    @policy.backbone.unshared()
    def run() -> list[float]:
        total = 0.0
        for start in range(0, size.responses, size.peer_rows):
            responses = list(group.responses[start : start + size.peer_rows])
            rows = torch.tensor([group.prompts[0] + ids[:-1] for ids in responses], device=size.device)
            hidden = policy.backbone.decoder(input_ids=rows, use_cache=False)[0][:, -size.response_tokens :]
            total += _backward(policy, hidden.flatten(0, 1), responses)
        return [total, _gradient_norm(policy)]

    return Job(run)


def contenders(size: Size) -> Contenders:
    return {"sio": ours, "a row for each response": row_each}
