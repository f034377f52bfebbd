"""Noticing, from its own counts of tokens, that a server has dropped part of a prompt."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from sio.prompts.variant import Variant
from sio.support.seeds import digest

# A word; or as much of a long one, or of a script without spaces, as a token seldom exceeds.
_PIECE = re.compile(r"[^\W\u0e00-\U0010ffff]{1,16}|\w{1,4}")
_LEAST_TOKENS_A_PIECE = 0.6


class PromptSize(NamedTuple):
    question: str
    tokens: int
    cached: int
    """Most servers count these among `tokens`, and some beside them."""
    least: int
    """No tokeniser makes fewer of this prompt."""
    slack: int
    """How far another order can move the count, by changing the tokens where parts meet."""
    text: str
    words: str
    """Two digests: of the prompt, and of what stays the same when it is only reordered."""

    @classmethod
    def of(cls, variant: Variant, usage: Any) -> Self | None:
        if (tokens := _count(usage, "prompt_tokens")) < 1:
            return None
        cached = _count(usage.get("prompt_tokens_details"), "cached_tokens")
        cached = max(cached, _count(usage, "cache_read_input_tokens", "cache_creation_input_tokens"))
        texts = [turn["content"] for turn in variant.messages()] if variant.frame.chat else [variant.text()]
        tools = [tool["function"] for tool in variant.tools()]
        text = "\n".join([*texts, *(f"{tool['name']} {tool.get('description') or ''}" for tool in tools)])
        least = int(_LEAST_TOKENS_A_PIECE * len(_PIECE.findall(text)))
        lists = sum(bool(shown.item_order) for shown in (*variant.demonstrations, variant.question))
        key, words = variant.question.source.key, sorted(re.findall(r"\w+|\W", text))
        return cls(key, tokens, cached, least, 6 + 2 * lists, digest(key, text), digest(key, words))


def truncated(sizes: Sequence[PromptSize]) -> set[str]:
    """The questions whose counts are amiss, whichever way the server counts cached tokens."""
    among, beside = [size.tokens for size in sizes], [size.tokens + size.cached for size in sizes]
    found = [amiss for counts in (among, beside) if (amiss := _amiss(sizes, counts)) is not None]
    return set.intersection(*found) if found else set()


def _amiss(sizes: Sequence[PromptSize], counts: Sequence[int]) -> set[str] | None:
    """None if one prompt has had two counts: then they are not its length."""
    pairs, most = list(zip(sizes, counts, strict=True)), Counter[str]()
    for size, count in pairs:
        for group in (size.text, size.words):
            most[group] = max(most[group], count)
    if any(count + size.slack < most[size.text] for size, count in pairs):
        return None
    return {size.question for size, count in pairs if count + size.slack < max(size.least, most[size.words])}


def _count(usage: Any, *names: str) -> int:
    return sum(usage[name] for name in names if isinstance(usage, dict) and isinstance(usage.get(name), int))
