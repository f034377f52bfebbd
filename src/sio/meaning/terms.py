"""Reads a text as a sequence of terms: names, numbers, negations and plain words."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import NamedTuple

import snowballstemmer

from sio.meaning import vocabulary
from sio.meaning.comparer import strip_markup
from sio.meaning.numbers import DIGITS, Number, read_number
from sio.meaning.sentences import find_question, split_sentences, strip_citations

_TOKEN = re.compile(rf"[^\W\d_][^\W_]*(?:\+\+|#)?|{DIGITS}|[%$€£&,;:()\u2014]| - ")
_DOTTED_ACRONYM = re.compile(r"\b(?:[A-Za-z]\. ?){1,5}[A-Za-z]\.")
_ACRONYM = re.compile(r"\b[A-Z]{2,6}\b")
_CONTRACTION = re.compile(r"\b(?:can't|cannot|won't)|n't\b", re.IGNORECASE)
_CLITIC = re.compile(r"(?<=\w)'(?:s|m|re|ve|ll|d)\b")
_LIST_MARKER = re.compile(r"^[ \t]*\d{1,2}[.)] ", re.MULTILINE)
_ALIAS = re.compile(rf"\b(?:{'|'.join(vocabulary.ALIASES)})\b")
_MAX_INITIALS = 2
_YEARS = range(1000, 2101)
_NEVER_NAMES = (
    (vocabulary.FRAMING_WORDS - {"states"}) | vocabulary.NEGATIONS | {"ad", "ce", "bc", "bce", "am", "pm"}
)


class TermKind(Enum):
    WORD = auto()
    NAME = auto()
    NUMBER = auto()
    NEGATION = auto()
    YES_OR_NO = auto()
    FUNCTION_WORD = auto()
    PUNCTUATION = auto()


FACTS = (TermKind.NAME, TermKind.NUMBER)
CONTENT = (*FACTS, TermKind.WORD, TermKind.YES_OR_NO)


class KeyTerm(NamedTuple):
    kind: TermKind
    words: tuple[str, ...]
    """A word's stem, the stems of a name's words, or a number's value."""
    unit: str = ""
    """For a number, what it measures, if that is known. A month is a name with the unit `calendar month`."""


END_OF_SENTENCE = KeyTerm(TermKind.PUNCTUATION, (".",))


class ParsedText:
    """A text's terms. `context` may show that a word is a name, or spell out an acronym."""

    def __init__(self, text: str, context: str = "") -> None:
        self.text = text
        # Where a sentence starts, a capital letter does not show that a word is a name.
        names: set[str] = set()
        for tokens in _tokenize(context):
            names.update(token for token in tokens[1:] if token[0].isupper())
        spelled_out = _ACRONYM.sub(lambda acronym: _spell_out(acronym[0], context), text)
        self.sentences = [tuple(_read_terms(tokens, names)) for tokens in _tokenize(spelled_out)]
        self.terms: list[KeyTerm] = []
        for sentence in self.sentences:
            self.terms += [*sentence, END_OF_SENTENCE]

    def of_kind(self, *kinds: TermKind) -> list[KeyTerm]:
        return [term for term in self.terms if term.kind in kinds]

    @cached_property
    def content(self) -> list[str]:
        """The words that carry meaning, each once, in the order in which they first appear."""
        words: list[str] = []
        for term in self.of_kind(*CONTENT):
            words += term.words
        return list(dict.fromkeys(words))

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(self.content)

    def mentions(self, fact: KeyTerm) -> bool:
        """Whether the text has this name or number, perhaps in a shorter or longer form."""
        if self.words.issuperset(fact.words):
            return True
        return fact.kind is TermKind.NAME and any(same_fact(fact, name) for name in self.of_kind(fact.kind))


class ParsedPair:
    """Two texts, and the words of their question, which either may repeat without saying anything."""

    def __init__(self, prompt: str, first: str, second: str) -> None:
        self.question = find_question(prompt)
        context = "\n".join([*sorted((first, second)), self.question])
        self.first = ParsedText(first, context)
        self.second = ParsedText(second, context)
        self.given = ParsedText(self.question).words
        self.offers_choice = " or " in self.question
        if self.offers_choice or self.first.words <= self.given or self.second.words <= self.given:
            self.given = frozenset()  # The answer is among the question's words.

    def is_given(self, term: KeyTerm) -> bool:
        return self.given.issuperset(term.words)

    def new_words(self, text: ParsedText) -> list[str]:
        return [word for word in text.content if word not in self.given]

    def new_facts(self, text: ParsedText) -> list[KeyTerm]:
        return [fact for fact in dict.fromkeys(text.of_kind(*FACTS)) if not self.is_given(fact)]


def same_fact(first: KeyTerm, second: KeyTerm) -> bool:
    """Whether two numbers are equal, or two names differ only by a missing part or a shortened given name."""
    shorter, longer = sorted((first.words, second.words), key=len)
    if set(shorter) <= set(longer):
        return True
    if len(shorter) == 1 or shorter[-1] != longer[-1]:
        return False
    short_given, long_given = sorted((shorter[0], longer[0]), key=len)
    are_initials = len(short_given) <= _MAX_INITIALS < len(long_given)
    return long_given.startswith(short_given[0] if are_initials else short_given)


@lru_cache(maxsize=2**10)
def _spell_out(acronym: str, context: str) -> str:
    words = [rf"{letter}(?:[a-z]+|\.)" for letter in acronym]
    name = re.search(r"\b" + r" (?:(?:of|and|for|the) ){0,2}".join(words), context)
    return name[0] if name else acronym


def _tokenize(text: str) -> list[list[str]]:
    """The tokens of each sentence."""
    text = _LIST_MARKER.sub("", strip_citations(strip_markup(text)))
    text = _DOTTED_ACRONYM.sub(lambda match: re.sub(r"[. ]", "", match[0]), text)
    text = _ALIAS.sub(lambda match: vocabulary.ALIASES[match[0]], text)
    text = _CLITIC.sub(" s", _CONTRACTION.sub(" not", text))
    return [_TOKEN.findall(sentence) for sentence in split_sentences(text)]


def _read_terms(tokens: Sequence[str], names: set[str]) -> Iterator[KeyTerm]:
    index = 0
    while index < len(tokens):
        number = read_number(tokens, index)
        name_end = _end_of_name(tokens, index, names)
        if _is_yes_or_no(tokens, index):
            yield KeyTerm(TermKind.YES_OR_NO, (vocabulary.YES_OR_NO[tokens[index].lower()],))
            index += 1
        elif number:
            yield KeyTerm(TermKind.NUMBER, (str(number.value),), _unit(tokens, index, number))
            index = number.end
        elif _is_month(tokens[index]):
            yield KeyTerm(TermKind.NAME, (stem(vocabulary.MONTHS[tokens[index].lower()]),), "calendar month")
            index += 1
        elif name_end > index:
            yield _name_term(tokens[index:name_end])
            index = name_end
        else:
            yield _plain_term(tokens[index].lower(), following=tokens[index + 1 : index + 2])
            index += 1


def _is_yes_or_no(tokens: Sequence[str], index: int) -> bool:
    """Whether the word is a reply of its own, as in "No, it is not" but not in "No one knows"."""
    word = tokens[index].lower()
    opens = index == 0 or tokens[index - 1] in (":", "is")
    closes = index + 1 == len(tokens) or not tokens[index + 1][0].isalnum()
    return word in vocabulary.YES_OR_NO and opens and (closes or word == "yes")


def _name_term(tokens: Sequence[str]) -> KeyTerm:
    words = [token for token in tokens if token.lower() not in vocabulary.NAME_PARTICLES]
    return KeyTerm(TermKind.NAME, tuple(map(stem, words or tokens)))


def _plain_term(word: str, following: Sequence[str]) -> KeyTerm:
    if word in vocabulary.NEGATIONS and not {"only", "just"}.intersection(following):
        return KeyTerm(TermKind.NEGATION, (word,))
    if word in vocabulary.FUNCTION_WORDS or word in vocabulary.FRAMING_WORDS or word in vocabulary.NEGATIONS:
        return KeyTerm(TermKind.FUNCTION_WORD, (word,))
    if unit := _as_unit(word):
        return KeyTerm(TermKind.WORD, (unit,))
    if not word[0].isalnum():
        return KeyTerm(TermKind.PUNCTUATION, (word,))
    return KeyTerm(TermKind.WORD, (stem(word),))


def _end_of_name(tokens: Sequence[str], start: int, names: set[str]) -> int:
    """The index after the run of capitalised words at `start`, which is `start` if there is no name."""
    token = tokens[start]
    if not _is_name_word(token) or token.lower() in vocabulary.TITLES:
        return start
    end = start + 1
    for index in range(start + 1, len(tokens)):
        if _is_name_word(tokens[index]) and not read_number(tokens, index):
            end = index + 1
        elif tokens[index] not in vocabulary.NAME_PARTICLES:
            break
    is_first_word = start == 0 or tokens[start - 1] == ":"
    may_be_plain_word = is_first_word and end == start + 1 and token[1:].islower()
    return start if may_be_plain_word and token not in names else end


def _is_name_word(token: str) -> bool:
    word = token.lower()
    if not token[0].isupper() or _is_month(token) or word in _NEVER_NAMES:
        return False
    is_acronym = token.isupper() and len(token) > 1
    return is_acronym or word not in vocabulary.FUNCTION_WORDS


def _is_month(token: str) -> bool:
    return token[:1].isupper() and token.lower() in vocabulary.MONTHS


def _unit(tokens: Sequence[str], start: int, number: Number) -> str:
    """The unit written beside a number, or else its part in a date, or else an empty string."""
    before = tokens[start - 1] if start else ""
    following = tokens[number.end : number.end + 2]
    after = next((token for token in following if token not in ("of", "degrees")), "")
    if before in ("$", "€", "£"):
        return before
    if unit := _as_unit(after.lower()):
        return unit
    if tokens[start].isdecimal() and number.value in _YEARS:
        return "decade" if after == "s" else "calendar year"
    if _is_month(before) or _is_month(after):
        return "calendar day"
    return "ordinal" if number.is_ordinal else ""


def _as_unit(word: str) -> str:
    return vocabulary.UNITS.get(word) or vocabulary.UNITS.get(word.removesuffix("s"), "")


@lru_cache(maxsize=2**16)
def stem(word: str) -> str:
    """The stem in lower case and without accents, so that `Röntgen` is `Rontgen`."""
    letters = unicodedata.normalize("NFKD", word.casefold())
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return snowballstemmer.stemmer("english").stemWord(plain)
