"""The hidden file beside a prediction's output, which holds all that the model has said so far."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from sio.backends import ModelIdentity
from sio.storage import FORMAT, check_format
from sio.support.errors import UserError
from sio.support.files import file_digest, writing
from sio.support.settings import differences

_ANY = "any"


class PredictionIdentity(ModelIdentity):
    """All that a question's responses depend on."""

    data: str
    task: dict[str, Any]
    prompt: str
    """A digest of the demonstrations, the prompt file and the user's functions."""
    variants: int | None
    max_new_tokens: int
    seed: int


class Shelf:
    """Texts by key. What `put` has taken survives a kill."""

    def __init__(self, database: sqlite3.Connection, table: str, lock: Lock) -> None:
        self._database, self._table, self._lock = database, table, lock
        self._run("CREATE TABLE IF NOT EXISTS {} (key TEXT PRIMARY KEY, text TEXT)")

    def get(self, key: str) -> str | None:
        return next(iter(self._run("SELECT text FROM {} WHERE key = ?", key)), None)

    def put(self, texts: dict[str, str]) -> None:
        with self._lock, self._database:
            self._database.executemany(f"REPLACE INTO {self._table} VALUES (?, ?)", texts.items())

    def first(self, count: int) -> Sequence[str]:
        return self._run("SELECT text FROM {} ORDER BY rowid LIMIT ?", count)

    def clear(self) -> None:
        self._run("DELETE FROM {}")

    def _run(self, statement: str, *values: object) -> list[str]:
        with self._lock, self._database:
            return [text for (text,) in self._database.execute(statement.format(self._table), values)]


class Responses:
    def __init__(self, database: sqlite3.Connection, out: Path | None) -> None:
        self.out, lock = out, Lock()
        self.facts, self.questions, self.requests = (
            Shelf(database, table, lock) for table in ("facts", "questions", "requests")
        )

    def identity(self) -> PredictionIdentity | None:
        if (text := self.facts.get("identity")) is None:
            return None
        check_format(Path(self.out or ""), int(self.facts.get("format") or FORMAT))
        return PredictionIdentity.model_validate_json(text)

    def begin(self, identity: PredictionIdentity, overwrite: bool) -> None:
        """Keeps the responses of this very model and prompt, and refuses to replace another's unasked."""
        stored, file = self.identity(), self._file()
        changed = stored and differences(*(own.model_dump(mode="json") for own in (stored, identity)))
        unfinished = not self.facts.get("finished") and (self.questions.first(1) or self.requests.first(1))
        advice = "Choose another --out, or pass --overwrite."
        if changed and (file or unfinished) and not overwrite:
            verb = "begun" if unfinished else "written"
            raise UserError(f"{self.out} was {verb} with another model, prompt or file: {changed}. {advice}")
        if file and not overwrite and self.facts.get("file") not in (file, _ANY):
            raise UserError(f"{self.out} exists, and is not as sio wrote it. {advice}")
        if changed or (overwrite and not unfinished):
            self.questions.clear()
            self.requests.clear()
        facts = {"format": str(FORMAT), "identity": identity.model_dump_json(), "file": file, "finished": ""}
        self.facts.put(facts)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.facts.put({"file": _ANY})
        yield
        self.facts.put({"file": self._file(), "finished": "yes"})

    def _file(self) -> str:
        return file_digest(self.out) if self.out and self.out.exists() else ""


@contextmanager
def responses_for(out: Path | None) -> Iterator[Responses]:
    """Keeps a second process out. Without `out` they are in a temporary file."""
    path = "" if out is None else out.with_name(f".{out.name}.sio")
    if out is not None:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0, check_same_thread=False)) as database:
            for setting in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL"):
                database.execute(f"PRAGMA {setting}")
            responses = Responses(database, out)
            try:
                yield responses
            finally:
                if path and responses.facts.get("identity") is None:  # it was refused before it began
                    database.close()
                    Path(path).unlink()
    except sqlite3.Error as error:
        if "locked" in str(error):
            raise UserError(f"Another sio process is writing to {out}.") from None
        damaged = " Delete it to start again." * (type(error) is sqlite3.DatabaseError)
        raise UserError(
            f"Cannot keep the responses in {path or 'a temporary file'}: {error}.{damaged}"
        ) from None
