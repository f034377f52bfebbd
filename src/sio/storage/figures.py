"""The figures of an evaluation and of a comparison, as metrics.json and comparison.json hold them."""

from typing import Literal

from pydantic import BaseModel, Field

from sio.storage import StoredFile

NO_ANSWER = ""
"""Stands for a missing answer where answers are keys."""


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
