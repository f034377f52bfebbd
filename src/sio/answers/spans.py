"""Short free-text answers, scored as SQuAD scores them (Rajpurkar et al. 2016)."""

import re
import string
from collections import Counter

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalise(text: str) -> str:
    """Without case, punctuation or articles, unless nothing else would be left."""
    text = text.lower()
    plain = text.translate(_NO_PUNCTUATION)
    return " ".join(re.sub(r"\b(?:an?|the)\b", " ", plain).split() or plain.split() or text.split())


def token_f1(answer: str, target: str) -> float:
    ours, theirs = Counter(answer.split()), Counter(target.split())
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def contains(answer: str, target: str) -> bool:
    """As whole words. Both are normalised."""
    return f" {target} " in f" {answer} "
