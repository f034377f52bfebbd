"""Runs every finder over a request, settles which of two overlapping lists is real, and ranks the rest."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sio.logs.lists.arrays import json_lists
from sio.logs.lists.blocks import context_paragraphs, demonstration_blocks
from sio.logs.lists.numbered import bulleted_lists, numbered_lists
from sio.logs.lists.request_list import LIST_NAMES, KeyPath, RequestList, Slot, message_texts, role_of
from sio.logs.lists.structure import (
    demonstration_turns,
    describe_message,
    part_lists,
    passage_turns,
    tool_lists,
)
from sio.logs.lists.tags import alpaca_responses, bracketed_responses, tagged_lists
from sio.logs.lists.text import PromptText, TextList, counts_up
from sio.support.errors import UserError

Body = Mapping[str, Any]

_PROMPT_ROLES = ("system", "developer", "user", "tool", "function")
_CITATION = re.compile(r"\[\d|(?:[Ss]ource|[Dd]ocument|[Pp]assage) \d")
_LABEL = re.compile(r"\b(?:\d{1,4}|[A-Z])\b")


def find_lists(body: Body) -> list[RequestList]:
    """Finds the lists in a request.

    Args:
        body: A chat completion body. It is not changed, and a malformed one has no lists.

    Returns:
        Every list of two items or more, likeliest first. The doubtful ones come last.

    >>> question = "Which is a fruit?\\nA. Pear\\nB. Slate"
    >>> [options] = find_lists({"messages": [{"role": "user", "content": question}]})
    >>> options.name, options.items
    ('options', ('Pear', 'Slate'))
    """
    if not _has_messages(body):
        return []
    turn_lists = list(passage_turns(body)) or list(demonstration_turns(body))
    taken = {slot.path[1] for each in turn_lists if not each.doubtful for slot in _all_slots(each)}
    lists = [*tool_lists(body), *turn_lists]
    last_reply = last_citation = -1
    for index in reversed(range(len(body["messages"]))):
        role = role_of(body["messages"][index])
        if role == "assistant":
            replies = [text for _, text in message_texts(body, index) if text]
            if replies:
                last_reply = max(last_reply, index)
            if any(map(_CITATION.search, replies)):
                last_citation = max(last_citation, index)
        elif role in _PROMPT_ROLES and index not in taken:
            for each in _lists_in_message(body, index):
                # A later reply that names a position would come to mean another item.
                is_named_later = (each.positions and last_reply > index) or (
                    each.markers and last_citation > index
                )
                lists.append(replace(each, doubtful=True) if is_named_later else each)
    return _ranked(body, lists)


def choose_list(body: Body, which: str | None = None) -> RequestList | None:
    """Picks the list to reorder in a request.

    Args:
        body: A chat completion body.
        which: One of `LIST_NAMES`, or a regular expression for one item. If the expression has a group,
            only what the group `item`, or else the first, matches is moved. By default, the likeliest list
            that is not doubtful and has items that can move.

    Returns:
        The list, or None if the request has no such list.

    >>> body = {"messages": [{"role": "user", "content": "Choose one: {red} {blue}"}]}
    >>> choose_list(body, r"\\{(\\w+)\\}").items
    ('red', 'blue')
    """
    if which is not None and which not in LIST_NAMES:
        return _list_matching(body, which)
    for each in find_lists(body):
        is_wanted = not each.doubtful if which is None else each.name == which
        if is_wanted and any(len(group) > 1 for group in each.movable_groups):
            return each
    return None


def _has_messages(body: Any) -> bool:
    return isinstance(body, Mapping) and isinstance(body.get("messages"), list)


def _all_slots(request_list: RequestList) -> Iterator[Slot]:
    return (slot for slots in request_list.slots for slot in slots)


def _lists_in_message(body: Body, index: int) -> Iterator[RequestList]:
    of_parts = list(part_lists(body, index))
    yield from of_parts
    taken = {slot.path for each in of_parts if not each.doubtful for slot in _all_slots(each)}
    is_tool_result = role_of(body["messages"][index]) in ("tool", "function")
    for path, text in reversed(message_texts(body, index)):
        if path not in taken:
            for text_list in reversed(_lists_in_text(PromptText(text), is_tool_result)):
                yield _placed(body, index, path, text_list)


def _lists_in_text(prompt: PromptText, is_tool_result: bool) -> list[TextList]:
    """Of lists that overlap, the one that starts first is kept: the other is only text inside its items."""
    candidates = [
        *json_lists(prompt, is_tool_result),
        *tagged_lists(prompt),
        *bracketed_responses(prompt),
        *alpaca_responses(prompt),
        *numbered_lists(prompt),
        *bulleted_lists(prompt),
        *demonstration_blocks(prompt),
    ]
    if is_tool_result:  # lettered lines in a fetched page are not the user's question
        candidates = [candidate for candidate in candidates if candidate.name == "documents"]
    unmarked = list(context_paragraphs(prompt, is_tool_result))
    candidates += [each for each in unmarked if not each.doubtful]
    lists: list[TextList] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.extent[0]):
        if not lists or candidate.extent[0] >= lists[-1].extent[1]:
            lists.append(candidate)
    if any(each.name == "documents" for each in lists):
        return lists
    return lists + [each for each in unmarked if each.doubtful]


def _placed(body: Body, index: int, path: KeyPath, text_list: TextList) -> RequestList:
    text = Slot(path).read(body)
    return RequestList(
        text_list.name,
        where=f"{describe_message(body, index)}, {text_list.form}",
        items=tuple(text[start:end] for start, end in text_list.contents),
        body=body,
        slots=tuple(tuple(Slot(path, span) for span in pieces) for pieces in text_list.pieces),
        markers=tuple(text_list.markers),
        doubtful=text_list.doubtful,
    )


def _ranked(body: Body, lists: list[RequestList]) -> list[RequestList]:
    """The sort is stable, so of two lists of one kind the later in the request stays first."""
    roles = list(map(role_of, body["messages"]))
    last_reply = max((index for index, role in enumerate(roles) if role == "assistant"), default=-1)
    can_choose_a_tool = body.get("tool_choice") in (None, "auto", "required")

    def is_spent(request_list: RequestList) -> bool:
        """Whether the model has already replied to this list, or has no choice among it."""
        field, index, *_ = request_list.slots[-1][-1].path
        if field != "messages":
            return not can_choose_a_tool
        return roles[int(index)] not in ("system", "developer") and int(index) < last_reply

    return sorted(lists, key=lambda each: (each.doubtful, is_spent(each), LIST_NAMES.index(each.name)))


def _list_matching(body: Body, expression: str) -> RequestList | None:
    """Returns the matches in the text that has the most of them, or the later of two such texts."""
    try:
        pattern = re.compile(expression, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(
            f"The list {expression!r} is none of {', '.join(LIST_NAMES)}, and no regular expression: {error}."
        ) from None
    if not _has_messages(body):
        return None
    group = pattern.groupindex.get("item", min(1, pattern.groups))
    best = None
    for index in range(len(body["messages"])):
        for path, text in message_texts(body, index):
            matches = [match for match in pattern.finditer(text) if match[group] and _is_inside(match, group)]
            if len(matches) >= (len(best.items) if best else 2):
                spans = [match.span(group) for match in matches]
                markers = _markers_before(matches, group)
                name = "options" if markers and markers[0].isalpha() else "documents"
                extent = (spans[0][0], spans[-1][1])
                pieces = [[span] for span in spans]
                text_list = TextList(name, "as matches of the expression", extent, pieces, spans, markers)
                best = _placed(body, index, path, text_list)
    return best


def _is_inside(match: re.Match[str], group: int) -> bool:
    """A group in a lookahead could overlap the next item."""
    return match.start() <= match.start(group) and match.end(group) <= match.end()


def _markers_before(matches: list[re.Match[str]], group: int) -> list[str]:
    labels = [_LABEL.findall(match.string[match.start() : match.start(group)]) for match in matches]
    markers = [each[-1] for each in labels if each]
    return markers if len(markers) == len(matches) and counts_up(markers) else []
