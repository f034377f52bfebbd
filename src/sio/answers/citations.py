"""Finds references to a list's items in free text, such as `[2]`, `(Doc 2)` and `the second passage`.

A reference that only backs a claim is removed. One that is part of the claim, as in `The best is [2]`, is
renumbered to the order given. A number that names no position is not a reference, and is left alone.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from sio.answers.references import ShownItems

ITEM_NOUN = (
    r"(?:passage|document|doc|source|context|snippet|excerpt|chunk|paragraph|reference|ref|search result"
    r"|(?-i:Fact|Item|Option|Candidate|Response|Result))"  # in lower case, `in fact 2 died` would be one
)
ASKS_FOR_AN_ITEM = re.compile(
    rf"\b(?:which|(?:number|index|id|letter) of the)(?: \w+){{0,3}} {ITEM_NOUN}s?\b"
    rf"|\b{ITEM_NOUN}(?:'s)? (?:number|index|id)\b",
    re.IGNORECASE,
)
"""Matches a prompt that asks for an item itself, as in `Which passage answers this?`."""
"""A pattern for what models call an item of a list."""

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_NAME = r"(?:\d{1,4}+(?![.,:]\d{3}|[.:]\d|%)|(?-i:[A-Z]))(?![^\W_])"
_NOUN_LEAD = rf"{ITEM_NOUN}s?(?: (?:number|no\.|id))?[.:]?[ _]?#?"
_JOINER = r"(?:,? (?:and|&) |[,;] ?| ?[-\u2013] ?)"
_NAMES = rf"{_NAME}(?:{_JOINER}(?:{_NOUN_LEAD})?{_NAME}){{0,40}}+"
_SEE = r"(?:(?:see|from|per|in|cite|citation|sources?):? ?)?"
_BRACKETED = rf"[\[【]{{1,2}}\^?{_SEE}(?:{_NOUN_LEAD})?{_NAMES}(?:†[^\]】\n]{{0,40}})?[\]】]{{1,2}}"
_BRACKETS = rf"{_BRACKETED}(?:(?:,? and |[,;]? ?){_BRACKETED}){{0,40}}+"
_REFERENCE = re.compile(
    rf"(?P<aside>\({_SEE}(?:(?:{_NOUN_LEAD})?{_BRACKETS}|{_NOUN_LEAD}{_NAMES})\)|{_BRACKETS})"
    rf"|\b{ITEM_NOUN}s?:? ?{_BRACKETS}"
    rf"|\b{ITEM_NOUN}s:? {_NAME}(?:(?:, ?|[-\u2013]){_NAME}){{0,40}}+(?:,? (?:and|&) {_NAME})?"
    rf"|\b{_NOUN_LEAD}{_NAME}(?:(?:,? and |, ){_NOUN_LEAD}{_NAME}){{0,40}}+"
    rf"|\bthe (?P<ordinal>{'|'.join(_ORDINALS)}|last) (?:passage|document|source|snippet|excerpt)\b",
    re.IGNORECASE,
)
_NAME_OR_RANGE = re.compile(r"(\d+) ?[-\u2013] ?(\d+)|\d+|(?<![A-Za-z])[A-Z](?![A-Za-z])")
_LONGEST_RANGE = 40
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*+`", re.DOTALL)

# These patterns see only a few characters on either side of a reference.
_CONTEXT = 60
_ATTRIBUTION_BEFORE = re.compile(
    r"(?:, |\*\*)?\b(?:according to|based on|(?:as )?per|see|(?:sources?|references?|citations?):[*\s-]*"
    r"|as (?:\w+ed|shown|seen|given|found) (?:in|by))(?: the information (?:provided )?(?:in|from))? ?\Z"
    r"|(?:^|(?<=[.!?] ))(?:in|from) \Z",
    re.IGNORECASE,
)
_ATTRIBUTION_AFTER = re.compile(
    r" (?:\w+ly )?(?:says?|(?:state|mention|note|report|indicate|show|confirm|explain)s?|tells? us)"
    r"(?: that\b|:|(?= the\b| it\b))",
    re.IGNORECASE,
)
_SOURCE_LIST = re.compile(r"(?:source|reference)s?:", re.IGNORECASE)
_SENTENCE_START = re.compile(r"(?:^|[.!?:]\s|\n)[\s*_-]*\Z")
_NEEDS_AN_OBJECT = re.compile(
    r"(?:\b(?:is|are|was|be|in|from|of|by|to|than|then|over|with|or|choose|pick|select|prefer|recommend)"
    r"|[:>=<])[\s*_]*\Z",
    re.IGNORECASE,
)
_VERB_AFTER = re.compile(r"[*_]* (?:is|are|was|were|has|have|does|best|[a-z]+s (?:the|an?|it|more))\b")
_COMPARED_AFTER = re.compile(r" ?[<>=]")
_VARIABLE_BEFORE = re.compile(r"(?:\b[a-z]|\w_\w+)\Z")


class CitedText(NamedTuple):
    claim: str
    """The text without the references that only back it, and with the others renumbered."""
    renumbered: str
    """The whole text, with every reference renumbered."""
    items: tuple[int, ...]
    """The items referred to, counted from 0 in the order given, and sorted."""


class _Reference(NamedTuple):
    match: re.Match[str]
    positions: list[int]


def read_citations(text: str, shown: ShownItems) -> CitedText:
    """Takes a text's references back to their items.

    >>> read_citations("Blue [2].", ShownItems((1, 0), ("a", "b")))
    CitedText(claim='Blue.', renumbered='Blue [1].', items=(0,))
    """
    references = list(_find_references(text, shown))
    if not references:
        return CitedText(text, text, ())
    renumbered = _renumber_all(text, references, shown, shown.item_at)
    claim = _without_backing(text, references, shown)
    items = {shown.item_at(position) for reference in references for position in reference.positions}
    has_words = any(map(str.isalnum, claim))
    return CitedText(claim if has_words else renumbered, renumbered, tuple(sorted(items)))


def cite_as_shown(text: str, shown: ShownItems) -> str:
    """Renumbers a text that cites the order given, so that it cites the same items in the order shown."""
    references = list(_find_references(text, shown))
    return _renumber_all(text, references, shown, shown.position_of.__getitem__)


def _find_references(text: str, shown: ShownItems) -> Iterator[_Reference]:
    if not shown.order:
        return
    outside_code = _CODE.sub(lambda code: "`" * len(code[0]), text)
    for match in _REFERENCE.finditer(outside_code):
        is_subscript = match[0].startswith("[") and _VARIABLE_BEFORE.search(_before(match))
        positions = _positions(match, shown)
        if positions and not is_subscript and not _is_quotation(match, shown):
            yield _Reference(match, positions)


def _positions(match: re.Match[str], shown: ShownItems) -> list[int]:
    """Returns the positions that a match names, or none at all if one of its names is no position."""
    if match["ordinal"]:
        ordinal = match["ordinal"].lower()
        position = len(shown.order) - 1 if ordinal == "last" else _ORDINALS.index(ordinal)
        return [position] if position < len(shown.order) else []
    names: list[str] = []
    for name in _NAME_OR_RANGE.finditer(re.sub(r"†[^\]】]*", "", match[0])):
        if name[1] and 0 < int(name[2]) - int(name[1]) <= _LONGEST_RANGE:
            names += map(str, range(int(name[1]), int(name[2]) + 1))
        else:
            names.append(name[0])
    positions = [named for name in names if (named := shown.position_named(name)) is not None]
    return positions if len(positions) == len(names) else []


def _is_quotation(match: re.Match[str], shown: ShownItems) -> bool:
    """An item may itself speak of `Source 2` or `[1, 3]`. A footnote's mark in an item proves nothing."""
    if re.fullmatch(r"\[\d+\]", match[0]) or _span_to_remove(match):
        return False
    return match[0].casefold() in _references_inside(tuple(shown.items))


@lru_cache(maxsize=64)
def _references_inside(items: tuple[str, ...]) -> frozenset[str]:
    return frozenset(match[0].casefold() for item in items for match in _REFERENCE.finditer(item))


def _span_to_remove(match: re.Match[str]) -> tuple[int, int] | None:
    """Returns the reference with any words that attribute a claim to it, or None if the claim needs it."""
    start, end = match.span()
    before, after = _before(match), match.string[end : end + _CONTEXT]
    if lead := _ATTRIBUTION_BEFORE.search(before):
        return start - len(lead[0]), end + 1 if after.startswith((",", ":")) else end
    if _SOURCE_LIST.match(match[0]):
        return start, end
    if _SENTENCE_START.search(before):
        if verb := _ATTRIBUTION_AFTER.match(after):
            return start, end + verb.end()
        if _VERB_AFTER.match(after):
            return None
    if not match["aside"] or _COMPARED_AFTER.match(after):
        return None
    return None if match[0][0] != "(" and _NEEDS_AN_OBJECT.search(before) else (start, end)


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - _CONTEXT, 0) : match.start()]


def _without_backing(text: str, references: Sequence[_Reference], shown: ShownItems) -> str:
    pieces = []
    copied_to = 0
    for reference in references:
        if span := _span_to_remove(reference.match):
            start, end = span
            is_glued_to_a_word = text[end : end + 1].isalnum()
            pieces += [text[copied_to:start].rstrip(" "), " " if is_glued_to_a_word else ""]
        else:
            start, end = reference.match.span()
            pieces += [text[copied_to:start], _renumber(reference, shown, shown.item_at)]
        copied_to = end
    claim = "".join([*pieces, text[copied_to:]])
    return re.sub(r"(?<=[.!?])\s?\.\Z", "", claim.strip())  # left by a last sentence that only cited


def _renumber_all(
    text: str, references: Sequence[_Reference], shown: ShownItems, new_index: Callable[[int], int]
) -> str:
    pieces = []
    copied_to = 0
    for reference in references:
        pieces += [text[copied_to : reference.match.start()], _renumber(reference, shown, new_index)]
        copied_to = reference.match.end()
    return "".join([*pieces, text[copied_to:]])


def _renumber(reference: _Reference, shown: ShownItems, new_index: Callable[[int], int]) -> str:
    """The names in one reference are sorted, since a model lists them in the order that it saw them."""
    match = reference.match
    indices = sorted(map(new_index, reference.positions))
    if match["ordinal"]:
        noun = match[0].split()[-1]
        return f"{noun} {indices[0] + 1}"
    written = list(_NAME_OR_RANGE.finditer(match[0]))
    uses_labels = written[0][0] in shown.positions
    names = [shown.positions[index] if uses_labels else str(index + 1) for index in indices]
    if len(written) != len(names):  # a range is no longer one in another order
        return match[0][: written[0].start()] + ", ".join(names) + match[0][written[-1].end() :]
    remaining = iter(names)
    return _NAME_OR_RANGE.sub(lambda _: next(remaining), match[0])
