"""A causal model up to its last hidden states, run on packed rows where the architecture allows."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from sio.losses.precision import precise, relative_error
from sio.model.packed.attention import (
    IMPLEMENTATION,
    Attention,
    ChunkedPrefillAttention,
    KeysValues,
    TreeAttention,
)
from sio.model.packed.attention_probe import AttentionProbe, Spans
from sio.model.packed.hidden_states import capture_hidden_states
from sio.model.packed.prefix_tree import Branch, PrefixTree, TokenIds, packed_size
from sio.support.progress import log

Pair = tuple[TokenIds, TokenIds]
"""A prompt and a response."""
Ending = tuple[Sequence[Pair], int]
"""Pairs that end in the same tokens, and how many of those to read."""

_STRETCH = 768
"""Prompt tokens a pass on a CPU, without a gradient. Wider activations are mapped anew in each layer."""


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The language model less its head. Asked for that, Llama 4 gives the whole."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder) if hasattr(decoder, "lm_head") else decoder


class Backbone:
    def __init__(self, model: PreTrainedModel) -> None:
        self.decoder = decoder_of(model)
        self.device: torch.device = model.device
        self._own_attention = self.decoder.config._attn_implementation
        self.shares_prefixes = False
        self.can_replay = True
        """Until a recorded decoding step has failed."""
        self.short = _short_context(self.decoder.config)
        """One longer sequence in a row changes the rotary frequencies of all, so the two kinds run apart."""
        self._held: PrefixCache | None = None
        self._layers = [own for own in self.decoder.modules() if isinstance(own, GradientCheckpointingLayer)]

    def plain(self, tokens: TokenIds) -> Tensor:
        """[T, H] for one sequence, with the model's own attention."""
        ids = torch.tensor([tokens], device=self.device)
        return self.decoder(input_ids=ids, use_cache=False)[0][0]

    def packed(
        self, tokens: Sequence[int] | Tensor, positions: np.ndarray | Tensor, attention: Attention
    ) -> Tensor:
        """[T, H] for one packed row, whose structure only `attention` knows."""
        return self.decoder(
            input_ids=torch.as_tensor(tokens, device=self.device)[None],
            position_ids=torch.as_tensor(positions, device=self.device)[None],
            use_cache=False,
            sio_attention=attention,
        )[0][0]

    def states(self, pairs: Sequence[Pair], prefixes: "PrefixCache | None" = None) -> tuple[Tensor, Tensor]:
        """Hidden states, and for each response token, pair after pair, the row that predicts it."""
        if not self.shares_prefixes:
            states = torch.cat([self.plain(prompt + reply[:-1])[-len(reply) :] for prompt, reply in pairs])
            return states, torch.arange(len(states), device=self.device)
        long = [len(prompt) + len(reply) - 1 > self.short for prompt, reply in pairs]
        if all(long) or not any(long):
            return self._shared_states(pairs, None if long[0] else prefixes)
        (states, rows), (more, later) = (
            self.states([pair for pair, own in zip(pairs, long, strict=True) if own == kind], prefixes)
            for kind in (False, True)
        )
        places = np.repeat(long, [len(reply) for _, reply in pairs]).argsort(kind="stable").argsort()
        return torch.cat([states, more]), torch.cat([rows, later + len(states)])[places]

    def _shared_states(self, pairs: Sequence[Pair], prefixes: "PrefixCache | None") -> tuple[Tensor, Tensor]:
        if prefixes is None:
            branches = [Branch((), prompt + reply[:-1]) for prompt, reply in pairs]
            attention = TreeAttention(PrefixTree(branches))
        else:
            stems = {prompt: prefixes.stem_of(prompt) for prompt in {prompt for prompt, _ in pairs}}
            branches = [Branch(stems[p], p[len(stems[p]) :] + reply[:-1]) for p, reply in pairs]
            attention = TreeAttention(PrefixTree(branches, prefixes.tree), prefixes.past)
        tree = attention.tree
        rows = [tree.paths[branch][-len(reply) :] for branch, (_, reply) in zip(branches, pairs, strict=True)]
        states = self.packed(tree.tokens, tree.positions, attention)
        return states, torch.as_tensor(np.concatenate(rows) - tree.offset, device=self.device)

    @property
    def can_capture_activations(self) -> bool:
        return self.shares_prefixes and self.short == math.inf and bool(self._layers)

    def states_with_activations(
        self, pairs: Sequence[Pair], watched: Sequence[tuple[TokenIds, Spans]], endings: Sequence[Ending]
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        """`states`; `AttentionProbe.masses` for the `watched` among the prompts; and for each of the `endings`, its
        states in a few layers, [layers, pairs, tokens, H]."""
        branches = {pair: Branch((), pair[0] + pair[1][:-1]) for pair in pairs}
        tree = PrefixTree(branches.values())
        paths = {pair: tree.paths[branch] for pair, branch in branches.items()}
        by_prompt = {prompt: path[: len(prompt)] for (prompt, _), path in paths.items()}
        layers, prompts = self._layers, [(by_prompt[prompt], spans) for prompt, spans in watched]
        attention = TreeAttention(tree)
        gaze = AttentionProbe(attention, prompts, len(layers), self.device) if prompts else None
        tapped = [np.stack([paths[pair][-count:] for pair in own]) for own, count in endings]
        with capture_hidden_states(layers, tapped, self.device) as taps:
            states = self.packed(tree.tokens, tree.positions, gaze or attention)
        rows = np.concatenate([paths[pair][len(pair[0]) - 1 :] for pair in pairs])
        return states, torch.as_tensor(rows, device=self.device), gaze.masses() if gaze else [], taps

    def prefixes(self, prompts: Collection[TokenIds]) -> "PrefixCache":
        """The prompts, run up to their last token; or those that are held, if they serve."""
        if self.holds(prompts):
            assert self._held is not None
            return self._held
        return PrefixCache(self, prompts)

    def holds(self, prompts: Iterable[TokenIds]) -> bool:
        return self._held is not None and all(Branch((), p[:-1]) in self._held.tree.paths for p in prompts)

    @contextmanager
    def holding(self, prompts: Collection[TokenIds]) -> Iterator[None]:
        """Runs the prompts once for all that is sampled and scored inside, where no gradient is taken."""
        with torch.no_grad():
            self._held = PrefixCache(self, prompts) if self.shares_prefixes else None
            try:
                yield
            finally:
                self._held = None

    def cost(self, sequences: Iterable[TokenIds]) -> int:
        """The tokens that running these sequences together takes."""
        return packed_size(sequences) if self.shares_prefixes else sum(map(len, sequences))

    def checkpoint_layers(self) -> None:
        """Recomputes each layer on the way back. Transformers' own switch needs train mode, so dropout."""
        for layer in self._keeping_layers():
            layer.forward = _Checkpointed(layer.forward)

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        """The same, only for what runs inside."""
        forwards = {layer: layer.forward for layer in self._keeping_layers()}
        self.checkpoint_layers()
        try:
            yield
        finally:
            for layer, forward in forwards.items():
                layer.forward = forward

    def _keeping_layers(self) -> list[GradientCheckpointingLayer]:
        return [layer for layer in self._layers if not isinstance(layer.forward, _Checkpointed)]

    def use_own_attention(self) -> None:
        self.shares_prefixes = False
        self.decoder.config._attn_implementation = self._own_attention

    @contextmanager
    def unshared(self) -> Iterator[None]:
        """The same, only for what runs inside, its way back included."""
        before = self.shares_prefixes, self.decoder.config._attn_implementation
        self.use_own_attention()
        try:
            yield
        finally:
            self.shares_prefixes, self.decoder.config._attn_implementation = before

    @torch.no_grad()
    def try_sharing_prefixes(self, tolerance: float) -> None:
        """Switches to tree attention if it reproduces the model's own on a probe."""
        pairs: list[Pair] = [
            ((5, 6, 7, 8), (9, 10, 11)),
            ((5, 6, 7, 8), (12, 13, 14)),
            ((5, 15, 16), (17, 18)),
        ]
        expected, _ = self.states(pairs)
        self.shares_prefixes = True
        self.decoder.config._attn_implementation = IMPLEMENTATION
        try:
            prefixes = PrefixCache(self, [prompt for prompt, _ in pairs])
            states, rows = self.states(pairs, prefixes)
            agrees = self._sees_every_limit(prefixes) and relative_error(states[rows], expected) < tolerance
        except (TypeError, KeyError, RuntimeError, AttributeError, ValueError, IndexError):
            agrees = False  # an architecture with attention code of its own can fail in any way
        if not agrees:
            self.use_own_attention()
            log.warning("This architecture cannot share prefixes, so each sequence runs alone (slower).")

    def _sees_every_limit(self, probe: "PrefixCache") -> bool:
        """A short probe cannot reveal windows, chunks or recurrence, so the config must not hide any."""
        config = self.decoder.config
        kinds = set(getattr(config, "layer_types", None) or ())
        windowed = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
        return (
            bool(probe.past)
            and kinds <= {"full_attention", "sliding_attention"}
            and windowed == any(probe.windows)
            and not getattr(config, "attn_temperature_tuning", False)  # Llama 4 counts along the row
        )


class PrefixCache:
    """Prompts, less their last token, run once for any number of micro-batches of responses.

    The micro-batches leave their gradient on `past`; `backward` then takes it through the prompts, once.
    """

    def __init__(self, backbone: Backbone, prompts: Iterable[TokenIds]) -> None:
        self._backbone = backbone
        # Only short sequences go on from these. A long prompt leaves one token, lest the row be empty.
        self.tree = PrefixTree(Branch((), p[:-1] if len(p) <= backbone.short else p[:1]) for p in prompts)
        in_stretches = backbone.device.type == "cpu" and not torch.is_grad_enabled()
        self._computed, self.windows = (_read_in_stretches if in_stretches else _read)(backbone, self.tree)
        self.past: KeysValues = {
            layer: precise(tensor.detach()).requires_grad_() if tensor.requires_grad else tensor
            for layer, tensor in self._computed.items()
        }

    def stem_of(self, prompt: TokenIds) -> TokenIds:
        """The longest of these prefixes that the prompt goes on from."""
        if Branch((), prompt[:-1]) in self.tree.paths:
            return prompt[:-1]
        stems = (branch.tokens for branch in self.tree.paths)
        return max((stem for stem in stems if prompt[:-1][: len(stem)] == stem), key=len)

    def prefill(self, prompts: Collection[TokenIds]) -> tuple[KeysValues, list[np.ndarray]]:
        """Runs what is not cached of each prompt, up to its last token, and leaves the cache as it is.

        Returns the keys and values of the cached and the new tokens, and each prompt's indices among them.
        """
        branches = []
        for prompt in prompts:
            prefix = self.stem_of(prompt)
            branches.append(Branch(prefix, prompt[len(prefix) : -1]))
        tree = PrefixTree(branches, self.tree)
        past = self.past
        if tree.tokens:
            attention = TreeAttention(tree, past, keep=True)
            self._backbone.packed(tree.tokens, tree.positions, attention)
            past = {layer: torch.cat([past[layer], new], 2) for layer, new in attention.kept.items()}
        return past, [tree.paths[branch] for branch in branches]

    def backward(self) -> None:
        gradients = {layer: past.grad for layer, past in self.past.items() if past.grad is not None}
        outputs = [self._computed[layer] for layer in gradients]
        torch.autograd.backward(outputs, [grad.to(outputs[0].dtype) for grad in gradients.values()])


def _read(backbone: Backbone, tree: PrefixTree) -> tuple[KeysValues, list[int | None]]:
    """The tree's keys and values, and the windows that its layers have."""
    attention = TreeAttention(tree, keep=True)
    backbone.packed(tree.tokens, tree.positions, attention)
    # Checkpointed layers call the attention again on the way back, and must not keep anything then.
    kept, attention.kept, attention.keep = attention.kept, {}, False
    return kept, list(attention.by_window)


def _read_in_stretches(backbone: Backbone, tree: PrefixTree) -> tuple[KeysValues, list[int | None]]:
    kept: KeysValues = {}
    for start in range(0, max(1, len(tree.tokens)), _STRETCH):
        span = slice(start, start + _STRETCH)
        attention = ChunkedPrefillAttention(tree, span, kept)
        backbone.packed(tree.tokens[span], tree.positions[span], attention)
    return kept, list(attention.by_window)


def _short_context(config: PreTrainedConfig) -> float:
    """LongRoPE's original context length. The settings may be by type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    scaled = [
        own for own in (rope, *rope.values()) if isinstance(own, dict) and own.get("rope_type") == "longrope"
    ]
    return min((own["original_max_position_embeddings"] for own in scaled), default=math.inf)


class _Checkpointed(NamedTuple):
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        return checkpoint(self.forward, *args, use_reentrant=False, **kwargs)
