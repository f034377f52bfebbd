"""A task's questions, in four disjoint splits: demonstration, train, validation and test."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from sio.answers.kinds import AnswerKind, LabelKind, make_answer_kind
from sio.data.invalid_rows import first_few
from sio.data.requests.sampling import LogSample
from sio.data.task import Task
from sio.prompts.drawing import Rendered, distinct_variants, draw_demonstrations
from sio.prompts.question import Question
from sio.prompts.variant import Variant
from sio.support import functions
from sio.support.progress import log
from sio.support.seeds import digest

_MAX_LABELS_SHOWN = 20


@dataclass(frozen=True)
class TaskData:
    """A task with its questions, by split."""

    task: Task
    """The task, with nothing left to infer."""
    answer_kind: AnswerKind
    demonstration: list[Question]
    train: list[Question]
    validation: list[Question]
    test: list[Question]
    warnings: list[str]
    notes: Sequence[str] = ()
    """How the files were read: their rows, and whatever was not used."""
    answer_was_inferred: bool = False
    """Whether `task.answer` was inferred. It is False if the user, a task file or a stored run stated it."""
    log: LogSample | None = None
    """The requests that the questions were made from, if they are from a log."""

    @cached_property
    def strata(self) -> list[list[Question]]:
        """The demonstrations grouped by label, in an order that does not depend on the file's."""
        strata: dict[str | None, list[Question]] = {}
        for question in sorted(self.demonstration, key=lambda question: question.key):
            label = question.target if self.task.labels else None
            strata.setdefault(label, []).append(question)
        return list(strata.values())

    def answer_kind_for(self, question: Question) -> AnswerKind:
        """Returns the answer kind with this question's options or positions as its labels."""
        if not question.positions:
            return LabelKind(question.options) if question.options else self.answer_kind
        other_labels = [label for label in self.task.labels or () if label not in (self.task.positions or ())]
        labels = (*question.positions, *other_labels)
        return make_answer_kind(self.task.answer or "label", labels)

    def variants(
        self, question: Question, count: int, draw: object, render: Callable[[Variant], Rendered]
    ) -> dict[Rendered, Variant]:
        """Returns `count` variants of the question, keyed by their rendering.

        `draw` seeds the demonstrations and their orders, so questions with one draw share prompt prefixes.
        """
        first = Variant.of(self.task.frame, self.shown(draw), question)
        return distinct_variants(first, self.task.noise, count, draw, render)

    def shown(self, draw: object) -> list[Question]:
        """Returns the demonstrations of one draw. Fixed demonstrations are the same in every draw."""
        if self.task.demos:
            return self.demonstration
        return draw_demonstrations(self.strata, self.task.shots, draw)

    def fingerprint(self) -> str:
        """Returns a digest of the questions, their splits and the user's functions. Runs store it."""
        splits = (self.demonstration, self.train, self.validation, self.test)
        rows = [sorted(map(_fingerprint_fields, split)) for split in splits]
        return digest(rows, *functions.fingerprint(self.task.functions))

    def announce(self) -> None:
        """Logs how the data was read, so that a misreading is seen before any time is spent."""
        lines = [self._summary(), *self.notes]
        if self.task.prompt:
            lines += self.task.prompt.notes
        if self.train or not self.log:
            lines.append(
                f"Splits: {len(self.demonstration)} demonstration, {len(self.train)} train, "
                f"{len(self.validation)} validation, {len(self.test)} test"
            )
        log.info("\n".join(lines))
        for warning in self.warnings:
            log.warning(warning)

    def _summary(self) -> str:
        task = self.task
        counts = Counter(q.target for q in (*self.demonstration, *self.train, *self.validation, *self.test))
        labels = [f"{label} ({counts[label]})" for label in task.labels or ()]
        if self.log:
            targets = counts.total() - counts[None]
            return f"{task.name}: a log; answers read as {task.answer}; requests with a target: {targets:,}"
        facts = {
            "input": "from the template" if task.template is not None else ", ".join(task.input or ()),
            "prompt from": task.prompt and task.prompt.name,
            "options in": ", ".join(task.choices or ()),
            "items in": ", ".join(task.reorder or ()),
            "right item in": task.right_item,
            "clusters by": task.cluster,
            "target": task.target or "none",
            "labels": first_few(labels, ", ", _MAX_LABELS_SHOWN),
            "answers read as": None if task.answer == "label" else task.answer,
            "questions with several accepted answers:": sum(bool(q.accepted) for q in self.train + self.test),
            "questions with no target:": task.target and counts[None],
        }
        details = "; ".join(f"{name} {value}" for name, value in facts.items() if value)
        return f"{task.name}: {task.kind} task; {details}"


def _fingerprint_fields(question: Question) -> tuple[str, ...]:
    """Stored runs hold a digest of these, so they cannot change. A plain question has only the first two."""
    fields = (question.text, question.solution or "")
    if question.request:
        return (*fields, digest(question.request.body))
    extras = (question.tools, question.system, question.history, question.accepted, question.right_item)
    return (*fields, repr(extras)) if question.items or any(extras) else fields
