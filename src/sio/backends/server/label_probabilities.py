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


def label_probabilities(steps: Sequence[Step], kind: AnswerKind, response: str) -> dict[str, float] | None:
    """Returns each label's probability, or None if the top tokens do not tell the labels apart."""
    by_candidates = _probability_by_candidates(steps, kind)
    probabilities = {
        labels[0]: mass for labels, mass in by_candidates.items() if len(labels) == 1 and mass > 0
    }
    ambiguous = sum(mass for labels, mass in by_candidates.items() if len(labels) > 1)
    if not probabilities or ambiguous > _NEGLIGIBLE * sum(probabilities.values()):
        return None
    # If the reply's own label is missing, these are not its tokens.
    return probabilities if kind.extract(response) in (None, *probabilities) else None


def answer_probability(steps: Sequence[Step], kind: AnswerKind, response: str) -> float | None:
    """Returns the probability of the reply's label among all labels, even if the others cannot be told apart.

    Tokens that could begin several labels count against it, so this is a lower bound.
    """
    by_candidates = _probability_by_candidates(steps, kind)
    answer = kind.extract(response)
    if answer is None or not by_candidates.get((answer,)):
        return None
    return by_candidates[(answer,)] / sum(mass for labels, mass in by_candidates.items() if labels)


def _probability_by_candidates(steps: Sequence[Step], kind: AnswerKind) -> dict[tuple[str, ...], float]:
    """Shares out the probability by the labels that each continuation could still become.

    What follows a token is known only for the token that was generated, so labels with the same start can
    be told apart only along the reply itself.
    """
    masses: dict[tuple[str, ...], float] = defaultdict(float)
    if not (steps and all(step.top_logprobs for step in steps)):
        return masses
    keys = {label: _key(label) for label in kind.labels}

    def candidates(start: bytes) -> tuple[str, ...]:
        text = start.decode(errors="surrogateescape").lstrip()
        labels = [label for label in keys if "\n" not in text and keys[label].startswith(_key(text))]
        return tuple(labels or filter(None, [kind.extract(text)]))

    def count(start: bytes, mass: float) -> None:
        if _key(start.decode(errors="surrogateescape")):  # a space or a quote may begin anything
            masses[candidates(start)] += mass

    generated = b""
    path_probability = 1.0
    for step in steps:
        same_token_probability = 0.0
        for token in step.top_logprobs:
            if _bytes(token) == _bytes(step):
                same_token_probability += _probability(token)
            else:
                count(generated + _bytes(token), path_probability * _probability(token))
        generated += _bytes(step)
        path_probability *= same_token_probability or _probability(step)
        remaining = candidates(generated)
        if not remaining or remaining == (kind.extract(generated.decode(errors="replace")),):
            break
    count(generated, path_probability)
    return masses


def _key(text: str) -> bytes:
    """In bytes, since a token may be part of a character."""
    return label_key(text).lstrip("\"'`* ").encode(errors="surrogateescape")


def _bytes(token: Token) -> bytes:
    """The end of the turn ends a label, as a line's end does."""
    spelled = bytes(token.bytes or token.token.encode())
    return b"\n" if _END.fullmatch(spelled) else spelled


def _probability(token: Token) -> float:
    return 0.0 if token.logprob is None else math.exp(token.logprob)
