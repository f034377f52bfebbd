"""Works out how a request's replies are to be read: their kind of answer, its labels, and the tie."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sio.answers.citations import ASKS_FOR_AN_ITEM
from sio.answers.inference import TIE, infer_from_replies
from sio.answers.kinds import AnswerKind, make_answer_kind
from sio.answers.references import NO_ITEMS, ShownItems
from sio.answers.verdicts import tie_label
from sio.live.planning import Order, RequestPlan
from sio.logs import RequestList
from sio.logs.lists.request_list import message_texts

LABEL_KINDS = ("label", "verdict")

_ID_REACH = 40
"""An item that carries an id has it within this many characters of its start."""
_THIRD_LABEL_FOR_A_TIE = re.compile(
    r"\b([Cc03])\W{0,4} (?:for|if|means)\b[^.,;\n]{0,30}\b(?i:tie|draw|equal)"
)
_TIE_AS_A_VERDICT = re.compile(r"\b(?:verdict|winner|answer)\W{0,2}: (?:tie|draw)\b", re.IGNORECASE)
_TIE_SPELLINGS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r"\[\[(A ?= ?B|tie)\]\]", r"""["'`(\[*](tie|draw)["'`)\]*.]""", r"\b(tie|draw)\b")
]


class UnreadableReply(Exception):
    """A reply holds no answer, or cannot be put in the caller's numbering. The message quotes no text."""


@dataclass(frozen=True)
class AnswerFormat:
    request_list: RequestList
    name: str
    """The kind of answer."""
    labels: tuple[str, ...] = ()
    positions: tuple[str, ...] = ()
    """The labels by which an answer names a position."""
    tie: str | None = None
    """The label for a tie, as the prompt spells it. None if the prompt offers no tie."""

    @cached_property
    def kind(self) -> AnswerKind:
        return make_answer_kind(self.name, self.labels)

    @property
    def names_positions(self) -> bool:
        return bool(self.positions) and self.name in LABEL_KINDS

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """What a reply would call each position. It is empty if replies do not refer to positions."""
        if not self.positions and not _is_cited_by_position(self.request_list):
            return ()
        return self.positions or self.request_list.markers or _numbers(self.request_list)

    def shown(self, order: Order | None = None) -> ShownItems:
        """Returns the list as a prompt shows it in this order, or in the order given."""
        items = self.request_list.items
        if not self.markers:
            return NO_ITEMS
        is_numbered_from_one = self.markers == _numbers(self.request_list)
        names = self.positions if is_numbered_from_one or self.name in LABEL_KINDS else self.markers
        return ShownItems(order or tuple(range(len(items))), items, names)


def infer_format(plan: RequestPlan, replies: Sequence[tuple[str, Order]], calls_tools: bool) -> AnswerFormat:
    """Returns the format that the settings state, or else the one that the prompt and the replies show."""
    request_list = plan.request_list
    instructions = _instructions(request_list)
    positions = request_list.positions or _markers_if_chosen(request_list, instructions, replies)
    tie = _offered_tie(instructions) if len(positions) == 2 else None

    saved = plan.settings.saved
    labels = (*positions, tie) if tie else positions
    if saved and saved.labels and set(positions) <= set(saved.labels):
        labels = saved.labels
        tie = next((label for label in labels if label not in positions), None) if positions else None
        if tie and tie_label([tie]):  # an audit says `tie` for a prompt's `[[C]]` too
            tie = _offered_tie(instructions) or tie
            labels = tuple(dict.fromkeys([*labels, tie]))

    name = plan.settings.answer_kind
    if name is None:
        unnamed = AnswerFormat(request_list, "label", labels, positions)
        inferred = infer_from_replies(
            prompt=instructions,
            replies=[(text, unnamed.shown(order)) for text, order in replies],
            targets=(),
            current="label" if labels and not positions else "text",
            labels=labels,
            has_tools=calls_tools or request_list.name == "tools",
        )
        name = inferred.name
        labels = inferred.labels or labels
        positions = positions or inferred.positions
        if request_list.name == "responses" and name not in (*LABEL_KINDS, "ranking", "tool"):
            raise UnreadableReply("a judge's reply named none of the responses")
    return AnswerFormat(request_list, name, labels, positions, tie)


def _instructions(request_list: RequestList) -> str:
    """Returns the prompt without its items, whose words say nothing about the task."""
    body = request_list.body
    texts = [text for index in range(len(body["messages"])) for _, text in message_texts(body, index)]
    prompt = "\n\n".join(texts)
    for item in request_list.items:
        if " " in item:
            prompt = prompt.replace(item, "", 1)
    return prompt


def _numbers(request_list: RequestList) -> tuple[str, ...]:
    return tuple(str(number) for number in range(1, len(request_list.items) + 1))


def _is_cited_by_position(request_list: RequestList) -> bool:
    """An id that is no marker moves with its item, so a citation of it is right in every order."""
    if request_list.name in ("demonstrations", "tools"):
        return False
    if request_list.markers:
        return True
    starts = [slots[0].read(request_list.body) for slots in request_list.slots]
    return not all(isinstance(start, str) and re.search(r"\d", start[:_ID_REACH]) for start in starts)


def _markers_if_chosen(
    request_list: RequestList, instructions: str, replies: Sequence[tuple[str, Order]]
) -> tuple[str, ...]:
    """Returns the markers of documents if the task is to pick one, so that a bare `2` names a position."""
    are_bare_markers = all(text.strip(" .") in request_list.markers for text, _ in replies)
    is_a_choice = are_bare_markers and request_list.name == "documents"
    return request_list.markers if is_a_choice and ASKS_FOR_AN_ITEM.search(instructions) else ()


def _offered_tie(instructions: str) -> str | None:
    """Returns the prompt's own spelling of a tie. A caller that offered none could not read one."""
    if third_label := _THIRD_LABEL_FOR_A_TIE.search(instructions):
        return third_label[1]
    as_verdict = infer_from_replies(instructions, (), (), "verdict", ("A", "B"), has_tools=False)
    if TIE not in as_verdict.labels and not _TIE_AS_A_VERDICT.search(instructions):
        return None
    spellings = (pattern.search(instructions) for pattern in _TIE_SPELLINGS)
    return next((spelling[1] for spelling in spellings if spelling), TIE)
