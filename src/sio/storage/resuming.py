"""Decides whether a job may go on from what an earlier command left at the same `--out`.

Unfinished work resumes, and nothing is paid for twice. But a server's model can change behind its name, so
the replies of a finished job never pass for new ones unless the user asks for that with `--reuse`.
"""

from typing import Any, ClassVar, Self

from pydantic import Field

from sio.backends import ModelIdentity
from sio.support.errors import UserError
from sio.support.settings import differences


class JobIdentity(ModelIdentity):
    """All that a job's results depend on: the model, and in subclasses the task and the settings."""

    uncompared: ClassVar[frozenset[str]] = frozenset()
    """Fields that describe the job, but do not make it another."""

    unrecorded: list[str] = Field([], exclude_if=lambda names: not names)
    """Dotted names of the fields whose values the job did not store. They match any value."""

    def changes_from(self, stored: Self, model_only: bool = False) -> str:
        """Says in words how this job differs from the stored one. The text is empty if it does not."""
        fields = set(ModelIdentity.model_fields if model_only else type(self).model_fields)
        fields -= {"unrecorded", *self.uncompared}
        old = stored.model_dump(mode="json", include=fields)
        new = self.model_dump(mode="json", include=fields)
        for name in stored.unrecorded:
            _remove(old, name)
            _remove(new, name)
        return differences(old, new)


def check_resumable(
    out: object, stored: JobIdentity, asked: JobIdentity, finished: bool, reuse: bool
) -> None:
    """Raises a `UserError` unless the job that is `asked` for may use the replies of the `stored` one."""
    other_model = asked.changes_from(stored, model_only=True)
    if other_model:
        raise UserError(
            f"{out} holds another model's replies: {other_model}. Choose another --out, or pass --overwrite."
        )
    if reuse:
        return
    other_settings = asked.changes_from(stored)
    if other_settings:
        raise UserError(
            f"{out} holds another job: {other_settings}. Choose another --out, pass --reuse to keep the "
            "replies that still apply, or pass --overwrite to discard them."
        )
    if finished and asked.server:
        raise UserError(
            f"{out} holds a finished job, and the model behind '{asked.model}' may have changed since. Pass "
            "--overwrite to ask it again, or --reuse to read the stored replies."
        )


def _remove(fields: dict[str, Any] | None, dotted_name: str) -> None:
    name, _, rest = dotted_name.partition(".")
    if fields is None:
        return
    if rest:
        _remove(fields.get(name), rest)
    else:
        fields.pop(name, None)
