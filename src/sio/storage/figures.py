"""These are the figures that metrics.json and comparison.json hold."""

from typing import Literal

from pydantic import BaseModel, Field

from sio.storage import StoredFile

NO_ANSWER = ""
"""Stands for a missing answer where answers are keys."""
CONFIDENCE = 0.95

Finding = Literal["sensitive", "steady", "sampling", "unknown"]


def _is_empty(value: object) -> bool:
    return not value


class Estimate(BaseModel):
    """A value and its 95% interval. All are None if no question has a value."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int | None = Field(None, exclude_if=lambda n: n is None)
    """How many questions it rests on."""


class Change(BaseModel):
    """One metric in two evaluations, on the questions that have a value in both."""

    before: Estimate
    after: Estimate
    difference: Estimate
    """After less before, question by question."""
    verdict: Literal["better", "worse", "cannot tell"] | None


class ComparerError(BaseModel):
    """How often the comparer of meanings errs, and what that could do to an audit."""

    name: str
    false_difference_rate: float
    """The share of agreeing pairs that it calls different."""
    missed_difference_rate: float
    """The share of differing pairs that it calls the same."""
    measured_pairs: int | None
    """How many agreeing pairs it was measured on. None means that the rates are assumed."""
    compared_share: float
    """The share of the audit's pairs of answers that it decided."""
    allowance: float
    """The disagreement that its errors could make, beyond what the sampling control already shows."""


class Control(BaseModel):
    """What a metric would be if order made no difference."""

    value: float | None
    """The metric when the prompt never changes. None if nothing was sampled."""
    excess: Estimate
    """The measured metric less the control and the comparer's allowance, question by question.

    With a comparer, each end of the interval is a one-sided 95% bound.
    """
    comparer: ComparerError | None = Field(None, exclude_if=_is_empty)
    """Only `disagreement` has this."""

    @property
    def exceeded(self) -> bool:
        return self.excess.low is not None and self.excess.low > 0


class Verdict(BaseModel):
    """Whether the answers depend on order."""

    finding: Finding
    """They do, they seldom do, they vary no more than sampling explains, or the audit cannot tell."""
    explanation: str = ""
    """Sentences on what sampling and the comparer account for, or on why the audit cannot tell."""
    collapse: str | None = None
    """How one answer, position or order has taken over, if one has."""


class OrderFigures(BaseModel):
    """How one order of the demonstrations scores."""

    order: list[int]
    """Rows of the demonstrations' file, from 0. Empty for the vote."""
    prompts: int
    """The model calls that one question takes."""
    accuracy: Estimate
    gain: Estimate
    """The accuracy less that of the order given, question by question."""


class Position(BaseModel):
    """One position in a question's list of items or options."""

    chosen: Estimate
    """How often the answer is the item that stands here, or comes from it."""
    fair_share: float | None
    """How often it would be, for a model that chose the same items whatever their order."""
    excess: Estimate
    accuracy: Estimate
    """The accuracy when the right item stands here."""


class Orders(BaseModel):
    positions: list[Position] = Field([], exclude_if=_is_empty)
    pull: list[Estimate] = []
    """Each position's effect: how much likelier a demonstration's label is to be the answer there."""
    # The rest apply where every question has the same demonstrations.
    questions: int = 0
    """How many questions the orders were scored on. As many others chose the best and the worst."""
    scored: dict[str, OrderFigures] = {}
    spread: tuple[float, float] | None = None
    """The lowest and highest accuracy of any order."""


class FieldFigures(BaseModel):
    """The figures of one field of a JSON answer."""

    accuracy: Estimate
    flip_rate: Estimate


class AnswerFigures(BaseModel):
    """The figures of one label, or of one common answer."""

    share: Estimate
    """Its share of all answers."""
    # The rest are for a label, on the questions that have a target.
    target_share: float | None = None
    recall: Estimate = Estimate()
    precision: float | None = None
    f1: float | None = None


class ToolSwap(BaseModel):
    """Two tools of which one is called in one order, and the other in another. Either may be `no tool`."""

    tools: tuple[str, str]
    questions: int
    """On how many questions they trade places."""
    share: Estimate


class RemedyFigures(BaseModel):
    """How one remedy, which needs no training, would have done."""

    passes: int
    """The model calls that one question takes."""
    calibrated: bool = False
    order: list[int] | None = None
    """The order of the demonstrations, from 0, if it is not the one given."""
    accuracy: Estimate
    gain: Estimate
    """The accuracy less that of the prompt as it is, question by question."""
    flips: Estimate
    """The remedy's disagreement: how often its answer changes when it is given other orders."""
    flips_change: Estimate
    collapsed: bool


class Advice(BaseModel):
    remedy: str
    """One of the evaluation's remedies, or `check`, `training` or `nothing`."""
    reason: str
    commands: dict[str, str] = {}
    """The shell commands that carry it out: `predict`, `train` or both."""


class EvaluationFigures(StoredFile):
    """This is metrics.json."""

    questions: int
    metrics: dict[str, Estimate]
    warnings: list[str]
    verdict: Verdict | None = None
    confidence: float = Field(CONFIDENCE, exclude_if=lambda confidence: confidence == CONFIDENCE)
    controls: dict[str, Control] = Field({}, exclude_if=_is_empty)
    orders: Orders = Field(Orders(), exclude_if=lambda orders: orders == Orders())
    fields: dict[str, FieldFigures] = Field({}, exclude_if=_is_empty)
    answers: dict[str, AnswerFigures] = Field({}, exclude_if=_is_empty)
    confusion: dict[str, dict[str, float]] = Field({}, exclude_if=_is_empty)
    score_shifts: list[Estimate] = Field([], exclude_if=_is_empty)
    tool_swaps: list[ToolSwap] = Field([], exclude_if=_is_empty)
    remedies: dict[str, RemedyFigures] = Field(default_factory=dict)
    advice: Advice | None = None


class ComparedFigures(BaseModel):
    """The figures of one evaluation of a comparison."""

    model: str
    changes: dict[str, Change]
    """Each metric's change from the first evaluation, which itself has none."""
    answers: dict[str, AnswerFigures]


class ComparisonFigures(StoredFile):
    """This is comparison.json."""

    questions: int
    metrics: dict[str, Change]
    warnings: list[str]
    unmet: list[str]
    evaluations: dict[str, ComparedFigures] = Field(default_factory=dict)
