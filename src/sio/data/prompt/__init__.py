"""`--prompt` takes the prompt that a user sends in production, as a messages array or a request body."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from sio.data.prompt.request import ChatRequest, read_request
from sio.prompts.message_template import MessageTemplate, text_of
from sio.support.errors import UserError
from sio.support.files import parse_json, read_text, user_path
from sio.support.progress import log
from sio.support.settings import Settings

MAX_BYTES = 32 * 2**20


class PromptFile(Settings):
    """A prompt file with its content, so that a stored task no longer needs the file."""

    file: str | None = None
    content: Any

    @classmethod
    def load(cls, value: Any) -> Self:
        """Takes a path, the JSON content itself, or the form in which a task stores its prompt."""
        if isinstance(value, cls):
            return value
        if isinstance(value, Mapping) and "content" in value and value.keys() <= {"file", "content"}:
            return cls.parse(value)
        if not isinstance(value, str | Path):
            return cls.parse({"content": value})
        path = user_path(value)
        try:
            size = path.stat().st_size if path.is_file() else None
        except (OSError, ValueError):  # it is the prompt's text, and too long for a file name
            size = None
        if size is None:
            raise UserError(f"There is no file {str(path)[:200]}. --prompt takes a JSON file of messages.")
        if size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a prompt.")
        return cls.parse({"file": str(path.resolve()), "content": parse_json(read_text(path), path.name)})

    @model_validator(mode="after")
    def _check_readable(self) -> Self:
        _ = self.request
        return self

    def __hash__(self) -> int:
        return hash(self.file)

    @property
    def name(self) -> str:
        return Path(self.file).name if self.file else "the prompt"

    @cached_property
    def request(self) -> ChatRequest:
        return read_request(self.name, self.content)

    @property
    def script(self) -> MessageTemplate:
        return self.request.script

    @property
    def answers(self) -> list[str]:
        """The answers of its demonstrations."""
        return [text_of(self.script.messages[index + 1]).strip() for index in self.script.pairs]

    @property
    def instructions(self) -> str:
        """All of its text but the demonstrations."""
        return "\n".join([*map(text_of, self.script.fixed), self.request.template or ""])

    @property
    def notes(self) -> list[str]:
        """Sentences that tell the user what becomes of the request's model and sampling settings."""
        notes = []
        if self.request.model:
            notes.append(f"--model takes the place of the request's own model, {self.request.model}.")
        if self.request.sampling:
            settings = ", ".join(f"{name} {value}" for name, value in self.request.sampling.items())
            notes.append(f"The request sets {settings}. Scoring labels on a local model uses neither.")
        return notes

    def unused(self, served: bool) -> list[str]:
        """Returns a warning if fields of the request have no effect on a server, or on a local model."""
        names = list(self.request.not_sent)
        if not served:
            names += self.request.server_only_fields
        if not names:
            return []
        effect = "are not sent to the server" if served else "have no effect on a local model here"
        return [f"These fields of {self.name} {effect}: {', '.join(names)}."]

    def changed(self) -> list[str]:
        """Returns a warning if the file now holds something else."""
        if not self.file or not Path(self.file).is_file():
            return []
        try:
            if self.load(self.file) == self:
                return []
        except UserError:
            pass
        return [
            f"{self.file} has changed since the run, so the run's stored prompt is used. To use the file as "
            "it is now, name it with --prompt."
        ]


def prompt_for_resume(requested: Any, stored: Iterable[PromptFile | None]) -> PromptFile | None:
    """Loads the requested prompt. A stored one is used if it has the same content, or if its file is gone."""
    if requested is None:
        return None
    stored_prompts = list(filter(None, stored))
    if stored_prompts and isinstance(requested, str | Path) and not user_path(requested).exists():
        for prompt in stored_prompts:
            if prompt.file == str(user_path(requested).resolve()):
                log.warning("%s is gone, so the copy that --out holds is used.", requested)
                return prompt
    loaded = PromptFile.load(requested)
    return next((prompt for prompt in stored_prompts if prompt.content == loaded.content), loaded)
