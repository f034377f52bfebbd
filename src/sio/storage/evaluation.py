"""An evaluation's folder: what was asked, the records so far, and the response cache."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, Field

from sio.data.task import Task
from sio.storage import REPORT, StoredFile, claim_folder, locked, migrations
from sio.storage.cache import ResponseCache, open_cache
from sio.storage.figures import EvaluationFigures
from sio.storage.records import Record
from sio.storage.resuming import JobIdentity, check_resumable
from sio.support.errors import UserError
from sio.support.files import append_jsonl, read_text, write_jsonl
from sio.support.settings import Settings

SETTINGS = "evaluation.json"
METRICS = "metrics.json"
RECORDS = "records.jsonl"
CACHE = "replies.sqlite"
BEST_PROMPT = "best-order.json"
REMEDY = "remedy.json"
COMPARISON = "comparison.json"

MAX_VARIANTS = 5040


class RunnerConfig(Settings):
    """How each question is put to the model."""

    variants: int = Field(4, ge=1, le=MAX_VARIANTS)
    balanced: bool = False
    """Whether a question with fewer items than `variants` gets only as many variants as it has items."""
    samples: int = Field(8, ge=1, le=1024)
    """How many responses each variant gets, in a generation task."""
    temperature: float = Field(0.5, ge=0)
    max_new_tokens: int = Field(512, ge=1, le=2**20)


class EvalConfig(RunnerConfig):
    """An evaluation compares variants, so it needs at least two."""

    variants: int = Field(4, ge=2, le=MAX_VARIANTS)


class ComparerInfo(BaseModel):
    """What decided whether two texts mean the same, and how often it erred on held-out pairs, if known."""

    name: str
    false_difference_rate: float | None = None
    missed_difference_rate: float | None = None
    measured_pairs: int | None = None


class EvaluationIdentity(StoredFile, JobIdentity):
    """evaluation.json holds all that an evaluation's figures depend on."""

    uncompared = frozenset({"left_out", "comparer"})

    task: Task
    protocol: EvalConfig
    limit: int | None
    seed: int
    controls: bool = False
    margin: float | None = Field(None, exclude_if=lambda margin: margin is None)
    judge: str | None = None
    data_fingerprint: str
    responses_from: str | None = None
    responses_fingerprint: str | None = None
    comparer: ComparerInfo | None = None
    left_out: list[str] = Field(default_factory=list)
    """The keys of the test questions that were not asked, such as those that the model has seen."""


class EvaluationFolder:
    """Records are appended as they come. metrics.json is written last, and marks the folder as finished.

    With `reuse`, the records are made again from the stored replies, which may now be read in another way.
    """

    def __init__(self, path: Path, reuse: bool = False) -> None:
        self.path = path
        self._reuse = reuse

    def read(self) -> tuple[EvaluationIdentity, list[Record], EvaluationFigures]:
        """Reads a finished evaluation."""
        if not (self.path / METRICS).is_file():
            state = "is unfinished: run it again" if self.identity() else "is not an evaluation"
            raise UserError(f"{self.path} {state}. `sio eval --out {self.path}` writes its {METRICS}.")
        figures = EvaluationFigures.read(self.path / METRICS)
        identity = EvaluationIdentity.read(self.path / SETTINGS)
        records = self.records()
        if len(records) != figures.questions:
            raise UserError(
                f"{self.path / RECORDS} is damaged: it has {len(records)} of its {figures.questions} "
                "questions. Run the evaluation again."
            )
        return identity, records, figures

    def identity(self) -> EvaluationIdentity | None:
        return EvaluationIdentity.read(self.path / SETTINGS) if (self.path / SETTINGS).exists() else None

    def records(self) -> list[Record]:
        """Reads the records, up to any line that a crash cut short."""
        if not ((self.path / RECORDS).exists() and (self.path / SETTINGS).exists()):
            return []
        upgrade = migrations.record_upgrader(self.path / SETTINGS)
        records = []
        with suppress(ValueError):
            for line in read_text(self.path / RECORDS).split("\n"):
                records.append(Record.model_validate(upgrade(json.loads(line))))
        return records

    @contextmanager
    def claimed(self, asked: EvaluationIdentity, *, overwrite: bool) -> Iterator[ResponseCache]:
        """Locks the folder for the evaluation that is `asked` for, and yields the replies that it may use."""
        with locked(self.path):
            if self.identity() is None and not (self.path / CACHE).exists():
                claim_folder(self.path)
            with open_cache(self.path / CACHE) as cache:
                migrations.upgrade_replies(self.path, cache.responses.update, cache.metadata.update)
                if overwrite and not self._reuse:
                    self._discard_results(asked)
                    cache.clear()
                else:
                    self._check_resumable(asked, cache)
                # This is the task as the data alone gives it, before any reply has shown the answer kind.
                cache.metadata.update({"identity": asked.model_dump(mode="json")})
                yield cache

    def start(self, identity: EvaluationIdentity, cache: ResponseCache) -> list[Record]:
        """Writes evaluation.json, and returns the stored records that need not be made again."""
        stored = self.identity()
        if stored and identity.changes_from(stored):
            self._discard_results(identity)
        # A server's records cost nothing to make again from the cache, and its replies bring its warnings.
        # Records also hold the comparer's verdicts, which must not pass for those of another comparer.
        has_other_comparer = stored is not None and stored.comparer != identity.comparer
        remake = identity.server or self._reuse or has_other_comparer
        records = [] if remake and not cache.responses.is_empty() else self.records()
        (self.path / METRICS).unlink(missing_ok=True)
        self.write_records(records)
        identity.write(self.path / SETTINGS)
        return records

    def append(self, records: Sequence[Record]) -> None:
        append_jsonl(self.path / RECORDS, (record.model_dump(exclude_defaults=True) for record in records))

    def write_records(self, records: Sequence[Record]) -> None:
        write_jsonl(self.path / RECORDS, (record.model_dump(exclude_defaults=True) for record in records))

    def _check_resumable(self, asked: EvaluationIdentity, cache: ResponseCache) -> None:
        fields = cache.metadata.get("identity")
        stored = self.identity() if fields is None else EvaluationIdentity.model_validate(fields)
        if stored is None or (cache.responses.is_empty() and not self.records()):
            return
        if (self.path / METRICS).exists() and not cache.was_capped:
            cache.mark_finished()
        # A higher token limit only finishes the replies that were cut off.
        limit = max(stored.protocol.max_new_tokens, asked.protocol.max_new_tokens)
        stored.protocol = stored.protocol.replace(max_new_tokens=limit)
        check_resumable(self.path, stored, asked, cache.finished, self._reuse)

    def _discard_results(self, identity: EvaluationIdentity) -> None:
        names = [METRICS, REPORT, RECORDS, REMEDY]
        prompt_file = identity.task.prompt and identity.task.prompt.file
        if prompt_file != str((self.path / BEST_PROMPT).resolve()):  # the audit may be of that very file
            names.append(BEST_PROMPT)
        for name in names:
            (self.path / name).unlink(missing_ok=True)
