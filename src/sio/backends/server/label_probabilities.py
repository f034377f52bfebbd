"""Estimates each label's probability from the top log-probs that a server gives along one reply."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from sio.answers.kinds import AnswerKind
from sio.answers.labels import label_key
from sio.backends.server.completion import GeneratedToken, TokenLogProb

_END_OF_TURN = re.compile(rb"|<\|.*\|>|</s>|<eos>|<end_of_turn>")
_MAX_AMBIGUOUS_SHARE = 1e-3


def label_probabilities(
    tokens: Sequence[GeneratedToken], kind: AnswerKind, response: str
) -> dict[str, float] | None:
    """Returns each label's probability, or None if the top tokens do not tell the labels apart."""
    by_candidates = _probability_by_candidates(tokens, kind)
    probabilities = {
        labels[0]: mass for labels, mass in by_candidates.items() if len(labels) == 1 and mass > 0
    }
    ambiguous = sum(mass for labels, mass in by_candidates.items() if len(labels) > 1)
    if not probabilities or ambiguous > _MAX_AMBIGUOUS_SHARE * sum(probabilities.values()):
        return None
    # If the reply's own label is missing, these are not its tokens.
    return probabilities if kind.extract(response) in (None, *probabilities) else None


def answer_probability(tokens: Sequence[GeneratedToken], kind: AnswerKind, response: str) -> float | None:
    """Returns the probability of the reply's label among all labels, even if the others cannot be told apart.

    Tokens that could begin several labels count against it, so this is a lower bound.
    """
    by_candidates = _probability_by_candidates(tokens, kind)
    answer = kind.extract(response)
    if answer is None or not by_candidates.get((answer,)):
        return None
    return by_candidates[(answer,)] / sum(mass for labels, mass in by_candidates.items() if labels)


def _probability_by_candidates(
    tokens: Sequence[GeneratedToken], kind: AnswerKind
) -> dict[tuple[str, ...], float]:
    """Shares out the probability by the labels that each continuation could still become.

    What follows a token is known only for the token that was generated, so labels with the same start can
    be told apart only along the reply itself.
    """
    masses: dict[tuple[str, ...], float] = defaultdict(float)
    if not (tokens and all(token.top_logprobs for token in tokens)):
        return masses
    keys = {label: _comparable(label) for label in kind.labels}

    def candidates(start: bytes) -> tuple[str, ...]:
        """Returns the labels that a reply with this start could give."""
        text = start.decode(errors="surrogateescape").lstrip()
        if "\n" not in text:
            labels = tuple(label for label, key in keys.items() if key.startswith(_comparable(text)))
            if labels:
                return labels
        label = kind.extract(text)  # the text may have gone on past a whole label
        return (label,) if label else ()

    def add_mass(start: bytes, mass: float) -> None:
        if _comparable(start.decode(errors="surrogateescape")):  # a space or a quote may begin anything
            masses[candidates(start)] += mass

    generated = b""
    path_probability = 1.0
    for token in tokens:
        same_token_probability = 0.0
        for alternative in token.top_logprobs:
            if _bytes(alternative) == _bytes(token):
                same_token_probability += _probability(alternative)
            else:
                add_mass(generated + _bytes(alternative), path_probability * _probability(alternative))
        generated += _bytes(token)
        path_probability *= same_token_probability or _probability(token)
        remaining = candidates(generated)
        if not remaining or remaining == (kind.extract(generated.decode(errors="replace")),):
            break
    add_mass(generated, path_probability)
    return masses


def _comparable(text: str) -> bytes:
    """Returns text in the form in which labels are compared: bytes, as a token may be part of a character."""
    return label_key(text).lstrip("\"'`* ").encode(errors="surrogateescape")


def _bytes(token: TokenLogProb) -> bytes:
    """Returns a token's bytes. The end of the turn becomes a newline, since both end a label."""
    spelled = bytes(token.bytes or token.token.encode())
    return b"\n" if _END_OF_TURN.fullmatch(spelled) else spelled


def _probability(token: TokenLogProb) -> float:
    return 0.0 if token.logprob is None else math.exp(token.logprob)
