"""What a model did on one question: a line of records.jsonl."""

from collections import Counter
from itertools import zip_longest
from typing import Literal

from pydantic import BaseModel, Field

from sio.data.task import Task
from sio.prompts.question import key_of

Form = Literal["label", "json", None]


def answer_form(task: Task) -> Form:
    """Options that are each row's own are no labels."""
    if task.answer in ("label", "verdict") and not task.choices:
        return "label"
    return "json" if task.answer == "json" else None


class VariantRecord(BaseModel):
    prompt: str
    """The exact text that the model was given."""
    answers: list[str | None]
    """One for each sample, None where unparsable. In a choice task, the likeliest label alone."""
    order: list[int] = Field(default_factory=list)
    shown: list[str] = Field(default_factory=list)
    """The demonstrations' labels, as they come in the prompt."""
    item_order: list[int] = Field(default_factory=list)
    """Which of the question's items, or options, stands at each position."""
    said: list[str | None] | None = None
    """The positions that the model named. `answers` has each item under the position it was given in."""
    picked: int | None = None
    """The position, from 0, of the item that the top answer chose or was taken from."""
    # A choice task:
    probabilities: dict[str, float] | None = None
    """Normalised over the labels."""
    label_mass: float | None = None
    """The probability of answering with any label at all."""
    # A generation task:
    responses: list[str] | None = None
    response_ids: list[list[int]] | None = None
    cut_off: list[bool] | None = None
    refused: list[bool] | None = None
    overlaps: list[float] | None = None
    """Token F1 with the target, under the span rule."""
    contained: list[bool] | None = None
    """Whether the response holds an accepted answer among its words, under the span rule."""
    checker_failures: int = 0

    @property
    def top_answer(self) -> str | None:
        """The commonest parsable answer. Ties go to the lexically first."""
        if len(self.answers) == 1:
            return self.answers[0]
        counts = Counter(answer for answer in self.answers if answer is not None)
        return min(counts, key=lambda answer: (-counts[answer], answer), default=None)

    @property
    def top_said(self) -> str | None:
        """The top answer, as the model put it."""
        return self.top_answer if self.said is None else self.said[self.answers.index(self.top_answer)]

    @property
    def ended(self) -> bool:
        """Whether the model had its say in at least one response."""
        if not self.refused:
            return not (self.cut_off and all(self.cut_off))
        return not all(
            cut_off or refused for cut_off, refused in zip_longest(self.cut_off or (), self.refused)
        )

    @property
    def heard(self) -> list[str | None]:
        """The answers to the requests that were not refused."""
        if not self.refused:
            return self.answers
        return [answer for answer, refused in zip(self.answers, self.refused, strict=True) if not refused]


class Record(BaseModel):
    question: str
    target: str | None
    variants: list[VariantRecord]
    key: str = Field(default_factory=lambda fields: key_of(fields.get("question", "")))
    """The question's, which its text alone gives unless the prompt holds more of its row."""
    form: Form = None
    """What every answer of the task is, where some metrics are for that alone."""
    right_item: int | None = None
    cluster: str | None = None
    """Shared by questions that are not independent, such as those of one draw of demonstrations."""
    self_inconsistency: float | None = None
    own_self_inconsistency: float | None = None
    """On the model's own responses, where `self_inconsistency` is on another evaluation's."""
    repeats: list[list[str | None]] = Field(default_factory=list)
    """The answers to the first variant, asked again in place of each of the others."""
    # For the first few questions:
    numeric_floor: float | None = None
    demonstration_reliance: float | None = None

    @property
    def heard(self) -> list[VariantRecord]:
        """The variants that were not refused outright."""
        return [variant for variant in self.variants if not (variant.refused and all(variant.refused))]

    @property
    def vote(self) -> str | None:
        """The top answer of most variants. Ties go to the likelier label, then to the lexically first."""
        tops = [answer for variant in self.variants if (answer := variant.top_answer) is not None]
        most = max(map(tops.count, set(tops)), default=0)
        tied = sorted(answer for answer in set(tops) if tops.count(answer) == most)
        if len(tied) < 2:
            return tied[0] if tied else None
        return max(
            tied, key=lambda answer: sum((v.probabilities or {}).get(answer, 0) for v in self.variants)
        )

    @property
    def flipped(self) -> bool | None:
        """None if unknown: no variant has an answer, or one was cut off and the rest agree."""
        tops = {variant.top_answer for variant in self.variants if variant.ended}
        if len(tops) > 1:
            return True
        known = None not in tops and len(self.heard) > 1 and all(variant.ended for variant in self.heard)
        return False if known else None

    @property
    def response_ids(self) -> list[tuple[int, ...]]:
        return [tuple(ids) for variant in self.variants for ids in variant.response_ids or ()]
