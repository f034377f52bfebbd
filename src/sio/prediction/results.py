"""What `predict` returns, and the rows that it writes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sio.data.dataset import TaskData
from sio.data.invalid_rows import first_few
from sio.data.tables import fold
from sio.data.writers import OutputTable
from sio.prediction.asking import Heard, Said
from sio.prediction.pooling import Pooled
from sio.prediction.review import Ranking, Reviewed
from sio.prediction.rows import ADDED, Input
from sio.prompts.question import Question
from sio.storage.evaluation import Estimate
from sio.support.display import as_frame, as_html
from sio.support.spools import Spool

PROBLEM = "problem"
_TYPES = {
    "answer": "string",
    "confidence": "float64",
    "agreement": "float64",
    "review": "bool",
    PROBLEM: "string",
}
_COLLAPSED, _ENOUGH = 0.9, 20


class Asked(NamedTuple):
    """A row, once the model has had its say."""

    heard: Heard
    place: str = ""
    lot: int = 0
    labelled: Question | None = None
    """Its question, if that counts towards accuracy."""
    text: str = ""
    """Its question's, if the class mix may have to be estimated."""


@dataclass(frozen=True)
class Prediction:
    out: Path | None
    size: int
    """How many rows there are."""
    to_review: int
    shares: Mapping[str, float]
    """Of the rows that got each label. Empty for free-form answers."""
    agreement: float | None
    """The mean, if there were several variants."""
    accuracy: Estimate | None
    tradeoff: Sequence[Reviewed]
    """Accuracy against the share reviewed. Empty without labelled rows."""
    warnings: Sequence[str]
    table: OutputTable = field(repr=False)

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        """The rows, one at a time from the disk."""
        return iter(self.table.read())

    def __len__(self) -> int:
        return self.size

    @cached_property
    def rows(self) -> list[Mapping[str, Any]]:
        return list(self)

    @cached_property
    def answers(self) -> list[str | None]:
        return [row["answer"] for row in self]

    def to_pandas(self) -> Any:
        return as_frame(self.rows, columns=list(self.table.columns))

    def _repr_html_(self) -> str:
        head = list(islice(self, 5))
        return as_html("Answers", head, texts=[repr(self)], warnings=self.warnings)

    def __repr__(self) -> str:
        lines = [f"{self.size:,} rows{f' in {self.out}' if self.out else ''}, {self.to_review:,} to review."]
        if self.shares:
            lines.append(f"Answers: {first_few([f'{k} {v:.0%}' for k, v in self.shares.items()], ', ', 12)}.")
        if self.agreement is not None:
            lines.append(f"On average, {self.agreement:.0%} of a row's variants give its answer.")
        if self.accuracy is not None:
            lines.append(f"Accuracy on {self.accuracy.n:,} labelled rows: {_percent(self.accuracy)}.\n")
            rows = [
                (f"{own.share:.0%}", _percent(own.accuracy), _percent(own.errors)) for own in self.tradeoff
            ]
            head = ("Reviewed", "Accuracy of the rest", "Errors among the reviewed, of all")
            lines += [f"{a:>8}  {b:<22}  {c}" for a, b, c in (head, *rows)]
        return "\n".join(lines)


def conclude(
    source: Input,
    asked: Spool[Asked],
    data: TaskData,
    pool: Callable[[list[Said]], Pooled],
    review: float,
    out: Path | None,
) -> Prediction:
    ranking, tally = Ranking(), _Tally(data)

    def answered() -> Iterator[dict[str, Any]]:
        for own in asked:
            pooled = Pooled() if isinstance(own.heard, str) else pool(own.heard)
            confidence = 0.0 if pooled.answer is None else max(round(pooled.confidence, 6), 1e-6)
            ranking.add(confidence, own.lot, _is_right(data, own.labelled, pooled) if own.labelled else None)
            cells = {"answer": _spelled(data, pooled), "confidence": confidence}
            yield cells | {
                "agreement": round(pooled.agreement, 6),
                "review": False,
                PROBLEM: tally.add(own, pooled),
            }

    answers = Spool(answered(), source.folder)
    doubtful, added = ranking.doubtful(review), [*ADDED, *[PROBLEM] * bool(tally.unanswered)]
    names = _own_names(source.columns, added)

    def read() -> Iterator[dict[str, Any]]:
        for given, own, sent in zip(source.given, answers, doubtful, strict=True):
            own["review"] = bool(sent)
            yield {names[name]: cell for name, cell in given.cells.items()} | {
                name: own[name] for name in added
            }

    moved = [f"{old} as {new}" for old, new in names.items() if str(old) != new]
    warnings = [f"Columns whose names were taken are written under others: {', '.join(moved)}."] * bool(moved)
    types = {names[name]: own for name, own in source.stream.types.items()} | _TYPES
    return Prediction(
        out,
        len(asked),
        int(doubtful.sum()),
        {label: count / len(asked) for label, count in tally.labels.most_common()},
        tally.agreement / tally.pooled if tally.pooled else None,
        ranking.accuracy(),
        ranking.tradeoff(review),
        warnings + tally.warnings(len(asked)),
        OutputTable([*names.values(), *added], read, types),
    )


class _Tally:
    def __init__(self, data: TaskData) -> None:
        self.has_labels = bool(data.task.labels)
        self.labels: Counter[str] = Counter()
        self.problems: list[str] = []
        self.unanswered = self.pooled = self.unmeasured = 0
        self.agreement = 0.0

    def add(self, asked: Asked, pooled: Pooled) -> str | None:
        """Returns why the row has no answer."""
        if isinstance(asked.heard, str) or pooled.answer is None:
            problem = (
                asked.heard if isinstance(asked.heard, str) else f"{asked.place}: {asked.heard[0].trouble}."
            )
            self.unanswered += 1
            self.problems += [problem] * (len(self.problems) < 3)
            return problem
        self.labels.update([pooled.answer] * self.has_labels)
        self.unmeasured += any(
            said.answer and said.sureness is None and not said.labels for said in asked.heard
        )
        if len(asked.heard) > 1:
            self.pooled += 1
            self.agreement += pooled.agreement
        return None

    def warnings(self, rows: int) -> list[str]:
        warnings = []
        if self.unanswered:
            warnings.append(
                f"{self.unanswered:,} of {rows:,} rows have no answer. They are marked for review, and the "
                f"column `{PROBLEM}` says why. {' '.join(self.problems)}"
            )
        if self.unmeasured:
            warnings.append(
                f"On {self.unmeasured:,} rows the server gave no probabilities, so replies count as certain. "
                + (
                    "Only disagreement lowers their `confidence`."
                    if self.pooled
                    else "Raise --variants to rank them."
                )
            )
        for label, count in self.labels.most_common(1):
            if self.labels.total() >= _ENOUGH and count >= _COLLAPSED * self.labels.total():
                warnings.append(
                    f"{count / self.labels.total():.0%} of the answers are {label!r}. Unless the rows are so "
                    "alike, the model is biased to it, and high agreement means nothing."
                )
        return warnings


def _is_right(data: TaskData, question: Question, pooled: Pooled) -> bool:
    answer, target = pooled.answer, question.target
    if answer in question.positions and target in question.positions:  # two items may be one text
        return len({question.items[question.positions.index(own)] for own in (answer, target)}) == 1
    if answer is None or answer == target or question.positions or not pooled.response:
        return answer == target
    return (
        data.answer_kind_for(question)
        .grade(pooled.response, target, data.task.thinking, question.accepted)
        .correct
    )


def _spelled(data: TaskData, pooled: Pooled) -> str | None:
    """Free text keeps its capitals and articles."""
    is_text = (
        data.task.answer in ("text", "span") and data.answer_kind.extract(pooled.response) == pooled.answer
    )
    return pooled.response.strip() if is_text and pooled.answer else pooled.answer


def _own_names(columns: Iterable[Any], added: Sequence[str]) -> dict[Any, str]:
    """The added columns keep their names, so that `answer` is never the row's own."""
    names, taken = {}, {fold(str(column)) for column in columns}
    for column in columns:
        name = str(column)
        while fold(name) in added or (name != str(column) and fold(name) in taken):
            name = f"original_{name}"
        names[column] = name
        taken.add(fold(name))
    return names


def _percent(estimate: Estimate) -> str:
    return (
        "-" if estimate.value is None else f"{estimate.value:.1%} ({estimate.low:.0%} to {estimate.high:.0%})"
    )
