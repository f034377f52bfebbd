"""What a model did on one question: a line of records.jsonl."""

from collections import Counter

from pydantic import BaseModel


class VariantRecord(BaseModel):
    prompt: str
    """The exact text that the model was given."""
    answers: list[str | None]
    """One for each sample, None where unparsable. In a choice task, the likeliest label alone."""
    order: list[int] = []
    shown: list[str] = []
    """The demonstrations' labels, as they come in the prompt."""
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
    own_self_inconsistency: float | None = None
    """On the model's own responses, where `self_inconsistency` is on another evaluation's."""
    repeats: list[list[str | None]] = []
    """The answers to the first variant, asked again in place of each of the others."""
    # For the first few questions:
    numeric_floor: float | None = None
    demonstration_reliance: float | None = None

    @property
    def vote(self) -> str | None:
        """The top answer of most variants. Ties go to the likelier label, then to the lexically first."""
        counts = Counter(answer for variant in self.variants if (answer := variant.top_answer) is not None)

        def rank(answer: str) -> tuple[int, float, str]:
            return (
                -counts[answer],
                -sum((v.probabilities or {}).get(answer, 0) for v in self.variants),
                answer,
            )

        return min(counts, key=rank, default=None)

    @property
    def flipped(self) -> bool:
        return len({variant.top_answer for variant in self.variants}) > 1
