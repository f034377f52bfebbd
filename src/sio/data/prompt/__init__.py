"""`--prompt`: the prompt that a user sends in production, as a messages array or a request body."""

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
    """It holds the file's content, so a stored task needs the file no more."""

    file: str | None = None
    content: Any

    @classmethod
    def load(cls, value: Any) -> Self:
        """From a path, the content itself, or what a stored task holds."""
        if isinstance(value, cls):
            return value
        if isinstance(value, Mapping) and "content" in value and value.keys() <= {"file", "content"}:
            return cls.parse(value)
        if not isinstance(value, str | Path):
            return cls.parse({"content": value})
        path = user_path(value)
        try:
            size = path.stat().st_size if path.is_file() else None
        except (OSError, ValueError):  # the prompt's own text is too long for a name
            size = None
        if size is None:
            raise UserError(f"There is no file {str(path)[:200]}. --prompt takes a JSON file of messages.")
        if size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a prompt.")
        return cls.parse({"file": str(path.resolve()), "content": parse_json(read_text(path), path.name)})

    @model_validator(mode="after")
    def _readable(self) -> Self:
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
        """The demonstrations'."""
        return [text_of(self.script.messages[index + 1]).strip() for index in self.script.pairs]

    @property
    def wording(self) -> str:
        """Its system text, and whatever else is the same in every variant."""
        return "\n".join([*map(text_of, self.script.fixed), self.request.template or ""])

    @property
    def notes(self) -> list[str]:
        request, model = self.request, self.request.model
        sampling = ", ".join(f"{name} {value}" for name, value in request.sampling.items())
        return [
            *[f"--model takes the place of the request's own model, {model}."] * bool(model),
            *[f"The request sets {sampling}. Scoring labels on a local model uses neither."] * bool(sampling),
        ]

    def unused(self, served: bool) -> list[str]:
        """The warning for the request's fields that have no effect here."""
        names = [*self.request.not_sent, *(() if served else self.request.for_servers)]
        where = "are not sent to the server" if served else "have no effect on a local model here"
        return [f"These fields of {self.name} {where}: {', '.join(names)}."] * bool(names)

    def changed(self) -> list[str]:
        """The warning, if its file now holds something else."""
        try:
            same = not (self.file and Path(self.file).is_file()) or self.load(self.file) == self
        except UserError:
            same = False
        return [
            f"{self.file} has changed since the run, whose own prompt is used. To use the file as it is "
            "now, name it with --prompt."
        ] * (not same)


def resumed(asked: Any, held: Iterable[PromptFile | None]) -> PromptFile | None:
    """The prompt asked for: a folder's own, if it has the same content or its file is gone."""
    if asked is None:
        return None
    own = list(filter(None, held))
    if own and isinstance(asked, str | Path) and not user_path(asked).exists():
        for prompt in own:
            if prompt.file == str(user_path(asked).resolve()):
                log.warning("%s is gone, so the copy that --out holds is used.", asked)
                return prompt
    new = PromptFile.load(asked)
    return next((prompt for prompt in own if prompt.content == new.content), new)
