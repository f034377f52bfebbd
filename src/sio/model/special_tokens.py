"""Users' text stays text, even where it spells one of the model's special tokens."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Self
from uuid import uuid4

from transformers import PreTrainedTokenizerBase

from sio.model.packed.prefix_tree import TokenIds

# Put inside a token's spelling. Capitals and digits come through any template unchanged.
_BREAK = uuid4().hex.upper()
_RESPONSE_TAG = re.compile(r"think|thought|channel|tool_call|python_tag|\[ARGS]|<\|message\|>", re.IGNORECASE)


class EscapedText(str):
    """Reads as it was written, and remembers where no token may span."""

    pieces: list[str]

    @classmethod
    def of(cls, escaped: str) -> Self:
        pieces = escaped.split(_BREAK)
        text = cls("".join(pieces))
        text.pieces = pieces
        return text


class SpecialTokenEscaper:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int]) -> None:
        self.tokenizer, templates = tokenizer, str(tokenizer.chat_template)
        # Some turn markers are not flagged as special, and some added tokens are plain words or spaces.
        special = [
            token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special or index in stop_ids or (token.content[0] in "<[" and token.content in templates)
        ]
        self._any = _first_characters(special)
        self._in_a_response = _first_characters([t for t in special if not _RESPONSE_TAG.search(t)])

    def escape(self, value: Any, response: bool = False) -> Any:
        """A text, or JSON that holds some. A `response` keeps the tags of its thought and tool calls."""
        if isinstance(value, str):
            return (self._in_a_response if response else self._any).sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        return [self.escape(inner) for inner in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str, add_special_tokens: bool) -> TokenIds:
        first, *rest = text.pieces if isinstance(text, EscapedText) else [text]
        ids = self.tokenizer(first, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        if rest:
            # Each after a new line, since some tokenizers put a space at the start of a text.
            lines = [f"\n{piece}" for piece in ("", *rest)]
            line, *others = self.tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]
            ids += [token for own in others for token in own[len(line) :]]
        return tuple(ids)


def _first_characters(tokens: Collection[str]) -> re.Pattern[str]:
    spelled = (token for token in map(str.strip, tokens) if len(token) > 1)
    return re.compile("|".join(f"{re.escape(t[0])}(?={re.escape(t[1:])})" for t in spelled) or "(?!)")
