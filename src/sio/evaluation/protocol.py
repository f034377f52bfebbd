"""How questions are put, and how what comes back becomes a record: the same for every kind of model."""

from collections.abc import Sequence

from pydantic import Field

from sio.answers.rules import Grade
from sio.data.dataset import TaskData
from sio.folders.records import Record, VariantRecord
from sio.model.codec import Prompt
from sio.prompts.question import Question
from sio.support.seeds import seed_of
from sio.support.settings import Settings

CHECKED = 16
"""How many questions are also asked with wrong demonstrations."""


class Protocol(Settings):
    variants: int = Field(4, ge=2, le=5040)
    samples: int = Field(8, ge=1, le=1024)
    """Responses for each variant, in a generation task."""
    temperature: float = Field(0.5, ge=0)
    max_new_tokens: int = Field(512, ge=1)

    def asked(self, variants: Sequence[Prompt], control: bool) -> list[Prompt]:
        """The variants; then for the control, the first again in place of each of the others."""
        return [*variants, *[variants[0]] * (len(variants) - 1 if control else 0)]

    def seeds(self, seed: int, question: Question, asked: int) -> list[int]:
        return [seed_of("evaluation", seed, question.key, asked, sample) for sample in range(self.samples)]

    def record(self, question: Question, seen: Sequence[VariantRecord]) -> Record:
        """From what was seen under each of `asked`."""
        return Record(
            question=question.text,
            target=question.target,
            variants=list(seen[: self.variants]),
            repeats=[repeat.answers for repeat in seen[self.variants :]],
        )


def blank_record(variant: Prompt) -> VariantRecord:
    shown = [s.response for s in variant.variant.demonstrations] if variant.variant.frame.labels else []
    return VariantRecord(prompt=variant.text, order=list(variant.variant.order), shown=shown, answers=[])


def graded_record(
    data: TaskData, question: Question, variant: Prompt, responses: Sequence[tuple[str, bool]]
) -> VariantRecord:
    """`responses` are each text, and whether it finished."""
    grades = [grade_text(data, question, text, finished) for text, finished in responses]
    record = blank_record(variant)
    record.answers = [graded.answer for graded in grades]
    record.responses = [text for text, _ in responses]
    record.cut_off = [not finished for _, finished in responses]
    record.checker_failures = sum(graded.checker_failed for graded in grades)
    return record


def grade_text(data: TaskData, question: Question, text: str, finished: bool) -> Grade:
    """A response that was cut off has given no final answer."""
    if not finished:
        return Grade(None, False, False)
    return data.rule_for(question).grade(text, question.target, data.task.thinking)
