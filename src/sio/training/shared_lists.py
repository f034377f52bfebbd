"""Lists that several questions share. Each brings the item that holds its answer, which distracts the others.

The list is read once for all of them, and the same list then has a different answer for each question, so
neither a position nor a likely-looking item can explain it. Where no one item answers, a list is shared by
the questions that have it already.
"""

import random
from collections.abc import Sequence
from itertools import zip_longest

from sio.prompts.lists import Item, accepts_any_list, holds_answer, items_of, with_items, without_list
from sio.prompts.orders import shuffled
from sio.prompts.question import Question

_TRIES = 20
"""Of lists with room. Where most answers are the same, a longer search would find none either."""


def sharing_lists(questions: Sequence[Question], per_list: int, rng: random.Random) -> list[Question]:
    """Each question once, beside those with its list. One with no right item keeps its own items."""
    groups: list[list[Question]] = []
    by_items: dict[object, list[Question]] = {}
    with_room: list[list[Question]] = []
    for question in questions:
        if question.right_item is None:
            items = tuple(sorted(question.items)) if accepts_any_list(question) else question.key
            if len(by_items.get(items, ())) in (0, per_list):
                by_items[items] = []
                groups.append(by_items[items])
            by_items[items].append(question)
            continue
        group = next((own for own in with_room[-_TRIES:] if _fits(question, own)), [])
        if not group:
            groups.append(group)
            with_room.append(group)
        group.append(question)
        with_room = [own for own in with_room[-_TRIES:] if len(own) < min(per_list, len(own[0].items))]
    return [question for group in groups for question in _with_one_list(group, rng)]


def _right_item(question: Question) -> Item:
    assert question.right_item is not None
    return Item(question, question.right_item)


def _clashes(item: Item, group: Sequence[Question]) -> bool:
    """Whether it would be a second right item for one of them."""
    return any(item.text == _right_item(q).text or holds_answer(item.text, q) for q in group)


def _fits(question: Question, group: Sequence[Question]) -> bool:
    theirs = (_clashes(_right_item(other), [question]) for other in group)
    return not (_clashes(_right_item(question), group) or any(theirs))


def _with_one_list(group: Sequence[Question], rng: random.Random) -> list[Question]:
    """As long as the first one's own list. Their other items fill it up."""
    if len(group) < 2:
        return list(group)
    if group[0].right_item is None:
        own = items_of(shuffled(group[0], rng))
        return [with_items(question, own) for question in group]
    others = zip_longest(*(rng.sample(items_of(q), len(q.items)) for q in group))
    fillers = {item.text: item for turn in others for item in turn if item and not _clashes(item, group)}
    items = [*map(_right_item, group), *fillers.values()][: len(group[0].items)]
    rng.shuffle(items)
    shared = [with_items(q, items, items.index(_right_item(q))) for q in group]
    # Where the question comes first nothing is saved, and its own list has the harder distractors.
    half = (len(shared[0].text) - len(without_list(group[0]))) // 2
    return shared if len({question.text[:half] for question in shared}) == 1 else list(group)
