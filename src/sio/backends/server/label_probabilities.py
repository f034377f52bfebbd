"""Each label's probability, as far as the likeliest tokens along one response show it."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from sio.answers.kinds import AnswerKind
from sio.answers.labels import label_key
from sio.backends.server.completion import Step, Token

_END = re.compile(rb"|<\|.*\|>|</s>|<eos>|<end_of_turn>")
_NEGLIGIBLE = 1e-3


def label_probabilities(steps: Sequence[Step], rule: AnswerKind, response: str) -> dict[str, float] | None:
    """A token counts for the one label that it can begin. None if labels cannot be told apart.

    What follows a token is known only for the one that was taken, so only there can a shared start be split.
    """
    if not (steps and all(step.top_logprobs for step in steps)):
        return None
    keys = {label: _key(label) for label in rule.labels}
    shares: dict[tuple[str, ...], float] = defaultdict(float)

    def begun(said: bytes) -> tuple[str, ...]:
        text = said.decode(errors="surrogateescape").lstrip()
        own = [label for label in keys if "\n" not in text and keys[label].startswith(_key(text))]
        return tuple(own or filter(None, [rule.extract(text)]))

    def count(said: bytes, share: float) -> None:
        if _key(said.decode(errors="surrogateescape")):  # a space or a quote may begin anything
            shares[begun(said)] += share

    said, reach = b"", 1.0
    for step in steps:
        for other in step.top_logprobs:
            if _bytes(other) != _bytes(step):
                count(said + _bytes(other), reach * _probability(other))
        alike = sum(_probability(own) for own in step.top_logprobs if _bytes(own) == _bytes(step))
        said, reach = said + _bytes(step), reach * (alike or _probability(step))
        if not (left := begun(said)) or left == (rule.extract(said.decode(errors="replace")),):
            break
    count(said, reach)

    found = {labels[0]: share for labels, share in shares.items() if len(labels) == 1 and share > 0}
    shared = sum(share for labels, share in shares.items() if len(labels) > 1)
    if not found or shared > _NEGLIGIBLE * sum(found.values()):
        return None
    return found if rule.extract(response) in (None, *found) else None  # else they are not its tokens


def _key(text: str) -> bytes:
    """In bytes, since a token may be part of a character."""
    return label_key(text).lstrip("\"'`* ").encode(errors="surrogateescape")


def _bytes(token: Token) -> bytes:
    """The end of the turn ends a label, as a line's end does."""
    spelled = bytes(token.bytes or token.token.encode())
    return b"\n" if _END.fullmatch(spelled) else spelled


def _probability(token: Token) -> float:
    return 0.0 if token.logprob is None else math.exp(token.logprob)
