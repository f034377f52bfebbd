"""Infers from some of a model's replies what kind of answer a task has, where the user has not said."""

from collections.abc import Sequence
from typing import Any

from sio.answers.calls import NO_TOOL
from sio.answers.citations import ASKS_FOR_AN_ITEM
from sio.answers.inference import InferredKind, infer_from_replies
from sio.answers.kinds import ToolKind
from sio.data.task import Task
from sio.prompts.question import Question
from sio.prompts.variant import ShownQuestion, Variant

Replies = Sequence[tuple[str, ShownQuestion]]
"""Each reply's text, with the question as the model was shown it."""


def kind_from_replies(
    task: Task, prompt: Variant, replies: Replies, questions: Sequence[Question]
) -> InferredKind:
    """Chooses the kind, from one prompt's wording, the replies, and the targets of some questions."""
    has_tools = bool(prompt.tools())
    if prompt.question.source.request is not None:
        # An agent is offered its tools in every request, even where it answers from its documents in words.
        calls = sum(ToolKind().extract(text) not in (None, NO_TOOL) for text, _ in replies)
        has_tools = has_tools and 2 * calls > len(replies)
        markers = () if task.positions else _markers_if_picked(prompt, replies)
        if markers:
            return InferredKind("label", markers, "the replies pick one of the items", markers)
    return infer_from_replies(
        prompt=prompt.text(),
        replies=[(text, shown.source.as_shown(shown.item_order)) for text, shown in replies],
        targets=[question.solution for question in questions if question.solution],
        current=task.answer or "text",
        labels=task.labels or (),
        has_tools=has_tools,
    )


def changed_fields(task: Task, inferred: InferredKind) -> dict[str, Any]:
    """Returns the fields of the task that must change for it to have this kind of answer."""
    keeps_labels = tuple(inferred.labels) == (task.labels or ())
    adopts_positions = bool(inferred.positions) and inferred.positions != task.positions
    if inferred.name == task.answer and keeps_labels and not adopts_positions:
        return {}
    fields: dict[str, Any] = {"answer": inferred.name, "kind": "generation"}
    if not keeps_labels:
        fields |= {"labels": inferred.labels or None, "label_numbers": None}
    if inferred.positions:
        fields["positions"] = inferred.positions
    return fields


def _markers_if_picked(prompt: Variant, replies: Replies) -> tuple[str, ...]:
    """Returns the documents' markers if the task is to pick one, so that a bare `2` names a position."""
    longest: tuple[str, ...] = ()
    for text, shown in replies:
        request_list = shown.source.request and shown.source.request.request_list
        if not request_list or text.strip(" .\n") not in request_list.markers:
            return ()
        longest = max(longest, request_list.markers, key=len)
    return longest if ASKS_FOR_AN_ITEM.search(prompt.text()) else ()
