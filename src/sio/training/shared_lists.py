"""This module gives several questions one list of items, so that the model reads it once for all of them.

Each question brings the item that holds its answer, which is a distractor for the others. The same list then
has a different answer for each question, so neither a position nor a likely-looking item can explain it.
Where no single item answers, a list is shared only by questions that have those items already.
"""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, zip_longest

from sio.prompts.lists import Item, accepts_any_list, holds_answer, items_of, with_items, without_list
from sio.prompts.orders import shuffled
from sio.prompts.question import Question

_MAX_OPEN_GROUPS = 20
"""How many groups a question tries to join. Where most answers are the same, none would take it anyway."""


@dataclass
class _Group:
    """The questions that share one list."""

    capacity: int
    growth: int = 1
    """The list is this many times as long as the first question's."""
    questions: list[Question] = field(default_factory=list)

    def has_room(self) -> bool:
        return len(self.questions) < self.capacity


def share_lists(
    questions: Sequence[Question],
    per_list: int,
    rng: random.Random,
    unshared: Collection[str] = (),
    growths: Sequence[int] = (1,),
) -> list[Question]:
    """Returns each question once, next to those that share its list. Keys in `unshared` keep their own.

    The lists take each of `growths` in turn. One that is four times as long has four times the questions, so
    a question costs about as many tokens in a list of any length.
    """
    shared: list[Question] = []
    for group in _group_questions(questions, per_list, unshared, growths):
        shared += _with_one_list(group.questions, group.growth, rng)
    return shared


def _group_questions(
    questions: Sequence[Question], per_list: int, unshared: Collection[str], growths: Sequence[int]
) -> list[_Group]:
    groups: list[_Group] = []
    by_items: dict[object, _Group] = {}
    open_groups: list[_Group] = []
    next_growths = cycle(growths)
    for question in questions:
        if question.key in unshared:
            groups.append(_Group(capacity=1, questions=[question]))
        elif question.right_item is None:
            items = tuple(sorted(question.items)) if accepts_any_list(question) else question.key
            if items not in by_items or not by_items[items].has_room():
                by_items[items] = _Group(per_list)
                groups.append(by_items[items])
            by_items[items].questions.append(question)
        else:
            group = next((group for group in open_groups if _can_join(question, group.questions)), None)
            if group is None:
                growth = next(next_growths)
                group = _Group(growth * min(per_list, len(question.items)), growth)
                groups.append(group)
                open_groups.append(group)
            group.questions.append(question)
            open_groups = [group for group in open_groups[-_MAX_OPEN_GROUPS:] if group.has_room()]
    return groups


def _with_one_list(group: Sequence[Question], growth: int, rng: random.Random) -> list[Question]:
    """Gives the questions one list, of their right items and then their others."""
    first = group[0]
    if len(group) == 1:
        return [first]
    if first.right_item is None:
        items = items_of(shuffled(first, rng))
        return [with_items(question, items) for question in group]

    items = [*map(_right_item, group), *_distractors(group, rng)][: growth * len(first.items)]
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
