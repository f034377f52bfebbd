"""A ranking or a citation names items by their positions, so its text rightly changes with the order.

This module writes such a gold response in each variant's own numbering.
"""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from sio.answers.citations import cite_as_shown
from sio.answers.references import ShownItems
from sio.data.task_data import TaskData
from sio.inference.positions import has_numbered_items
from sio.inference.recording import shown_items
from sio.model.prompt_encoder import TokenizedQuestion
from sio.prompts.orders import shuffled
from sio.prompts.question import Question
from sio.prompts.variant import ShownQuestion

_THOUGHT_END = "</think>"
_KINDS_THAT_CITE = ("text", "span", "meaning", "json")


def gold_names_positions(data: TaskData, question: Question) -> bool:
    """Whether the gold response ranks or cites the question's items."""
    if question.arrange_gold:
        return True
    if not (question.solution and has_numbered_items(question) and data.task.answer in _KINDS_THAT_CITE):
        return False
    shown = shown_items(ShownQuestion.of(question))
    return bool(data.answer_kind.grade(question.solution, None, shown=shown).citations)


def gold_by_variant(tokenized: TokenizedQuestion) -> list[str]:
    """The gold response to each of the question's prompts."""
    data = tokenized.prompt_encoder.data
    question = tokenized.question
    assert question.solution is not None
    variants = [prompt.variant.question for prompt in tokenized.prompts]
    if question.arrange_gold:
        return [question.arrange_gold(shown.item_order)[1] for shown in variants]
    if gold_names_positions(data, question):
        return [_renumbered(data, question.solution, shown_items(shown)) for shown in variants]
    return [question.solution] * len(variants)


def shuffled_with_citations(data: TaskData, question: Question, rng: Random) -> Question:
    """Shuffles a question's items. What its right answers cite moves with them."""
    moved = shuffled(question, rng)
    if question.arrange_gold or not gold_names_positions(data, question):
        return moved
    assert question.solution is not None
    shown = ShownItems(_order_of(moved.items, question.items), question.items, question.positions)
    solution = _renumbered(data, question.solution, shown)
    return replace(
        moved,
        solution=solution,
        target=question.target and data.answer_kind.extract(solution),
        accepted=tuple(data.answer_kind.write(answer, shown) for answer in question.accepted),
    )


def citing_right_item(data: TaskData, question: Question) -> Question:
    """Renumbers a solution that was written from the right item alone, where that item was the first."""
    if question.right_item is None or not gold_names_positions(data, question):
        return question
    assert question.solution is not None
    order = list(range(1, len(question.items)))
    order.insert(question.right_item, 0)
    return replace(question, solution=_renumbered(data, question.solution, ShownItems(order, question.items)))


def _renumbered(data: TaskData, response: str, shown: ShownItems) -> str:
    if data.task.answer != "json":
        return cite_as_shown(response, shown)
    thought, thought_end, final_text = response.rpartition(_THOUGHT_END)
    answer = data.answer_kind.extract(final_text)
    if answer is not None:
        final_text = data.answer_kind.write(answer, shown)
    return cite_as_shown(thought, shown) + thought_end + final_text


def _order_of(moved: Sequence[str], given: Sequence[str]) -> list[int]:
    """For each moved item, its index among the given ones. Items with equal text keep their order."""
    indices: dict[str, list[int]] = {}
    for index, item in enumerate(given):
        indices.setdefault(item, []).append(index)
    return [indices[item].pop(0) for item in moved]
