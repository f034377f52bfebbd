"""This term draws attention to the item that holds the answer, wherever that item is in the list.

A response has few tokens, and only the first depends on which item the model chose. This loss gives a much
denser signal: it reaches every head of the upper layers, at each token of the question.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from sio.training.terms.term import LossDict, Need, Term, TermInput, TokenSpan

if TYPE_CHECKING:
    from torch import Tensor

    from sio.model.policy import Policy
    from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
    from sio.prompts.variant import Prompt
    from sio.training.recipe import Recipe

_ATTENTION_FLOOR = 1e-7
"""With it, a layer that does not attend to the list at all has no loss."""


class ItemSpans(TermInput):
    by_variant: list[list[TokenSpan] | None]
    """Each item's tokens, with the right item first. None where they cannot be located."""

    def attention_spans(self) -> list[list[TokenSpan] | None]:
        return self.by_variant


class Focus(Term):
    weight: float = Field(0.0, ge=0, alias="focus")
    needs: ClassVar[frozenset[Need]] = frozenset({"right_item"})
    auxiliary: ClassVar[bool] = True
    input_type: ClassVar[type[TermInput]] = ItemSpans

    def unused_because(self, recipe: Recipe) -> str | None:
        return None if any(task.reorder for task in recipe.tasks) else "no task has items"

    def supports(self, policy: Policy) -> bool:
        return policy.backbone.can_probe_attention

    def prepare(
        self, policy: Policy, questions: Sequence[TokenizedQuestion], batch_tokens: int
    ) -> list[ItemSpans | None]:
        def locate(tokenized: TokenizedQuestion) -> ItemSpans | None:
            if tokenized.question.right_item is None:
                return None
            spans = [item_spans(tokenized.prompt_encoder, prompt) for prompt in tokenized.prompts]
            return ItemSpans(by_variant=spans)

        return [locate(tokenized) for tokenized in questions]

    def on_attention(self, masses: Tensor) -> LossDict:
        """The negative log of the right item's share, over all tokens after the list and at the last one."""
        on_item, on_list = (masses + _ATTENTION_FLOOR).log().unbind(-1)
        over_all_tokens = on_list.logsumexp(1) - on_item.logsumexp(1)
        at_last_token = on_list[:, -1] - on_item[:, -1]
        return {self.name: (over_all_tokens + at_last_token).mean()}


def item_spans(prompt_encoder: PromptEncoder, prompt: Prompt) -> list[TokenSpan] | None:
    """An item's tokens are those that change when another item takes its place, whatever the template is."""
    from sio.model.packed.prefix_tree import shared_length

    shown = prompt.variant.question
    question = shown.source
    order = shown.item_order
    has_noise = shown.arranged(order) != shown
    if has_noise or question.arrange is None or len(set(question.items)) < 2:
        return None
    spans = []
    for item in sorted(order, key=lambda item: item != question.right_item):
        substitute = next(index for index in order if question.items[index] != question.items[item])
        stem = question.arrange([substitute if index == item else index for index in order])
        variant = replace(prompt.variant, question=replace(shown, stem=stem))
        changed = prompt_encoder.encode(prompt_encoder.render(variant))
        start = shared_length(prompt.ids, changed)
        end = len(prompt.ids) - shared_length(prompt.ids[::-1], changed[::-1])
        spans.append((start, end))
    right_start, right_end = spans[0]
    has_tokens_after_list = all(end < len(prompt.ids) for _, end in spans)
    return spans if right_start < right_end and has_tokens_after_list else None
