"""The response cache: all that a model has said during a job, so that nothing is paid for twice.

It is one SQLite file. `responses` maps the digest of a request to the raw reply as JSON, and `metadata`
holds what the job knows about itself. Every write survives a kill.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from sio.backends import Refusal
from sio.storage import FORMAT, check_format, migrations
from sio.support.errors import UserError
from sio.support.files import writing

_PRAGMAS = ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL")


class JsonTable:
    """JSON values by key. Several threads may use one."""

    def __init__(self, database: sqlite3.Connection, name: str, lock: Lock) -> None:
        self._database = database
        self._name = name
        self._lock = lock
        self._execute(f"CREATE TABLE IF NOT EXISTS {name} (key TEXT PRIMARY KEY, value TEXT)")

    def get(self, key: str) -> Any:
        """Returns the value, or None if there is none."""
        rows = self._execute(f"SELECT value FROM {self._name} WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else None

    def update(self, values: Mapping[str, Any]) -> None:
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        with self._lock, self._database:
            self._database.executemany(f"REPLACE INTO {self._name} VALUES (?, ?)", rows)

    def is_empty(self) -> bool:
        return not self._execute(f"SELECT 1 FROM {self._name} LIMIT 1")

    def clear(self) -> None:
        self._execute(f"DELETE FROM {self._name}")

    def _execute(self, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
        with self._lock, self._database:
            return self._database.execute(statement, parameters).fetchall()


class ResponseCache:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        lock = Lock()
        self.database = database
        self.responses = JsonTable(database, "responses", lock)
        self.metadata = JsonTable(database, "metadata", lock)
        self.held_refusals: dict[str, Any] = {}
        """Refusals that last for this command only. See `add_reply`."""
        check_format(path, self.metadata.get("format") or FORMAT)
        migrations.upgrade_prediction_cache(database, self.responses.update, self.metadata.update)
        self.metadata.update({"format": FORMAT})

    def add_reply(self, key: str, reply: Mapping[str, Any], refusal: Refusal | None) -> None:
        """Stores a reply, unless it is a refusal that the user is likely to put right before the next try.

        A prompt that was too long cost nothing, and the server may have more room by then, or have got over
        its error. A filter that has let nothing through yet may be objecting to the instruction.
        """
        if refusal in ("context", "error") or (refusal == "filter" and self.responses.is_empty()):
            self.held_refusals[key] = reply
        else:
            self.responses.update({key: reply})

    @property
    def finished(self) -> bool:
        """Whether the job that filled the cache ran to its end."""
        return bool(self.metadata.get("finished"))

    def mark_finished(self) -> None:
        self.metadata.update({"finished": True})

    @property
    def was_capped(self) -> bool:
        """Whether a cap on calls has cut the job short. Its figures were written, but it may go on."""
        return bool(self.metadata.get("capped"))

    def mark_capped(self) -> None:
        self.metadata.update({"capped": True})

    def clear(self) -> None:
        self.responses.clear()
        self.metadata.update({"finished": False, "capped": False, "token_limits": []})

    def lower_token_limits(self, limit: int) -> list[int]:
        """Notes that replies are being asked for under `limit`, and returns the lower limits used before."""
        limits = self.metadata.get("token_limits") or []
        if limit not in limits:
            self.metadata.update({"token_limits": [*limits, limit]})
        return [earlier for earlier in limits if earlier < limit]


@contextmanager
def open_cache(path: Path | None) -> Iterator[ResponseCache]:
    """Opens the cache at `path`, or a temporary one, and keeps other processes out of it."""
    if path is not None:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path or "", timeout=0, check_same_thread=False)) as database:
            for pragma in _PRAGMAS:
                database.execute(f"PRAGMA {pragma}")
            cache = ResponseCache(database, path or Path())
            try:
                yield cache
            finally:
                is_unused = cache.responses.is_empty() and cache.metadata.get("identity") is None
                if path is not None and is_unused:
                    database.close()
                    path.unlink()
    except sqlite3.Error as error:
        if "locked" in str(error):
            raise UserError(f"Another sio process is writing to {path}.") from None
        message = f"Cannot keep the responses in {path or 'a temporary file'}: {error}."
        if type(error) is sqlite3.DatabaseError:  # its subclasses are for faults such as a full disk
            message += " Delete it to start again."
        raise UserError(message) from None
