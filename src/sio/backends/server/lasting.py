"""A server for any number of questions: its replies are kept on disk, and not in memory."""

from collections.abc import Iterable
from typing import Protocol

from sio.backends.server import ServerBackend
from sio.backends.server.journal import Entry, Journal
from sio.prompts.question import Question
from sio.prompts.variant import Prompt

_STUDIED = 2000
"""Warnings about the server are from so many of its first replies."""


class Shelf(Protocol):
    def get(self, key: str) -> str | None: ...
    def put(self, texts: dict[str, str]) -> None: ...
    def first(self, count: int) -> Iterable[str]: ...


class LastingServerBackend(ServerBackend):
    def keep_on(self, shelf: Shelf) -> None:
        self.journal = _Shelved(self.journal.scope, shelf)

    def prompts(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> list[Prompt]:
        if self.journal.answered:  # they only serve to give up on a server that answers nothing
            self._questions.clear()
        return super().prompts(question, count, max_new_tokens, *draw)

    def warnings(self) -> list[str]:
        return [warning for warning in super().warnings() if "Self-Inconsistency" not in warning]


class _Shelved(Journal):
    def __init__(self, scope: str, shelf: Shelf) -> None:
        super().__init__(scope)
        self.shelf = shelf
        for text in shelf.first(_STUDIED):
            super().add(Entry.model_validate_json(text))

    def find(self, request: str) -> Entry | None:
        text = self.shelf.get(request)
        return None if text is None else Entry.model_validate_json(text)

    def add(self, entry: Entry) -> Entry:
        # Too long a prompt cost nothing. And if the server takes no prompt at all, the user must change that.
        if entry.refusal is None or (entry.refusal != "context" and self.answered):
            self.shelf.put({entry.request: entry.model_dump_json(exclude_defaults=True)})
        self.answered |= entry.refusal is None
        return super().add(entry) if len(self._entries) < _STUDIED else entry
