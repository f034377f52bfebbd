"""A model whose weights are in this process. vLLM may draw its responses."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import numpy as np
import torch

from sio.backends import Ask, ModelIdentity, Reply, Scored, ScoringBackend
from sio.backends.sampling import LocalSampler, Request, Sampler
from sio.backends.vllm import VllmSampler
from sio.losses import generalized_jsd
from sio.model.codec import Codec
from sio.model.packed.body import Prefixes
from sio.model.packed.forest import Ids
from sio.model.packed.scoring import Group, mean_divergence, response_log_probs, self_inconsistency
from sio.model.policy import Policy
from sio.model.settings import Memory, Sampling
from sio.model.source import Source
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, Variant
from sio.support.errors import UserError
from sio.support.seeds import digest


@dataclass(frozen=True)
class LocalModel:
    """Loaded on first use, so that all else is checked first."""

    source: Source
    dtype: torch.dtype
    load: Callable[[], Policy]
    memory: Memory
    sampling: Sampling

    @cached_property
    def policy(self) -> Policy:
        return self.load()

    @cached_property
    def sampler(self) -> Sampler:
        engine, installed = self.sampling.engine, find_spec("vllm") is not None
        if engine == "vllm" and not installed:
            raise UserError("--sampler vllm needs vLLM: install sio with its `vllm` extra.")
        if engine == "vllm" or (engine == "auto" and installed and self.policy.device.type == "cuda"):
            return VllmSampler(self.policy, self.source, self.sampling.vllm)
        return LocalSampler(self.policy, self.memory.sampling_rows)

    def identity(self) -> ModelIdentity:
        source = self.source
        return ModelIdentity(
            model=source.base if source.checkpoint is None else str(source.checkpoint.run.resolve()),
            model_fingerprint=source.fingerprint(),
            vocabulary=digest(sorted(source.tokenizer.get_vocab().items())),
            dtype=str(self.dtype).removeprefix("torch."),
        )


class LocalBackend(ScoringBackend):
    deterministic = True

    def __init__(self, model: LocalModel, codec: Codec) -> None:
        self.model, self.codec, self.budget = model, codec, model.memory.batch_tokens

    def identity(self) -> ModelIdentity:
        return self.model.identity()

    def rows(self) -> int:
        return self.model.sampler.rows

    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        return self.codec.problem(question, count, max_new_tokens, *draw).prompts

    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt | None:
        ids = self.codec.encode(text := self.codec.render(variant))
        fits = self.codec.context is None or len(ids) + max_new_tokens <= self.codec.context
        return Prompt(variant, text, ids) if fits else None

    def generate(self, asks: Sequence[Ask], max_new_tokens: int) -> list[list[Reply]]:
        requests = [
            Request(prompt.ids, [temperature] * len(seeds), seeds) for prompt, temperature, seeds in asks
        ]
        drawn = self.model.sampler.sample(requests, self.codec, max_new_tokens)
        return [[Reply(self.codec.decode(ids), finished, ids) for ids, finished in own] for own in drawn]

    def labels(self, question: Question) -> list[Ids]:
        return self.codec.labels_for(question)

    def log_probs(self, groups: Sequence[Scored]) -> list[np.ndarray]:
        scores = response_log_probs(self.model.policy, _groups(groups), self.budget)
        return [own.double().numpy() for own in scores]

    def self_inconsistency(self, groups: Sequence[Scored]) -> list[float]:
        return self_inconsistency(self.model.policy, _groups(groups), self.budget)

    def moved(self, groups: Sequence[Scored]) -> list[float]:
        return mean_divergence(
            self.model.policy,
            _groups(groups),
            self.budget,
            lambda z: z.exp().diff(dim=0)[0].abs().sum(-1) / 2,
        )

    @torch.no_grad()
    def rounding_noise(self, prompt: Prompt, response: Ids) -> float:
        body, head = self.model.policy.body, self.model.policy.head
        routes = (None, Prefixes(body, [prompt.ids]) if body.shares_prefixes else None)
        passes = (body.states([(prompt.ids, response)], route) for route in routes)
        hidden = torch.stack([states[rows] for states, rows in passes])
        return float(generalized_jsd(head.posterior(hidden).log_softmax(-1)).mean())

    def holding(self, prompts: Sequence[Prompt]) -> AbstractContextManager[None]:
        if not isinstance(self.model.sampler, LocalSampler):  # another engine reads them for itself
            return nullcontext()
        return self.model.policy.body.holding([prompt.ids for prompt in prompts])


def _groups(groups: Sequence[Scored]) -> list[Group]:
    return [Group([prompt.ids for prompt in prompts], responses) for prompts, responses in groups]
