"""The attention that is used while responses are sampled, one token of each response at a time.

Each step's packed row holds the newest token of every unfinished response. The responses are arranged in a
`DecodingGrid`, and one batched matrix multiplication serves all of its lines.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sio.model.packed.attention import KeysValues
from sio.model.packed.blocks import AttentionParams
from sio.model.packed.decoding_grid import PADDING, DecodingGrid

_SHRINK_AT = 0.75
"""The grid is rebuilt once the unfinished responses fit in this share of it."""


class _VisibleCache(NamedTuple):
    """What one layer attends to in one step. The masks are added to the scores."""

    prompts: Tensor  # [2, kv heads, prompts, tokens, head size]
    prompt_mask: Tensor
    responses: Tensor  # [2, kv heads, prompts, slots, steps, head size]
    response_mask: Tensor | int


class DecodingAttention:
    """Holds the KV cache of a batch of responses, and attends over it.

    Args:
        past: The keys and values of the prompts, packed as a prefix tree.
        grid: Which of them each line and each slot starts with. A model with a sliding window needs slots
            that start empty, since padding would fall inside the window.
    """

    cache_growth = 64
    """How many steps the responses' cache grows by when it is full."""

    def __init__(self, past: KeysValues, grid: DecodingGrid) -> None:
        device = next(iter(past.values())).device
        line_tokens = torch.as_tensor(grid.line_tokens, device=device)
        slot_tokens = torch.as_tensor(grid.slot_tokens, device=device)
        self.padding_mask = _mask_of(line_tokens)[:, None]
        self.slot_padding_mask = _mask_of(slot_tokens)[:, :, None]
        self.prompt_cache = {layer: cached[:, :, line_tokens] for layer, cached in past.items()}
        self.response_cache = {layer: cached[:, :, slot_tokens] for layer, cached in past.items()}
        self.lines, self.slots = _grid_coordinates(torch.tensor(grid.response_counts, device=device))
        self.step = slot_tokens.shape[2]
        """Where the newest token goes in each slot."""
        # A grid whose slots start with their questions has many more of them, so it grows in smaller steps.
        self._growth = self.cache_growth // 4 if self.step else self.cache_growth

    def advance(self, keep: Sequence[bool]) -> None:
        """Ends a step. `keep` says which of its responses take part in the next one."""
        self.step += 1
        self.lines = self.lines[list(keep)]
        self.slots = self.slots[list(keep)]
        live_lines, response_counts = self.lines.unique(return_counts=True)
        line_count, slot_count = next(iter(self.response_cache.values())).shape[2:4]
        if len(live_lines) * int(response_counts.max()) <= _SHRINK_AT * line_count * slot_count:
            self._shrink_grid(live_lines, response_counts)

    def __call__(
        self, layer: nn.Module, queries: Tensor, keys_values: Tensor, params: AttentionParams
    ) -> Tensor:
        if self.step == self.response_cache[layer].shape[4]:
            self.response_cache[layer] = nn.functional.pad(
                self.response_cache[layer], (0, 0, 0, self._growth)
            )
        cache = self._update_cache(layer, keys_values, params.window)
        prompt_keys, prompt_values = cache.prompts
        response_keys, response_values = cache.responses

        kv_heads, group, _, head_size = queries.shape
        line_count, slot_count, step_count = response_keys.shape[1:4]
        grid = queries.new_zeros(kv_heads, line_count, slot_count, group, head_size)
        grid[:, self.lines, self.slots] = queries.transpose(1, 2)

        # All slots of a line read the same prompt, so they are flattened into one matrix of queries.
        prompt_scores = params.scores(grid.flatten(2, 3), prompt_keys) + cache.prompt_mask
        prompt_scores = prompt_scores.unflatten(2, (slot_count, group))
        response_scores = params.scores(grid, response_keys) + cache.response_mask
        weights = torch.cat([prompt_scores, response_scores], -1).softmax(-1).to(queries.dtype)
        prompt_weights, response_weights = weights.split([prompt_keys.shape[2], step_count], -1)
        from_prompt = (prompt_weights.flatten(2, 3) @ prompt_values).view_as(grid)
        output = from_prompt + response_weights @ response_values
        return output[:, self.lines, self.slots].transpose(1, 2)

    def _update_cache(self, layer: nn.Module, keys_values: Tensor, window: int | None) -> _VisibleCache:
        """Stores this step's keys and values, and slices the cache to what lies in the window."""
        self.response_cache[layer][:, :, self.lines, self.slots, self.step] = keys_values
        responses = self.response_cache[layer][..., : self.step + 1, :]
        prompts = self.prompt_cache[layer]
        if window is None:
            return _VisibleCache(prompts, self.padding_mask, responses, self._response_mask())
        responses = responses[..., -window:, :]
        start = max(0, prompts.shape[3] + responses.shape[4] - window)
        return _VisibleCache(prompts[..., start:, :], self.padding_mask[..., start:], responses, 0)

    def _response_mask(self) -> Tensor | int:
        prefilled = self.slot_padding_mask.shape[3]
        return nn.functional.pad(self.slot_padding_mask, (0, self.step + 1 - prefilled)) if prefilled else 0

    def _shrink_grid(self, live_lines: Tensor, response_counts: Tensor) -> None:
        lines, slots = _grid_coordinates(response_counts)
        grid_shape = (len(live_lines), int(response_counts.max()))
        for layer, old in self.response_cache.items():
            self.response_cache[layer] = old.new_zeros(*old.shape[:2], *grid_shape, *old.shape[4:])
            self.response_cache[layer][:, :, lines, slots] = old[:, :, self.lines, self.slots]
            if len(live_lines) < len(self.padding_mask):
                self.prompt_cache[layer] = self.prompt_cache[layer].index_select(2, live_lines)
        old_mask = self.slot_padding_mask
        self.slot_padding_mask = old_mask.new_zeros(*grid_shape, *old_mask.shape[2:])
        self.slot_padding_mask[lines, slots] = old_mask[self.lines, self.slots]
        self.lines, self.slots = lines, slots
        self.padding_mask = self.padding_mask[live_lines]


class StaticDecodingAttention(DecodingAttention):
    """Decoding attention whose tensors keep their shapes and addresses, so that a CUDA graph can replay it.

    The step is a tensor, and what lies outside the window is masked instead of sliced away. The grid's
    slots must start empty.
    """

    cache_growth = 256

    def __init__(self, past: KeysValues, grid: DecodingGrid) -> None:
        super().__init__(past, grid)
        self.step_tensor = self.lines.new_zeros(1)

    def advance(self, keep: Sequence[bool]) -> None:
        self.step_tensor += 1
        if all(keep):  # every tensor stays where it is
            self.step += 1
        else:
            super().advance(keep)

    def _update_cache(self, layer: nn.Module, keys_values: Tensor, window: int | None) -> _VisibleCache:
        prompts = self.prompt_cache[layer]
        responses = self.response_cache[layer]
        responses[:, :, self.lines, self.slots, self.step_tensor] = keys_values
        prompt_length = prompts.shape[3]
        distances = self.step_tensor - torch.arange(-prompt_length, responses.shape[4], device=prompts.device)
        forbidden = (distances < 0) | (distances >= (window or len(distances)))
        mask = torch.where(forbidden, -torch.inf, 0.0)
        return _VisibleCache(
            prompts, self.padding_mask + mask[:prompt_length], responses, mask[prompt_length:]
        )


def _mask_of(tokens: Tensor) -> Tensor:
    return torch.where(tokens == PADDING, -torch.inf, 0.0)


def _grid_coordinates(response_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each response's line and slot. The counts [3, 1] give [0, 0, 0, 1] and [0, 1, 2, 0]."""
    lines = torch.repeat_interleave(response_counts)
    line_starts = response_counts.cumsum(0) - response_counts
    return lines, torch.arange(len(lines), device=lines.device) - line_starts[lines]
