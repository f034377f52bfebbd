"""What a model did on one question: a line of records.jsonl."""

from collections import Counter

from pydantic import BaseModel


class VariantRecord(BaseModel):
    prompt: str
    """The exact text that the model was given."""
    answers: list[str | None]
    """One for each sample, None where unparsable. In a choice task, the likeliest label alone."""
    order: list[int] = []
    # A choice task:
    probabilities: dict[str, float] | None = None
    """Normalised over the labels."""
    label_mass: float | None = None
    """The probability of answering with any label at all."""
    # A generation task:
    responses: list[str] | None = None
    response_ids: list[list[int]] | None = None
    cut_off: list[bool] | None = None
    checker_failures: int = 0

    @property
    def top_answer(self) -> str | None:
        """The commonest parsable answer. Ties go to the lexically first."""
        counts = Counter(answer for answer in self.answers if answer is not None)
        return min(counts, key=lambda answer: (-counts[answer], answer), default=None)


class Record(BaseModel):
    question: str
    target: str | None
    variants: list[VariantRecord]
    self_inconsistency: float | None = None

    @property
    def flipped(self) -> bool:
        return len({variant.top_answer for variant in self.variants}) > 1
