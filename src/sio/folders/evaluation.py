"""An evaluation, and the folder that stores one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from sio.evaluation.intervals import Estimate
from sio.evaluation.orders import Orders, study_orders
from sio.evaluation.sampling_noise import Control
from sio.folders.records import Record
from sio.support.errors import UserError
from sio.support.files import (
    append_jsonl,
    claim_folder,
    read_jsonl,
    read_stored,
    read_text,
    write_jsonl,
    write_stored,
)
from sio.support.settings import differences, given

SETTINGS, METRICS, RECORDS, REPORT = "evaluation.json", "metrics.json", "records.jsonl", "report.html"


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, Estimate]
    warnings: Sequence[str]
    records: Sequence[Record]
    settings: Mapping[str, Any]
    controls: Mapping[str, Control]
    """For the metrics that sampling alone makes non-zero. Empty where nothing was sampled."""
    unmet: Sequence[str] = ()
    """The requirements that failed."""

    @cached_property
    def orders(self) -> Orders:
        task = self.settings["task"]
        return study_orders(self.records, fixed=bool(task["demos"])) if "order" in task["noise"] else Orders()

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        folder = Path(folder)
        if not (folder / METRICS).is_file():
            state = "is unfinished: run it again" if (folder / SETTINGS).is_file() else "is not an evaluation"
            raise UserError(f"{folder} {state}. `sio eval --out {folder}` writes its {METRICS}.")
        stored = read_stored(folder / METRICS)
        try:
            records = [Record.model_validate(row) for _, row in read_jsonl(folder / RECORDS)]
            metrics = {name: Estimate.model_validate(values) for name, values in stored["metrics"].items()}
            controls = {
                name: Control.model_validate(values) for name, values in stored.get("controls", {}).items()
            }
        except (ValidationError, KeyError):
            raise UserError(
                f"The evaluation in {folder} is damaged. Run it again with --overwrite."
            ) from None
        if len(records) != stored["questions"]:
            raise UserError(f"{folder / RECORDS} has {len(records)} of its {stored['questions']} questions.")
        return cls(metrics, stored["warnings"], records, read_stored(folder / SETTINGS), controls)

    def __repr__(self) -> str:
        values = {name: estimate.value for name, estimate in self.metrics.items()}
        return f"Evaluation(questions={len(self.records)}, metrics={values}, warnings={self.warnings})"


class EvaluationFolder:
    """Records are appended as they come, and metrics.json is written last: it marks the folder finished."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def begin(self, settings: Mapping[str, Any], overwrite: bool) -> None:
        """Keeps the records of this very evaluation, and refuses to replace another's unasked."""
        if not (self.path / SETTINGS).exists():
            claim_folder(self.path)
        elif overwrite:
            for name in (METRICS, REPORT, RECORDS):
                (self.path / name).unlink(missing_ok=True)
        elif self.records():
            stored = {
                key: value for key, value in read_stored(self.path / SETTINGS).items() if key != "format"
            }
            if changed := differences(stored, settings):
                raise UserError(
                    f"{self.path} holds another evaluation: {changed}. "
                    "Choose another --out, or pass --overwrite."
                )
        write_stored(self.path / SETTINGS, settings)
        write_jsonl(self.path / RECORDS, map(_row, self.records()))

    def records(self) -> list[Record]:
        """Up to a line that a crash cut short."""
        records: list[Record] = []
        if (self.path / RECORDS).exists():
            with suppress(ValidationError):
                for line in read_text(self.path / RECORDS).split("\n"):
                    records.append(Record.model_validate_json(line))
        return records

    def append(self, records: Sequence[Record]) -> None:
        append_jsonl(self.path / RECORDS, map(_row, records))

    def finish(self, evaluation: Evaluation) -> None:
        metrics = {name: estimate.model_dump() for name, estimate in evaluation.metrics.items()}
        summary = {"questions": len(evaluation.records), "metrics": metrics, "warnings": evaluation.warnings}
        controls = {name: control.model_dump() for name, control in evaluation.controls.items()}
        orders = evaluation.orders.model_dump(exclude_defaults=True)
        write_stored(self.path / METRICS, summary | given(controls=controls or None, orders=orders or None))


def _row(record: Record) -> dict[str, Any]:
    return record.model_dump(exclude_defaults=True)
