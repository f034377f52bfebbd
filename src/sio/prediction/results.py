"""What `predict` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from sio.data.invalid_rows import first_few
from sio.data.writers import OutputTable
from sio.prediction.review import ReviewTradeoff
from sio.storage.figures import Estimate
from sio.support.display import as_frame, as_html

_ROWS_SHOWN = 5
_LABELS_SHOWN = 12


@dataclass(frozen=True)
class Prediction:
    """The rows with their answers. Iterating over it reads them from disk one at a time."""

    out: Path | None
    size: int
    """How many rows there are."""
    to_review: int
    shares: Mapping[str, float]
    """The share of the rows that got each label. It is empty for free-form answers."""
    agreement: float | None
    """The mean share of a row's variants that give its answer, if there were several."""
    accuracy: Estimate | None
    tradeoff: Sequence[ReviewTradeoff]
    """Accuracy against the share reviewed. It is empty if no row has a target."""
    warnings: Sequence[str]
    table: OutputTable = field(repr=False)

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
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
        """Returns the rows, with their answers, as a DataFrame."""
        return as_frame(self.rows, columns=list(self.table.columns))

    def _repr_html_(self) -> str:
        return as_html("Answers", list(islice(self, _ROWS_SHOWN)), texts=[repr(self)], warnings=self.warnings)

    def __repr__(self) -> str:
        where = f" in {self.out}" if self.out else ""
        lines = [f"{self.size:,} rows{where}, {self.to_review:,} to review."]
        if self.shares:
            shares = [f"{label} {share:.0%}" for label, share in self.shares.items()]
            lines.append(f"Answers: {first_few(shares, ', ', _LABELS_SHOWN)}.")
        if self.agreement is not None:
            lines.append(f"On average, {self.agreement:.0%} of a row's variants give its answer.")
        if self.accuracy is not None:
            lines.append(f"Accuracy on {self.accuracy.n:,} labelled rows: {_percent(self.accuracy)}.\n")
            table = [("Reviewed", "Accuracy of the rest", "Share of the errors that is reviewed")]
            table += [
                (f"{row.share:.0%}", _percent(row.accuracy), _percent(row.errors)) for row in self.tradeoff
            ]
            lines += [f"{share:>8}  {accuracy:<22}  {errors}" for share, accuracy, errors in table]
        return "\n".join(lines)


def _percent(estimate: Estimate) -> str:
    if estimate.value is None:
        return "-"
    return f"{estimate.value:.1%} ({estimate.low:.0%} to {estimate.high:.0%})"
