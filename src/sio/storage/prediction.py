"""A prediction's output file, and the hidden response cache beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sio.storage.cache import ResponseCache, open_cache
from sio.storage.resuming import JobIdentity, check_resumable
from sio.support.errors import UserError
from sio.support.files import file_digest, writing

_ADVICE = "Choose another --out, or pass --overwrite."


class PredictionIdentity(JobIdentity):
    """All that a prediction's replies depend on."""

    data: str
    task: dict[str, Any]
    prompt: str
    """A digest of the demonstrations, the prompt file and the user's functions."""
    variants: int | None
    max_new_tokens: int
    seed: int
    redraw: bool = False


class PredictionOutput:
    """Guards the output file, so that nothing a person has put in it is ever replaced unasked."""

    def __init__(self, path: Path | None, cache: ResponseCache) -> None:
        self.path = path
        self.cache = cache
        self._digest_at_start = self._digest()

    def identity(self) -> PredictionIdentity | None:
        fields = self.cache.metadata.get("identity")
        return None if fields is None else PredictionIdentity.model_validate(fields)

    def claim(self, identity: PredictionIdentity, rows: int, *, reuse: bool, overwrite: bool) -> None:
        """Checks that this job may write the output, and discards the replies that it may not use."""
        exists = self._digest_at_start is not None
        if exists and not overwrite:
            self._check_replaceable(rows)

        stored = self.identity()
        # With its output deleted, a finished job leaves nothing for another model to replace.
        is_abandoned = stored and self.cache.finished and not exists and identity.changes_from(stored, True)
        if (overwrite and not reuse) or is_abandoned:
            self.cache.clear()
        elif stored and (exists or not self.cache.responses.is_empty()):
            # A higher token limit only finishes the replies that were cut off.
            stored.max_new_tokens = max(stored.max_new_tokens, identity.max_new_tokens)
            check_resumable(self.path, stored, identity, self.cache.finished, reuse)
        self.cache.metadata.update({"identity": identity.model_dump(mode="json")})

    @contextmanager
    def replacing(self, rows: int) -> Iterator[Path]:
        """Yields a path to write the answers to. That file then takes the output's place."""
        assert self.path is not None
        draft = self.path.with_name(f".{self.path.stem}.draft{self.path.suffix}")
        try:
            yield draft
            # Both are sio's own, so a kill on either side of the rename leaves a file that it knows.
            known = self.cache.metadata.get("output_digests") or []
            kept = [digest for digest in known if digest == self._digest_at_start]
            self.cache.metadata.update({"output_digests": [*kept, file_digest(draft)]})
            if self._digest() not in (None, self._digest_at_start):
                raise UserError(
                    f"{self.path} was changed while sio was running, so it is left as it is. Move it away "
                    "and run the same command again: the replies are kept."
                )
            with writing(self.path):
                draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        self.cache.metadata.update({"output_rows": rows})
        self.cache.mark_finished()

    def _check_replaceable(self, rows: int) -> None:
        if self._digest_at_start not in (self.cache.metadata.get("output_digests") or []):
            raise UserError(f"{self.path} exists, and is not as sio wrote it. {_ADVICE}")
        written_rows = self.cache.metadata.get("output_rows") or 0
        if rows < written_rows:
            raise UserError(
                f"{self.path} holds {written_rows:,} rows, and this command would leave {rows:,}. {_ADVICE}"
            )

    def _digest(self) -> str | None:
        return file_digest(self.path) if self.path and self.path.exists() else None


@contextmanager
def open_output(path: Path | None) -> Iterator[PredictionOutput]:
    """Opens the output at `path`. Without one, the replies are cached in a temporary file."""
    with open_cache(path and path.with_name(f".{path.name}.sio")) as cache:
        yield PredictionOutput(path, cache)
