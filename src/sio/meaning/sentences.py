"""Splits a text into sentences, and finds those that ask a question or decline to answer one.

Words that an answer repeats from its question say little about it. A prompt's passages, though, hold the
answer itself, so only the question proper may be discounted.
"""

import re
import textwrap

from sio.meaning.comparer import strip_markup

MAX_QUESTION_CHARACTERS = 300
MAX_SENTENCE_CHARACTERS = 600

# A full stop after an initial or a title does not end a sentence.
_SENTENCE_BREAK = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|vs)\.)(?<!\bMrs\.)\s+(?![a-z\s])|\n"
)
_LABELLED = re.compile(
    r"(?:\b(?:question|query|q)[ *]{0,3}:|<(?:question|query)>)\s*([^\n<]+)", re.IGNORECASE
)
_UNPUNCTUATED_QUESTION = re.compile(
    r"(?:who|whom|whose|what|when|where|which|why|how)\b.*[^.!:]", re.IGNORECASE
)
# Brackets after "is" hold an answer, and a superscript after a short symbol is a power.
_CITATION = re.compile(
    r"(?<=[\w.,\")\]])(?<!\bis)(?<!\bare) ?\[\^?\d+(?:, ?\d+)*\^?\]"
    r"|(?:(?<=[^\W\d]{3})|(?<=[.\"]))[\u00b9\u00b2\u00b3\u2070-\u2079]+"
)
_REFUSAL = re.compile(
    r"\bI(?:'m| am| do| can| could)? ?(?:not|n't|'t|unable to) "
    r"(?:know|sure|find|answer|tell|say|determine|provide)"
    r"|\b(?:no|not enough|insufficient|(?:not|n't) (?:have|contain|provide)(?: \w+){0,4}) "
    r"(?:\w+-\w+ )?information"
    r"|\b(?:passages?|documents?|context|text|sources?)(?: \w+)? (?:do|does) ?(?:not|n't) "
    r"(?:say|mention|state|specify|answer)"
    r"|\b(?:not|n't) (?:mentioned|stated|specified|given|found) in the|\bcannot be (?:determined|answered)",
    re.IGNORECASE,
)
_HEDGE = re.compile(
    r"(?<!sorry, )(?<!sorry )\b(?:but|however|although|though|maybe|perhaps|probably|likely)\b|[;:]",
    re.IGNORECASE,
)
_COURTESY = re.compile(r"\b(?:please|sorry|apologi[sz]e)\b|\?$", re.IGNORECASE)


def split_sentences(text: str) -> list[str]:
    """The text's sentences and lines. One that is too long for a model is cut into several."""
    sentences = []
    for sentence in _SENTENCE_BREAK.split(text):
        sentences += textwrap.wrap(sentence.strip(), MAX_SENTENCE_CHARACTERS, break_on_hyphens=False)
    return sentences


def strip_citations(text: str) -> str:
    return _CITATION.sub("", text)


def sentence_at(text: str, end: int) -> str:
    """The sentence in which `text[:end]` ends."""
    sentences = split_sentences(text)
    return sentences[min(max(len(split_sentences(text[:end])), 1), len(sentences)) - 1]


def find_question(prompt: str) -> str:
    """The sentence that asks, or an empty string. Of several it is the last, as demonstrations come first."""
    labelled = _LABELLED.findall(prompt)
    sentences = split_sentences(labelled[-1] if labelled else prompt)
    asking = [sentence for sentence in sentences if sentence.endswith("?")]
    asking = asking or [sentence for sentence in sentences if _UNPUNCTUATED_QUESTION.fullmatch(sentence)]
    if asking:
        question = asking[-1]
    elif len(sentences) == 1:
        question = sentences[0]
    else:
        return ""
    question = question[-MAX_QUESTION_CHARACTERS:]
    return question if question.endswith(("?", ".", "!")) else f"{question}?"


def declines(text: str) -> bool:
    """Whether a text says only that it cannot answer."""
    sentences = split_sentences(strip_markup(text))
    refusals = [sentence for sentence in sentences if _REFUSAL.search(sentence)]
    remarks = [sentence for sentence in sentences if sentence not in refusals]
    answers_anyway = any(map(_HEDGE.search, refusals))
    return bool(refusals) and not answers_anyway and all(map(_COURTESY.search, remarks))
