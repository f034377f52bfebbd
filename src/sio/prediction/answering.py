"""Makes the output's rows from the model's records: an answer for each, and a mark on the doubtful ones."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sio.answers.thoughts import after_thought
from sio.data.tables import fold_name
from sio.data.task_data import TaskData
from sio.data.writers import OutputTable
from sio.inference.remedies import Outcome, Remedy
from sio.inference.voting import Ballot
from sio.prediction.job import AskedRow
from sio.prediction.results import Prediction
from sio.prediction.review import ReviewQueue
from sio.prediction.rows import ADDED_COLUMNS, Rows
from sio.support.spools import Spool

PROBLEM = "problem"
"""The column that says why a row has no answer. It is added only if some row has none."""

_COLUMN_TYPES = {
    "answer": "string",
    "confidence": "float64",
    "agreement": "float64",
    "review": "bool",
    PROBLEM: "string",
}
_DIGITS = 6
_MAX_PROBLEMS_SHOWN = 3
_QUOTED_CHARACTERS = 60
_COLLAPSED_SHARE = 0.9
_ROWS_TO_SHOW_COLLAPSE = 20


class RowAnswer(NamedTuple):
    """One row's answer, and how far to trust it. The fields are the columns that `sio predict` adds."""

    answer: str | None
    confidence: float
    agreement: float
    """The share of the orders asked that gave this answer."""
    review: bool
    """Whether a person should see it, however it ranks among other rows."""
    problem: str | None
    """Why there is no answer."""


def answer_row(row: AskedRow, data: TaskData, outcome: Outcome) -> RowAnswer:
    """Writes a remedy's outcome as the row's answer."""
    has_answer = outcome.ballot.answer is not None
    return RowAnswer(
        answer=_written_answer(data, outcome.ballot, row),
        confidence=max(round(outcome.confidence, _DIGITS), 10**-_DIGITS) if has_answer else 0.0,
        agreement=round(outcome.agreement, _DIGITS),
        review=outcome.needs_review,
        problem=None if has_answer else _problem(row),
    )


def answer_rows(
    rows: Rows,
    asked: Iterable[AskedRow],
    data: TaskData,
    remedy: Remedy,
    review: float,
    out: Path | None,
) -> Prediction:
    """Applies the remedy to each row, and marks the `review` share that is least confident."""
    queue = ReviewQueue()
    tally = _Tally(has_labels=bool(data.task.labels))

    def added_cells(row: AskedRow) -> dict[str, Any]:
        outcome = remedy.apply(row.record) if row.record else Outcome()
        written = answer_row(row, data, outcome)
        correct = None
        if row.record and row.record.target is not None:
            correct = row.record.is_correct(outcome.ballot.answer)
        queue.add(written.confidence, written.review, row.tie_breaker, correct)
        tally.add(row, outcome, written.problem)
        return written._asdict()

    answers = Spool(map(added_cells, asked), rows.spool_folder)
    marks = queue.marks(review)
    added = [*ADDED_COLUMNS, PROBLEM] if tally.unanswered else list(ADDED_COLUMNS)
    output_names = _output_names(rows.columns, added)

    def read() -> Iterator[dict[str, Any]]:
        for row, cells, marked in zip(rows, answers, marks, strict=True):
            cells["review"] = bool(marked)
            original = {output_names[name]: cell for name, cell in row.cells.items()}
            yield original | {name: cells[name] for name in added}

    warnings = tally.warnings(len(rows))
    renamed = [f"{old} as {new}" for old, new in output_names.items() if str(old) != new]
    if renamed:
        warnings.append(f"Columns whose names were taken are written under others: {', '.join(renamed)}.")
    types = {output_names[name]: column_type for name, column_type in rows.types.items()}
    return Prediction(
        out=out,
        size=len(rows),
        to_review=int(marks.sum()),
        shares={label: count / len(rows) for label, count in tally.labels.most_common()},
        agreement=tally.total_agreement / tally.with_variants if tally.with_variants else None,
        accuracy=queue.accuracy(),
        tradeoff=queue.tradeoff(review),
        warnings=warnings,
        table=OutputTable([*output_names.values(), *added], read, types | _COLUMN_TYPES),
    )


class _Tally:
    """The counts behind a prediction's summary and warnings."""

    def __init__(self, has_labels: bool) -> None:
        self.has_labels = has_labels
        self.labels: Counter[str] = Counter()
        self.problems: list[str] = []
        self.unanswered = 0
        self.without_probabilities = 0
        self.with_variants = 0
        self.total_agreement = 0.0

    def add(self, row: AskedRow, outcome: Outcome, problem: str | None) -> None:
        if row.record is None or outcome.ballot.answer is None:
            self.unanswered += 1
            if problem and len(self.problems) < _MAX_PROBLEMS_SHOWN:
                self.problems.append(problem)
            return
        variants = row.record.variants
        if self.has_labels:
            self.labels[outcome.ballot.answer] += 1
        if any(v.top_answer and not (v.probabilities or v.confidences) for v in variants):
            self.without_probabilities += 1
        if len(variants) > 1:
            self.with_variants += 1
            self.total_agreement += outcome.agreement

    def warnings(self, rows: int) -> list[str]:
        warnings = []
        if self.unanswered:
            warnings.append(
                f"{self.unanswered:,} of {rows:,} rows have no answer. They are marked for review, and the "
                f"column `{PROBLEM}` says why. {' '.join(self.problems)}"
            )
        if self.without_probabilities:
            advice = "" if self.with_variants else " Raise --variants to rank them."
            warnings.append(
                f"On {self.without_probabilities:,} rows the server gave no probabilities, so their "
                f"`confidence` rests on the votes alone.{advice}"
            )
        total = self.labels.total()
        for label, count in self.labels.most_common(1):
            if total >= _ROWS_TO_SHOW_COLLAPSE and count >= _COLLAPSED_SHARE * total:
                warnings.append(
                    f"{count / total:.0%} of the answers are {label!r}. Unless the rows are so alike, "
                    "the model is biased to it, and high agreement means nothing."
                )
        return warnings


def _problem(row: AskedRow) -> str | None:
    """Says why a row has no answer."""
    if row.record is None:
        return row.error
    first = row.record.variants[0]
    if first.refused:
        cause = "the server refused it"
    elif not first.completed:
        cause = "its response was cut off. Raise --max-new-tokens and pass --reuse, which asks only for these"
    elif first.top_answer is None:
        cause = f"its response, {(first.responses or [''])[0][:_QUOTED_CHARACTERS]!r}, holds no answer"
    else:
        cause = "the orders disagree on the best item, and no label stands for a tie"
    return f"{row.place}: {cause}."


def _written_answer(data: TaskData, ballot: Ballot, row: AskedRow) -> str | None:
    """Returns the answer for the row as given. Free text keeps the model's own spelling."""
    response = row.renumbered_response or ballot.response
    if ballot.answer is not None and response and data.task.answer in ("text", "span", "meaning"):
        return after_thought(response)
    if ballot.full_answer and data.task.answer == "ranking" and row.given.positions:
        return data.answer_kind.write(ballot.full_answer, row.given)
    return ballot.full_answer or ballot.answer


def _output_names(columns: Iterable[Any], added: Sequence[str]) -> dict[Any, str]:
    """Renames the input's columns where needed.

    The added ones keep their names, so `answer` is always sio's.
    """
    output_names = {}
    taken = {fold_name(str(column)) for column in columns}
    for column in columns:
        name = str(column)
        while fold_name(name) in added or (name != str(column) and fold_name(name) in taken):
            name = f"original_{name}"
        output_names[column] = name
        taken.add(fold_name(name))
    return output_names
