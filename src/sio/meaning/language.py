"""Refuses text that is not in English, the only language that the local comparer knows.

A language detector takes "Yuzuru Hanyu" for Kinyarwanda, so it is asked only about sentences that lack the
common English words. A short sentence needs a second sign: the other text, or the question.
"""

import re
import unicodedata
from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from sio.meaning import vocabulary
from sio.support.errors import UserError

_ALSO_FOREIGN = "a also am an as at be do for had has her i in is me my of on or per s so to via was we will"
_ENGLISH_WORDS = vocabulary.FUNCTION_WORDS - set(_ALSO_FOREIGN.split())
_MIN_ENGLISH_SHARE = 0.1
_MIN_PLAIN_SHARE = 0.25
_MIN_ODDS = 30
"""How many times likelier than English another language must be."""
_TECHNICAL = ("la", "zxx")
"""The detector takes scientific terms for Latin, and code for no language."""
_SHORT_SENTENCE_WORDS = 1
_LONG_SENTENCE_WORDS = 6
_UNPUNCTUATED_SENTENCE_WORDS = 4
_CHARACTERS_SHOWN = 80

# Chinese, Japanese and Thai have no spaces, so two of their characters count as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{1,2}|[^\W\d_]+")
_CLOSING_MARKS = tuple(".!?\u3002\uff01\uff1f\u061f\u0964")


def require_english(question: str, first: str, second: str) -> None:
    """Raises a `UserError` if two answers to a question are in another language."""
    texts = first, second
    foreign = [text for text in texts if _is_foreign(text)]
    for text in foreign:
        words = _plain_words(text)
        is_long = len(set(words) - vocabulary.FUNCTION_WORDS) >= _LONG_SENTENCE_WORDS
        if is_long and _is_foreign(" ".join(words)):
            raise _refusal(text)
    if any(map(_has_english_words, texts)):
        return
    for text in foreign:
        is_sign_enough = len(_plain_words(text)) > _SHORT_SENTENCE_WORDS and not _has_english_words(question)
        if is_sign_enough or len(foreign) == len(texts):
            raise _refusal(text)
    if len(_plain_words(question)) > _SHORT_SENTENCE_WORDS and _is_foreign(question):
        raise _refusal(question)


def _is_foreign(text: str) -> bool:
    words = _plain_words(text)
    if text.rstrip().endswith(_CLOSING_MARKS):
        is_sentence = len(words) >= _SHORT_SENTENCE_WORDS
    else:
        is_sentence = len(words) >= _UNPUNCTUATED_SENTENCE_WORDS
    is_list_of_names = len(set(words)) < _MIN_PLAIN_SHARE * len(set(_WORD.findall(text)))
    if not is_sentence or is_list_of_names or _has_english_words(text):
        return False
    probabilities = dict(_detector().rank(text))
    language = max(probabilities, key=probabilities.__getitem__)
    return language not in _TECHNICAL and probabilities[language] > _MIN_ODDS * probabilities["en"]


def _plain_words(text: str) -> list[str]:
    """The words that are no part of a name as English text would spell it."""
    words = _WORD.findall(unicodedata.normalize("NFC", text))
    return [word for word in words if not _is_name_part(word)]


def _is_name_part(word: str) -> bool:
    return unicodedata.name(word[0], "").startswith("LATIN CAPITAL") or word in vocabulary.NAME_PARTICLES


def _has_english_words(text: str) -> bool:
    words = _WORD.findall(text.lower())
    return sum(word in _ENGLISH_WORDS for word in words) > _MIN_ENGLISH_SHARE * len(words)


@cache
def _detector() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _refusal(text: str) -> UserError:
    return UserError(
        f"The default comparer of free text knows only English, and {text[:_CHARACTERS_SHOWN]!r} seems to be "
        "in another language. Give --judge MODEL to have a language model compare the answers."
    )
