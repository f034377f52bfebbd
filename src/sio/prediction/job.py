"""A prediction job takes each row's question through the runner, which returns a record of it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import nsmallest
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from sio.answers.citations import read_citations
from sio.answers.references import NO_ITEMS, ShownItems
from sio.data.class_proportions import describe_proportions
from sio.evaluation.results import Plan
from sio.inference.calibration import (
    MIN_ROWS_PER_LABEL,
    assumed_proportions,
    can_calibrate,
    label_log_probs,
    measure_label_bias,
    measure_position_bias,
)
from sio.inference.first_replies import FIRST_QUESTIONS
from sio.inference.meanings import accept_equivalent_answers
from sio.inference.placements import kept_question, placed_case
from sio.inference.pseudo_labels import Embeddings, estimated_proportions, pseudo_label
from sio.inference.recording import Case, add_target, shown_items
from sio.inference.runner import MAX_BALANCED_VARIANTS, Runner
from sio.prediction.rows import Rows
from sio.prompts.question import Question
from sio.storage import migrations
from sio.storage.prediction import PredictionIdentity
from sio.storage.records import Record
from sio.storage.remedy import Calibration, Placement
from sio.support import functions
from sio.support.errors import InvalidRow, UserError
from sio.support.progress import bar
from sio.support.seeds import digest, seed_of
from sio.support.spools import batches

_MIN_ROWS_PER_BATCH = 8
_ENOUGH_ROWS_PER_LABEL = 10
_LABEL_BIAS_ROWS = 2000
_POSITION_BIAS_ROWS = 200
_ROWS_BEFORE_GIVING_UP = 32
"""A server that gives no log-probs for so many rows will give none."""

_LEFT_OUT_OF_IDENTITY = {
    "name",
    "data",
    "test_data",
    "demos",
    "requests",
    "prompt",
    "target",
    "right_item",
    "cluster",
    "class_mix",
}
"""These fields of a task name files or do not reach the prompt. What the files hold is digested instead."""


class AskedRow(NamedTuple):
    """A row once the model has been asked: its record, or else why it could not be asked."""

    record: Record | None
    error: str | None = None
    place: str = ""
    """Where the row is in its file, for messages."""
    tie_breaker: int = 0
    """Orders rows of equal confidence for review. It is random, but repeated rows share it."""
    given: ShownItems = NO_ITEMS
    """A logged request's list, which may not be numbered from 1."""
    renumbered_response: str = ""
    """Under a placement, the one response, with its citations in the row's own numbering."""


class _PreparedRow(NamedTuple):
    question: Question
    case: Case
    """Its question has no target, so that a target can never shape an answer."""


@dataclass(frozen=True)
class PredictionJob:
    runner: Runner
    rows: Rows
    redraw: bool
    """Whether each row draws its own demonstrations and orders."""
    trained_on: Collection[str] | None
    """The keys of the questions whose targets the model was trained on, or None if those are not known."""
    warnings: list[str] = field(default_factory=list)
    placement: Placement | None = None
    """If there is one, each row is asked once, with its list placed so."""

    def identity(self, variants: int | None) -> PredictionIdentity:
        """Returns what decides whether this job may resume another.

        `variants` is None unless it was given.
        """
        task = self.runner.data.task
        demonstrations = [(_prompt_key(shown), shown.solution) for shown in self.runner.data.demonstration]
        return PredictionIdentity(
            **dict(self.runner.backend.identity()),
            data=self.rows.name,
            task=task.model_dump(mode="json", exclude=_LEFT_OUT_OF_IDENTITY),
            prompt=digest(
                demonstrations, task.prompt and task.prompt.content, *functions.fingerprint(task.functions)
            ),
            variants=variants,
            max_new_tokens=self.runner.config.max_new_tokens,
            seed=self.runner.seed,
            redraw=self.redraw,
        )

    def with_runner(self, **changes: Any) -> Self:
        """Returns the job with these fields of its runner replaced."""
        return replace(self, runner=replace(self.runner, **changes))

    def plan(self, identity: PredictionIdentity) -> Plan:
        return Plan.of(map(self.runner.workload, self._valid_cases()), identity)

    def first_cases(self) -> list[Case]:
        return list(islice(self._valid_cases(), FIRST_QUESTIONS))

    def upgrade_cache(self) -> None:
        """Brings along the replies that the cache holds in an older form."""
        cache = self.runner.cache
        assert cache is not None
        cache_keys = (
            (case.question, list(map(self.runner.cache_key, case.prompts))) for case in self._valid_cases()
        )
        migrations.upgrade_local_replies(cache.database, cache.responses.update, cache_keys)

    def ask(self) -> Iterator[AskedRow]:
        """Yields each row in order, with its record."""
        seen = {*(self.trained_on or ()), *(shown.key for shown in self.runner.data.demonstration)}
        target_errors: list[str] = []
        seen_rows = 0
        batch_size = max(_MIN_ROWS_PER_BATCH, self.runner.backend.batch_size() // self.runner.config.variants)
        with bar("Answering", len(self.rows)) as advance:
            for batch in batches(self._prepared_rows(target_errors), batch_size):
                valid = [row for row in batch if isinstance(row, _PreparedRow)]
                seen_rows += sum(
                    row.question.target is not None and row.question.key in seen for row in valid
                )
                records = iter(self._records(valid, seen))
                for row in batch:
                    if isinstance(row, _PreparedRow):
                        yield self._asked_row(row, next(records))
                    else:
                        yield AskedRow(None, str(row))
                advance(len(batch))
        if target_errors:
            self.warnings.append(
                f"Accuracy leaves out the rows whose targets cannot be read. {' '.join(target_errors)}"
            )
        if seen_rows:
            self.warnings.append(
                f"Accuracy leaves out {seen_rows:,} rows that the model was shown or trained on."
            )

    def ask_one(self, question: Question) -> AskedRow:
        """Asks a question that is not among the job's rows. It is an error if it makes no prompt."""
        row = self._prepare(question)
        if isinstance(row, InvalidRow):
            raise row
        (record,) = self.runner.run([row.case])
        return self._asked_row(row, record)

    def check_calibratable(self) -> None:
        task = self.runner.data.task
        if not can_calibrate(task):
            raise UserError(
                "--calibrate needs labels that all rows share, and that the model gives without reasoning."
            )
        if len(self.rows) < MIN_ROWS_PER_LABEL * len(task.labels or ()):
            raise UserError(
                f"--calibrate measures the bias on the rows, and {len(self.rows)} are too few. An audit's "
                "remedy.json holds a bias that applies to any number: give that as --remedy."
            )

    def measure_calibration(self, encoder: str) -> Calibration:
        """Measures the model's bias on a random sample of the rows. The job reuses those replies."""
        data = self.runner.data
        if data.task.positions:
            config = self.runner.config.replace(variants=MAX_BALANCED_VARIANTS, balanced=True)
            swapping = self.with_runner(config=config)
            return measure_position_bias(swapping._sample_records(_POSITION_BIAS_ROWS), data.task.positions)

        records = self._sample_records(_LABEL_BIAS_ROWS)
        labels = data.task.labels or ()
        if len(records) < _ENOUGH_ROWS_PER_LABEL * len(labels):
            self.warnings.append(f"{len(records)} rows are few to calibrate {len(labels)} labels on.")
        if data.task.class_mix is not None:
            return measure_label_bias(records, assumed_proportions(data))
        proportions = self._estimate_proportions(records, encoder)
        self.warnings.append(
            f"--calibrate estimates these class proportions: {describe_proportions(labels, proportions)}. "
            "If you know better, give --class-mix."
        )
        return measure_label_bias(records, dict(zip(labels, proportions, strict=True)))

    def _asked_row(self, row: _PreparedRow, record: Record) -> AskedRow:
        question = row.question
        asked = AskedRow(record, None, question.place, seed_of(question.text))
        first = record.variants[0]
        if self.placement and first.responses and first.citations:
            shown = shown_items(row.case.prompts[0].variant.question)
            asked = asked._replace(renumbered_response=read_citations(first.responses[0], shown).renumbered)
        if question.request is None:
            return asked
        return asked._replace(
            given=question.as_shown(range(len(question.items)), self.runner.data.task.answer)
        )

    def _sample_records(self, size: int) -> list[Record]:
        questions = (q for q in self.rows.questions(self.runner.data, []) if isinstance(q, Question))
        sample = nsmallest(size, questions, key=lambda question: seed_of(question.text))
        records: list[Record] = []
        with bar("Measuring bias", len(sample)) as advance:
            for batch in batches(map(self._prepare, sample), _ROWS_BEFORE_GIVING_UP):
                cases = [row.case for row in batch if isinstance(row, _PreparedRow)]
                records += map(_without_prompts, self.runner.run(cases))
                if not any(variant.probabilities for record in records for variant in record.variants):
                    raise UserError(
                        "--calibrate needs log-probs that tell the labels apart, and the server gives none."
                    )
                advance(len(batch))
        self.runner.backend.forget_observed()  # or its warnings would count these replies twice
        return records

    def _estimate_proportions(self, records: Sequence[Record], encoder: str) -> list[float]:
        data = self.runner.data
        labels = data.task.labels or ()
        texts = []
        log_probs = []
        for record in records:
            scored = [
                label_log_probs(variant, labels) for variant in record.variants if variant.probabilities
            ]
            if scored:
                texts.append(record.question)
                log_probs.append(np.mean(scored, 0))
        embeddings = Embeddings.of(encoder, texts, labels, data.demonstration, "cpu")
        return estimated_proportions(pseudo_label(np.array(log_probs), embeddings)).tolist()

    def _records(self, rows: Sequence[_PreparedRow], seen: Collection[str]) -> list[Record]:
        """Asks for a batch of rows. Those with a target are then graded, unless the model has `seen` them."""
        data = self.runner.data
        records = self.runner.run([row.case for row in rows])
        labelled = {}
        for index, (question, case) in enumerate(rows):
            if question.target is not None and question.key not in seen:
                add_target(data, question, case, records[index])
                labelled[index] = question
        accept_equivalent_answers(
            data, list(labelled.values()), [records[i] for i in labelled], self.runner.comparer
        )
        return [_without_prompts(record) for record in records]

    def _valid_cases(self) -> Iterator[Case]:
        return (row.case for row in self._prepared_rows([]) if isinstance(row, _PreparedRow))

    def _prepared_rows(self, target_errors: list[str]) -> Iterator[_PreparedRow | UserError]:
        """Yields each row with its variants, or why it has none. It is an error if no row has any."""
        first_error = None
        any_valid = False
        for question in self.rows.questions(self.runner.data, target_errors):
            row = self._prepare(question) if isinstance(question, Question) else question
            if isinstance(row, _PreparedRow):
                any_valid = True
            else:
                first_error = first_error or row
            yield row
        if not any_valid:
            raise UserError(f"No row can be answered. {first_error}")

    def _prepare(self, question: Question) -> _PreparedRow | InvalidRow:
        blind = replace(question, target=None, solution=None, accepted=(), right_item=None)
        # All rows share the seed that an audit has for fixed demonstrations. Without one, each gets its own.
        draw = () if self.redraw else ("evaluation", self.runner.seed, None)
        count = self.runner.variant_count(question)
        while True:
            try:
                return self._placed(_PreparedRow(question, self.runner.case(blind, *draw, count=count)))
            except InvalidRow as error:
                # A short text may have too few variants, and still has an answer.
                count //= 2
                if not count:
                    return error

    def _placed(self, row: _PreparedRow) -> _PreparedRow:
        if self.placement is None:
            return row
        question = kept_question(row.question, self.placement, self.runner.data.task)
        return _PreparedRow(question, placed_case(self.runner, row.case, self.placement))


def _without_prompts(record: Record) -> Record:
    """Drops the bulk of a record, since all the rows' records wait on disk until the last is answered."""
    for variant in record.variants:
        variant.prompt = ""
        variant.response_ids = None
    return record


def _prompt_key(question: Question) -> str:
    """Unlike `Question.key`, this differs wherever the prompt does. Stored identities hold it."""
    text = repr((question.text, question.items, question.tools, question.system, question.history))
    return digest(text) + digest(text, "more bits")  # two halves make a collision unlikely
