"""Runs a causal language model up to its last hidden states, on packed rows where the architecture allows.

An architecture that cannot use tree attention, such as a recurrent one, runs each sequence alone behind the
same methods.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from sio.losses.precision import relative_error
from sio.model import hardware
from sio.model.packed.attention import IMPLEMENTATION, Attention, TreeAttention
from sio.model.packed.attention_probe import AttentionProbe, Spans
from sio.model.packed.hidden_states import capture_hidden_states
from sio.model.packed.prefix_cache import PrefixCache
from sio.model.packed.prefix_tree import Branch, PrefixTree, TokenIds, packed_size
from sio.support.progress import log

Pair = tuple[TokenIds, TokenIds]
"""A prompt and a response."""
Ending = tuple[Sequence[Pair], int]
"""Pairs that end in the same tokens, and how many of those last tokens to capture."""

_PROBE_PAIRS: list[Pair] = [
    ((5, 6, 7, 8), (9, 10, 11)),
    ((5, 6, 7, 8), (12, 13, 14)),
    ((5, 15, 16), (17, 18)),
]
_CACHE_SHARE_OF_FREE_MEMORY = 0.7
"""The rest is left for activations and logits."""
_CPU_CACHE_BYTES = 4 * 2**30
"""A CPU gains nothing from a larger batch, and a process that outgrows the memory is simply killed."""
_CACHE_SHARE_OF_HOST_MEMORY = 0.25


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the language model without its head. Llama 4's `get_decoder` leaves the head on."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder) if hasattr(decoder, "lm_head") else decoder


def layers_of(decoder: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]


def kv_cache_elements(config: PreTrainedConfig) -> int:
    """Returns how many numbers one token's keys and values come to, over all layers."""
    text = config.get_text_config()
    kv_heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return 2 * text.num_hidden_layers * kv_heads * head_size


def cache_capacity(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> float:
    """Returns how many tokens' keys and values fit in a GPU's free memory, or in a CPU's fixed budget."""
    room = _CACHE_SHARE_OF_FREE_MEMORY * hardware.free_memory(device)
    if room == math.inf:
        room = min(_CPU_CACHE_BYTES, _CACHE_SHARE_OF_HOST_MEMORY * hardware.memory_per_process(device))
    return room / (kv_cache_elements(config) * dtype.itemsize)


class Backbone:
    """A model's decoder, which turns tokens into hidden states.

    Attributes:
        shares_prefixes: Whether tree attention is in use. `try_sharing_prefixes` turns it on.
        has_sliding_window: Whether any layer has one. That is known once tree attention is in use.
        short: The length up to which a sequence counts as short. It is infinite except with LongRoPE, where
            one longer sequence changes the rotary frequencies of its whole row. So long and short sequences
            run in separate rows, and only short ones continue from a `PrefixCache`.
        can_replay: Whether decoding may use a CUDA graph. It may not with sharded layers, or once a graph
            has given a wrong result.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.decoder = decoder_of(model)
        self.device: torch.device = model.device
        self.shares_prefixes = False
        self.has_sliding_window = False
        self.short = _longrope_threshold(self.decoder.config)
        self.can_replay = True
        self._original_attention = self.decoder.config._attn_implementation
        self._held_cache: PrefixCache | None = None
        self._decoded: dict[Pair, Tensor] = {}
        self._layers = layers_of(self.decoder)

    def plain(self, tokens: TokenIds) -> Tensor:
        """Returns the hidden states of one sequence, [T, H]. Tree attention must be off."""
        ids = torch.tensor([tokens], device=self.device)
        return self.decoder(input_ids=ids, use_cache=False)[0][0]

    def packed(
        self, tokens: Sequence[int] | Tensor, positions: np.ndarray | Tensor, attention: Attention
    ) -> Tensor:
        """Returns the hidden states of one packed row, [T, H], whose structure only `attention` knows."""
        return self.decoder(
            input_ids=torch.as_tensor(tokens, device=self.device)[None],
            position_ids=torch.as_tensor(positions, device=self.device)[None],
            use_cache=False,
            sio_attention=attention,
        )[0][0]

    def states(self, pairs: Sequence[Pair], prefixes: PrefixCache | None = None) -> tuple[Tensor, Tensor]:
        """Teacher-forces each response after its prompt, continuing from `prefixes` if they are given.

        Returns `states`, [T, H], and `rows`, [response tokens]. The responses' tokens are counted pair after
        pair, and `states[rows[i]]` predicts the i-th of them. Tokens after the same prefix share a row.
        """
        if not self.shares_prefixes:
            states = torch.cat(
                [self.plain(prompt + response[:-1])[-len(response) :] for prompt, response in pairs]
            )
            return states, torch.arange(len(states), device=self.device)
        is_long = [self._is_long(pair) for pair in pairs]
        if not any(is_long):
            return self._tree_states(pairs, prefixes)
        if all(is_long):
            return self._tree_states(pairs, None)

        short_pairs = [pair for pair, long in zip(pairs, is_long, strict=True) if not long]
        long_pairs = [pair for pair, long in zip(pairs, is_long, strict=True) if long]
        short_states, short_rows = self._tree_states(short_pairs, prefixes)
        long_states, long_rows = self._tree_states(long_pairs, None)
        rows = torch.cat([short_rows, long_rows + len(short_states)])
        token_is_long = np.repeat(is_long, [len(response) for _, response in pairs])
        original_order = token_is_long.argsort(kind="stable").argsort()
        return torch.cat([short_states, long_states]), rows[original_order]

    def _tree_states(self, pairs: Sequence[Pair], prefixes: PrefixCache | None) -> tuple[Tensor, Tensor]:
        # A response's last token predicts nothing that is scored, so it is never run.
        if prefixes is None:
            branches = [Branch((), prompt + response[:-1]) for prompt, response in pairs]
            attention = TreeAttention(PrefixTree(branches))
        else:
            prompts = {prompt for prompt, _ in pairs}
            cached = {prompt: prefixes.longest_prefix(prompt) for prompt in prompts}
            branches = [
                Branch(cached[prompt], prompt[len(cached[prompt]) :] + response[:-1])
                for prompt, response in pairs
            ]
            attention = TreeAttention(PrefixTree(branches, prefixes.tree), prefixes.past)
        tree = attention.tree
        rows = [
            tree.paths[branch][-len(response) :]
            for branch, (_, response) in zip(branches, pairs, strict=True)
        ]
        states = self.packed(tree.tokens, tree.positions, attention)
        return states, torch.as_tensor(np.concatenate(rows) - tree.offset, device=self.device)

    @property
    def can_capture_hidden_states(self) -> bool:
        return bool(self._layers)

    @property
    def can_probe_attention(self) -> bool:
        return self.shares_prefixes and bool(self._layers)

    def states_with_activations(
        self, pairs: Sequence[Pair], probed: Sequence[tuple[TokenIds, Spans]], endings: Sequence[Ending]
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        """Does what `states` does, and looks inside the model during the same pass.

        Returns the two results of `states`, then `AttentionProbe.masses` for the `probed` prompts, and then
        for each of the `endings` its hidden states in a few layers, [layers, pairs, tokens, H].
        """
        states: list[Tensor] = []
        paths: dict[Pair, np.ndarray] = {}
        masses: dict[int, Tensor] = {}
        captured: dict[tuple[Pair, int], Tensor] = {}
        wanted = [(pair, token_count) for ending_pairs, token_count in endings for pair in ending_pairs]
        for row_pairs in self._pairs_by_row(pairs):
            branches = {
                (prompt, response): Branch((), prompt + response[:-1]) for prompt, response in row_pairs
            }
            tree = PrefixTree(branches.values())
            row_paths = {pair: tree.paths[branch] for pair, branch in branches.items()}

            wanted_here = [(pair, token_count) for pair, token_count in wanted if pair in row_paths]
            indices = [row_paths[pair][-token_count:] for pair, token_count in wanted_here]
            with capture_hidden_states(self._layers, indices, self.device) as layer_states:
                row_states, row_masses = self._run_probed(tree, row_paths, probed)
            captured |= dict(zip(wanted_here, layer_states, strict=True))
            masses |= row_masses

            tokens_before = sum(map(len, states))
            paths |= {pair: path + tokens_before for pair, path in row_paths.items()}
            states.append(row_states)

        rows = np.concatenate([paths[prompt, response][len(prompt) - 1 :] for prompt, response in pairs])
        by_ending = [
            torch.stack([captured[pair, token_count] for pair in ending_pairs], 1)
            for ending_pairs, token_count in endings
        ]
        by_prompt = [masses[index] for index in range(len(probed))]
        return torch.cat(states), torch.as_tensor(rows, device=self.device), by_prompt, by_ending

    def _pairs_by_row(self, pairs: Sequence[Pair]) -> list[list[Pair]]:
        """Groups the distinct pairs into the fewest rows that this architecture can run."""
        distinct = list(dict.fromkeys(pairs))
        if not self.shares_prefixes:
            return [[pair] for pair in distinct]
        short_pairs = [pair for pair in distinct if not self._is_long(pair)]
        long_pairs = [pair for pair in distinct if self._is_long(pair)]
        return [row_pairs for row_pairs in (short_pairs, long_pairs) if row_pairs]

    def _is_long(self, pair: Pair) -> bool:
        prompt, response = pair
        return len(prompt) + len(response) - 1 > self.short

    def _run_probed(
        self, tree: PrefixTree, paths: Mapping[Pair, np.ndarray], probed: Sequence[tuple[TokenIds, Spans]]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns one row's hidden states, and its prompts' masses by their indices in `probed`."""
        if not self.shares_prefixes:
            return self.plain(tuple(tree.tokens)), {}
        attention = TreeAttention(tree)
        prompt_paths = {prompt: path[: len(prompt)] for (prompt, _), path in paths.items()}
        probed_paths = {
            index: (prompt_paths[prompt], spans)
            for index, (prompt, spans) in enumerate(probed)
            if prompt in prompt_paths
        }
        if not probed_paths:
            return self.packed(tree.tokens, tree.positions, attention), {}
        probe = AttentionProbe(attention, list(probed_paths.values()), len(self._layers), self.device)
        states = self.packed(tree.tokens, tree.positions, probe)
        return states, dict(zip(probed_paths, probe.masses(), strict=True))

    def prefixes(self, prompts: Collection[TokenIds]) -> PrefixCache:
        """Returns a cache of the prompts: the one that `holding` keeps if it has them all, or a new one."""
        if self._held_cache is not None and self.holds(prompts):
            return self._held_cache
        return PrefixCache(self, prompts)

    def holds(self, prompts: Iterable[TokenIds]) -> bool:
        return self._held_cache is not None and all(prompt in self._held_cache for prompt in prompts)

    @contextmanager
    def holding(self, prompts: Collection[TokenIds]) -> Iterator[None]:
        """Runs the prompts once for all that is sampled and scored inside the block, without gradients.

        Sampling copies the prompts' keys. So if they would take over half of the room, nothing is held, and
        each batch runs the prompts that it needs.
        """
        with torch.no_grad():
            if self.shares_prefixes and 2 * packed_size(prompts) <= self.cache_capacity():
                with suppress(torch.OutOfMemoryError):
                    self._held_cache = PrefixCache(self, prompts)
            try:
                yield
            finally:
                self._held_cache = None
                self._decoded = {}

    def keep_decoded_states(self, pair: Pair, states: Tensor) -> None:
        """Keeps the states that predicted a response's tokens, [T, H], for as long as its prompt is held."""
        self._decoded[pair] = states

    def decoded_states(self, prompts: Sequence[TokenIds], response: TokenIds) -> Tensor | None:
        """Returns the kept states of a response, [prompts, T, H], if it was decoded after every prompt."""
        pairs = [(prompt, response) for prompt in prompts]
        if not all(pair in self._decoded for pair in pairs):
            return None
        return torch.stack([self._decoded[pair] for pair in pairs])

    def cache_capacity(self) -> float:
        """Returns how many more tokens' keys and values there is room for now."""
        return cache_capacity(self.decoder.config, self.decoder.dtype, self.device)

    def cost(self, sequences: Iterable[TokenIds]) -> int:
        """Returns how many tokens are computed when these sequences run together."""
        return packed_size(sequences) if self.shares_prefixes else sum(map(len, sequences))

    def checkpoint_layers(self) -> None:
        """Turns on gradient checkpointing. Transformers' switch would need train mode, and so dropout."""
        for layer in self._layers_without_checkpointing():
            layer.forward = CheckpointedForward(layer.forward)

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        """Turns on gradient checkpointing for what runs inside the block."""
        forwards = {layer: layer.forward for layer in self._layers_without_checkpointing()}
        self.checkpoint_layers()
        try:
            yield
        finally:
            for layer, forward in forwards.items():
                layer.forward = forward

    def _layers_without_checkpointing(self) -> list[GradientCheckpointingLayer]:
        return [layer for layer in self._layers if not isinstance(layer.forward, CheckpointedForward)]

    def disable_tree_attention(self) -> None:
        """Turns tree attention off, and gives the model back the attention that it was loaded with."""
        self.shares_prefixes = False
        self.decoder.config._attn_implementation = self._original_attention

    @contextmanager
    def without_tree_attention(self) -> Iterator[None]:
        """Turns tree attention off inside the block. A backward pass must be inside it too."""
        shared_prefixes = self.shares_prefixes
        implementation = self.decoder.config._attn_implementation
        self.disable_tree_attention()
        try:
            yield
        finally:
            self.shares_prefixes = shared_prefixes
            self.decoder.config._attn_implementation = implementation

    @torch.no_grad()
    def try_sharing_prefixes(self, tolerance: float) -> None:
        """Switches to tree attention if it reproduces the model's hidden states on a small probe."""
        expected, _ = self.states(_PROBE_PAIRS)
        self.shares_prefixes = True
        self.decoder.config._attn_implementation = IMPLEMENTATION
        try:
            cache = PrefixCache(self, [prompt for prompt, _ in _PROBE_PAIRS])
            self.has_sliding_window = any(cache.windows)
            states, rows = self.states(_PROBE_PAIRS, cache)
            agrees = self._probe_is_conclusive(cache) and relative_error(states[rows], expected) < tolerance
        except (TypeError, KeyError, RuntimeError, AttributeError, ValueError, IndexError):
            agrees = False  # an architecture with custom attention code can fail in any way
        if not agrees:
            self.disable_tree_attention()
            log.warning("This architecture cannot share prefixes, so each sequence runs alone (slower).")

    def _probe_is_conclusive(self, probe: PrefixCache) -> bool:
        """A short probe cannot reveal windows, chunks or recurrence, so the config must not hide any."""
        config = self.decoder.config
        layer_types = set(getattr(config, "layer_types", None) or ())
        if layer_types:
            declares_window = "sliding_attention" in layer_types
        else:
            declares_window = bool(getattr(config, "sliding_window", None))
        return (
            bool(probe.past)
            and layer_types <= {"full_attention", "sliding_attention"}
            and declares_window == any(probe.windows)
            # Llama 4 scales queries by their index in the row, and not by their position.
            and not getattr(config, "attn_temperature_tuning", False)
        )


def _longrope_threshold(config: PreTrainedConfig) -> float:
    """Returns the length past which LongRoPE changes its frequencies, or infinity without LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    threshold = math.inf
    for parameters in (rope, *rope.values()):  # they may be given for each type of layer
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            threshold = min(threshold, parameters["original_max_position_embeddings"])
    return threshold


class CheckpointedForward(NamedTuple):
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        return checkpoint(self.forward, *args, use_reentrant=False, **kwargs)
