"""Finds the conflicts that are always a difference: of a number, a name or a negation.

A detail that only one text adds is no conflict. Two names or numbers conflict when each text has one that the
other lacks and they are offered for the same thing, or when two of them have traded places.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from sio.meaning import vocabulary
from sio.meaning.terms import (
    CONTENT,
    END_OF_SENTENCE,
    FACTS,
    KeyTerm,
    ParsedPair,
    ParsedText,
    TermKind,
    same_fact,
)

_CLOSING_MARKS = "\"'*) \n"
_MANY_SHARED_WORDS = 3
_SHARE_OF_CLAUSE = 2 / 3
"""A clause denies another that holds this share of its words."""


class SentenceSlot(NamedTuple):
    """A place in a sentence, known by the terms on one side of it."""

    side: str
    neighbours: tuple[KeyTerm, ...]


class Clause(NamedTuple):
    words: set[str]
    negated: set[str]
    """The words that follow a negation."""


def has_conflict(pair: ParsedPair) -> bool:
    first, second = pair.first, pair.second
    return (
        _says_yes_and_no(first, second)
        or _denies(first, second)
        or _denies(second, first)
        or _changes_unit(first, second)
        or _replaces_fact(pair)
        or _refills_sentence(first, second)
        or _swaps_facts(first, second)
        or _shares_no_fact(pair)
        or _only_one_answers(pair)
    )


def _only_one_answers(pair: ParsedPair) -> bool:
    """Whether one text asks the question back, while the other answers it with a name or a number."""
    if not pair.question:
        return False
    question = ParsedText(pair.question)
    for echo, answer in ((pair.first, pair.second), (pair.second, pair.first)):
        repeats_question = _is_question(echo) and question.words <= echo.words
        if repeats_question and not _is_question(answer):
            return not _adds_fact(echo, question) and _adds_fact(answer, question)
    return False


def _is_question(text: ParsedText) -> bool:
    return text.text.rstrip(_CLOSING_MARKS).endswith("?")


def _adds_fact(text: ParsedText, question: ParsedText) -> bool:
    return not all(map(question.mentions, text.of_kind(*FACTS)))


def _says_yes_and_no(first: ParsedText, second: ParsedText) -> bool:
    replies = first.of_kind(TermKind.YES_OR_NO), second.of_kind(TermKind.YES_OR_NO)
    return all(replies) and replies[0][0] != replies[1][0]


def _denies(text: ParsedText, other: ParsedText) -> bool:
    """Whether `text` negates a clause that `other` affirms."""
    if text.words == other.words and text.of_kind(TermKind.NEGATION) and not other.of_kind(TermKind.NEGATION):
        return True
    clauses, other_clauses = _clauses(text), _clauses(other)
    for clause in clauses:
        if not clause.negated or _affirms(clauses, clause):
            continue
        if clause.negated == other.words and not other.of_kind(TermKind.NEGATION):
            return True
        is_denied_by_both = any(
            _restates(candidate, clause) for candidate in other_clauses if candidate.negated
        )
        if _affirms(other_clauses, clause) and not is_denied_by_both:
            return True
    return False


def _affirms(clauses: Sequence[Clause], denial: Clause) -> bool:
    return any(_restates(clause, denial) for clause in clauses if not clause.negated)


def _restates(clause: Clause, denial: Clause) -> bool:
    return all(len(words & clause.words) >= _SHARE_OF_CLAUSE * len(words) for words in denial)


def _clauses(text: ParsedText) -> list[Clause]:
    clauses = [Clause(set(), set())]
    is_negated = False
    for term in text.terms:
        if term.kind is TermKind.PUNCTUATION or term.words[0] in vocabulary.CONTRASTS:
            clauses.append(Clause(set(), set()))
            is_negated = False
        elif term.kind is TermKind.NEGATION:
            is_negated = True
        elif term.kind in CONTENT:
            clauses[-1].words.update(term.words)
            if is_negated:
                clauses[-1].negated.update(term.words)
    return clauses


def _changes_unit(first: ParsedText, second: ParsedText) -> bool:
    """As in "5 km" against "5 miles"."""
    first_units, second_units = _units_by_value(first), _units_by_value(second)
    shared_values = first_units.keys() & second_units.keys()
    return any(first_units[value].isdisjoint(second_units[value]) for value in shared_values)


def _units_by_value(text: ParsedText) -> dict[str, set[str]]:
    units = defaultdict(set)
    for number in text.of_kind(TermKind.NUMBER):
        if number.unit in vocabulary.UNITS:
            units[number.words[0]].add(number.unit)
    return units


def _replaces_fact(pair: ParsedPair) -> bool:
    """As in "Curie was born in Warsaw" against "Curie was born in Krakow"."""
    for one, other in _rivals(pair.first, pair.second, width=2):
        repeats_question = pair.is_given(one) or pair.is_given(other)
        if not (repeats_question or pair.second.mentions(one) or pair.first.mentions(other)):
            return True
    return False


def _refills_sentence(first: ParsedText, second: ParsedText) -> bool:
    """As in "So it is Paris" against "So it is Lyon", even if both texts mention both cities elsewhere."""
    first_facts, second_facts = _facts_by_frame(first, second), _facts_by_frame(second, first)
    return any(
        _has_other_fact(first_facts[frame], second_facts[frame])
        and _has_other_fact(second_facts[frame], first_facts[frame])
        for frame in first_facts.keys() & second_facts.keys()
    )


def _facts_by_frame(text: ParsedText, other: ParsedText) -> dict[tuple[KeyTerm, ...], set[KeyTerm]]:
    """The facts of the sentences that `other` lacks, by what is left of a sentence without them."""
    facts: dict[tuple[KeyTerm, ...], set[KeyTerm]] = defaultdict(set)
    for sentence in set(text.sentences) - set(other.sentences):
        frame = tuple(term._replace(words=()) if term.kind in FACTS else term for term in sentence)
        facts[frame].update(term for term in sentence if term.kind in FACTS)
    return facts


def _has_other_fact(facts: set[KeyTerm], others: set[KeyTerm]) -> bool:
    return any(not any(same_fact(fact, other) for other in others) for fact in facts - others)


def _swaps_facts(first: ParsedText, second: ParsedText) -> bool:
    """As in "from Paris to Rome" against "from Rome to Paris"."""
    rivals = set(_rivals(first, second, width=1))
    return any((other, one) in rivals for one, other in rivals)


def _rivals(first: ParsedText, second: ParsedText, width: int) -> Iterator[tuple[KeyTerm, KeyTerm]]:
    """Pairs of unequal facts of one kind, one from each text, that have the same `width` neighbours."""
    first_slots, second_slots = _facts_by_slot(first, width), _facts_by_slot(second, width)
    for slot in first_slots.keys() & second_slots.keys():
        only_first = first_slots[slot] - second_slots[slot]
        only_second = second_slots[slot] - first_slots[slot]
        for one, other in product(only_first, only_second):
            if (one.kind, one.unit) == (other.kind, other.unit):
                yield one, other


def _facts_by_slot(text: ParsedText, width: int) -> dict[SentenceSlot, set[KeyTerm]]:
    terms = [term for term in text.terms if term.words[0] not in vocabulary.ARTICLES]
    facts = defaultdict(set)
    for index, term in enumerate(terms):
        if term.kind not in FACTS:
            continue
        left = SentenceSlot("left", tuple(terms[max(index - width, 0) : index]))
        right = SentenceSlot("right", tuple(terms[index + 1 : index + 1 + width]))
        for slot in (left, right):
            if len(slot.neighbours) == width and _gives_role(slot.neighbours):
                facts[slot].add(term)
    return facts


def _gives_role(neighbours: Sequence[KeyTerm]) -> bool:
    """Whether these terms say what the fact beside them is for. "Born in" and "from" do; "and" does not."""
    if END_OF_SENTENCE in neighbours:
        return False
    if len(neighbours) > 1:
        return any(term.kind in CONTENT for term in neighbours)
    neighbour = neighbours[0]
    is_word = neighbour.kind in (TermKind.WORD, TermKind.FUNCTION_WORD)
    return is_word and neighbour.words[0] not in vocabulary.SYMMETRIC_LINKS


def _shares_no_fact(pair: ParsedPair) -> bool:
    """As in "It opened in 1901" against "1902 was its first year": both give a year, and none is shared."""
    has_several_sentences = max(len(pair.first.sentences), len(pair.second.sentences)) > 1
    shared_words = pair.second.words.intersection(pair.new_words(pair.first))
    if has_several_sentences and len(shared_words) >= _MANY_SHARED_WORDS:
        return False  # Longer texts with much in common each bring their own background.
    first_facts, second_facts = pair.new_facts(pair.first), pair.new_facts(pair.second)
    shared = [fact for fact in first_facts if pair.second.mentions(fact)]
    shared += [fact for fact in second_facts if pair.first.mentions(fact)]
    sorts = {(fact.kind, fact.unit) for fact in first_facts} & {
        (fact.kind, fact.unit) for fact in second_facts
    }
    sorts -= {(fact.kind, fact.unit) for fact in shared}
    if not shared:
        return bool(sorts)
    # The texts agree on something, so the rest may be asides, unless each has just one date or measure.
    first_sorts = [(fact.kind, fact.unit) for fact in first_facts]
    second_sorts = [(fact.kind, fact.unit) for fact in second_facts]
    return any(sort[1] and first_sorts.count(sort) == second_sorts.count(sort) == 1 for sort in sorts)
