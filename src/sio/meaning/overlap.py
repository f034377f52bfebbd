"""Scores how far two texts share their words, with logistic regressions that `benchmarks.meaning` fits."""

from collections.abc import Sequence
from typing import NamedTuple

from sio.meaning.terms import FACTS, ParsedPair, ParsedText, TermKind

_SHARED_PREFIX = 4
"""Words that begin with this many equal letters count as forms of one word, like "Norway" and "Norwegian"."""


class LinearRule(NamedTuple):
    """A logistic regression, with its threshold folded into the intercept."""

    weights: tuple[float, ...]
    intercept: float

    def accepts(self, features: Sequence[float]) -> bool:
        return (
            sum(weight * value for weight, value in zip(self.weights, features, strict=True)) + self.intercept
            > 0
        )


class PairFeatures(NamedTuple):
    """Each is measured from either text to the other, and ignores the question's words."""

    most_words_shared: float
    fewest_words_shared: float
    most_of_span_shared: float
    """The share of a text's answer span that the other text has anywhere."""
    least_of_span_shared: float
    span_overlap: float


class GradeFeatures(NamedTuple):
    accepted_words_given: float
    response_words_accepted: float
    accepted_facts_given: float
    """From -1 if the response lacks all of the accepted answer's names and numbers to 1. Without any, 0."""
    lacks_number: float


SAME_MEANING = LinearRule(weights=(0.95, 1.82, 1.01, 1.63, 0.32), intercept=-1.71)
CORRECT = LinearRule(weights=(2.29, 0.7, 0.76, -0.13), intercept=-0.67)


def shared_words(pair: ParsedPair) -> tuple[float, float]:
    """The share of each text's words that the other has, the larger first."""
    shares = _share(pair, pair.first, pair.second), _share(pair, pair.second, pair.first)
    return max(shares), min(shares)


def pair_features(pair: ParsedPair, first_span: str, second_span: str) -> PairFeatures:
    spans = ParsedText(first_span), ParsedText(second_span)
    spans_in_texts = _share(pair, spans[0], pair.second), _share(pair, spans[1], pair.first)
    span_overlap = max(_share(pair, *spans), _share(pair, *reversed(spans)))
    return PairFeatures(*shared_words(pair), max(spans_in_texts), min(spans_in_texts), span_overlap)


def grade_features(pair: ParsedPair) -> GradeFeatures:
    """The pair's first text is the response, and its second an accepted answer."""
    response, accepted = pair.first, pair.second
    signs = [1 if response.mentions(fact) else -1 for fact in accepted.of_kind(*FACTS)]
    return GradeFeatures(
        accepted_words_given=_share(pair, accepted, response),
        response_words_accepted=_share(pair, response, accepted),
        accepted_facts_given=sum(signs) / max(len(signs), 1),
        lacks_number=not all(map(response.mentions, accepted.of_kind(TermKind.NUMBER))),
    )


def _share(pair: ParsedPair, text: ParsedText, other: ParsedText) -> float:
    """The share of the new words of `text` that `other` has too."""
    words = pair.new_words(text) or text.content
    roots = set(map(_root, other.words))
    return sum(_root(word) in roots for word in words) / max(len(words), 1)


def _root(word: str) -> str:
    return word[:_SHARED_PREFIX] if word.isalpha() else word
