"""Reads numbers as English writes them, so that `1,000`, `1000` and `a thousand` are one value."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

_SIGN = r"(?<![\w.)%])[-\u2212]"
_WHOLE_PART = r"\d{1,3}(?:,\d{3}){1,33}(?!\d)|\d{1,99}|(?<![\w.])(?=\.\d)"
DIGITS = rf"(?:{_SIGN})?(?:{_WHOLE_PART})(?:\.\d{{1,99}})?(?:st|nd|rd|th)?"
"""The pattern of one number in digits, with its sign. A very long run of digits is read as several."""


def _numbered(words: str, start: int, step: int = 1) -> dict[str, int]:
    return {word: start + step * index for index, word in enumerate(words.split())}


_CARDINALS = (
    _numbered("zero one two three four five six seven eight nine ten eleven twelve", 0)
    | _numbered("thirteen fourteen fifteen sixteen seventeen eighteen nineteen", 13)
    | _numbered("twenty thirty forty fifty sixty seventy eighty ninety", 20, step=10)
    | _numbered("twice thrice", 2)
)
_ORDINALS = (
    _numbered("first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth", 1)
    | _numbered("thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth", 13)
    | _numbered("twentieth thirtieth", 20, step=10)
)
_ROMAN = _numbered("II III IV V VI VII VIII IX X XI XII XIII XIV XV XVI XVII XVIII XIX XX", 2)
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_ORDINAL_SUFFIXES = ("st", "nd", "rd", "th")
_BEFORE_PRONOUN_ONE = {"the", "no", "this", "that", "which", "any", "each"}


class Number(NamedTuple):
    value: Fraction
    end: int
    """The index of the first token after it."""
    is_ordinal: bool = False


def read_number(tokens: Sequence[str], start: int) -> Number | None:
    """The number that begins at `tokens[start]`, if one does."""
    token = tokens[start]
    word = token.lower()
    previous = tokens[start - 1] if start else ""
    if token in _ROMAN and previous.istitle() and len(token) > 1:
        return Number(Fraction(_ROMAN[token]), start + 1, is_ordinal=True)
    if word in _ORDINALS:
        return Number(Fraction(_ORDINALS[word]), start + 1, is_ordinal=True)
    if word == "one" and (previous.lower() in _BEFORE_PRONOUN_ONE or _word_at(tokens, start + 1) == "of"):
        return None
    if re.fullmatch(DIGITS, token):
        value = Fraction(Decimal(token.rstrip("stndrh").replace(",", "").replace("\u2212", "-")))
        if token.endswith(_ORDINAL_SUFFIXES):
            return Number(value, start + 1, is_ordinal=True)
        return (
            _read_rest(tokens, start + 1, value)
            if _word_at(tokens, start + 1) in _SCALES
            else Number(value, start + 1)
        )
    if word in _CARDINALS:
        return _read_rest(tokens, start + 1, Fraction(_CARDINALS[word]))
    if word in _SCALES:
        return _read_rest(tokens, start, Fraction(1))
    return None


def _read_rest(tokens: Sequence[str], index: int, group: Fraction) -> Number:
    """Reads on through the words of a number such as "two thousand three hundred and five"."""
    total = Fraction(0)
    while True:
        word = _word_at(tokens, index)
        follows_scale = _word_at(tokens, index - 1) in _SCALES
        if word in _SCALES:
            group = (group or 1) * Fraction(_SCALES[word])
            if _SCALES[word] > _SCALES["hundred"]:
                total, group = total + group, Fraction(0)
            index += 1
            continue
        if word == "and" and follows_scale and _word_at(tokens, index + 2) not in _SCALES:
            next_index = index + 1
        else:
            next_index = index
        word = _word_at(tokens, next_index)
        addend = _CARDINALS.get(word) or _ORDINALS.get(word)
        follows_tens = group % 100 >= 20 and group % 10 == 0
        if not addend or not (follows_scale or (follows_tens and addend < 10)):
            return Number(total + group, index)
        group += addend
        index = next_index + 1
        if word in _ORDINALS:
            return Number(total + group, index, is_ordinal=True)


def _word_at(tokens: Sequence[str], index: int) -> str:
    return tokens[index].lower() if index < len(tokens) else ""
