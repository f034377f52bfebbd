"""Describes a list by the slots that its items fill in a request, so that reordering touches nothing else."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

from sio.logs.lists.references import movable_options

LIST_NAMES = ("responses", "options", "documents", "tools", "demonstrations")
"""The kinds of list. Where a request has several, an earlier kind is likelier to be the one that matters."""

KeyPath = tuple[str | int, ...]
Span = tuple[int, int]

_QUESTION_LABEL = re.compile(
    r"^[ \t#*]{0,12}(?:(?:user |search )?(?:question|query)|q)\**:\**|^\[(?:user )?question\]", re.I | re.M
)
_AFTER_QUESTION = re.compile(
    r"\n(?:\r?\n|[ \t]{0,12}(?:(?:\w{1,12} )?Answer|A|Context|Options):|Rank the|[-=]{3})"
)


class Slot(NamedTuple):
    """A place in a request: the value at `path`, or only a `span` of it if it is a text."""

    path: KeyPath
    span: Span | None = None

    def read(self, body: Any) -> Any:
        for key in self.path:
            body = body[key]
        return body if self.span is None else body[self.span[0] : self.span[1]]


@dataclass(frozen=True)
class RequestList:
    """A list in one request.

    >>> from sio.logs import choose_list
    >>> prompt = "[1] Oslo\\n[2] Rome\\n\\nQuestion: Which is warmer?"
    >>> documents = choose_list({"messages": [{"role": "user", "content": prompt}]})
    >>> documents.items, documents.markers, documents.question
    (('Oslo', 'Rome'), ('1', '2'), 'Which is warmer?')
    >>> documents.reordered([1, 0])["messages"][0]["content"]
    '[1] Rome\\n[2] Oslo\\n\\nQuestion: Which is warmer?'
    """

    name: str
    """One of `LIST_NAMES`."""
    where: str
    """Where the list is and how it is written, in words for a person."""
    items: tuple[str, ...]
    """Each item's text. For a tool, its name."""
    body: Mapping[str, Any] = field(repr=False, compare=False)
    """The request, in the order given."""
    slots: tuple[tuple[Slot, ...], ...] = field(repr=False)
    """The slots of each position. An item has several if it is two turns, or has a marker in its middle."""
    markers: tuple[str, ...] = ()
    """How the prompt numbers or letters each position, if it does. Markers stay in place."""
    doubtful: bool = False
    """Whether this may be no list, or be split wrongly, so that the user must ask for it."""

    @property
    def positions(self) -> tuple[str, ...]:
        """The labels by which an answer names a position: options' letters, or a judge's A and B."""
        return self.markers if self.name in ("options", "responses") else ()

    @cached_property
    def movable_groups(self) -> list[list[int]]:
        """The groups of positions within which items may trade places. "None of the above" is in none."""
        if self.name == "options":
            return movable_options(self.items, self.positions)
        return [list(range(len(self.items)))]

    @cached_property
    def question(self) -> str:
        """The last user message without the list. If it labels a question or a query, only that."""
        blanks = {slot: "" for slots in self.slots for slot in slots if slot.span}
        whole_values = {slot.path for slots in self.slots for slot in slots if not slot.span}
        body = _filled(self.body, blanks)
        for index in reversed(range(len(body["messages"]))):
            if role_of(body["messages"][index]) == "user":
                texts = message_texts(body, index)
                kept = [text for path, text in texts if path[:-1] not in whole_values]
                return self._question_in("\n\n".join(kept))
        return ""

    def allowed_order(self, order: Sequence[int]) -> list[int]:
        """Returns the order that follows `order` as far as `movable_groups` allows."""
        position_of = {item: position for position, item in enumerate(order)}
        allowed = list(range(len(self.items)))
        for group in self.movable_groups:
            for position, item in zip(group, sorted(group, key=position_of.__getitem__), strict=True):
                allowed[position] = item
        return allowed

    def reordered(self, order: Sequence[int]) -> dict[str, Any]:
        """Returns a new body with item `order[p]` at position `p`.

        The order is followed exactly, so pass it through `allowed_order` unless it respects
        `movable_groups`. The new body shares its unchanged messages and tools with the old one.
        """
        if sorted(order) != list(range(len(self.items))):
            raise ValueError(f"An order must name each of the {len(self.items)} items once, from 0.")
        contents = {}
        for slots, item in zip(self.slots, order, strict=True):
            for destination, source in zip(slots, self.slots[item], strict=True):
                contents[destination] = source.read(self.body)
        return _filled(self.body, contents)

    def shortened(self, count: int) -> Self | None:
        """Returns the list with only its first items, or None if the rest cannot surely be cut out alone."""
        slots = [slot for item_slots in self.slots for slot in item_slots]
        if self.doubtful or len({slot.span is None for slot in slots}) > 1 or slots != sorted(slots):
            return None
        body = self._without_later_text(count) if slots[0].span else self._without_later_values(count)
        if body is None:
            return None
        return replace(
            self, body=body, items=self.items[:count], slots=self.slots[:count], markers=self.markers[:count]
        )

    def _without_later_text(self, count: int) -> dict[str, Any] | None:
        """Cuts from the end of the last item that stays to the end of the list, so closing tags still match.

        The items must be in one text, and what stands between them may differ only in the next marker.
        """
        path = self.slots[0][0].path
        if any(slot.path != path for slots in self.slots for slot in slots):
            return None
        text = Slot(path).read(self.body)
        spans = [[slot.span for slot in slots if slot.span] for slots in self.slots]
        gaps = set()
        for position, (before, after) in enumerate(pairwise(spans), 1):
            gap = text[before[-1][1] : after[0][0]]
            gaps.add("".join(gap.rsplit(self.markers[position], 1)) if self.markers else gap)
        if len(gaps) > 1:
            return None
        return _filled(self.body, {Slot(path, (spans[count - 1][-1][1], spans[-1][-1][1])): ""})

    def _without_later_values(self, count: int) -> dict[str, Any] | None:
        """The items must be entries of one array. Messages are never dropped, since others may need them."""
        parents = {slot.path[:-1] for slots in self.slots for slot in slots}
        parent = Slot(parents.pop())
        entries = parent.read(self.body)
        if parents or parent.path == ("messages",) or not isinstance(entries, list):
            return None
        dropped = {slot.path[-1] for slots in self.slots[count:] for slot in slots}
        kept = [entry for index, entry in enumerate(entries) if index not in dropped]
        return _filled(self.body, {parent: kept})

    def _question_in(self, text: str) -> str:
        labels = list(_QUESTION_LABEL.finditer(text))
        if labels:
            labelled = text[labels[-1].end() :].strip()
            return _AFTER_QUESTION.split(labelled, maxsplit=1)[0].strip() or text.strip()
        lines = [line for line in text.split("\n") if not self._is_bare_marker(line)]
        return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()

    def _is_bare_marker(self, line: str) -> bool:
        return line.strip(" \t\r[]().:") in self._marker_set

    @cached_property
    def _marker_set(self) -> frozenset[str]:
        return frozenset(self.markers)


def role_of(message: Any) -> str:
    role = message.get("role") if isinstance(message, dict) else None
    return role if isinstance(role, str) else ""


def message_texts(body: Mapping[str, Any], index: int) -> list[tuple[KeyPath, str]]:
    """Returns the path and the text of a message's content, or of each of its text parts."""
    message = body["messages"][index]
    content = message.get("content") if isinstance(message, dict) else None
    path = ("messages", index, "content")
    if isinstance(content, str):
        return [(path, content)]
    if not isinstance(content, list):
        return []
    return [
        ((*path, number, "text"), part["text"])
        for number, part in enumerate(content)
        if isinstance(part, dict) and isinstance(part.get("text"), str)
    ]


def _filled(body: Mapping[str, Any], contents: Mapping[Slot, Any]) -> dict[str, Any]:
    """Returns a copy of the body with new contents in some slots. Only what leads to a slot is copied."""
    values = {slot.path: content for slot, content in contents.items() if slot.span is None}
    edits = defaultdict(list)
    for slot, content in contents.items():
        if slot.span is not None:
            edits[slot.path].append((slot.span, content))
    for path, text_edits in edits.items():
        values[path] = _spliced(Slot(path).read(body), text_edits)

    copies: dict[KeyPath, Any] = {(): dict(body)}
    for path, value in values.items():
        for depth in range(1, len(path)):
            if path[:depth] not in copies:
                parent, key = copies[path[: depth - 1]], path[depth - 1]
                parent[key] = copies[path[:depth]] = parent[key].copy()
        copies[path[:-1]][path[-1]] = value
    return copies[()]


def _spliced(text: str, edits: list[tuple[Span, str]]) -> str:
    pieces = []
    done = 0
    for (start, end), content in sorted(edits):
        pieces += [text[done:start], content]
        done = end
    return "".join([*pieces, text[done:]])
