"""A model whose weights are in this process. vLLM may draw its responses."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Self

import numpy as np
import torch

from sio.backends import GenerationRequest, ModelIdentity, Reply, ScoringBackend, ScoringRequest
from sio.backends.sampling import LocalSampler, Sampler, SamplingRequest
from sio.backends.vllm import VllmSampler
from sio.losses import generalized_jsd
from sio.model.footprint import fit_batch_sizes
from sio.model.hardware import choose_device, choose_dtype
from sio.model.loaded import LoadedSource
from sio.model.merging import fold_adapters
from sio.model.packed.backbone import PrefixCache
from sio.model.packed.prefix_tree import TokenIds
from sio.model.packed.scoring import ScoringGroup, mean_divergence, response_log_probs, self_inconsistency
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder
from sio.model.settings import Dtype, MemoryConfig, SamplerConfig
from sio.model.source import ModelSource
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, Variant
from sio.support import processes
from sio.support.errors import UserError
from sio.support.seeds import digest


@dataclass(frozen=True)
class LocalModel:
    """Loaded on first use, so that all else is checked first."""

    source: ModelSource
    device: torch.device
    dtype: torch.dtype
    load: Callable[[], Policy]
    memory: MemoryConfig
    sampling: SamplerConfig

    @classmethod
    def of(
        cls,
        source: ModelSource,
        device: str,
        dtype: Dtype,
        memory: MemoryConfig,
        sampling: SamplerConfig,
        join: bool = False,
    ) -> Self:
        """To use as it stands, inside `source.borrowed()`. `join` is for work that `torchrun` shares out."""
        if isinstance(source, LoadedSource):
            place, precision = source.model.device, source.model.dtype
            moved = device != "auto" and choose_device(device) != place
            if moved or (dtype != "auto" and choose_dtype(dtype, place) != precision):
                raise UserError(f"A loaded model is used as it is, on {place} in {precision}.")
            if sampling.engine == "vllm":
                raise UserError("vLLM reads a model's files. Save the model, and give its folder.")
            sampling = SamplerConfig()
        else:
            place = processes.join(choose_device(device)) if join else choose_device(device)
            precision = choose_dtype(dtype, place)
            memory = fit_batch_sizes(memory, source, place, precision, training=False)

        def load() -> Policy:
            policy = source.policy(place, precision)
            # Rounded to bfloat16, a merged weight would lose a small update.
            if source.checkpoint and precision == torch.float32 and not source.quantised:
                fold_adapters(policy)
            return policy

        return cls(source, place, precision, load, memory, sampling)

    @cached_property
    def policy(self) -> Policy:
        return self.load()

    @property
    def engine(self) -> str:
        fast = self.device.type == "cuda" and find_spec("vllm") is not None
        return ("vllm" if fast else "local") if self.sampling.engine == "auto" else self.sampling.engine

    @cached_property
    def sampler(self) -> Sampler:
        if self.engine == "local":
            return LocalSampler(self.policy, self.memory.sampling_rows)
        if find_spec("vllm") is None:
            raise UserError("--sampler vllm needs vLLM: install sio with its `vllm` extra.")
        return VllmSampler(self.policy, self.source, self.sampling.vllm)


class LocalBackend(ScoringBackend):
    deterministic = True

    def __init__(self, model: LocalModel, prompt_encoder: PromptEncoder) -> None:
        self.model, self.prompt_encoder, self.budget = model, prompt_encoder, model.memory.batch_tokens

    def identity(self) -> ModelIdentity:
        model, source = self.model, self.model.source
        return ModelIdentity(
            model=source.base if source.checkpoint is None else str(source.checkpoint.run.resolve()),
            model_fingerprint=source.fingerprint(),
            vocabulary=digest(sorted(source.tokenizer.get_vocab().items())),
            dtype=str(model.dtype).removeprefix("torch."),
            revision=source.revision,
            sampler=model.engine if self.prompt_encoder.data.task.kind == "generation" else None,
        )

    def rows(self) -> int:
        return self.model.sampler.rows

    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        return self.prompt_encoder.tokenize_question(question, count, max_new_tokens, *draw).prompts

    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt | None:
        ids = self.prompt_encoder.encode(text := self.prompt_encoder.render(variant))
        fits = self.prompt_encoder.context is None or len(ids) + max_new_tokens <= self.prompt_encoder.context
        return Prompt(variant, text, ids) if fits else None

    def generate(self, asks: Sequence[GenerationRequest], max_new_tokens: int) -> list[list[Reply]]:
        requests = [
            SamplingRequest(prompt.ids, [temperature] * len(seeds), seeds)
            for prompt, temperature, seeds in asks
        ]
        drawn = self.model.sampler.sample(requests, self.prompt_encoder, max_new_tokens)
        return [
            [Reply(self.prompt_encoder.decode(ids), finished, ids) for ids, finished in own] for own in drawn
        ]

    def warnings(self) -> list[str]:
        return self.prompt_encoder.unused

    def labels(self, question: Question) -> list[TokenIds]:
        return self.prompt_encoder.labels_for(question)

    def log_probs(self, groups: Sequence[ScoringRequest]) -> list[np.ndarray]:
        return self._log_probs(groups, None)

    def _log_probs(self, groups: Sequence[ScoringRequest], openings: PrefixCache | None) -> list[np.ndarray]:
        scores = response_log_probs(self.model.policy, _groups(groups), self.budget, openings)
        return [own.double().numpy() for own in scores]

    def self_inconsistency(self, groups: Sequence[ScoringRequest]) -> list[float]:
        found: dict[int, float] = {}
        for size in sorted({len(prompts) for prompts, _ in groups}):  # a pass takes groups of one size
            alike = {index: group for index, group in enumerate(groups) if len(group[0]) == size}
            found |= zip(
                alike,
                self_inconsistency(self.model.policy, _groups(list(alike.values())), self.budget),
                strict=True,
            )
        return [found[index] for index in range(len(groups))]

    def moved(self, groups: Sequence[ScoringRequest]) -> list[float]:
        return mean_divergence(
            self.model.policy,
            _groups(groups),
            self.budget,
            lambda z: z.exp().diff(dim=0)[0].abs().sum(-1) / 2,
        )

    @torch.no_grad()
    def rounding_noise(self, prompt: Prompt, response: TokenIds) -> float:
        backbone, head = self.model.policy.backbone, self.model.policy.head
        routes = (None, PrefixCache(backbone, [prompt.ids]) if backbone.shares_prefixes else None)
        passes = (backbone.states([(prompt.ids, response)], route) for route in routes)
        hidden = torch.stack([states[rows] for states, rows in passes])
        return float(generalized_jsd(head.posterior(hidden).log_softmax(-1)).mean())

    def holding(self, prompts: Sequence[Prompt]) -> AbstractContextManager[None]:
        if not isinstance(self.model.sampler, LocalSampler):  # another engine reads them for itself
            return nullcontext()
        return self.model.policy.backbone.holding([prompt.ids for prompt in prompts])


def _groups(groups: Sequence[ScoringRequest]) -> list[ScoringGroup]:
    return [ScoringGroup([prompt.ids for prompt in prompts], responses) for prompts, responses in groups]
