"""Notices, from a server's counts of prompt tokens, that it has silently dropped part of a prompt."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from sio.backends.server.usage import token_count
from sio.prompts.variant import Variant
from sio.support.seeds import digest

# A piece is a word, or as much of a long word or of a script without spaces as one token usually covers.
_PIECE = re.compile(r"[^\W\u0e00-\U0010ffff]{1,16}|\w{1,4}")
_MIN_TOKENS_PER_PIECE = 0.6

# Reordering changes the tokens where two parts of a prompt meet, and so moves the count a little.
_TOLERANCE = 6
_TOLERANCE_PER_LIST = 2


class PromptSize(NamedTuple):
    """The server's count of a prompt's tokens, and what to compare it with. It is stored in this order."""

    question: str
    tokens: int
    cached_tokens: int
    """Most servers include these in `tokens`, and some do not."""
    min_tokens: int
    """No tokenizer makes fewer tokens of this prompt."""
    tolerance: int
    text_digest: str
    words_digest: str
    """This is the same for prompts that differ only in order."""

    @classmethod
    def of(cls, variant: Variant, usage: Any) -> Self | None:
        """Returns the size of a prompt from its response's `usage` field, or None if that has no count."""
        tokens = token_count(usage, "prompt_tokens")
        if not tokens:
            return None
        cached_tokens = max(
            token_count(usage.get("prompt_tokens_details"), "cached_tokens"),
            token_count(usage, "cache_read_input_tokens") + token_count(usage, "cache_creation_input_tokens"),
        )
        text = _visible_text(variant)
        list_count = sum(bool(shown.item_order) for shown in (*variant.demonstrations, variant.question))
        key = variant.question.source.key
        return cls(
            question=key,
            tokens=tokens,
            cached_tokens=cached_tokens,
            min_tokens=int(_MIN_TOKENS_PER_PIECE * len(_PIECE.findall(text))),
            tolerance=_TOLERANCE + _TOLERANCE_PER_LIST * list_count,
            text_digest=digest(key, text),
            words_digest=digest(key, sorted(re.findall(r"\w+|\W", text))),
        )


def truncated_questions(sizes: Sequence[PromptSize]) -> set[str]:
    """Returns the questions with a count that is too low, whichever way the server counts cached tokens."""
    as_reported = [size.tokens for size in sizes]
    with_cached = [size.tokens + size.cached_tokens for size in sizes]
    suspects = [
        _questions_with_low_counts(sizes, counts)
        for counts in (as_reported, with_cached)
        if _are_lengths(sizes, counts)
    ]
    return set.intersection(*suspects) if suspects else set()


def _are_lengths(sizes: Sequence[PromptSize], counts: Sequence[int]) -> bool:
    """Returns whether the counts can be the prompts' lengths. They cannot if one prompt has had two."""
    highest = _highest_counts([size.text_digest for size in sizes], counts)
    pairs = zip(sizes, counts, strict=True)
    return all(count + size.tolerance >= highest[size.text_digest] for size, count in pairs)


def _questions_with_low_counts(sizes: Sequence[PromptSize], counts: Sequence[int]) -> set[str]:
    highest = _highest_counts([size.words_digest for size in sizes], counts)
    questions = set()
    for size, count in zip(sizes, counts, strict=True):
        expected = max(size.min_tokens, highest[size.words_digest])
        if count + size.tolerance < expected:
            questions.add(size.question)
    return questions


def _highest_counts(groups: Sequence[str], counts: Sequence[int]) -> Counter[str]:
    highest: Counter[str] = Counter()
    for group, count in zip(groups, counts, strict=True):
        highest[group] = max(highest[group], count)
    return highest


def _visible_text(variant: Variant) -> str:
    """Returns the text that any chat template shows to the model."""
    texts = [turn["content"] for turn in variant.messages()] if variant.frame.chat else [variant.text()]
    if variant.question.source.request:  # its `tool_choice` may keep the tools from the model
        return "\n".join(texts)
    for tool in variant.tools():
        function = tool["function"]
        texts.append(f"{function['name']} {function.get('description') or ''}")
    return "\n".join(texts)
