"""Compares short free-text answers as SQuAD does (Rajpurkar et al. 2016), but numbers keep their value.

SQuAD drops all punctuation, which makes `1.5 mg`, `15 mg` and `-1.5 mg` one answer, and `C++` equal to `C`.
"""

import re
import string
from collections import Counter

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PUNCTUATION = f"[{re.escape(string.punctuation)}]"
_MEANINGFUL_OR_NOT = re.compile(
    rf"""(?P<meaningful>
        (?<=\d)(?!,(?:\d\d,){{0,3}}\d{{3}}(?!\d)){_PUNCTUATION}(?=\d)  # 1.5, 1/2, 10-15, but not 1,000
        | (?<![^\W_])-(?=[$€£¥]?\.?\d) | (?<=\de)-(?=\d)               # -5, 1e-5
        | (?<![\w.])\.(?=\d)                                           # .5
        | (?<![\w<>=-])[<>](?=[ =]{{0,2}}\d)                           # <5
        | \$(?=[ ]?\.?\d) | (?<=\d)% | (?<=\d[ ])%                     # $5, 5%
        | (?<=[^\W_])\+\+?(?![^\W\d]) | (?<=\b[a-z])\#                 # C++, 18+, C#
        | (?:(?<=\b[a-fo])|(?<=\bab))-(?![\w-])                        # the grade B-, the blood group O-
    ) | {_PUNCTUATION}""",
    re.VERBOSE,
)
_ARTICLE = re.compile(rf"(?<!{_PUNCTUATION})\b(?:an?|the)\b(?!{_PUNCTUATION})")
_UNIT_SIGN = re.compile(r"[$€£¥%]")
_RANGE_DASH = re.compile(r"(?<=\d)[-\u2013\u2014](?=\d)")
_BARE_POINT = re.compile(r"(?<!\d)\.(?=\d)")


def normalise(text: str) -> str:
    """Returns SQuAD's form of a text: no case, punctuation or articles, unless nothing would be left."""
    text = text.lower()
    return _without_articles(text.translate(_NO_PUNCTUATION), text)


def canonical(text: str) -> str:
    """Returns SQuAD's form of a text, but keeps the punctuation that is part of a number or a name.

    >>> canonical("The dose is -1.5 mg.")
    'dose is -1.5 mg'
    """
    text = text.lower()
    return _without_articles(_MEANINGFUL_OR_NOT.sub(lambda mark: mark["meaningful"] or "", text), text)


def equivalent(answer: str, target: str) -> bool:
    """Compares two canonical spans. A currency or percent sign may be left out, but not exchanged."""
    return answer == target or (_words(answer) == _words(target) and _signs_agree(answer, target))


def token_f1(answer: str, target: str) -> float:
    answer_words = Counter(_words(answer))
    target_words = Counter(_words(target))
    return 2 * (answer_words & target_words).total() / (answer_words.total() + target_words.total())


def contains(answer: str, target: str) -> bool:
    """Says whether the target's words occur in a row in the answer. Both are normalised or canonical."""
    return f" {' '.join(_words(target))} " in f" {' '.join(_words(answer))} "


def _without_articles(plain: str, original: str) -> str:
    return " ".join(_ARTICLE.sub(" ", plain).split() or plain.split() or original.split())


def _words(span: str) -> list[str]:
    """Splits a span into words, with one spelling for each number and without unit signs."""
    text = _RANGE_DASH.sub(" ", _UNIT_SIGN.sub("", span)).replace("\N{MINUS SIGN}", "-")
    return _BARE_POINT.sub("0.", text).split() or span.split()


def _signs_agree(answer: str, target: str) -> bool:
    answer_signs = set(_UNIT_SIGN.findall(answer))
    target_signs = set(_UNIT_SIGN.findall(target))
    return not answer_signs or not target_signs or answer_signs == target_signs
