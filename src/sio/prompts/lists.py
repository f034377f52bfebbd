"""A question with a list other than its own: one of its items alone, or items from other rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sio.answers.spans import contains, normalise
from sio.prompts.question import Question
from sio.support.errors import UserError


class Item(NamedTuple):
    owner: Question
    place: int

    @property
    def text(self) -> str:
        return self.owner.items[self.place]


def items_of(question: Question) -> list[Item]:
    return [Item(question, place) for place in range(len(question.items))]


def with_items(question: Question, items: Sequence[Item], right_item: int | None = None) -> Question:
    write, values = question.write, tuple(item.owner.values[item.place] for item in items)
    assert write is not None
    return replace(
        question,
        text=write(values),
        items=tuple(item.text for item in items),
        values=values,
        arrange=lambda order: write([values[index] for index in order]),
        right_item=right_item,
        origin=question.key,
    )


def without_list(question: Question) -> str:
    assert question.write is not None
    return question.write(())


def accepts_any_list(question: Question) -> bool:
    """A template may count on the list's length, and a list may be all that is asked."""
    try:
        return question.write is not None and bool(without_list(question))
    except UserError:
        return False


def holds_answer(text: str, question: Question) -> bool:
    """Whether `text` has an accepted answer in it, as whole words."""
    answers = filter(None, (question.target or question.solution, *question.accepted))
    return any(contains(normalise(text), normalise(answer)) for answer in answers)
