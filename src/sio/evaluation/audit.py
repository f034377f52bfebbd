"""An audit: the test questions of a task, put to a model under their variants."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from sio.backends import Backend, ScoringBackend
from sio.data.dataset import load_task
from sio.data.invalid_rows import leave_out
from sio.evaluation.results import Evaluation, Plan
from sio.evaluation.selection import Selection, TrainingProvenance, choose_questions
from sio.inference.first_replies import adjustment_for, check_readable
from sio.inference.judging import describe_comparer
from sio.inference.meanings import compares_meanings
from sio.inference.recording import Case
from sio.inference.runner import Runner
from sio.meaning import Comparer
from sio.model.packed.prefix_tree import TokenIds
from sio.storage.cache import ResponseCache
from sio.storage.evaluation import EvalConfig, EvaluationFolder, EvaluationIdentity
from sio.storage.records import Record
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.seeds import digest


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
        invalid_rows = leave_out(errors, len(self.selection.questions))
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
            judge=self.judge,
            data_fingerprint=data.fingerprint(),
            responses_from=self.responses_from and str(user_path(self.responses_from).resolve()),
            responses_fingerprint=self._reference_responses and digest(self._reference_responses),
            left_out=[*self.selection.left_out, *self._cases_and_errors[1]],
        )

    def plan(self) -> Plan:
        runner = self.runner()
        return Plan.of([runner.workload(case) for case in self.cases], self.identity)

    def adjusted_to_first_replies(self, cache: ResponseCache, limit_was_given: bool) -> Self:
        """Returns the audit with the answer kind that the model's first replies show."""
        adjustment = adjustment_for(self.runner(cache), self.cases, limit_was_given)
        audit = self
        if adjustment is not None:
            data = load_task(self.backend.data.task.replace(**adjustment.task_fields))
            audit = replace(
                self,
                backend=self.backend.for_task(data),
                config=self.config.replace(max_new_tokens=adjustment.max_new_tokens),
                selection=choose_questions(data, self.provenance, self.limit, self.seed),
            )
        check_readable(audit.runner(cache), audit.cases, len(audit.cases))
        return audit

    def run(
        self, cache: ResponseCache, comparer: Comparer, folder: EvaluationFolder | None
    ) -> tuple[EvaluationIdentity, list[Record]]:
        """Returns a record of each question. Those that the folder lacks are stored there as they come."""
        identity = self.identity
        if compares_meanings(self.backend.data):
            identity = identity.model_copy(update={"comparer": describe_comparer(comparer)})
        records = self._resumed_records(identity, cache, folder) if folder else {}
        runner = replace(self.runner(cache), comparer=comparer)
        for batch in runner.measure(self.cases, "Measuring", self._reference_responses, done=set(records)):
            records.update({record.key: record for record in batch})
            if folder is not None:
                processes.on_main(partial(folder.append, batch))
        return identity, [records[case.question.key] for case in self.cases]

    def _resumed_records(
        self, identity: EvaluationIdentity, cache: ResponseCache, folder: EvaluationFolder
    ) -> dict[str, Record]:
        stored: list[Record] = []
        processes.on_main(lambda: stored.extend(folder.start(identity, cache)))
        # A record of other prompts, or graded against another target, must not be mixed in.
        asked = {q.key: (q.target, [prompt.text for prompt in prompts]) for q, prompts, _ in self.cases}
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
        return self.runner().cases(self.selection.questions)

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
        for question, prompts, _ in self.cases:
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
