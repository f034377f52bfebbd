"""Arranges the responses that are being sampled in a grid, so that shared tokens are stored and read once.

Each *line* of the grid holds some tokens of a prompt, and has one *slot* for each response that follows them.
A line is usually a whole prompt:

    prompt 0:  response  response  response
    prompt 1:  response  (empty)   (empty)

Where many questions follow the same demonstrations, a line is those, and each slot starts with its question:

    order 0:  question 0, response    question 1, response    question 2, response
    order 1:  question 0, response    question 1, response    question 2, response
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sio.model.packed.prefix_tree import families, shared_length

PADDING = -1


class DecodingGrid(NamedTuple):
    """Tokens are given as indices into a KV cache, and are padded on the left."""

    line_tokens: np.ndarray  # [lines, tokens]
    slot_tokens: np.ndarray  # [lines, slots, tokens]
    response_counts: Sequence[int]  # for each line

    @classmethod
    def by_prompt(cls, paths: Sequence[np.ndarray], response_counts: Sequence[int]) -> Self:
        """Gives each prompt a line. `paths` holds the indices of each prompt's tokens."""
        no_tokens = np.zeros((len(paths), max(response_counts), 0), np.int64)
        return cls(_padded(paths), no_tokens, response_counts)

    @classmethod
    def by_opening(cls, paths: Sequence[np.ndarray], response_counts: Sequence[int]) -> Self:
        """Gives one line to each run of prompts that open alike."""
        prompts = [tuple(path.tolist()) for path in paths]
        openings = []
        rests_by_line = []
        for family in families(prompts):
            length = min(shared_length(prompts[family.start], prompts[index]) for index in family)
            openings.append(paths[family.start][:length])
            rests = []
            for index in family:
                rests += [paths[index][length:]] * response_counts[index]
            rests_by_line.append(rests)

        counts = [len(rests) for rests in rests_by_line]
        slots = []
        for rests in rests_by_line:
            slots += rests + [rests[0][:0]] * (max(counts) - len(rests))
        slot_tokens = _padded(slots)
        shape = (len(counts), max(counts), slot_tokens.shape[1])
        return cls(_padded(openings), slot_tokens.reshape(shape), counts)

    def size(self, new_tokens: int) -> int:
        """Returns how many tokens the grid holds, with its padding, once the responses are this long."""
        lines, slots, slot_length = self.slot_tokens.shape
        return self.line_tokens.size + lines * slots * (slot_length + new_tokens)


def _padded(paths: Sequence[np.ndarray]) -> np.ndarray:
    """Pads on the left, so that a sliding window is the same slice of each path."""
    padded = np.full((len(paths), max(map(len, paths))), PADDING, np.int64)
    for row, path in zip(padded, paths, strict=True):
        row[len(row) - len(path) :] = path
    return padded
