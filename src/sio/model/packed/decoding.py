"""Attention while responses are drawn, a token of each at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sio.model.packed.attention import KeysValues
from sio.model.packed.blocks import Scoring


class DecodingAttention:
    """Each step's packed row holds the newest token of each unfinished response.

    Responses sit in a grid, a line for each prompt, so that one product serves them all.
    """

    growth = 64
    """The steps that the responses' cache grows by."""

    def __init__(self, past: KeysValues, paths: Sequence[np.ndarray], rows: Sequence[int]) -> None:
        """`paths` are each prompt's tokens in `past`, and `rows` how many responses it has."""
        device, longest = next(iter(past.values())).device, max(map(len, paths))
        # Padded on the left, so that a window is the same slice of every prompt.
        padded = np.stack([np.pad(path, (longest - len(path), 0), constant_values=-1) for path in paths])
        tokens = torch.as_tensor(padded, device=device)
        self.padding = torch.where(tokens < 0, -torch.inf, 0.0)[:, None]
        self.prompts = {layer: cached[:, :, tokens] for layer, cached in past.items()}
        """[2, key heads, lines, tokens, head size]"""
        self.own = {
            layer: cached.new_zeros(*cached.shape[:3], max(rows), 0, cached.shape[-1])
            for layer, cached in self.prompts.items()
        }
        """[2, key heads, lines, seats, steps, head size]"""
        self.lines, self.seats = _grid(torch.tensor(rows, device=device))
        self.step = 0

    def advance(self, alive: Sequence[bool]) -> None:
        """Ends a step. The grid shrinks once a quarter of it can go."""
        self.step += 1
        self.lines, self.seats = self.lines[list(alive)], self.seats[list(alive)]
        kept, rows = self.lines.unique(return_counts=True)
        before = len(self.padding) * next(iter(self.own.values())).shape[3]
        if len(kept) * int(rows.max()) > 0.75 * before:
            return
        lines, seats = _grid(rows)
        for layer, own in self.own.items():
            self.own[layer] = own.new_zeros(*own.shape[:2], len(kept), int(rows.max()), *own.shape[4:])
            self.own[layer][:, :, lines, seats] = own[:, :, self.lines, self.seats]
            if len(kept) < len(self.padding):
                self.prompts[layer] = self.prompts[layer].index_select(2, kept)
        self.lines, self.seats, self.padding = lines, seats, self.padding[kept]

    def __call__(self, layer: nn.Module, queries: Tensor, keys_values: Tensor, scoring: Scoring) -> Tensor:
        if self.step == self.own[layer].shape[4]:
            self.own[layer] = nn.functional.pad(self.own[layer], (0, 0, 0, self.growth))
        prompts, padding, own, unseen = self._cached(layer, keys_values, scoring.window)
        seated = queries.new_zeros(*own.shape[1:4], queries.shape[1], queries.shape[3])
        seated[:, self.lines, self.seats] = queries.transpose(1, 2)
        to_prompt = (scoring(seated.flatten(2, 3), prompts[0]) + padding).unflatten(2, seated.shape[2:4])
        weights = torch.cat([to_prompt, scoring(seated, own[0]) + unseen], -1).softmax(-1).to(queries.dtype)
        on_prompt, on_own = weights.split([prompts.shape[3], own.shape[4]], -1)
        output = (on_prompt.flatten(2, 3) @ prompts[1]).view_as(seated) + on_own @ own[1]
        return output[:, self.lines, self.seats].transpose(1, 2)

    def _cached(
        self, layer: nn.Module, keys_values: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | int]:
        """Stores this step's. Returns the prompts' and the responses', each with its mask."""
        own, prompts, padding = self.own[layer], self.prompts[layer], self.padding
        own[:, :, self.lines, self.seats, self.step] = keys_values
        own = own[..., : self.step + 1, :]
        if window is not None:
            own = own[..., -window:, :]
            first = max(0, prompts.shape[3] + own.shape[4] - window)
            prompts, padding = prompts[..., first:, :], padding[..., first:]
        return prompts, padding, own, 0


class StaticDecodingAttention(DecodingAttention):
    """The same in fixed shapes, with the step as a tensor, so that one step's kernels serve the next."""

    growth = 256

    def __init__(self, past: KeysValues, paths: Sequence[np.ndarray], rows: Sequence[int]) -> None:
        super().__init__(past, paths, rows)
        self.at = self.lines.new_zeros(1)

    def advance(self, alive: Sequence[bool]) -> None:
        self.at += 1
        if all(alive):  # every tensor stays where it is
            self.step += 1
        else:
            super().advance(alive)

    def _cached(
        self, layer: nn.Module, keys_values: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | int]:
        own, prompts = self.own[layer], self.prompts[layer]
        own[:, :, self.lines, self.seats, self.at] = keys_values
        ages = self.at - torch.arange(-prompts.shape[3], own.shape[4], device=own.device)
        unseen = torch.where((ages < 0) | (ages >= (window or len(ages))), -torch.inf, 0.0)
        return prompts, self.padding + unseen[: prompts.shape[3]], own, unseen[prompts.shape[3] :]


def _grid(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each response's line and seat, given how many each line has."""
    lines = torch.repeat_interleave(rows)
    return lines, torch.arange(len(lines), device=rows.device) - (rows.cumsum(0) - rows)[lines]
