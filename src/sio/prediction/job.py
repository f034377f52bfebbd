"""One prediction, from its rows to their answers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import nsmallest
from itertools import compress, tee
from pathlib import Path
from typing import cast

import numpy as np

from sio.data.class_proportions import describe_proportions
from sio.data.task import Task
from sio.evaluation.results import Plan
from sio.inference.calibration import batch_shift, shift_to
from sio.inference.pseudo_labels import Embeddings, estimated_proportions, pseudo_label
from sio.prediction.asking import Asker, Said
from sio.prediction.pooling import Shifts, assumed_mix, calibration, pool
from sio.prediction.results import Asked, Prediction, conclude
from sio.prediction.rows import Input
from sio.storage.prediction import PredictionIdentity, Shelf
from sio.support.errors import InvalidRow, UserError
from sio.support.seeds import seed_of
from sio.support.spools import Spool

_FEWEST, _FEW = 2, 10
"""Rows for each label. With fewer, a calibration says more about the rows than about the model."""
_SAMPLE = 2000
"""The rows that bias and the class mix are measured on."""
_PATIENCE = 32
"""A server that gives no log-probs for so many rows will give none."""


@dataclass(frozen=True)
class Job:
    asker: Asker
    rows: Input
    calibrate: bool
    encoder: str
    learnt: Collection[str] | None
    """The keys of the questions whose targets the model was trained on. None if they are not known."""
    warnings: list[str]

    def __post_init__(self) -> None:
        task, rows = self.asker.data.task, len(self.rows.given)
        if self.calibrate and not _has_label_bias(task):
            raise UserError("--calibrate needs labels that all rows share, and that the model gives at once.")
        if task.shares and not self.calibrate:
            self.warnings.append("--class-mix changes no answer without --calibrate.")
        if self.calibrate and rows < _FEWEST * len(task.labels or ()):
            raise UserError(
                f"--calibrate measures the bias on the rows, and {rows} are too few. Leave it out."
            )

    def plan(self, identity: PredictionIdentity) -> Plan:
        plan, problem = None, None
        for question in self.rows.questions(self.asker.data, []):
            try:
                if isinstance(question, str):
                    raise InvalidRow(question)
                own = Plan.of([self.asker.work(question)], identity)
            except InvalidRow as odd:
                problem = problem or odd
                continue
            sums = ("questions", "prompts", "prompt_tokens", "responses", "response_tokens")
            totals = {name: getattr(own, name) + getattr(plan, name, 0) for name in sums}
            longest = max((plan or own).longest_prompt, own.longest_prompt)
            plan = replace(plan or own, longest_prompt=longest, **totals)
        if plan is None:
            raise UserError(f"No row can be answered. {problem}")
        return plan

    def run(self, shelf: Shelf, review: float, out: Path | None) -> Prediction:
        asked = Spool(self._asked(shelf), self.rows.folder)
        pooling = partial(pool, shifts=self._shifts(asked), calibrate=self.calibrate)
        found = conclude(self.rows, asked, self.asker.data, pooling, review, out)
        if found.accuracy and self.learnt is None:
            self.warnings.append(
                "An export does not know its training rows. If these are, accuracy is too high."
            )
        return replace(found, warnings=[*self.warnings, *found.warnings, *self.asker.backend.warnings()])

    def _asked(self, shelf: Shelf) -> Iterator[Asked]:
        data, unread = self.asker.data, list[str]()
        questions, again = tee(self.rows.questions(data, unread))
        known = {*(self.learnt or ()), *(question.key for question in data.demonstration)}
        problem, put, scored, seen = None, 0, False, 0
        for question, heard in zip(
            again, self.asker.hear(questions, len(self.rows.given), shelf), strict=True
        ):
            if isinstance(question, str) or isinstance(heard, str):
                problem = problem or heard
                yield Asked(heard)
                continue
            put, scored = put + 1, scored or any(said.labels for said in heard)
            if self.calibrate and not scored and put == _PATIENCE:
                break
            counts = question.target is not None and question.key not in known
            seen += question.target is not None and not counts
            labelled = replace(question, arrange=None) if counts else None
            yield Asked(
                heard, question.place, seed_of(question.text), labelled, question.text * self.calibrate
            )
        if not put:
            raise UserError(f"No row can be answered. {problem}")
        if self.calibrate and not scored:
            raise UserError(
                "--calibrate needs log-probs that tell the labels apart, and the server gives none."
            )
        if unread:
            self.warnings.append(
                f"Accuracy leaves out the rows whose targets cannot be read. {' '.join(unread)}"
            )
        if seen:
            self.warnings.append(f"Accuracy leaves out {seen:,} rows that the model was shown or trained on.")

    def _shifts(self, asked: Spool[Asked]) -> Shifts:
        data = self.asker.data
        labels, few = data.task.labels or (), len(asked) < _FEW * len(data.task.labels or ())
        if not _has_label_bias(data.task) or (few and not self.calibrate):
            return {}
        answered = (own for own in asked if not isinstance(own.heard, str))
        rows = nsmallest(_SAMPLE, answered, key=lambda own: own.lot)
        heard, mix = [cast(list[Said], own.heard) for own in rows], list(assumed_mix(data).values())
        if not self.calibrate:  # they then only cast doubt on an answer
            return calibration(heard, mix, batch_shift)
        if data.task.class_mix is None and not data.task.positions:
            mix = self._estimated_mix([own.text for own in rows], heard)
            self.warnings.append(
                f"--calibrate estimates that the rows are mixed like this: {describe_proportions(labels, mix)}. "
                "If you know better, give --class-mix."
            )
        self.warnings.extend([f"{len(asked)} rows are few to calibrate {len(mix)} labels on."] * few)
        return calibration(heard, mix, shift_to)

    def _estimated_mix(self, texts: Sequence[str], heard: Sequence[Sequence[Said]]) -> list[float]:
        data, labels = self.asker.data, self.asker.data.task.labels or ()
        scored = [[said.log_probs for said in variants if said.labels] for variants in heard]
        log_probs = np.array([np.mean(own, 0) for own in scored if own])
        embedded = Embeddings.of(
            self.encoder, list(compress(texts, scored)), labels, data.demonstration, "cpu"
        )
        return estimated_proportions(pseudo_label(log_probs, embedded)).tolist()


def _has_label_bias(task: Task) -> bool:
    return task.answer == "label" and bool(task.labels) and not task.thinking
