"""Gives a question another list than its row has: one of its items alone, or items from other rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sio.answers.spans import contains, normalise
from sio.prompts.question import Question
from sio.support.errors import UserError


class Item(NamedTuple):
    """One item of a question's list."""

    owner: Question
    place: int
    """Its index in that list."""

    @property
    def text(self) -> str:
        return self.owner.items[self.place]


def items_of(question: Question) -> list[Item]:
    return [Item(question, index) for index in range(len(question.items))]


def with_items(question: Question, items: Sequence[Item], right_item: int | None = None) -> Question:
    """Returns the question with these items as its list. It keeps its key, and so its split."""
    write = question.write
    assert write is not None
    values = tuple(item.owner.values[item.place] for item in items)
    return replace(
        question,
        text=write(values),
        items=tuple(item.text for item in items),
        values=values,
        arrange=lambda order: write([values[index] for index in order]),
        arrange_gold=None,
        right_item=right_item,
        origin=question.key,
    )


def without_list(question: Question) -> str:
    """Returns the question's text with an empty list."""
    assert question.write is not None
    return question.write(())


def accepts_any_list(question: Question) -> bool:
    """False if the template relies on the list's length, or if the list is the whole question."""
    try:
        return question.write is not None and bool(without_list(question))
    except UserError:
        return False


def holds_answer(text: str, question: Question) -> bool:
    """Whether `text` contains an accepted answer, as whole words."""
    answers = filter(None, (question.target or question.solution, *question.accepted))
    return any(contains(normalise(text), normalise(answer)) for answer in answers)
