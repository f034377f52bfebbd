"""Responses of a fixed length to one prompt."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.sizes import Size, token_ids
from benchmarks.timing import Contenders, Job, flops_a_token
from sio.backends.sampling import LocalSampler, SamplingRequest
from sio.model.packed.prefix_tree import TokenIds
from sio.model.policy import Policy

_NEVER_STOPS: Any = SimpleNamespace(finished=lambda ids: False)


def draw(policy: Policy, prompts: Sequence[TokenIds], size: Size) -> list[list[TokenIds]]:
    requests = [SamplingRequest(prompt, [1.0] * size.responses, range(size.responses)) for prompt in prompts]
    drawn = LocalSampler(policy, size.memory.sampling_rows).sample(
        requests, _NEVER_STOPS, size.response_tokens
    )
    return [[response.ids for response in own] for own in drawn]


def ours(size: Size) -> Job:
    policy, prompts = Policy(size.load()), token_ids(1, size.prompt_tokens)
    layers, head = flops_a_token(policy.model)
    flops = size.prompt_tokens * layers + size.responses * size.response_tokens * (layers + head)
    return Job(lambda: [len(ids) for ids in draw(policy, prompts, size)[0]], flops)


def generate(size: Size) -> Job:
    model, prompt = size.load(), torch.tensor(token_ids(1, size.prompt_tokens), device=size.device)

    def run() -> list[int]:
        rows = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=True,
            top_k=0,
            num_return_sequences=size.responses,
            max_new_tokens=size.response_tokens,
            eos_token_id=None,
        )
        return [len(row) - size.prompt_tokens for row in rows]

    return Job(run)


def contenders(size: Size) -> Contenders:
    return {"sio": ours, "generate": generate}
