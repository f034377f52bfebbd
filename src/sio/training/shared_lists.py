"""This module gives several questions one list of items, so that the model reads it once for all of them.

Each question brings the item that holds its answer, which is a distractor for the others. The same list then
has a different answer for each question, so neither a position nor a likely-looking item can explain it.
Where no single item answers, a list is shared only by questions that have those items already.
"""

import random
from collections.abc import Collection, Sequence
from itertools import chain, zip_longest

from sio.prompts.lists import Item, accepts_any_list, holds_answer, items_of, with_items, without_list
from sio.prompts.orders import shuffled
from sio.prompts.question import Question

_MAX_OPEN_GROUPS = 20
"""How many groups a question tries to join. Where most answers are the same, none would take it anyway."""


def share_lists(
    questions: Sequence[Question], per_list: int, rng: random.Random, unshared: Collection[str] = ()
) -> list[Question]:
    """Returns each question once, next to those that share its list. Keys in `unshared` keep their own."""
    shared: list[Question] = []
    for group in _group_questions(questions, per_list, unshared):
        shared += _with_one_list(group, rng)
    return shared


def _group_questions(
    questions: Sequence[Question], per_list: int, unshared: Collection[str]
) -> list[list[Question]]:
    groups: list[list[Question]] = []
    by_items: dict[object, list[Question]] = {}
    open_groups: list[list[Question]] = []

    def has_room(group: list[Question]) -> bool:
        return len(group) < min(per_list, len(group[0].items))

    for question in questions:
        if question.key in unshared:
            groups.append([question])
        elif question.right_item is None:
            items = tuple(sorted(question.items)) if accepts_any_list(question) else question.key
            if items not in by_items or len(by_items[items]) == per_list:
                by_items[items] = []
                groups.append(by_items[items])
            by_items[items].append(question)
        else:
            group = next((group for group in open_groups if _can_join(question, group)), [])
            if not group:
                groups.append(group)
                open_groups.append(group)
            group.append(question)
            open_groups = list(filter(has_room, open_groups[-_MAX_OPEN_GROUPS:]))
    return groups


def _with_one_list(group: Sequence[Question], rng: random.Random) -> list[Question]:
    """Gives the questions a list as long as the first one's: their right items, and then their others."""
    first = group[0]
    if len(group) == 1:
        return [first]
    if first.right_item is None:
        items = items_of(shuffled(first, rng))
        return [with_items(question, items) for question in group]

    items = [*map(_right_item, group), *_distractors(group, rng)][: len(first.items)]
    rng.shuffle(items)
    shared = [with_items(question, items, items.index(_right_item(question))) for question in group]
    # A question that comes before its list saves nothing by sharing, and its own distractors are harder.
    half_of_list = (len(shared[0].text) - len(without_list(first))) // 2
    list_comes_first = len({question.text[:half_of_list] for question in shared}) == 1
    return shared if list_comes_first else list(group)


def _distractors(group: Sequence[Question], rng: random.Random) -> list[Item]:
    """The distinct items that answer none of the questions, taken from each question in turn."""
    by_question = [rng.sample(items_of(question), len(question.items)) for question in group]
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_question)))
    return list({item.text: item for item in in_turn if not _answers_any(item, group)}.values())


def _can_join(question: Question, group: Sequence[Question]) -> bool:
    """Whether every question would still have exactly one right item."""
    if _answers_any(_right_item(question), group):
        return False
    return not any(_answers_any(_right_item(member), [question]) for member in group)


def _answers_any(item: Item, questions: Sequence[Question]) -> bool:
    return any(
        item.text == _right_item(question).text or holds_answer(item.text, question) for question in questions
    )


def _right_item(question: Question) -> Item:
    assert question.right_item is not None
    return Item(question, question.right_item)
