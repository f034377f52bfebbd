"""Puts a reply to another order into the caller's numbering, and changes nothing else about it."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sio.answers.citations import ITEM_NOUN, read_citations
from sio.answers.json_values import canonical_json
from sio.answers.kinds import JsonKind
from sio.answers.references import ShownItems
from sio.live.answer_format import LABEL_KINDS, AnswerFormat, UnreadableReply
from sio.live.planning import JsonObject, Order

Mention = re.Match[str]
"""A place where a text has one of the list's markers."""

_NOUNS = rf"(?:{ITEM_NOUN}|response|answer|option|choice|assistant|output|model|candidate|solution|summary)"
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_ORDINAL = re.compile(rf"\b(?:{'|'.join(_ORDINALS)})(?= (?:{_NOUNS}|one)\b)", re.IGNORECASE)
_CODE = re.compile(r"```(?!json).*?```", re.DOTALL)

# These patterns see only a few characters on either side of a marker.
_CONTEXT = 40
_NOUN_BEFORE = re.compile(
    rf"(?<![a-z]){_NOUNS}s?[ _]?#?[(\[*]*(?:\w[)\]]? (?:and|or) [(\[]?)?\Z", re.IGNORECASE
)
_KEY_BEFORE = re.compile(
    r"(?:answer|verdict|winner|choice|decision|preferred|preference|result|better|best|\bid|_id|index)"
    r"""(?: is:?|["'*]* ?[:=]|>|\])[\s"'*(\[]*\Z|\\boxed\{\Z""",
    re.IGNORECASE,
)
_CHOICE_BEFORE = re.compile(r"(?:\b(?:is|than|over|choose|pick|prefer|select|[A-Z] (?:and|or))|:) \Z")
_VERB_AFTER = re.compile(
    r"(?: (?:is|was|has|does|wins|(?:and|or) [A-Z])\b|['\u2019]s\b|[.):] |\.?[ \t]*$)", re.M
)
_WORD_AFTER = re.compile(r" [^\W\d_]")
_COMPARED_BEFORE = re.compile(r"(?<!\w)\w\)? ?[<>=]{1,2} ?\(?\Z")
_COMPARED_AFTER = re.compile(r"\)? ?[<>=]{1,2} ?\(?\w(?!\w)")
_LINE_START = re.compile(r"(?:\A|\n)[ \t*#]*\Z")
_ENCLOSURES = ("()", "[]", '""', "''", "**")


def renumber_completion(answer_format: AnswerFormat, completion: JsonObject, order: Order) -> JsonObject:
    """Returns the completion with the references in its text, reasoning and tool calls renumbered."""
    if not answer_format.markers or list(order) == sorted(order):
        return completion
    renumbered = copy.deepcopy(completion)
    choice = renumbered["choices"][0]
    message = choice["message"]
    if isinstance(message.get("content"), str):
        message["content"] = _renumber_answer(answer_format, message["content"], order)
    elif message.get("content"):
        for part in message["content"]:
            if isinstance(part.get("text"), str):
                part["text"] = _renumber_answer(answer_format, part["text"], order)
    for key in ("reasoning", "reasoning_content"):
        if isinstance(message.get(key), str):
            message[key] = _renumber_text(answer_format, message[key], order)
    for call in message.get("tool_calls") or ():
        call["function"]["arguments"] = _renumber_text(answer_format, call["function"]["arguments"], order)
    if message != completion["choices"][0]["message"]:
        choice["logprobs"] = None  # they are of tokens that are no longer there
    return renumbered


def find_mentions(text: str, markers: Iterable[str]) -> list[Mention]:
    """Finds each marker that stands as a word of its own outside code, whatever it means there."""
    names = "|".join(map(re.escape, markers))
    pattern = re.compile(rf"(?<![^\W_])(?<!\w[.'\u2019-])(?:{names})(?![^\W_]|[.-]\w|%)")
    return list(pattern.finditer(_CODE.sub(lambda code: "`" * len(code[0]), text)))


def replace_mentions(text: str, mentions: Sequence[Mention], names: Iterable[str]) -> str:
    pieces = []
    copied_to = 0
    for mention, name in zip(mentions, names, strict=True):
        pieces += [text[copied_to : mention.start()], name]
        copied_to = mention.end()
    return "".join([*pieces, text[copied_to:]])


def ranking_mentions(text: str, markers: Sequence[str], ranked: Sequence[str]) -> list[Mention]:
    """Returns the last run of mentions that spells out a ranking, or nothing if there is no such run."""
    for mentions in _readings_of_a_ranking(text, markers):
        names = [mention[0] for mention in mentions]
        for start in reversed(range(len(names) - len(ranked) + 1)):
            if names[start : start + len(ranked)] == list(ranked):
                return mentions[start : start + len(ranked)]
    return []


def _renumber_answer(answer_format: AnswerFormat, text: str, order: Order) -> str:
    """Renumbers a reply's text, and checks that it then gives the same answer to the order given."""
    is_bare_marker = text.strip(" \n.") in answer_format.markers
    if is_bare_marker and not answer_format.positions and answer_format.name not in (*LABEL_KINDS, "score"):
        raise UnreadableReply("a bare number may be an answer or the number of an item")
    if not answer_format.names_positions and answer_format.name != "ranking":
        return _renumber_text(answer_format, text, order)

    kind = answer_format.kind
    answer = kind.grade(text, None, shown=answer_format.shown(order)).answer
    if answer_format.name == "ranking":
        attempts = list(_renumbered_rankings(answer_format, text, order))
    else:
        attempts = [_renumber_text(answer_format, text, order)]
    for attempt in attempts:
        if kind.grade(attempt, None, shown=answer_format.shown()).answer == answer:
            return attempt
    raise UnreadableReply("a reply named the items in a way that could not be renumbered")


def _renumber_text(answer_format: AnswerFormat, text: str, order: Order) -> str:
    if answer_format.positions:
        mentions = list(filter(_names_a_position, find_mentions(text, answer_format.markers)))
        return _renumber_ordinals(_renumber_mentions(text, mentions, answer_format.markers, order), order)
    shown = answer_format.shown(order)
    if (canonical_json(text) or "").startswith(("{", "[{")):
        return _renumber_json(text, shown)
    return read_citations(text, shown).renumbered


def _renumber_json(text: str, shown: ShownItems) -> str:
    """Keeps the order of the keys, and any code fence."""
    start = min(index for index in (text.find("{"), text.find("[")) if index >= 0)
    value, end = json.JSONDecoder().raw_decode(text, start)
    # Seen from the order shown, the order given is just another order to write the citations in.
    undoing = ShownItems(shown.position_of, [shown.items[item] for item in shown.order], shown.positions)
    renumbered = json.loads(JsonKind().write(text[start:end], undoing))
    if renumbered == value:
        return text
    return text[:start] + json.dumps(_with_key_order(renumbered, value), ensure_ascii=False) + text[end:]


def _with_key_order(value: object, original: object) -> object:
    if isinstance(value, Mapping) and isinstance(original, Mapping):
        return {key: _with_key_order(value[key], inner) for key, inner in original.items()}
    if isinstance(value, list) and isinstance(original, list):
        return list(map(_with_key_order, value, original))
    return original if value == original else value


def _renumbered_rankings(answer_format: AnswerFormat, text: str, order: Order) -> Iterator[str]:
    """Yields ways to renumber a ranking, starting with the one that is surest of what each number means."""
    markers = answer_format.markers
    as_written = answer_format.kind.grade(text, None, shown=answer_format.shown()).ranking or ()
    in_ranking = ranking_mentions(text, markers, [markers[position] for position in as_written])
    starts = {mention.start() for mention in in_ranking}
    mentions = find_mentions(text, markers)
    sure = [mention for mention in mentions if mention.start() in starts or _names_a_position(mention)]
    for reading in (sure, *_readings_of_a_ranking(text, markers)):
        yield _renumber_mentions(text, reading, markers, order)


def _readings_of_a_ranking(text: str, markers: Sequence[str]) -> Iterator[list[Mention]]:
    """The numbers in a ranking may also be its places, as in `1. [3]`, or the items' scores."""
    mentions = find_mentions(text, markers)
    yield list(filter(_names_a_position, mentions))
    yield [mention for mention in mentions if not _is_a_place(mention)]


def _renumber_mentions(text: str, mentions: Sequence[Mention], markers: Sequence[str], order: Order) -> str:
    given_marker = {markers[position]: markers[item] for position, item in enumerate(order)}
    return replace_mentions(text, mentions, (given_marker[mention[0]] for mention in mentions))


def _renumber_ordinals(text: str, order: Order) -> str:
    def renumber(ordinal: re.Match[str]) -> str:
        position = _ORDINALS.index(ordinal[0].lower())
        if position >= len(order) or order[position] >= len(_ORDINALS):
            return ordinal[0]
        word = _ORDINALS[order[position]]
        return word.capitalize() if ordinal[0].istitle() else word

    return _ORDINAL.sub(renumber, text)


def _names_a_position(mention: Mention) -> bool:
    """Tells a marker from the article in `A good answer`, the `C` of `vitamin C` and the 2 of `2 errors`."""
    before, after = _surroundings(mention)
    starts_a_line = _LINE_START.search(before) is not None
    if before[-1:] + after[:1] in _ENCLOSURES or _NOUN_BEFORE.search(before):
        return mention[0] != "a" or not _WORD_AFTER.match(after)
    if _COMPARED_BEFORE.search(before) or _COMPARED_AFTER.match(after):
        return True
    if _KEY_BEFORE.search(before) or (mention[0].isupper() and _CHOICE_BEFORE.search(before)):
        return mention[0] not in "AaI" or not _WORD_AFTER.match(after) or bool(_VERB_AFTER.match(after))
    if mention[0].isupper():
        starts_a_clause = starts_a_line or re.search(r"(?:[.,;!] |\b(?:but|while|so|that) |[\"'])\Z", before)
        return bool(starts_a_clause and _VERB_AFTER.match(after))
    is_alone = not after.partition("\n")[0].strip(" .*)")
    opens_a_single_line = mention.start() == 0 and "\n" not in mention.string and after[:1] in ".):"
    return (starts_a_line and is_alone) or opens_a_single_line


def _is_a_place(mention: Mention) -> bool:
    before, after = _surroundings(mention)
    return bool(_LINE_START.search(before)) and after[:2] in (". ", ") ", ": ")


def _surroundings(mention: Mention) -> tuple[str, str]:
    text = mention.string
    start, end = mention.span()
    return text[max(start - _CONTEXT, 0) : start], text[end : end + _CONTEXT]
