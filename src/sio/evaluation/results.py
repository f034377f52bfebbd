"""What `evaluate`, `compare` and a dry run return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from sio.evaluation.orders import study_orders, study_positions
from sio.folders.evaluation import Change, Control, Estimate, EvaluationFolder, Figures, Identity, Orders
from sio.folders.records import Record
from sio.prompts.variant import Prompt


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, Estimate]
    warnings: Sequence[str]
    records: Sequence[Record]
    identity: Identity
    controls: Mapping[str, Control]
    """For the metrics that sampling alone makes non-zero. Empty where nothing was sampled."""
    unmet: Sequence[str] = ()
    """The requirements that failed."""

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        identity, records, figures = EvaluationFolder(Path(folder)).read()
        return cls(figures.metrics, figures.warnings, records, identity, figures.controls)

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

    def figures(self) -> Figures:
        return Figures(
            questions=len(self.records),
            metrics=self.metrics,
            warnings=self.warnings,
            controls=self.controls,
            orders=self.orders,
        )

    def __repr__(self) -> str:
        values = {name: estimate.value for name, estimate in self.metrics.items()}
        return f"Evaluation(questions={len(self.records)}, metrics={values}, warnings={self.warnings})"


@dataclass(frozen=True)
class Comparison:
    metrics: Mapping[str, Change]
    warnings: Sequence[str]
    unmet: Sequence[str]
    """The requirements that failed."""
    models: tuple[str, str]
    pairs: Sequence[tuple[Record, Record]] = field(repr=False)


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
    def of(cls, work: Sequence[tuple[Sequence[Prompt], Sequence[int]]], settings: BaseModel) -> Self:
        """From each question's prompts, and the lengths of the responses to each of them."""
        lengths = [len(prompt.ids) for prompts, _ in work for prompt in prompts]
        responses, tokens = (sum(len(prompts) * total(own) for prompts, own in work) for total in (len, sum))
        examples = [prompt.text for prompt in work[0][0][:2]]
        dumped = settings.model_dump(mode="json")
        return cls(examples, len(work), len(lengths), sum(lengths), max(lengths), responses, tokens, dumped)
