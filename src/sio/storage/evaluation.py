"""An evaluation's folder, and a comparison's."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from sio.backends import ModelIdentity
from sio.data.task import Task
from sio.storage import REPORT, StoredFile, claim_folder
from sio.storage.records import Record, answer_form
from sio.support.errors import UserError
from sio.support.files import append_jsonl, read_text, write_jsonl
from sio.support.settings import Settings, differences

SETTINGS, METRICS, RECORDS, COMPARISON = "evaluation.json", "metrics.json", "records.jsonl", "comparison.json"
REPLIES, BEST_PROMPT = "replies.jsonl", "best-order.json"
NO_ANSWER = ""
"""Its name where answers are keys."""


class EvalConfig(Settings):
    """How each question is put."""

    variants: int = Field(4, ge=2, le=5040)
    balanced: bool = False
    """Whether a question with fewer items than `variants` gets only as many variants as it has items."""
    samples: int = Field(8, ge=1, le=1024)
    """Responses for each variant, in a generation task."""
    temperature: float = Field(0.5, ge=0)
    max_new_tokens: int = Field(512, ge=1, le=2**20)


class EvaluationIdentity(StoredFile, ModelIdentity):
    """evaluation.json: all that an evaluation's figures depend on."""

    task: Task
    protocol: EvalConfig
    limit: int | None
    seed: int
    data_fingerprint: str
    responses_from: str | None
    # Earlier evaluations lack these two.
    controls: bool | None = None
    responses_fingerprint: str | None = None
    left_out: list[str]
    """The keys of the test questions that the model has seen."""


class Estimate(BaseModel):
    """A value and its 95% interval. All None when it cannot be had."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int | None = Field(None, exclude_if=lambda n: n is None)
    """How many questions it rests on."""


class Change(BaseModel):
    before: Estimate
    after: Estimate
    difference: Estimate
    """After less before, on the questions that have both."""
    verdict: Literal["better", "worse", "cannot tell"] | None


class Control(BaseModel):
    value: float
    """The metric when the prompt never changes."""
    excess: Estimate
    """The measured metric less the control, question by question."""

    @property
    def exceeded(self) -> bool:
        return self.excess.low is not None and self.excess.low > 0


class OrderFigures(BaseModel):
    order: list[int]
    """Rows of the demonstrations' file, from 0. Empty for the vote."""
    prompts: int
    """The cost of one question."""
    accuracy: Estimate
    gain: Estimate
    """Over the user's own order, question by question."""


class Position(BaseModel):
    """Of the question's items, or options."""

    chosen: Estimate
    """How often the answer is the item that stands here, or comes from it."""
    fair_share: float | None
    """How often it would, for a model that chose the same items whatever their order."""
    excess: Estimate
    accuracy: Estimate
    """When the right item stands here."""


class Orders(BaseModel):
    positions: list[Position] = Field([], exclude_if=lambda positions: not positions)
    pull: list[Estimate] = []
    """Each position's effect: how much likelier a label is to be the answer when it stands there."""
    # Where every question has the same demonstrations:
    questions: int = 0
    """How many the orders were scored on. As many others chose the best and the worst."""
    scored: dict[str, OrderFigures] = {}
    spread: tuple[float, float] | None = None
    """The lowest and highest accuracy of any order."""


class FieldFigures(BaseModel):
    """Of one field of a JSON answer."""

    accuracy: Estimate
    flip_rate: Estimate


class AnswerFigures(BaseModel):
    share: Estimate
    """Of all answers."""
    # Of a label, on the questions that have a target:
    target_share: float | None = None
    recall: Estimate = Estimate()
    precision: float | None = None
    f1: float | None = None


class RemedyFigures(BaseModel):
    """One way to get answers from the model as it is."""

    passes: int
    """Prompts for each question."""
    calibrated: bool = False
    order: list[int] | None = None
    """Of the demonstrations, from 0, if it is not the user's own."""
    accuracy: Estimate
    gain: Estimate
    """Over the prompt as it is, question by question."""
    flips: Estimate
    """How often its answer changes when it is given other orders."""
    flips_change: Estimate
    collapsed: bool


class Advice(BaseModel):
    remedy: str
    """One of the remedies, `training` or `nothing`."""
    reason: str
    commands: dict[str, str] = {}
    """For a shell: `predict`, `train` or both."""


class EvaluationFigures(StoredFile):
    """metrics.json"""

    questions: int
    metrics: dict[str, Estimate]
    warnings: list[str]
    controls: dict[str, Control] = Field({}, exclude_if=lambda controls: not controls)
    orders: Orders = Field(Orders(), exclude_if=lambda orders: orders == Orders())
    fields: dict[str, FieldFigures] = Field({}, exclude_if=lambda fields: not fields)
    answers: dict[str, AnswerFigures] = Field({}, exclude_if=lambda answers: not answers)
    confusion: dict[str, dict[str, float]] = Field({}, exclude_if=lambda confusion: not confusion)
    remedies: dict[str, RemedyFigures] = Field(default_factory=dict)
    advice: Advice | None = None


class ComparedFigures(BaseModel):
    """One evaluation of a comparison."""

    model: str
    changes: dict[str, Change]
    """From the first, which has none."""
    answers: dict[str, AnswerFigures]


class ComparisonFigures(StoredFile):
    """comparison.json"""

    questions: int
    metrics: dict[str, Change]
    warnings: list[str]
    unmet: list[str]
    evaluations: dict[str, ComparedFigures] = Field(default_factory=dict)


class EvaluationFolder:
    """Records are appended as they come, and metrics.json is written last: it marks the folder finished."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> tuple[EvaluationIdentity, list[Record], EvaluationFigures]:
        if not (self.path / METRICS).is_file():
            state = (
                "is unfinished: run it again" if (self.path / SETTINGS).is_file() else "is not an evaluation"
            )
            raise UserError(f"{self.path} {state}. `sio eval --out {self.path}` writes its {METRICS}.")
        figures, records = EvaluationFigures.read(self.path / METRICS), self.records()
        if len(records) != figures.questions:
            raise UserError(
                f"{self.path / RECORDS} is damaged: it has {len(records)} of its {figures.questions} "
                "questions. Run the evaluation again."
            )
        return EvaluationIdentity.read(self.path / SETTINGS), records, figures

    def begin(self, identity: EvaluationIdentity, overwrite: bool, same_model: Collection[str] = ()) -> None:
        """Keeps the records of this very evaluation, and refuses to replace another's unasked.

        `same_model` holds what else its model's fingerprint may have been stored as.
        """
        if (stored := self.identity()) is None:
            claim_folder(self.path)
        elif overwrite:
            for name in (METRICS, REPORT, RECORDS, REPLIES):
                (self.path / name).unlink(missing_ok=True)
            if not (
                identity.task.prompt and identity.task.prompt.file == str((self.path / BEST_PROMPT).resolve())
            ):
                (self.path / BEST_PROMPT).unlink(missing_ok=True)
        elif self.records() and (changed := self._changed(stored, identity, same_model)):
            raise UserError(
                f"{self.path} holds another evaluation: {changed}. Choose another --out, or pass --overwrite."
            )
        identity.write(self.path / SETTINGS)
        self.replace(self.records())

    def identity(self) -> EvaluationIdentity | None:
        return EvaluationIdentity.read(self.path / SETTINGS) if (self.path / SETTINGS).exists() else None

    def records(self) -> list[Record]:
        """Up to a line that a crash cut short."""
        records: list[Record] = []
        if (self.path / RECORDS).exists():
            with suppress(ValidationError):
                for line in read_text(self.path / RECORDS).split("\n"):
                    records.append(Record.model_validate_json(line))
        if records and (identity := self.identity()):
            for record in records:  # earlier releases did not store it
                record.form = answer_form(identity.task)
        return records

    def append(self, records: Sequence[Record]) -> None:
        append_jsonl(self.path / RECORDS, (record.model_dump(exclude_defaults=True) for record in records))

    def replace(self, records: Sequence[Record]) -> None:
        write_jsonl(self.path / RECORDS, (record.model_dump(exclude_defaults=True) for record in records))

    def _changed(
        self, stored: EvaluationIdentity, asked: EvaluationIdentity, same_model: Collection[str]
    ) -> str:
        """Among the fields that the folder has: an earlier release wrote fewer."""
        if stored.controls is None and any(
            own.repeats or own.numeric_floor is not None for own in self.records()
        ):
            stored.controls = True
        if stored.model_fingerprint in same_model:
            stored.model_fingerprint = asked.model_fingerprint
        fields = stored.model_fields_set - {"left_out"}
        return differences(
            *(identity.model_dump(mode="json", include=fields) for identity in (stored, asked))
        )
