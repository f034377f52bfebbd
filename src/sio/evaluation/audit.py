"""An audit: the test questions of a task, put to a model under their variants."""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

from sio.backends import Backend, ScoringBackend
from sio.backends.server import CallLimitReached, ServerBackend
from sio.data.dataset import reloaded
from sio.data.invalid_rows import leave_out
from sio.evaluation.gates import Requirement
from sio.evaluation.intervals import TAIL
from sio.evaluation.placements import PlacedCases, PlacementOutcome, ask_placements, by_question, placed_cases
from sio.evaluation.provenance import TrainingProvenance
from sio.evaluation.results import Evaluation, Plan
from sio.evaluation.selection import Selection, choose_questions
from sio.evaluation.stopping import should_stop, tail_after_stopping
from sio.inference.budget import CallCost, affordable, cost_of
from sio.inference.first_replies import FIRST_QUESTIONS, adjustment_for, check_readable
from sio.inference.judging import describe_comparer
from sio.inference.meanings import compares_meanings
from sio.inference.recording import Case
from sio.inference.runner import Runner
from sio.meaning import Comparer
from sio.model.packed.prefix_tree import TokenIds
from sio.storage.cache import ResponseCache
from sio.storage.evaluation import ComparerInfo, EvalConfig, EvaluationFolder, EvaluationIdentity
from sio.storage.records import Record
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.seeds import digest

_QUESTIONS_BETWEEN_LOOKS = 25
"""It divides the counts at which gates are looked at. Being fixed, it makes a stop reproducible."""
_QUESTIONS_PER_CAPPED_BATCH = 5
"""A judge's calls cannot be foreseen, and a batch that runs out of calls is left for the next command."""
_CONTROLLED_GREEDY_REQUESTS = 100
_WORST_CASE_SPREAD = 1.2
"""No disagreement needs more questions than this over the square of the margin."""


class StoppingRule(NamedTuple):
    """When an audit may stop before its last question. By default it does not."""

    margin: float | None = None
    gates: Sequence[Requirement] = ()

    @property
    def may_stop(self) -> bool:
        return self.margin is not None or bool(self.gates)

    @property
    def questions_for_margin(self) -> int | None:
        """How many questions reach the margin at worst, if all of them have answers to compare."""
        return None if self.margin is None else math.ceil(_WORST_CASE_SPREAD / self.margin**2)


class AuditOutcome(NamedTuple):
    identity: EvaluationIdentity
    records: list[Record]
    tail: float
    """The chance that the truth lies beyond either end of an interval."""
    was_capped: bool
    """Whether the cap on calls ended the audit."""


@dataclass(frozen=True)
class Audit:
    backend: Backend
    config: EvalConfig
    selection: Selection
    provenance: TrainingProvenance | None
    limit: int | None
    seed: int
    controls: bool
    judge: str | None
    responses_from: str | Path | None
    stopping: StoppingRule
    max_questions: int | None
    """The most questions of the selection to prepare. A log may have far more than any margin needs."""

    def __post_init__(self) -> None:
        if self.responses_from is not None and not isinstance(self.backend, ScoringBackend):
            raise UserError("--responses-from scores text with the model's weights, which a server keeps.")

    def runner(self, cache: ResponseCache | None = None) -> Runner:
        return Runner(self.backend, self.backend.data, self.config, self.seed, self.controls, cache)

    @property
    def cases(self) -> list[Case]:
        return self._cases_and_errors[0]

    @property
    def warnings(self) -> list[str]:
        """What the user should know about the data, and about the questions that were left out."""
        errors = list(self._cases_and_errors[1].values())
        invalid_rows = leave_out(errors, len(errors) + len(self.cases))
        return [*self.backend.data.warnings, *self.selection.warnings, *invalid_rows]

    @cached_property
    def identity(self) -> EvaluationIdentity:
        data = self.backend.data
        return EvaluationIdentity(
            **dict(self.backend.identity()),
            task=data.task,
            protocol=self.config,
            limit=self.limit,
            seed=self.seed,
            controls=self.controls,
            margin=self.stopping.margin,
            judge=self.judge,
            data_fingerprint=data.fingerprint(),
            responses_from=self.responses_from and str(user_path(self.responses_from).resolve()),
            responses_fingerprint=self._reference_responses and digest(self._reference_responses),
            left_out=[*self.selection.left_out, *self._cases_and_errors[1]],
        )

    def plan(self) -> Plan:
        runner = self.runner()
        return Plan.of([runner.workload(case) for case in self.cases], self.identity)

    def announce_cost(self, cache: ResponseCache | None) -> None:
        """Says what a server will be asked for, before it is."""
        if not isinstance(self.backend, ServerBackend):
            return
        runner = self.runner(cache)
        cases = affordable(runner, self.cases)
        measuring = cost_of(runner, cases)
        placing = self._cost_of_placements(cache, cases, measuring.calls)
        total = CallCost(measuring.calls + placing.calls, measuring.input_tokens + placing.input_tokens)
        sentences = [f"At most {len(cases):,} questions: {total}, retries aside."]
        if placing.calls:
            sentences.append(
                f"Of those calls, {placing.calls:,} compare placements, and are made only if order matters."
            )
        enough = self.stopping.questions_for_margin
        if enough is not None and enough < len(cases):
            cost = cost_of(runner, cases[:enough])
            sentences.append(f"The margin of {self.stopping.margin:g} should be reached within {cost}.")
        elif self.stopping.may_stop and len(cases) > _QUESTIONS_BETWEEN_LOOKS:
            sentences.append("The audit stops sooner if it can.")
        if self.judge:
            sentences.append("The judge's calls come on top.")
        log.info("%s", " ".join(sentences))

    def adjusted_to_first_replies(self, cache: ResponseCache, limit_was_given: bool) -> Self:
        """Returns the audit with the answer kind that the model's first replies show."""
        first_count = len(affordable(self.runner(cache), self.cases[:FIRST_QUESTIONS]))
        if not first_count:
            cost = cost_of(self.runner(cache), self.cases[:1])
            raise UserError(f"--max-calls does not cover even one question, which takes {cost}.")
        adjustment = adjustment_for(self.runner(cache), self.cases[:first_count], limit_was_given)
        audit = self
        if adjustment is not None:
            data = reloaded(self.backend.data, self.backend.data.task.replace(**adjustment.task_fields))
            audit = replace(
                self,
                backend=self.backend.for_task(data),
                config=self.config.replace(max_new_tokens=adjustment.max_new_tokens),
                selection=choose_questions(data, self.provenance, self.limit, self.seed),
            )
        check_readable(audit.runner(cache), audit.cases[:first_count], len(audit.cases))
        return audit

    def run(self, cache: ResponseCache, comparer: Comparer, folder: EvaluationFolder | None) -> AuditOutcome:
        """Asks the questions in their random order, until the stopping rule or a cap on calls ends that.

        The records that the folder lacks are stored there as they come.
        """
        identity = self.identity
        if compares_meanings(self.backend.data):
            identity = identity.model_copy(update={"comparer": describe_comparer(comparer)})
        records = self._resumed_records(identity, cache, folder) if folder else {}
        runner = replace(self.runner(cache), comparer=comparer)
        measure = partial(self._measure, runner, records, identity.comparer, folder)
        try:
            measure()
        except CallLimitReached:
            # Retries took calls that the last batch needed. The cache still has some of its questions whole.
            with suppress(CallLimitReached):
                measure()
            if not records:
                raise

        asked = self._in_order(records)
        reason = self._reason_to_stop(asked, identity.comparer)
        if reason:
            log.info("%s", reason)
        tail = TAIL
        if self.stopping.may_stop:
            tail = tail_after_stopping(asked, *self.stopping, len(self.cases), identity.comparer)
        return AuditOutcome(identity, asked, tail, was_capped=not reason and len(asked) < len(self.cases))

    def compare_placements(
        self, evaluation: Evaluation, cache: ResponseCache, comparer: Comparer
    ) -> PlacementOutcome:
        """Asks the evaluation's labelled questions under each placement, if it found that order matters."""
        if evaluation.verdict.finding != "sensitive":
            return PlacementOutcome({}, was_capped=False)
        runner = replace(self.runner(cache), controls=False, comparer=comparer)
        return ask_placements(runner, self._placed_cases, {record.key for record in evaluation.records})

    def _cost_of_placements(
        self, cache: ResponseCache | None, cases: Sequence[Case], reserved_calls: int
    ) -> CallCost:
        runner = replace(self.runner(cache), controls=False)
        placed = by_question(self._placed_cases, {case.question.key for case in cases})
        return cost_of(runner, affordable(runner, placed, reserved_calls))

    @cached_property
    def _placed_cases(self) -> PlacedCases:
        return placed_cases(self.runner(), self.cases)

    def _measure(
        self,
        runner: Runner,
        records: dict[str, Record],
        comparer: ComparerInfo | None,
        folder: EvaluationFolder | None,
    ) -> None:
        """Adds to `records`, so that those of the batches before an error are kept."""
        if self._reason_to_stop(self._in_order(records), comparer):
            return
        cases = affordable(runner, self.cases)
        pause_every = _QUESTIONS_BETWEEN_LOOKS if self.stopping.may_stop else None
        if self.judge and isinstance(self.backend, ServerBackend) and self.backend.endpoint.meter.max_calls:
            pause_every = _QUESTIONS_PER_CAPPED_BATCH
        batches = runner.measure(cases, "Measuring", self._reference_responses, set(records), pause_every)
        with closing(batches):
            for batch in batches:
                records.update({record.key: record for record in batch})
                if folder is not None:
                    processes.on_main(partial(folder.append, batch))
                if self.stopping.may_stop and self._reason_to_stop(self._in_order(records), comparer):
                    return
        if not records:
            raise CallLimitReached("--max-calls was reached before any question was answered. Raise it.")

    def _in_order(self, records: dict[str, Record]) -> list[Record]:
        return [records[case.question.key] for case in self.cases if case.question.key in records]

    def _reason_to_stop(self, records: Sequence[Record], comparer: ComparerInfo | None) -> str | None:
        if not (self.stopping.may_stop and records) or len(records) % _QUESTIONS_BETWEEN_LOOKS:
            return None
        return should_stop(records, *self.stopping, len(self.cases), comparer)

    def _resumed_records(
        self, identity: EvaluationIdentity, cache: ResponseCache, folder: EvaluationFolder
    ) -> dict[str, Record]:
        stored: list[Record] = []
        processes.on_main(lambda: stored.extend(folder.start(identity, cache)))
        # A record of other prompts, or graded against another target, must not be mixed in.
        asked = {q.key: (q.target, [prompt.text for prompt in prompts]) for q, prompts, *_ in self.cases}
        records = {
            record.key: record
            for record in processes.gather(stored)
            if (record.target, [variant.prompt for variant in record.variants]) == asked.get(record.key)
        }
        if records:
            log.info("%s already holds %d of the %d questions.", folder.path, len(records), len(self.cases))
        return records

    @cached_property
    def _cases_and_errors(self) -> tuple[list[Case], dict[str, str]]:
        cases, errors = self.runner().cases(self.selection.questions[: self.max_questions])
        if self.backend.data.log and not self.config.temperature:
            # A greedy server's noise is small, so a control that costs several calls is taken on a sample.
            for index in range(_CONTROLLED_GREEDY_REQUESTS, len(cases)):
                cases[index] = cases[index]._replace(controlled=len(cases[index].prompts) <= 2)
        return cases, errors

    @cached_property
    def _reference_responses(self) -> dict[str, list[TokenIds]] | None:
        """The responses of the evaluation in `responses_from`: its very token ids, if the vocabulary is the
        same.
        """
        if self.responses_from is None:
            return None
        from sio.backends.local import LocalBackend

        assert isinstance(self.backend, LocalBackend)
        encoder = self.backend.prompt_encoder
        other = Evaluation.load(self.responses_from)
        if "choice" in (self.backend.data.task.kind, other.identity.task.kind):
            raise UserError(
                "--responses-from is for generation tasks. A choice task's responses are its labels."
            )
        same_vocabulary = other.identity.vocabulary == self.backend.identity().vocabulary
        records = {record.key: record for record in other.records}

        responses = {}
        for question, prompts, *_ in self.cases:
            record = records.get(question.key)
            if record is None:
                raise UserError(
                    f"{self.responses_from} has no responses to {question.place}. "
                    "Use the same data, --limit and --seed."
                )
            texts = [text for variant in record.variants for text in variant.responses or ()]
            ids = record.response_ids if same_vocabulary else [encoder.response(text) for text in texts]
            encoder.check_fits(question, max(len(prompt.ids) for prompt in prompts), max(map(len, ids)))
            responses[question.key] = ids
        return responses
