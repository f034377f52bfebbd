"""A user's own kind of answer: a function from a response to its answer."""

import inspect
from collections.abc import Sequence
from contextlib import suppress

from sio.answers.kinds.base import AnswerKind, Grade, ungraded
from sio.answers.kinds.label import read_label
from sio.answers.rankings import MAX_ITEMS
from sio.answers.references import NO_ITEMS, ShownItems
from sio.support import functions
from sio.support.errors import UserError

_ORDER_GIVEN = ShownItems(range(MAX_ITEMS), ())
"""Stands in for a list that is not known, as when a target is read, so that `order[p]` is `p`."""


class FunctionKind(AnswerKind):
    """Calls the user's function, which returns text or None. It reads the targets too.

    A function with a parameter `order` gets the order that was shown, and one with a parameter `shown` gets
    the whole `ShownItems`. Either then returns its answer in item space:

        def cited_passage(response, order):
            position = int(response.strip("[]")) - 1
            return f"[{order[position] + 1}]"
    """

    def __init__(self, name: str, labels: Sequence[str] = ()) -> None:
        super().__init__(labels)
        self.name = name
        function = functions.load(name)
        self._order_parameters: list[str] = []
        with suppress(ValueError):  # a built-in function may have no signature
            _, *others = list(inspect.signature(function).parameters) or [""]
            self._order_parameters = [name for name in others if name in ("order", "shown")]

    def extract(self, response: str) -> str | None:
        return self._call(response, NO_ITEMS)

    def write(self, answer: str, shown: ShownItems = NO_ITEMS) -> str:
        return self.response(shown.to_shown(answer, self.labels))

    def _read(self, text: str, shown: ShownItems, targets: Sequence[str]) -> Grade:
        answer = self._call(text, shown)
        return ungraded(answer) if self._order_parameters else read_label(answer, self.labels, shown, targets)

    def _call(self, response: str, shown: ShownItems) -> str | None:
        shown = shown if shown.order else _ORDER_GIVEN
        available = {"order": shown.order, "shown": shown}
        answer = functions.call(
            self.name, response, **{name: available[name] for name in self._order_parameters}
        )
        if not isinstance(answer, str | None):
            raise UserError(f"The answer function {self.name} must return text or None, not {answer!r}.")
        return answer
