"""These are the results that `evaluate`, `compare` and a dry run return."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from sio.evaluation.fields import study_fields
from sio.evaluation.gates import Requirement, unmet
from sio.evaluation.intervals import TAIL
from sio.evaluation.kind_metrics import study_score_shifts, study_tool_swaps
from sio.evaluation.labels import confusion, study_answers
from sio.evaluation.metrics import METRICS, estimate_all
from sio.evaluation.orders import study_orders, study_positions
from sio.evaluation.sampling_noise import sampling_controls
from sio.evaluation.verdict import verdict_on
from sio.evaluation.warnings import warnings_for
from sio.prompts.variant import Prompt
from sio.storage.evaluation import EvaluationFolder, EvaluationIdentity
from sio.storage.figures import (
    CONFIDENCE,
    Advice,
    AnswerFigures,
    Change,
    Control,
    Estimate,
    EvaluationFigures,
    FieldFigures,
    Orders,
    RemedyFigures,
    ToolSwap,
    Verdict,
)
from sio.storage.records import Record
from sio.support.display import as_frame, as_html, short_repr
from sio.support.errors import UserError
from sio.support.files import user_path

HEADLINE = ("accuracy", "disagreement", "flip_rate", "top_answer_share")


@dataclass(frozen=True)
class Evaluation:
    """What an audit found. `sio.evaluate` returns one, and `Evaluation.load` opens a stored one.

    Example:
        >>> evaluation = sio.evaluate("my-model", data="tickets.csv")
        >>> evaluation.verdict.finding
        'sensitive'
        >>> evaluation.metrics["disagreement"]
        Estimate(value=0.18, low=0.14, high=0.23, n=200)
    """

    metrics: Mapping[str, Estimate]
    """Every metric, with its 95% interval. One that does not apply has None for its value."""
    warnings: Sequence[str]
    records: Sequence[Record]
    """For each question, its prompts and what the model answered."""
    identity: EvaluationIdentity
    """The model, the task and every setting."""
    controls: Mapping[str, Control]
    """What sampling and the comparer's errors would give by themselves. Empty where neither had a part."""
    unmet: Sequence[str] = ()
    """The gates that failed, each with its reason."""
    folder: Path | None = field(default=None, compare=False)
    remedies: Mapping[str, RemedyFigures] = field(default_factory=dict)
    """How each remedy that needs no training would have done on these questions."""
    advice: Advice | None = None
    """What to do next."""
    confidence: float = CONFIDENCE
    """The level that the intervals were taken at. It is higher where the audit could stop early, so that they
    still hold 95% of the time."""

    @classmethod
    def of(
        cls,
        identity: EvaluationIdentity,
        records: Sequence[Record],
        warnings: Sequence[str] = (),
        requirements: Sequence[Requirement] = (),
        folder: Path | None = None,
        tail: float = TAIL,
    ) -> Self:
        """Takes the figures from the records, and checks the gates against them.

        Args:
            identity: What was audited.
            records: One for each question.
            warnings: Any that arose before the figures were taken.
            requirements: The gates.
            folder: Where the evaluation is stored, if it is.
            tail: The chance that the truth lies beyond either end of an interval. An audit that could stop
                early takes it from `stopping.tail_after_stopping`.
        """
        metrics = estimate_all(records, tail)
        all_warnings = [*warnings, *warnings_for(records, metrics)]
        if identity.server and metrics["self_inconsistency"].value is None:
            all_warnings.insert(
                0, "A server does not give its whole distribution, so Self-Inconsistency is unavailable."
            )
        return cls(
            metrics=metrics,
            warnings=all_warnings,
            records=records,
            identity=identity,
            controls=sampling_controls(records, identity.comparer, tail),
            unmet=unmet(requirements, metrics, records, identity.comparer, tail),
            folder=folder,
            confidence=1 - 2 * tail,
        )

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Opens a finished evaluation, without the model.

        Args:
            folder: The `out` that the evaluation was given.

        Returns:
            The evaluation, with the figures that it was stored with. Any metric that it lacks is taken from
            its records.

        Example:
            >>> from sio.evaluation.results import Evaluation
            >>> Evaluation.load("before").metrics["accuracy"].value
            0.84
        """
        path = user_path(folder)
        identity, records, stored = EvaluationFolder(path).read()
        metrics = {name: stored.metrics.get(name) or METRICS[name].estimate(records) for name in METRICS}
        controls = stored.controls
        if METRICS.keys() - stored.metrics.keys():
            controls = sampling_controls(records, identity.comparer) | controls
        return cls(
            metrics=metrics,
            warnings=stored.warnings,
            records=records,
            identity=identity,
            controls=controls,
            folder=path,
            remedies=stored.remedies,
            advice=stored.advice,
            confidence=stored.confidence,
        )

    @cached_property
    def verdict(self) -> Verdict:
        """Whether the answers depend on order, with sampling and the comparer's errors allowed for."""
        return verdict_on(self.records, self.metrics, self.controls)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """`identity`, as evaluation.json holds it."""
        return self.identity.model_dump(mode="json")

    @cached_property
    def orders(self) -> Orders:
        """What each position does, and how single orders of the demonstrations score."""
        task = self.identity.task
        orders = Orders()
        if "order" in task.noise:
            # Where items move too, a variant's accuracy is not that of its order of demonstrations.
            orders = study_orders(self.records, fixed=bool(task.demos) and "items" not in task.noise)
        if {"items", "options"} & set(task.noise):
            orders.positions = study_positions(self.records)
        return orders

    @cached_property
    def answers(self) -> Mapping[str, AnswerFigures]:
        """Each label's share of the answers, with its recall, precision and F1."""
        return study_answers(self.records, self.identity.task.labels or ())

    @cached_property
    def confusion(self) -> Mapping[str, Mapping[str, float]]:
        """For each target, how many questions got each label."""
        return confusion(self.records)

    @cached_property
    def fields(self) -> Mapping[str, FieldFigures]:
        """The accuracy and flip rate of each field, where the answer is JSON."""
        return study_fields(self.records)

    @cached_property
    def score_shifts(self) -> Sequence[Estimate]:
        """For each position, how far a score moves when the right item, or else the first, stands there."""
        return study_score_shifts(self.records)

    @cached_property
    def tool_swaps(self) -> Sequence[ToolSwap]:
        """The pairs of tools that most often take each other's place."""
        return study_tool_swaps(self.records)

    def figures(self) -> EvaluationFigures:
        """Returns what metrics.json holds."""
        return EvaluationFigures(
            questions=len(self.records),
            metrics=self.metrics,
            warnings=self.warnings,
            verdict=self.verdict,
            confidence=self.confidence,
            controls=self.controls,
            orders=self.orders,
            fields=self.fields,
            answers=self.answers,
            confusion=self.confusion,
            score_shifts=self.score_shifts,
            tool_swaps=self.tool_swaps,
            remedies=self.remedies,
            advice=self.advice,
        )

    def to_pandas(self, rows: Literal["metrics", "answers"] = "metrics") -> Any:
        """Returns the figures or the answers as a data frame.

        Args:
            rows: `metrics` gives each metric with its interval. `answers` gives each question's answer under
                each variant.

        Example:
            >>> evaluation.to_pandas("answers").query("flipped == True")
        """
        if rows == "metrics":
            return as_frame(self._metric_rows(), "metric")
        if rows == "answers":
            return as_frame(self._answer_rows())
        raise UserError(f"An evaluation has `metrics` and `answers`, not {rows!r}.")

    def __repr__(self) -> str:
        values = {name: self.metrics[name].value for name in HEADLINE}
        return short_repr("Evaluation", questions=len(self.records), **values, warnings=len(self.warnings))

    def _repr_html_(self) -> str:
        title = f"{self.identity.model} on {len(self.records)} questions"
        reason = self.advice.reason if self.advice else ""
        commands = self.advice.commands.values() if self.advice else ()
        return as_html(title, self._metric_rows(), reason, texts=commands, warnings=_concerns(self))

    def _metric_rows(self) -> list[dict[str, Any]]:
        return [
            {"metric": name, **dict(estimate)}
            for name, estimate in self.metrics.items()
            if estimate.value is not None
        ]

    def _answer_rows(self) -> list[dict[str, Any]]:
        rows = []
        for record in self.records:
            flipped = record.flipped
            for index, variant in enumerate(record.variants):
                row = {
                    "question": record.question,
                    "target": record.target,
                    "variant": index,
                    "answer": variant.top_answer,
                    "correct": None if record.target is None else record.is_correct(variant.top_answer),
                    "flipped": flipped,
                    "order": variant.order,
                    "item_order": variant.item_order,
                }
                rows.append(row)
        return rows


class Compared(NamedTuple):
    """One evaluation of a comparison, on the questions that all of them share."""

    model: str
    changes: Mapping[str, Change]
    """Each metric's change from the first evaluation, which itself has none."""
    answers: Mapping[str, AnswerFigures]
    records: Sequence[Record]


@dataclass(frozen=True)
class Comparison:
    """How evaluations differ on the questions that they share. `sio.compare` returns one.

    `metrics`, `models` and `pairs` are of the first two evaluations, and `evaluations` has them all.

    Example:
        >>> change = sio.compare("before", "after").metrics["disagreement"]
        >>> change.before.value, change.after.value, change.verdict
        (0.18, 0.04, 'better')
    """

    metrics: Mapping[str, Change]
    warnings: Sequence[str]
    unmet: Sequence[str]
    """The gates that failed, each with its reason."""
    models: tuple[str, str]
    pairs: Sequence[tuple[Record, Record]] = field(repr=False)
    """Each question's records, before and after."""
    evaluations: Mapping[str, Compared] = field(default_factory=dict, repr=False)
    """Every evaluation, by its name."""
    folder: Path | None = field(default=None, compare=False)

    def to_pandas(self) -> Any:
        """Returns a data frame of each metric's change, from the first evaluation to each of the rest."""
        return as_frame(self._rows())

    def __repr__(self) -> str:
        values = {}
        for name in HEADLINE:
            change = self.metrics[name]
            if change.before.value is not None and change.after.value is not None:
                values[name] = f"{change.before.value:.3f}->{change.after.value:.3f}"
        return short_repr("Comparison", questions=len(self.pairs), **values, warnings=len(self.warnings))

    def _repr_html_(self) -> str:
        title = f"{', '.join(self.evaluations)} on {len(self.pairs)} questions"
        return as_html(title, self._rows(), warnings=_concerns(self))

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for name, compared in self.evaluations.items():
            for metric, change in compared.changes.items():
                if change.difference.value is None:
                    continue
                row = {
                    "evaluation": name,
                    "metric": metric,
                    "before": change.before.value,
                    "after": change.after.value,
                    "difference": change.difference.value,
                    "low": change.difference.low,
                    "high": change.difference.high,
                    "n": change.difference.n,
                    "verdict": change.verdict,
                }
                rows.append(row)
        return rows


@dataclass(frozen=True)
class Plan:
    """What a job would do, worked out without loading any weights. A dry run returns one.

    Example:
        >>> plan = sio.evaluate("my-model", data="tickets.csv", dry_run=True)
        >>> print(plan.prompts, plan.examples[0])
    """

    examples: Sequence[str]
    """Two variants of one question, exactly as the model would get them."""
    questions: int
    prompts: int
    prompt_tokens: int
    """The total before prefixes are shared. It is zero for a server, whose tokenizer is unknown."""
    longest_prompt: int
    """Its length in tokens."""
    responses: int
    response_tokens: int
    """The most that could be generated."""
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, workloads: Iterable[tuple[Sequence[Prompt], Sequence[int]]], settings: BaseModel) -> Self:
        """Adds up each question's prompts, and the lengths of the responses to each of them."""
        examples: list[str] = []
        totals: Counter[str] = Counter()
        longest_prompt = 0
        for prompts, response_lengths in workloads:
            examples = examples or [prompt.text for prompt in prompts[:2]]
            prompt_lengths = [len(prompt.ids) for prompt in prompts]
            longest_prompt = max(longest_prompt, *prompt_lengths)
            totals.update(
                questions=1,
                prompts=len(prompts),
                prompt_tokens=sum(prompt_lengths),
                responses=len(prompts) * len(response_lengths),
                response_tokens=len(prompts) * sum(response_lengths),
            )
        return cls(
            examples, longest_prompt=longest_prompt, settings=settings.model_dump(mode="json"), **totals
        )

    def to_pandas(self) -> Any:
        """Returns a data frame with one row, of the counts."""
        return as_frame([self._counts])

    def __repr__(self) -> str:
        return short_repr("Plan", **self._counts)

    def _repr_html_(self) -> str:
        return as_html("A dry run, and its first variants", [self._counts], texts=self.examples)

    @property
    def _counts(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if isinstance(value, int)}


def _concerns(result: Evaluation | Comparison) -> list[str]:
    return [*(f"Requirement not met: {failure}" for failure in result.unmet), *result.warnings]
