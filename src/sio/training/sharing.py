"""Lists that several questions share. Each brings the item that holds its answer, which distracts the others.

The list is read once for all of them, and the same list then has a different answer for each question, so
neither a position nor a likely-looking item can explain it.
"""

import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
from scipy.sparse import csr_matrix

from sio.prompts.lists import Item, holds_answer, items_of, relisted, without_list
from sio.prompts.question import Question

_POOL = 2048
"""Companions are sought among this many questions, so the cost is linear in their number."""


def sharing_lists(questions: Sequence[Question], per_list: int, rng: random.Random) -> list[Question]:
    """Each question once, beside those with its list. One with no right item keeps its own list."""
    able = [q for q in questions if q.right_item is not None]
    groups = [[q] for q in questions if q.right_item is None]
    for start in range(0, len(able), _POOL):
        groups += (_with_one_list(own, rng) for own in _companions(able[start : start + _POOL], per_list))
    rng.shuffle(groups)
    return [question for group in groups for question in group]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _support(question: Question) -> Item:
    assert question.right_item is not None
    return Item(question, question.right_item)


def _clashes(item: Item, group: Sequence[Question]) -> bool:
    """Whether it would be a second right item for one of them."""
    return any(item.text == _support(q).text or holds_answer(item.text, q) for q in group)


def _companions(questions: Sequence[Question], per_list: int) -> Iterator[list[Question]]:
    """Questions that share rare words with each other's items. Random ones are too easily told apart."""
    likeness, free = _likeness(questions), np.ones(len(questions), bool)
    for first in filter(free.__getitem__, range(len(questions))):
        chosen, free[first] = [first], False
        untried = free.copy()
        while untried.any() and len(chosen) < min(per_list, len(questions[first].items)):
            nearest = int(np.where(untried, likeness[chosen].sum(0), -1).argmax())
            group, other = [questions[index] for index in chosen], questions[nearest]
            untried[nearest] = False
            if not (_clashes(_support(other), group) or any(_clashes(_support(q), [other]) for q in group)):
                chosen.append(nearest)
                free[nearest] = False
            elif free.sum() - untried.sum() > 20:  # where most answers are the same, the search would be long
                break
        yield [questions[index] for index in chosen]


def _likeness(questions: Sequence[Question]) -> np.ndarray:
    """The share of each question's words, weighted by rarity, that another's item has; and the reverse."""
    asked, held = [words(without_list(q)) for q in questions], [words(_support(q).text) for q in questions]
    counts = Counter(word for pair in zip(asked, held, strict=True) for word in sorted(set.union(*pair)))
    columns = {word: column for column, word in enumerate(counts)}

    def matrix(rows: Sequence[set[str]]) -> csr_matrix:
        cells = [(row, columns[word]) for row, own in enumerate(rows) for word in sorted(own)]
        return csr_matrix(
            (np.ones(len(cells)), np.reshape(cells, (-1, 2)).T.astype(int)), (len(rows), len(columns))
        )

    weighted = matrix(asked).multiply(np.log(len(questions) / np.array(list(counts.values()))) ** 2).tocsr()
    shares = (weighted @ matrix(held).T).toarray() / np.maximum(np.asarray(weighted.sum(1)), 1e-9)
    return shares + shares.T


def _with_one_list(group: Sequence[Question], rng: random.Random) -> list[Question]:
    """As long as the first one's own list. Their other items fill it up."""
    if len(group) < 2:
        return list(group)
    others = zip_longest(*(rng.sample(items_of(q), len(q.items)) for q in group))
    fillers = {item.text: item for turn in others for item in turn if item and not _clashes(item, group)}
    items = [*map(_support, group), *fillers.values()][: len(group[0].items)]
    rng.shuffle(items)
    shared = [relisted(q, items, items.index(_support(q))) for q in group]
    # Where the question comes first nothing is saved, and its own list has the harder distractors.
    half = (len(shared[0].text) - len(without_list(group[0]))) // 2
    return shared if len({question.text[:half] for question in shared}) == 1 else list(group)
