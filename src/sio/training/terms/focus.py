"""Once it has read a list, the model should look at the item that holds the answer, wherever that stands.

A response is a few tokens, and only its first depends on the choice of item. This loss speaks to every head
of the upper layers, at each token of the question.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.training.terms.term import Need, Readings, Term

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
    from sio.prompts.variant import Prompt

_FLOOR = 1e-7
"""A layer that does not look at the list at all has no loss."""


class Focus(Term):
    weight: float = Field(0.0, ge=0, alias="focus")
    needs: ClassVar[frozenset[Need]] = frozenset({"support"})
    auxiliary: ClassVar[bool] = True

    def prepare(
        self, policy: Policy, problems: Sequence[TokenizedQuestion], budget: int
    ) -> list[Tensor | None]:
        """[N, 2 x items]: each item's start and end, the right one first. Zeros for a prompt not watched."""
        import torch

        def spans(problem: TokenizedQuestion) -> Tensor | None:
            if problem.question.right_item is None or not policy.backbone.can_capture_activations:
                return None
            count = len(problem.question.items)
            found = [
                item_spans(problem.prompt_encoder, prompt) or [(0, 0)] * count for prompt in problem.prompts
            ]
            return torch.tensor(found, dtype=torch.float64).flatten(1)

        return list(map(spans, problems))

    def on_attention(self, masses: Tensor) -> Readings:
        """-log of the right item's share: over all the tokens after the list, and at the last alone."""
        on_item, on_list = ((own + _FLOOR).log() for own in masses.unbind(-1))
        pooled = on_list.logsumexp(1) - on_item.logsumexp(1)
        return {self.name: (pooled + on_list[:, -1] - on_item[:, -1]).mean()}


def item_spans(prompt_encoder: PromptEncoder, prompt: Prompt) -> list[tuple[int, int]] | None:
    """An item's tokens are those that change when another takes its place, whatever the template does."""
    from sio.model.packed.prefix_tree import shared_length

    shown, ids = prompt.variant.question, prompt.ids
    question, order = shown.source, shown.item_order
    noisy = shown.arranged(order) != shown
    if noisy or question.arrange is None or len(set(question.items)) < 2:
        return None
    spans = []
    for item in sorted(order, key=lambda item: item != question.right_item):
        other = next(index for index in order if question.items[index] != question.items[item])
        swapped = replace(shown, stem=question.arrange([other if own == item else own for own in order]))
        changed = prompt_encoder.encode(prompt_encoder.render(replace(prompt.variant, question=swapped)))
        spans.append((shared_length(ids, changed), len(ids) - shared_length(ids[::-1], changed[::-1])))
    usable = all(end < len(ids) for _, end in spans) and spans[0][0] < spans[0][1]
    return spans if usable else None
