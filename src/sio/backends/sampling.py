"""Samples responses from the posterior in this process.

Each prompt is run once for all of its responses, and a response leaves the batch when it finishes. Every
response has a random stream of its own, so how the responses are batched does not change them.
"""

import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sio.model.hardware import is_out_of_memory, where_float64_works
from sio.model.merging import packed_for_decoding
from sio.model.packed import cuda_graph
from sio.model.packed.attention import KeysValues
from sio.model.packed.decoding import DecodingAttention, StaticDecodingAttention
from sio.model.packed.decoding_grid import DecodingGrid
from sio.model.packed.prefix_cache import PrefixCache
from sio.model.packed.prefix_tree import Branch, TokenIds, packed_size
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder
from sio.support.errors import UserError
from sio.support.progress import log

SHARED_OPENING_FACTOR = 3
"""A batch takes this many times the usual responses, if their prompts share enough to need no more memory."""


class SamplingRequest(NamedTuple):
    """Asks for one response for each pair of a temperature and a seed.

    A temperature of zero is greedy. Nothing else, such as top-k or a penalty, shapes the distribution.
    """

    prompt: TokenIds
    temperatures: Sequence[float]
    seeds: Sequence[int]


class SampledResponse(NamedTuple):
    ids: TokenIds  # with the stop token, if the response finished
    finished: bool


class Sampler(Protocol):
    rows: int
    """How many responses to ask for at once, to keep the sampler busy."""

    def sample(
        self, requests: Sequence[SamplingRequest], prompt_encoder: PromptEncoder, max_new_tokens: int
    ) -> list[list[SampledResponse]]:
        """Returns each request's responses, in the order of its seeds."""


@dataclass
class _Generation:
    """A response that is being sampled."""

    prompt: TokenIds
    temperature: float
    seed: int
    rng: random.Random = field(init=False)
    tokens: list[int] = field(init=False)
    finished: bool = field(init=False)
    states: list[Tensor] = field(init=False)
    """The hidden state that predicted each token, where those are wanted for scoring."""

    def __post_init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.rng = random.Random(self.seed)
        self.tokens = []
        self.finished = False
        self.states = []


class LocalSampler:
    """Samples `rows` responses at once, or fewer where their keys and values would not fit.

    Prompts that open alike share most of their keys and values, so a CPU takes more of those at once.
    """

    def __init__(self, policy: Policy, rows: int) -> None:
        self.policy = policy
        self.rows = rows
        self._takes_more_rows = policy.device.type == "cpu"  # a GPU's rows are fitted to its memory

    @torch.no_grad()
    def sample(
        self,
        requests: Sequence[SamplingRequest],
        prompt_encoder: PromptEncoder,
        max_new_tokens: int,
        *,
        prefix_cache: PrefixCache | None = None,
    ) -> list[list[SampledResponse]]:
        """Returns each request's responses, in the order of its seeds.

        With a `prefix_cache`, each prompt continues from the longest cached prefix that it starts with, and
        only the rest of it is run.
        """
        by_request = []
        for prompt, temperatures, seeds in requests:
            draws = zip(temperatures, seeds, strict=True)
            by_request.append([_Generation(prompt, temperature, seed) for temperature, seed in draws])
        # Sorting puts prompts that share a prefix in the same batch.
        generations = sorted(chain.from_iterable(by_request), key=lambda generation: generation.prompt)

        backbone = self.policy.backbone
        longest_packed = backbone.short - max_new_tokens + 1 if backbone.shares_prefixes else 0
        self._decode_in_batches(
            [generation for generation in generations if len(generation.prompt) <= longest_packed],
            lambda batch: self._decode_packed(batch, prompt_encoder, max_new_tokens, prefix_cache),
            lambda pending: self._next_batch_size(pending, max_new_tokens),
        )
        self._decode_in_batches(
            [generation for generation in generations if len(generation.prompt) > longest_packed],
            lambda batch: self._decode_unpacked(batch, prompt_encoder, max_new_tokens),
            lambda pending: self.rows,
        )

        responses = []
        for generations in by_request:
            responses.append([SampledResponse(tuple(one.tokens), one.finished) for one in generations])
        return responses

    def _decode_in_batches(
        self,
        pending: list[_Generation],
        decode: Callable[[list[_Generation]], None],
        batch_size: Callable[[list[_Generation]], int],
    ) -> None:
        """A batch that runs out of memory starts again at half the size, and later batches keep that size."""
        while pending:
            batch = pending[: batch_size(pending)]
            try:
                decode(batch)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise UserError(
                        f"Out of memory while sampling one response to a prompt of {len(batch[0].prompt)} "
                        "tokens. Shorten the prompts, lower the limit on new tokens, or use a smaller model."
                    ) from None
                self.rows = min(self.rows, len(batch)) // 2 or 1
                self._takes_more_rows = False
                log.info(f"Sampling ran out of memory. It goes on with {self.rows} responses at a time.")
                for generation in batch:
                    generation.restart()
            else:
                pending = pending[len(batch) :]

    def _next_batch_size(self, pending: list[_Generation], max_new_tokens: int) -> int:
        count, tokens = self._count_that_fits(pending[: self.rows], max_new_tokens)
        larger_batch = pending[: SHARED_OPENING_FACTOR * count]
        if len(larger_batch) == count or not (self._takes_more_rows and self._shares_openings):
            return count
        response_counts = Counter(generation.prompt for generation in larger_batch)
        prompts = [np.array(prompt) for prompt in response_counts]
        grid = DecodingGrid.by_opening(prompts, list(response_counts.values()))
        takes_no_more = packed_size(response_counts) + grid.size(max_new_tokens) <= tokens
        return len(larger_batch) if takes_no_more else count

    def _count_that_fits(self, generations: list[_Generation], max_new_tokens: int) -> tuple[int, int]:
        """Returns how many of the first generations the KV cache has room for, and the tokens that they take.

        Each prompt counts as a line of the grid. One generation is always taken.
        """
        capacity = self.policy.backbone.cache_capacity()
        counts: Counter[TokenIds] = Counter()
        longest_prompt = 0
        most_responses = 0
        tokens = 0
        for taken, generation in enumerate(generations):
            counts[generation.prompt] += 1
            longest_prompt = max(longest_prompt, len(generation.prompt))
            most_responses = max(most_responses, counts[generation.prompt])
            # While the decoding grid is built, each prompt is held both there and in its prefix tree.
            with_this_one = len(counts) * (2 * longest_prompt + most_responses * max_new_tokens)
            if with_this_one > capacity:
                return max(1, taken), tokens
            tokens = with_this_one
        return len(generations), tokens

    @property
    def _shares_openings(self) -> bool:
        """Whether a slot of the decoding grid may start with the end of its prompt."""
        backbone = self.policy.backbone
        return not (backbone.has_sliding_window or cuda_graph.is_enabled(backbone))

    def _decode_packed(
        self,
        batch: list[_Generation],
        prompt_encoder: PromptEncoder,
        max_new_tokens: int,
        prefix_cache: PrefixCache | None,
    ) -> None:
        backbone = self.policy.backbone
        response_counts = Counter(generation.prompt for generation in batch)
        prefill = self._prefill if prefix_cache is None else prefix_cache.prefill
        past, paths = prefill(response_counts)
        use_graph = cuda_graph.is_enabled(backbone)
        grids = [DecodingGrid.by_prompt(paths, list(response_counts.values()))]
        if self._shares_openings:
            grids.append(DecodingGrid.by_opening(paths, list(response_counts.values())))
        grid = min(grids, key=lambda grid: grid.size(max_new_tokens))
        attention: DecodingAttention
        forward: Callable[[Sequence[int], np.ndarray], Tensor]
        if use_graph:
            attention = StaticDecodingAttention(past, grid)
            forward = cuda_graph.GraphedDecoder(backbone, attention)
        else:
            attention = DecodingAttention(past, grid)
            forward = partial(backbone.packed, attention=attention)
        del past  # the grid has its own copy
        # Held prompts are scored next. Greedy responses often agree, and then need not be run again.
        keeps_states = backbone.holds(response_counts) and not any(one.temperature for one in batch)

        running = batch
        with packed_for_decoding(self.policy, max_new_tokens):
            for step in range(max_new_tokens):
                # The cache lacks each prompt's last token, so the first step runs that.
                tokens = [generation.tokens[-1] if step else generation.prompt[-1] for generation in running]
                positions = np.array([len(generation.prompt) - 1 + step for generation in running])
                hidden = forward(tokens, positions)
                if keeps_states:
                    for generation, state in zip(running, hidden.clone(), strict=True):
                        generation.states.append(state)
                self._append_tokens(running, hidden, prompt_encoder)

                keep = [not generation.finished for generation in running]
                if not any(keep):
                    break
                if use_graph and 2 * sum(keep) > len(running):  # idle rows cost less than a new capture
                    keep = [True] * len(running)
                attention.advance(keep)
                running = list(compress(running, keep))

        if keeps_states:
            for generation in batch:
                states = torch.stack(generation.states[: len(generation.tokens)])
                backbone.keep_decoded_states((generation.prompt, tuple(generation.tokens)), states)
                generation.states = []

    def _prefill(self, prompts: Collection[TokenIds]) -> tuple[KeysValues, list[np.ndarray]]:
        """Returns the prompts' keys and values, and each prompt's indices among them."""
        cache = self.policy.backbone.prefixes(prompts)
        return cache.past, [cache.tree.paths[Branch((), prompt[:-1])] for prompt in prompts]

    def _decode_unpacked(
        self, batch: list[_Generation], prompt_encoder: PromptEncoder, max_new_tokens: int
    ) -> None:
        """Decodes one prompt at a time, for a model that must manage its cache itself."""
        by_prompt: dict[TokenIds, list[_Generation]] = {}
        for generation in batch:
            by_prompt.setdefault(generation.prompt, []).append(generation)
        with self.policy.backbone.without_tree_attention():
            for generations in by_prompt.values():
                self._generate(generations, prompt_encoder, max_new_tokens)

    def _generate(self, batch: list[_Generation], prompt_encoder: PromptEncoder, max_new_tokens: int) -> None:
        """Lets transformers' `generate` run the model on one prompt, while this sampler picks the tokens."""
        ids = torch.tensor([batch[0].prompt] * len(batch), device=self.policy.device)
        last_hidden: list[Tensor] = []

        def keep_hidden(decoder: object, inputs: object, output: Sequence[Tensor]) -> None:
            last_hidden.append(output[0][:, -1])

        def force_sampled_tokens(input_ids: Tensor, scores: Tensor) -> Tensor:
            # `scores` lack the value head and carry the model's sampling defaults, so they are not used.
            self._append_tokens(batch, last_hidden.pop(), prompt_encoder)
            sampled = torch.tensor([[generation.tokens[-1]] for generation in batch], device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter(1, sampled, 0.0)

        def is_finished(*args: object, **kwargs: object) -> Tensor:
            return ids.new_tensor([generation.finished for generation in batch]).bool()

        with self.policy.backbone.decoder.register_forward_hook(keep_hidden):
            self.policy.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                logits_processor=[force_sampled_tokens],
                stopping_criteria=[is_finished],
            )

    def _append_tokens(self, batch: list[_Generation], hidden: Tensor, prompt_encoder: PromptEncoder) -> None:
        """Adds a token to each unfinished generation, from the batch's hidden states, [generations, H]."""
        indices = [index for index, generation in enumerate(batch) if not generation.finished]
        unfinished = [batch[index] for index in indices]
        logits = self.policy.head.posterior(hidden[indices])
        if any(generation.temperature for generation in unfinished):
            tokens = _sample_tokens(unfinished, where_float64_works(logits))
        else:
            tokens = logits.argmax(-1)
        # The tokens are read in one go, since each read waits for the device.
        for generation, token in zip(unfinished, tokens.tolist(), strict=True):
            generation.tokens.append(token)
            generation.finished = prompt_encoder.finished(generation.tokens)


def _sample_tokens(batch: list[_Generation], logits: Tensor) -> Tensor:
    """Draws a token from the softmax of each row of [generations, V], by inverse transform sampling."""
    temperatures = logits.new_tensor([[generation.temperature or 1.0] for generation in batch])
    cumulative = (logits / temperatures).softmax(-1).cumsum(-1, dtype=torch.float64)
    uniforms = cumulative.new_tensor([[generation.rng.random()] for generation in batch])
    tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)[:, 0]
    greedy = [index for index, generation in enumerate(batch) if not generation.temperature]
    if greedy:
        tokens[greedy] = logits[greedy].argmax(-1)
    return tokens
