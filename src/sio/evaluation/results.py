"""What `evaluate`, `compare` and a dry run return."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from sio.evaluation.fields import study_fields
from sio.evaluation.gates import Requirement, unmet
from sio.evaluation.labels import confusion, study_answers
from sio.evaluation.metrics import estimate_all
from sio.evaluation.orders import study_orders, study_positions
from sio.evaluation.sampling_noise import sampling_controls
from sio.evaluation.warnings import warnings_for
from sio.prompts.variant import Prompt
from sio.storage.evaluation import EvaluationFolder, EvaluationIdentity
from sio.storage.figures import (
    Advice,
    AnswerFigures,
    Change,
    Control,
    Estimate,
    EvaluationFigures,
    FieldFigures,
    Orders,
    RemedyFigures,
)
from sio.storage.records import Record
from sio.support.display import as_frame, as_html, short
from sio.support.errors import UserError
from sio.support.files import user_path

HEADLINE = ("accuracy", "flip_rate", "top_answer_share")


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, Estimate]
    warnings: Sequence[str]
    records: Sequence[Record]
    identity: EvaluationIdentity
    controls: Mapping[str, Control]
    """For the metrics that sampling alone makes non-zero. Empty where nothing was sampled."""
    unmet: Sequence[str] = ()
    """The requirements that failed."""
    folder: Path | None = field(default=None, compare=False)
    remedies: Mapping[str, RemedyFigures] = field(default_factory=dict)
    advice: Advice | None = None
    """An evaluation that an earlier release stored has neither, until it is run again."""

    @classmethod
    def of(
        cls,
        identity: EvaluationIdentity,
        records: Sequence[Record],
        warnings: Sequence[str] = (),
        requirements: Sequence[Requirement] = (),
        folder: Path | None = None,
    ) -> Self:
        """Takes the figures from the records, and checks the requirements against them."""
        metrics = estimate_all(records)
        all_warnings = [*warnings, *warnings_for(records, metrics)]
        if identity.server and metrics["self_inconsistency"].value is None:
            all_warnings.insert(
                0, "A server does not give its whole distribution, so Self-Inconsistency is unavailable."
            )
        failures = unmet(requirements, metrics, records)
        return cls(metrics, all_warnings, records, identity, sampling_controls(records), failures, folder)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        identity, records, own = EvaluationFolder(path := user_path(folder)).read()
        return cls(
            own.metrics, own.warnings, records, identity, own.controls, (), path, own.remedies, own.advice
        )

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """`identity`, as evaluation.json holds it."""
        return self.identity.model_dump(mode="json")

    @cached_property
    def orders(self) -> Orders:
        task = self.identity.task
        # Where items move too, a variant's accuracy is not its order's.
        fixed = bool(task.demos) and "items" not in task.noise
        orders = study_orders(self.records, fixed) if "order" in task.noise else Orders()
        moved = {"items", "options"} & set(task.noise)
        return orders.model_copy(update={"positions": study_positions(self.records)}) if moved else orders

    @cached_property
    def answers(self) -> Mapping[str, AnswerFigures]:
        return study_answers(self.records, self.identity.task.labels or ())

    @cached_property
    def confusion(self) -> Mapping[str, Mapping[str, float]]:
        return confusion(self.records)

    @cached_property
    def fields(self) -> Mapping[str, FieldFigures]:
        return study_fields(self.records)

    def figures(self) -> EvaluationFigures:
        return EvaluationFigures(
            questions=len(self.records),
            metrics=self.metrics,
            warnings=self.warnings,
            controls=self.controls,
            orders=self.orders,
            fields=self.fields,
            answers=self.answers,
            confusion=self.confusion,
            remedies=self.remedies,
            advice=self.advice,
        )

    def to_pandas(self, rows: Literal["metrics", "answers"] = "metrics") -> Any:
        """Each metric with its interval; or each question's answer under each variant."""
        if rows not in ("metrics", "answers"):
            raise UserError(f"An evaluation has `metrics` and `answers`, not {rows!r}.")
        return as_frame(self._metric_rows, "metric") if rows == "metrics" else as_frame(self._answer_rows)

    def __repr__(self) -> str:
        values = {name: self.metrics[name].value for name in HEADLINE}
        return short("Evaluation", questions=len(self.records), **values, warnings=len(self.warnings))

    def _repr_html_(self) -> str:
        title, advice = f"{self.identity.model} on {len(self.records)} questions", self.advice
        commands = advice.commands.values() if advice else ()
        parts = self._metric_rows, advice.reason if advice else ""
        return as_html(title, *parts, texts=commands, warnings=_concerns(self))

    @property
    def _metric_rows(self) -> list[dict[str, Any]]:
        known = {name: own for name, own in self.metrics.items() if own.value is not None}
        return [{"metric": name, **dict(own)} for name, own in known.items()]

    @property
    def _answer_rows(self) -> list[dict[str, Any]]:
        return [
            {
                "question": record.question,
                "target": record.target,
                "variant": index,
                "answer": own.top_answer,
                "correct": None if record.target is None else record.is_correct(own.top_answer),
                "flipped": record.flipped,
                "order": own.order,
                "item_order": own.item_order,
            }
            for record in self.records
            for index, own in enumerate(record.variants)
        ]


class Compared(NamedTuple):
    """One evaluation, on the questions that all of a comparison's share."""

    model: str
    changes: Mapping[str, Change]
    """From the first, which has none."""
    answers: Mapping[str, AnswerFigures]
    records: Sequence[Record]


@dataclass(frozen=True)
class Comparison:
    """`metrics`, `models` and `pairs` are of the first two evaluations."""

    metrics: Mapping[str, Change]
    warnings: Sequence[str]
    unmet: Sequence[str]
    """The requirements that failed."""
    models: tuple[str, str]
    pairs: Sequence[tuple[Record, Record]] = field(repr=False)
    evaluations: Mapping[str, Compared] = field(default_factory=dict, repr=False)
    """All of them, by name."""
    folder: Path | None = field(default=None, compare=False)

    def to_pandas(self) -> Any:
        """Each metric's change, from the first evaluation to each of the rest."""
        return as_frame(self._rows)

    def __repr__(self) -> str:
        ends = {name: (self.metrics[name].before.value, self.metrics[name].after.value) for name in HEADLINE}
        values = {name: "{:.3f}->{:.3f}".format(*own) for name, own in ends.items() if None not in own}
        return short("Comparison", questions=len(self.pairs), **values, warnings=len(self.warnings))

    def _repr_html_(self) -> str:
        title = f"{', '.join(self.evaluations)} on {len(self.pairs)} questions"
        return as_html(title, self._rows, warnings=_concerns(self))

    @property
    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"evaluation": name, "metric": metric, "before": own.before.value, "after": own.after.value}
            | {"difference": own.difference.value, "low": own.difference.low, "high": own.difference.high}
            | {"n": own.difference.n, "verdict": own.verdict}
            for name, compared in self.evaluations.items()
            for metric, own in compared.changes.items()
            if own.difference.value is not None
        ]


@dataclass(frozen=True)
class Plan:
    """What a job would do, worked out without loading any weights."""

    examples: Sequence[str]
    """Two variants of one question, exactly as the model would get them."""
    questions: int
    prompts: int
    prompt_tokens: int
    """Before prefixes are shared. Zero for a server, whose tokenizer is unknown."""
    longest_prompt: int
    responses: int
    response_tokens: int
    """At most."""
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
        """One row, of its counts."""
        return as_frame([self._counts])

    def __repr__(self) -> str:
        return short("Plan", **self._counts)

    def _repr_html_(self) -> str:
        return as_html("A dry run, and its first variants", [self._counts], texts=self.examples)

    @property
    def _counts(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if isinstance(value, int)}


def _concerns(result: Evaluation | Comparison) -> list[str]:
    return [*(f"Requirement not met: {own}" for own in result.unmet), *result.warnings]
