"""The `sampling` benchmark samples responses of a fixed length to one prompt."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.sizes import BenchmarkSize, random_sequences
from benchmarks.timing import Contenders, Workload, flops_per_token
from sio.backends.sampling import LocalSampler, SamplingRequest
from sio.model.packed.prefix_tree import TokenIds
from sio.model.policy import Policy

_NEVER_STOPS: Any = SimpleNamespace(finished=lambda ids: False)


def sample_responses(policy: Policy, prompts: Sequence[TokenIds], size: BenchmarkSize) -> list[TokenIds]:
    """Returns `size.responses` responses to the first prompt, then as many to the second, and so on."""
    temperatures = [1.0] * size.responses
    seeds = range(size.responses)
    requests = [SamplingRequest(prompt, temperatures, seeds) for prompt in prompts]
    sampler = LocalSampler(policy, size.memory.sampling_rows)
    by_prompt = sampler.sample(requests, _NEVER_STOPS, size.response_tokens)
    return [response.ids for responses in by_prompt for response in responses]


def with_sio(size: BenchmarkSize) -> Workload:
    policy = Policy(size.load_model())
    prompts = random_sequences(1, size.prompt_tokens)

    def run() -> list[int]:
        return [len(response) for response in sample_responses(policy, prompts, size)]

    per_token = flops_per_token(policy.model)
    new_tokens = size.responses * size.response_tokens
    return Workload(run, flops=size.prompt_tokens * per_token.layers + new_tokens * per_token.total)


def with_transformers(size: BenchmarkSize) -> Workload:
    model = size.load_model()
    prompt = torch.tensor(random_sequences(1, size.prompt_tokens), device=size.device)

    def run() -> list[int]:
        sequences = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=True,
            top_k=0,
            num_return_sequences=size.responses,
            max_new_tokens=size.response_tokens,
            eos_token_id=None,
        )
        return [len(sequence) - size.prompt_tokens for sequence in sequences]

    return Workload(run)


CONTENDERS: Contenders = {"sio": with_sio, "generate": with_transformers}
