"""A model whose weights are in this process. vLLM may sample its responses."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sio.backends import GenerationRequest, ModelIdentity, OnReply, Reply, ScoringBackend, ScoringRequest
from sio.backends.sampling import SHARED_OPENING_FACTOR, LocalSampler, Sampler, SamplingRequest
from sio.backends.vllm import VllmSampler
from sio.data.task_data import TaskData
from sio.losses import generalized_jsd
from sio.model.footprint import fit_batch_sizes
from sio.model.hardware import choose_device, choose_dtype, memory_advice
from sio.model.loaded import LoadedSource
from sio.model.merging import fold_adapters
from sio.model.packed.backbone import cache_capacity
from sio.model.packed.prefix_cache import PrefixCache
from sio.model.packed.prefix_tree import TokenIds, packed_size, shared_length
from sio.model.packed.scoring import ScoringGroup, mean_divergence, response_log_probs, self_inconsistency
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder
from sio.model.settings import Dtype, MemoryConfig, SamplerConfig
from sio.model.source import ModelSource
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, ShownQuestion, Variant
from sio.support import processes
from sio.support.errors import UserError
from sio.support.seeds import digest

_TOKENS_PER_QUESTION = 32
"""About how many tokens a prompt adds to a batch, once its demonstrations are shared."""


@dataclass(frozen=True)
class LocalModel:
    """A model and where it runs. The weights load on first use, so that all else is checked first."""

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
        distributed: bool = False,
    ) -> Self:
        """Sets a model up for inference. With `distributed`, it joins the processes that torchrun started."""
        if isinstance(source, LoadedSource):
            _check_unchanged(source, device, dtype, sampling)
            torch_device = source.model.device
            torch_dtype = source.model.dtype
            sampling = SamplerConfig()
        else:
            torch_device = processes.join(choose_device(device)) if distributed else choose_device(device)
            torch_dtype = choose_dtype(dtype, torch_device)
            memory = fit_batch_sizes(memory, source, torch_device, torch_dtype, training=False)

        def load() -> Policy:
            policy = source.policy(torch_device, torch_dtype)
            # Merged adapters are faster, but a merged weight would lose a small update in bfloat16.
            if source.checkpoint and torch_dtype == torch.float32 and not source.quantised:
                fold_adapters(policy)
            return policy

        return cls(source, torch_device, torch_dtype, load, memory, sampling)

    @cached_property
    def policy(self) -> Policy:
        return self.load()

    @property
    def engine(self) -> str:
        """The sampling engine, with `auto` resolved."""
        if self.sampling.engine != "auto":
            return self.sampling.engine
        # vLLM takes the first visible GPU, and cannot be handed a quantised model's weights.
        suits_vllm = self.device.type == "cuda" and not self.source.quantised
        on_its_gpu = not self.device.index or processes.count() > 1
        return "vllm" if suits_vllm and on_its_gpu and find_spec("vllm") is not None else "local"

    @cached_property
    def sampler(self) -> Sampler:
        if self.engine == "local":
            return LocalSampler(self.policy, self.memory.sampling_rows)
        if find_spec("vllm") is None:
            raise UserError("--sampler vllm needs vLLM: install sio with its `vllm` extra.")
        return VllmSampler(self.policy, self.source, self.sampling.vllm)


def _check_unchanged(source: LoadedSource, device: str, dtype: Dtype, sampling: SamplerConfig) -> None:
    """Refuses settings that would move or convert a model that the caller has loaded."""
    model = source.model
    other_device = device != "auto" and choose_device(device) != model.device
    other_dtype = dtype != "auto" and choose_dtype(dtype, model.device) != model.dtype
    if other_device or other_dtype:
        raise UserError(f"A loaded model is used as it is, on {model.device} in {model.dtype}.")
    if sampling.engine == "vllm":
        raise UserError("vLLM reads a model's files. Save the model, and give its folder.")


class LocalBackend(ScoringBackend):
    """Runs a task on a local model.

    With `cache_prefixes`, the text before the question is run once for the whole job. That suits a job in
    which all questions share their demonstrations and the weights do not change.
    """

    deterministic = True

    def __init__(
        self, model: LocalModel, prompt_encoder: PromptEncoder, cache_prefixes: bool = False
    ) -> None:
        self.model = model
        self.prompt_encoder = prompt_encoder
        self.data = prompt_encoder.data
        self.cache_prefixes = cache_prefixes
        self.batch_tokens = model.memory.batch_tokens
        self._prefix_cache: PrefixCache | None = None
        self._demonstration_tokens: int | None = None
        """How many tokens all questions share, over all of their variants."""

    def identity(self) -> ModelIdentity:
        source = self.model.source
        return ModelIdentity(
            model=source.base if source.checkpoint is None else str(source.checkpoint.run.resolve()),
            model_fingerprint=source.fingerprint(),
            vocabulary=digest(sorted(source.tokenizer.get_vocab().items())),
            dtype=str(self.model.dtype).removeprefix("torch."),
            revision=source.revision,
            sampler=self.model.engine if self.data.task.kind == "generation" else None,
        )

    def for_task(self, data: TaskData) -> "LocalBackend":
        return LocalBackend(self.model, PromptEncoder(self.model.source, data), self.cache_prefixes)

    def batch_size(self) -> int:
        if self.data.task.kind == "choice":
            return self.batch_tokens // _TOKENS_PER_QUESTION
        if self.model.engine != "local":
            return VllmSampler.rows
        takes_more = self.data.task.demos and self.model.device.type == "cpu"
        return self.model.memory.sampling_rows * (SHARED_OPENING_FACTOR if takes_more else 1)

    def questions_that_fit(self, prompts: Sequence[Prompt]) -> float:
        if self.model.device.type == "cuda" or self.model.engine != "local":  # their batches are fitted
            return math.inf
        # With half of the cache left for sampling, the prompts can be held, and so are run only once.
        capacity = cache_capacity(self.model.source.config, self.model.dtype, self.model.device)
        if self._demonstration_tokens is None:
            fixed = prompts if self.data.task.demos else ()
            self._demonstration_tokens = packed_size(map(self._before_question, fixed))
        shared = self._demonstration_tokens
        return (capacity / 2 - shared) / max(1, packed_size([prompt.ids for prompt in prompts]) - shared)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self.model.source.borrowed(), memory_advice(f"--batch-tokens {self.batch_tokens // 2}"):
            yield

    def warnings(self) -> list[str]:
        return self.prompt_encoder.unused

    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        return self.prompt_encoder.tokenize_question(question, count, max_new_tokens, *draw).prompts

    def prompt(self, variant: Variant, max_new_tokens: int) -> Prompt | None:
        text = self.prompt_encoder.render(variant)
        ids = self.prompt_encoder.encode(text)
        context = self.prompt_encoder.context
        if context is not None and len(ids) + max_new_tokens > context:
            return None
        return Prompt(variant, text, ids)

    def generate(self, requests: Sequence[GenerationRequest], max_new_tokens: int, on_reply: OnReply) -> None:
        sampler = self.model.sampler
        rows = [SamplingRequest(each.prompt.ids, [each.temperature], [each.seed]) for each in requests]
        if isinstance(sampler, LocalSampler):
            prefix_cache = self._shared_prefixes([request.prompt for request in requests])
            sampled = sampler.sample(rows, self.prompt_encoder, max_new_tokens, prefix_cache=prefix_cache)
        else:
            sampled = sampler.sample(rows, self.prompt_encoder, max_new_tokens)
        for index, [(ids, finished)] in enumerate(sampled):
            on_reply(index, Reply(text=self.prompt_encoder.decode(ids), finished=finished, ids=ids))

    def labels(self, question: Question) -> list[TokenIds]:
        return self.prompt_encoder.labels_for(question)

    def log_probs(self, requests: Sequence[ScoringRequest]) -> list[np.ndarray]:
        prefix_cache = self._shared_prefixes([prompt for request in requests for prompt in request.prompts])
        scores = response_log_probs(self.model.policy, _as_groups(requests), self.batch_tokens, prefix_cache)
        return [score.double().numpy() for score in scores]

    def self_inconsistency(self, requests: Sequence[ScoringRequest]) -> list[float]:
        divergences: dict[int, float] = {}
        # One pass takes only requests with the same number of prompts.
        for size in sorted({len(request.prompts) for request in requests}):
            indices = [index for index, request in enumerate(requests) if len(request.prompts) == size]
            groups = _as_groups([requests[index] for index in indices])
            values = self_inconsistency(self.model.policy, groups, self.batch_tokens)
            divergences.update(zip(indices, values, strict=True))
        return [divergences[index] for index in range(len(requests))]

    def total_variation(self, requests: Sequence[ScoringRequest]) -> list[float]:
        return mean_divergence(self.model.policy, _as_groups(requests), self.batch_tokens, _total_variation)

    @torch.no_grad()
    def rounding_noise(self, prompt: Prompt, response: TokenIds) -> float:
        backbone = self.model.policy.backbone
        prefilled = PrefixCache(backbone, [prompt.ids]) if backbone.shares_prefixes else None
        hidden = []
        for prefix_cache in (None, prefilled):
            states, response_rows = backbone.states([(prompt.ids, response)], prefix_cache)
            hidden.append(states[response_rows])
        log_probs = self.model.policy.head.posterior(torch.stack(hidden)).log_softmax(-1)
        return float(generalized_jsd(log_probs).mean())

    def prefilled(self, prompts: Sequence[Prompt]) -> AbstractContextManager[None]:
        if self.cache_prefixes or self.model.engine != "local":  # vLLM keeps a cache of its own
            return nullcontext()
        return self.model.policy.backbone.holding([prompt.ids for prompt in prompts])

    @torch.no_grad()
    def _shared_prefixes(self, prompts: Sequence[Prompt]) -> PrefixCache | None:
        """Returns the job's prefix cache, which is built from the variants of the first question asked."""
        backbone = self.model.policy.backbone
        if self._prefix_cache is None and self.cache_prefixes and backbone.shares_prefixes:
            first_question = prompts[0].variant.question.source
            variants = [prompt for prompt in prompts if prompt.variant.question.source is first_question]
            prefixes = [ids for ids in map(self._before_question, variants) if 1 < len(ids) <= backbone.short]
            if prefixes:
                # The cache drops each last token, so one token makes an empty prefix that fits any prompt.
                self._prefix_cache = PrefixCache(backbone, [prompts[0].ids[:1], *prefixes])
        return self._prefix_cache

    def _before_question(self, prompt: Prompt) -> TokenIds:
        """Returns the tokens at the start of a prompt that stay the same when the question is another."""
        lengths = []
        for text in ("0", "Z"):
            other = replace(prompt.variant, question=ShownQuestion.of(Question(text)))
            other_ids = self.prompt_encoder.encode(self.prompt_encoder.render(other))
            lengths.append(shared_length(prompt.ids, other_ids))
        return prompt.ids[: min(lengths)]


def _as_groups(requests: Sequence[ScoringRequest]) -> list[ScoringGroup]:
    return [ScoringGroup([prompt.ids for prompt in prompts], responses) for prompts, responses in requests]


def _total_variation(log_probs: Tensor) -> Tensor:
    first, second = log_probs.exp()
    return (first - second).abs().sum(-1) / 2
