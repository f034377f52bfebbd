"""This module compares a question with its items word by word, to tell which of them it needs."""

import re
from collections.abc import Sequence

from sio.data.task_data import TaskData
from sio.prompts.lists import accepts_any_list, holds_answer, without_list
from sio.prompts.question import Question
from sio.support.errors import UserError

_MIN_WORD_LENGTH = 4
"""Shorter words are mostly articles and prepositions, which any item may have."""
_MIN_WORDS_FROM_SECOND_ITEM = 2
_MAX_MULTI_HOP_SHARE = 0.4
"""Data sets that one item answers measured 25% at most, and those that need two 61% at least."""


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def find_right_item(question: Question) -> int | None:
    """The item that the data names; or else, of those that hold the answer, the most like the question."""
    if not accepts_any_list(question):
        return None
    if question.right_item is not None:
        return question.right_item
    asked = words(without_list(question))
    holders = [index for index, item in enumerate(question.items) if holds_answer(item, question)]
    return max(holders, key=lambda index: len(asked & words(question.items[index])), default=None)


def refuse_multi_hop(data: TaskData) -> None:
    """Stops a run without labels if its questions draw on two items, as the teacher answers from only one."""
    questions = list(filter(accepts_any_list, (*data.train, *data.validation)))
    share = multi_hop_share(questions)
    if share > _MAX_MULTI_HOP_SHARE:
        raise UserError(
            f"In {share:.0%} of the questions of {data.task.name}, the words are spread over two items, so "
            "an answer seems to need both. Without labels the model teaches itself from one item, and would "
            "learn wrong answers. Train with labels, or for consistency alone: sio train sio --no-labels."
        )


def multi_hop_share(questions: Sequence[Question]) -> float:
    """The share of the questions of which a second item matches a real part that the best item lacks."""
    return sum(map(_draws_on_two_items, questions)) / max(1, len(questions))


def _draws_on_two_items(question: Question) -> bool:
    asked = {word for word in words(without_list(question)) if len(word) >= _MIN_WORD_LENGTH}
    matches = [asked & words(item) for item in question.items]
    best = max(matches, key=len, default=set())
    if not best:
        return False
    added = max(len(match - best) for match in matches)
    return added >= min(_MIN_WORDS_FROM_SECOND_ITEM, len(best))
