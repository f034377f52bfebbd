"""Keeps users' text as text, even where it spells one of the model's special tokens.

A row that holds "<|im_end|>" must not end the model's turn, but the chat template's markers must. So `escape`
puts a break inside each such spelling in the user's text, before the template is applied. `encode` then
tokenises the pieces between the breaks separately, so that no token can span one.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, Self
from uuid import uuid4

from transformers import PreTrainedTokenizerBase

from sio.model.packed.prefix_tree import TokenIds

_BREAK = uuid4().hex.upper()
"""No user's text holds this, and capitals and digits come through any template unchanged."""
_RESPONSE_TAG = re.compile(r"think|thought|channel|tool_call|python_tag|\[ARGS]|<\|message\|>", re.IGNORECASE)
"""Matches the special tokens that a response may hold: those around thoughts and tool calls."""
_MATCHES_NOTHING = "(?!)"


class EscapedText(str):
    """A string that reads as it was written, and remembers in `pieces` where its breaks were."""

    pieces: list[str]

    @classmethod
    def of(cls, escaped: str) -> Self:
        pieces = escaped.split(_BREAK)
        text = cls("".join(pieces))
        text.pieces = pieces
        return text


class SpecialTokenEscaper:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        templates = str(tokenizer.chat_template)
        special_tokens = []
        for token_id, token in tokenizer.added_tokens_decoder.items():
            # Some turn markers are not flagged as special, and some added tokens are plain words or spaces.
            is_turn_marker = token.content[0] in "<[" and token.content in templates
            if token.special or token_id in stop_ids or is_turn_marker:
                special_tokens.append(token.content)
        self._prompt_pattern = _first_character_pattern(special_tokens)
        self._response_pattern = _first_character_pattern(
            [token for token in special_tokens if not _RESPONSE_TAG.search(token)]
        )

    def escape(self, value: Any, response: bool = False) -> Any:
        """Escapes a text, or every text in a JSON value. A `response` keeps its thought and tool tags."""
        if isinstance(value, str):
            pattern = self._response_pattern if response else self._prompt_pattern
            return pattern.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def encode(self, text: str, add_special_tokens: bool) -> TokenIds:
        first, *rest = text.pieces if isinstance(text, EscapedText) else [text]
        ids = self.tokenizer(first, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        if rest:
            # Some tokenizers put a space at the start of a text. So each piece is tokenised after a line
            # break, whose tokens are then dropped.
            lines = ["\n", *(f"\n{piece}" for piece in rest)]
            line_break, *pieces = self.tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]
            for piece in pieces:
                ids += piece[len(line_break) :]
        return tuple(ids)


def _first_character_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Builds a pattern that matches the first character of any of the tokens, where the rest follows it."""
    spellings = [token for token in map(str.strip, tokens) if len(token) > 1]
    alternatives = [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in spellings]
    return re.compile("|".join(alternatives) or _MATCHES_NOTHING)
