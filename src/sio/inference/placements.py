"""Placements: remedies that ask once, with a list put in another order or cut short.

The order given is taken as a retriever's ranking, with the best item first. An audit, a prediction and a live
request all place a list with the functions here.
"""

from collections.abc import Sequence
from dataclasses import replace

from sio.data.task import Task
from sio.inference.recording import Case
from sio.inference.remedies import canonical_order, order_may_inform
from sio.inference.runner import Runner
from sio.logs import RequestList
from sio.prompts.lists import accepts_any_list, items_of, with_items
from sio.prompts.logged import LoggedPrompt
from sio.prompts.orders import allowed_order
from sio.prompts.question import Question
from sio.prompts.variant import ShownQuestion, Variant
from sio.storage.remedy import Placement

TOP_ITEMS = 3


def placed_order(placement: Placement, items: Sequence[str]) -> list[int]:
    """Returns the index of the item that stands at each position. `top_3` keeps the order given.

    >>> placed_order("best_at_ends", "abcde")
    [0, 2, 4, 3, 1]
    """
    given = list(range(len(items)))
    if placement == "canonical":
        return canonical_order(items)
    if placement == "best_last":
        return given[::-1]
    if placement == "best_at_ends":
        # As in LongContextReorder, the items go to either side of the worst in turn, starting on its right.
        worst_first = given[::-1]
        return worst_first[::2][::-1] + worst_first[1::2]
    return given


def has_ranked_passages(task: Task, question: Question) -> bool:
    """Whether the question's list is one that a retriever may have ranked: no tools, options or responses."""
    if question.request is not None:
        request_list = question.request.request_list
        return request_list is not None and request_list.name == "documents" and not question.positions
    return order_may_inform(task) and bool(question.items) and not question.tools


def kept_list(request_list: RequestList, placement: Placement, answer_kind: str | None) -> RequestList:
    """Returns a request's list without the items that the placement drops, or whole if it cannot be cut."""
    if not _drops_items(placement, request_list.items, answer_kind):
        return request_list
    return request_list.shortened(TOP_ITEMS) or request_list


def kept_question(question: Question, placement: Placement, task: Task) -> Question:
    """Returns the question without the items that the placement drops, or whole if it cannot be cut.

    The items that stay keep their numbers, so citations need no renumbering.
    """
    if not (_drops_items(placement, question.items, task.answer) and has_ranked_passages(task, question)):
        return question
    right_item = question.right_item if question.right_item in range(TOP_ITEMS) else None
    if question.request is None:
        if not accepts_any_list(question):
            return question
        return with_items(question, items_of(question)[:TOP_ITEMS], right_item)

    assert question.request.request_list is not None
    kept = kept_list(question.request.request_list, placement, task.answer)
    request = LoggedPrompt(kept.body, kept)
    return replace(question, items=kept.items, request=request, right_item=right_item, origin=question.key)


def placed_case(runner: Runner, case: Case, placement: Placement) -> Case:
    """Returns a case whose one prompt is the first of `case`, with its list placed."""
    task = runner.data.task
    given = case.prompts[0]
    if placement == "canonical":
        variant = _canonical_variant(given.variant, task)
    elif has_ranked_passages(task, case.question):
        question = kept_question(case.question, placement, task)
        shown = ShownQuestion.of(question).arranged(placed_order(placement, question.items))
        variant = replace(given.variant, question=shown)
    else:
        variant = given.variant
    # Another order can be a token longer, and so no longer fit a local model's context.
    prompt = runner.backend.prompt(variant, runner.config.max_new_tokens) or given
    return Case(prompt.variant.question.source, [prompt], case.cluster)


def _drops_items(placement: Placement, items: Sequence[str], answer_kind: str | None) -> bool:
    """A ranking must rank every item, so its list is never cut."""
    return placement == "top_3" and len(items) > TOP_ITEMS and answer_kind != "ranking"


def _canonical_variant(variant: Variant, task: Task) -> Variant:
    """Sorts each list that the task reorders."""
    question = variant.question.source
    texts = question.items or question.options
    if texts and ("items" if question.items else "options") in task.noise:
        order = allowed_order(question, placed_order("canonical", texts))
        variant = replace(variant, question=variant.question.arranged(order))
    if "order" in task.noise:
        order = placed_order("canonical", [shown.text + shown.response for shown in variant.demonstrations])
        demonstrations = tuple(variant.demonstrations[index] for index in order)
        variant = replace(variant, demonstrations=demonstrations, order=tuple(order))
    return variant
