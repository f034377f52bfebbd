"""What a model did on one question. A `Record` is one line of records.jsonl."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel, Field

from sio.prompts.question import key_of

Form = Literal["label", "json", "tool", "ranking", "score", "meaning", None]
"""What all of a task's answers are, where some metrics apply to that form alone."""


class VariantRecord(BaseModel):
    """The replies to one prompt. Unless said otherwise, each list has an entry for each sample."""

    prompt: str
    """The exact text that the model was given."""
    answers: list[str | None]
    """What each reply answers, or None if it is unparsable. Answers that count as one are equal texts.

    References are mapped back to the order in which the items were given. A ranking is known here by its top
    item, and free text by the first wording of its meaning. A choice task has only its likeliest label.
    """
    order: list[int] = Field(default_factory=list)
    """Which demonstration stands at each position."""
    demonstration_labels: list[str] = Field(default_factory=list)
    """The demonstrations' labels, in the order of the prompt."""
    item_order: list[int] = Field(default_factory=list)
    """Which of the question's items, or options, stands at each position."""
    raw_answers: list[str | None] | None = None
    """Where an answer names a position, the position as the model named it."""
    picked: int | None = None
    """The position, from 0, of the item that the top answer chose or was taken from."""

    probabilities: dict[str, float] | None = None
    """Each label's probability, normalised over the labels."""
    label_mass: float | None = None
    """The probability of answering with any label at all."""

    # The rest are for generated replies.
    responses: list[str] | None = None
    response_ids: list[list[int]] | None = None
    cut_off: list[bool] | None = None
    refused: list[bool] | None = None
    confidences: list[float | None] | None = None
    """How probable the model found its own answer, where that is known."""
    full_answers: list[str | None] | None = None
    """Each whole answer where `answers` holds less: the ranking, the tool call or the wording."""
    citations: list[list[int] | None] | None = None
    """The items that each reply cites, from 0 and in the order given."""
    rankings: list[list[int] | None] | None = None
    """The items as each reply ranks them, from 0 and in the order given."""
    ndcgs: list[float | None] | None = None
    overlaps: list[float] | None = None
    """For spans, the token F1 with the target of each reply that was not refused."""
    contained: list[bool] | None = None
    """For spans, whether each reply that was not refused holds an accepted answer among its words."""
    checker_failures: int = 0

    @property
    def top_answer(self) -> str | None:
        """The commonest parsable answer. A tie goes to the lexically first."""
        if len(self.answers) == 1:
            return self.answers[0]
        counts = Counter(answer for answer in self.answers if answer is not None)
        return min(counts, key=lambda answer: (-counts[answer], answer), default=None)

    @property
    def top_sample(self) -> int:
        """The index of the first sample that gives the top answer."""
        return self.answers.index(self.top_answer)

    @property
    def top_raw_answer(self) -> str | None:
        """The top answer as the model put it."""
        return self.top_answer if self.raw_answers is None else self.raw_answers[self.top_sample]

    @property
    def completed(self) -> bool:
        """Whether at least one reply was neither cut off nor refused."""
        if not self.cut_off and not self.refused:
            return True
        return any(self.is_complete(sample) for sample in range(len(self.answers)))

    @property
    def not_refused(self) -> list[str | None]:
        """The answers to the requests that were not refused."""
        if not self.refused:
            return self.answers
        return [answer for answer, refused in zip(self.answers, self.refused, strict=True) if not refused]

    def is_complete(self, sample: int) -> bool:
        was_cut_off = self.cut_off is not None and self.cut_off[sample]
        was_refused = self.refused is not None and self.refused[sample]
        return not (was_cut_off or was_refused)


class Record(BaseModel):
    question: str
    target: str | None
    variants: list[VariantRecord]
    """The first is the prompt in the order given."""
    key: str = Field(default_factory=lambda fields: key_of(fields.get("question", "")))
    """The question's key. Its text alone gives that, unless the prompt holds more of its row."""
    form: Form = None
    accepted: list[str] = Field(default_factory=list)
    """Those answers that are right without being equal to the target, as a sentence or a ranking can be."""
    tie_label: str | None = None
    """The label with which a judge prefers no item."""
    right_item: int | None = None
    cluster: str | None = None
    """Questions that are not independent share one, such as those with one draw of demonstrations."""
    self_inconsistency: float | None = None
    own_self_inconsistency: float | None = None
    """The value on the model's own responses, where `self_inconsistency` is on another evaluation's."""
    repeats: list[list[str | None]] = Field(default_factory=list)
    """The answers to the first variant, asked again in place of each of the others."""
    compared_share: float = 0.0
    """The share of the pairs of variants that only a comparer of meanings, which can err, could decide."""
    repeats_compared_share: float = 0.0
    """The same among the first variant and its repeats."""
    regrouped_share: float = 0.0
    """What grouping took off the share of pairs that the comparer called different, net of the repeats."""

    # These two are measured on the first few questions only.
    numeric_floor: float | None = None
    demonstration_reliance: float | None = None

    def is_correct(self, answer: str | None) -> bool:
        return answer is not None and (answer == self.target or answer in self.accepted)

    @property
    def names_positions(self) -> bool:
        """Whether an answer names an item by its position, as a judge's does."""
        return self.variants[0].raw_answers is not None

    @property
    def not_refused(self) -> list[VariantRecord]:
        """The variants that were not refused outright."""
        return [variant for variant in self.variants if not (variant.refused and all(variant.refused))]

    @property
    def flipped(self) -> bool | None:
        """Whether two variants differ in their top answer.

        It is unknown, and so None, if no variant has an answer or if one was cut off and the rest agree.
        """
        top_answers = {variant.top_answer for variant in self.variants if variant.completed}
        if len(top_answers) > 1:
            return True
        variants = self.not_refused
        if None in top_answers or len(variants) < 2 or not all(variant.completed for variant in variants):
            return None
        return False

    @property
    def response_ids(self) -> list[tuple[int, ...]]:
        return [tuple(ids) for variant in self.variants for ids in variant.response_ids or ()]
