"""Holds what the finders of lists within one text share.

Finding must take linear time. So every pattern that is tried at many places has a bounded length, and a
finder looks only a bounded way beyond the list that it is reading.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from sio.logs.lists.request_list import Span

NEARBY = 300
"""How many characters before or after a list are read for a heading or a hint."""

_MAX_STYLES = 16
_NOUNS = {
    "documents": "document doc passage source context chunk result searchresult snippet article excerpt "
    "reference evidence paragraph item file record retrieveddocument retrievedchunk contextchunk",
    "responses": "response answer output assistant candidate model summary completion solution translation "
    "assistantresponse modelresponse candidateanswer candidateresponse",
    "options": "option choice",
    "demonstrations": "example demonstration demo",
    "tools": "tool function",
}
_NAME_OF_NOUN = {noun: name for name, nouns in _NOUNS.items() for noun in nouns.split()}
_NOT_A_LETTER = re.compile(r"[^a-z]")
_LINE_BREAK = re.compile(r"\n")


@dataclass(frozen=True)
class TextList:
    """A list within one text."""

    name: str
    form: str
    """How it is written, such as "in <document> tags"."""
    extent: Span
    """From its first marker to the end of its last item."""
    pieces: Sequence[Sequence[Span]]
    """What moves of each item. A marker inside an item cuts it into pieces."""
    contents: Sequence[Span]
    """Where each item's text is."""
    markers: Sequence[str] = ()
    doubtful: bool = False


class PromptText:
    """A text, with the starts of its lines."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_BREAK.finditer(self.text))]

    def lines_matching(self, pattern: re.Pattern[str], start: int, end: int) -> Iterator[re.Match[str]]:
        """Yields the pattern's match at the start of each line that starts from `start` and before `end`."""
        starts = self.line_starts
        for index in range(bisect_left(starts, start), bisect_left(starts, end)):
            if match := pattern.match(self.text, starts[index]):
                yield match

    def stripped(self, start: int, end: int) -> Span:
        """Narrows a span so that it has no white space at either end.

        An empty item is placed where a template would have put its text: after one space or line break.
        """
        content = self.text[start:end].lstrip()
        if not content:
            position = min(end, start + (2 if self.text.startswith("\r\n", start) else 1))
            return position, position
        start = end - len(content)
        return start, start + len(content.rstrip())

    def before(self, position: int) -> str:
        return self.text[max(0, position - NEARBY) : position]

    def heading(self, position: int) -> str:
        """Returns the last line before a position that is not blank."""
        return self.before(position).rstrip().rpartition("\n")[2].strip()

    def follows_blank_line(self, line_start: int) -> bool:
        lines = self.before(line_start).rsplit("\n", 2)
        return len(lines) > 1 and not lines[-2].strip()


def name_for(noun: str) -> str | None:
    """Returns the kind of list whose items a prompt calls by this noun, as "Passage" is for documents."""
    return _NAME_OF_NOUN.get(_NOT_A_LETTER.sub("", noun.lower()))


def commonest(groups: Iterable[list[re.Match[str]]]) -> list[list[re.Match[str]]]:
    """Keeps the styles of marker or tag that a text uses most, since each costs a pass over the text."""
    return sorted(groups, key=len, reverse=True)[:_MAX_STYLES]


def is_first(label: str) -> bool:
    return label in ("A", "a") or (label.isdecimal() and int(label) <= 1)


def follows(label: str, previous: str) -> bool:
    if label.isdecimal() and previous.isdecimal():
        return int(label) == int(previous) + 1
    return len(label) == len(previous) == 1 and ord(label) == ord(previous) + 1


def counts_up(labels: Sequence[str]) -> bool:
    """Whether the labels run 0, 1, 2 or 1, 2, 3 or A, B, C, and so name positions rather than items."""
    return is_first(labels[0]) and all(follows(label, previous) for previous, label in pairwise(labels))


def around(span: Span, holes: Sequence[Span]) -> list[Span]:
    """Returns the pieces of a span that the holes leave. The holes are in order."""
    edges = [span[0], *(edge for hole in holes for edge in hole), span[1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


def split_at_counters(
    spans: Sequence[Span], fields: Sequence[Sequence[re.Match[str]]]
) -> tuple[list[list[Span]], list[str]]:
    """Cuts each item around the fields that only count positions, and returns the pieces and the markers.

    `fields` has each item's matches, with the groups `key` and `label`. Any other id moves with its item.
    """
    by_key = [{match["key"]: match for match in reversed(matches)} for matches in fields]
    counters: list[list[re.Match[str]]] = []
    for key in sorted(by_key[0], key=lambda key: by_key[0][key].start()):
        column = [item[key] for item in by_key if key in item]
        if len(column) < len(spans) or not counts_up([match["label"] for match in column]):
            continue
        if not counters or all(a.start() < b.start() for a, b in zip(counters[-1], column, strict=True)):
            counters.append(column)
    pieces = [
        around(span, [column[item].span("label") for column in counters]) for item, span in enumerate(spans)
    ]
    return pieces, [match["label"] for match in counters[0]] if counters else []
