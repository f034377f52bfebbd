"""Each reply as it arrives, so that none is paid for twice; and what the replies show about the server."""

from contextlib import suppress
from pathlib import Path
from threading import Lock

from pydantic import BaseModel, ValidationError

from sio.backends import Reply
from sio.backends.server.rejection import Refusal
from sio.backends.server.truncation import PromptSize, truncated
from sio.support.files import append_jsonl, writing


class Entry(BaseModel):
    """A line of the file. It holds nothing of the address or of an error, where a key might be."""

    scope: str
    request: str
    question: str
    text: str = ""
    finished: bool = True
    refusal: Refusal | None = None
    probabilities: dict[str, float] | None = None
    top: int = 0
    """How many tokens the server gave log-probs for, at each step."""
    dropped: list[str] = []
    thought: bool = False
    """Whether the model thought, though asked not to."""
    size: PromptSize | None = None

    @property
    def reply(self) -> Reply:
        return Reply(self.text, self.finished, None, self.refusal is not None, self.probabilities)


class Journal:
    def __init__(self, scope: str) -> None:
        """`scope` stands for the server, model and task. A folder with no records may pass to another."""
        self.scope, self.answered = scope, False
        self._entries: dict[str, Entry] = {}
        self._file: Path | None = None
        self._lock = Lock()

    def open(self, file: Path) -> None:
        with writing(file), file.open("a+b") as stream:
            stream.seek(0)
            *lines, last = stream.read().split(b"\n")
            if last:  # torn by a crash
                stream.write(b"\n")
        for line in (*lines, last):
            with suppress(ValidationError):
                if (entry := Entry.model_validate_json(line)).scope == self.scope:
                    self.add(entry)
        if not self.answered:  # the user has been told to put that right
            self._entries.clear()
        self._file = file

    def find(self, request: str) -> Entry | None:
        """A prompt that was too long cost nothing, and the server may have more room by now."""
        entry = self._entries.get(request)
        return entry if entry and entry.refusal != "context" else None

    def add(self, entry: Entry) -> Entry:
        with self._lock:
            if self._file:
                append_jsonl(self._file, [entry.model_dump(exclude_defaults=True)])
            self._entries[entry.request] = entry
            self.answered |= entry.refusal is None
        return entry

    def warnings(self) -> list[str]:
        entries = list(self._entries.values())
        heard = [entry for entry in entries if entry.refusal is None]
        warnings = [_about_probabilities(heard)]
        if too_long := sum(entry.refusal == "context" for entry in entries):
            warnings.append(
                f"{too_long} requests did not fit the server's context. Raise that, or lower --shots."
            )
        if cut := truncated([entry.size for entry in heard if entry.size]):
            warnings.append(
                f"By its own count of tokens, the server dropped part of the prompt on {len(cut)} questions, "
                "so their variants differ in more than order. Raise its context length, or lower --shots."
            )
        if thought := sum(entry.thought for entry in heard):
            warnings.append(
                f"The model thought in {thought} responses, though thinking is off, and that uses up "
                "--max-new-tokens. Turn it off in the server, or set `thinking = true` in a task file."
            )
        if dropped := sorted({name for entry in heard for name in entry.dropped}):
            warnings.append(
                f"The server refused {', '.join(dropped)}, so its own defaults applied."
                + " Answers may then differ by sampling alone." * ("temperature" in dropped)
            )
        return warnings


def _about_probabilities(entries: list[Entry]) -> str:
    tops = [entry.top for entry in entries if entry.probabilities]
    if not tops:
        return "A server does not give its whole distribution, so Self-Inconsistency is unavailable."
    unclear = len(entries) - len(tops)
    return (
        f"Label probabilities and Self-Inconsistency are from the server's top {max(tops)} tokens. "
        "A label that is not among them counts as 0."
    ) + f" {unclear} of {len(entries)} replies have none: they do not tell the labels apart." * bool(unclear)
