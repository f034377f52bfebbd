"""Two measurements on an audit's first questions, which say how far a low Self-Inconsistency can be trusted.

Rounding noise is the divergence that floating point alone gives. Reliance on the demonstrations is how much
the answer moves when they are given wrong answers: a model that ignores them cannot mind their order.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy  # it loads each submodule on first use, which keeps the start quick

from sio.backends import ScoringBackend, ScoringRequest
from sio.inference.meanings import merge_equivalent_answers
from sio.inference.recording import Case, jensen_shannon, record_replies
from sio.prompts.variant import Prompt
from sio.storage.records import Record

if TYPE_CHECKING:
    from sio.inference.runner import Runner

_RELIANCE_QUESTIONS = 16
_ROUNDING_QUESTIONS = 2
_ROUNDING_TOKENS = 64


class _Mislabelled(NamedTuple):
    """A question's first prompt, beside the same with wrong demonstrations."""

    record: Record
    original: Prompt
    wrong: Prompt


class Controls:
    def __init__(self, runner: "Runner", cases: Sequence[Case]) -> None:
        self.runner = runner
        self.reliance_keys = {case.question.key for case in cases[:_RELIANCE_QUESTIONS]}
        self.rounding_keys = {case.question.key for case in cases[:_ROUNDING_QUESTIONS]}

    def add_to(self, records: Sequence[Record], cases: Sequence[Case]) -> None:
        """Takes the measurements on those of a batch's questions that are among the first."""
        backend = self.runner.backend
        mislabelled = []
        for record, case in zip(records, cases, strict=True):
            original = case.prompts[0]
            if record.key in self.rounding_keys and isinstance(backend, ScoringBackend):
                record.numeric_floor = self._rounding_noise(record, original)
            wrong = self.mislabelled_prompt(case)
            if wrong:
                mislabelled.append(_Mislabelled(record, original, wrong))
        if mislabelled:
            for pair, reliance in zip(mislabelled, self._reliance(mislabelled), strict=True):
                pair.record.demonstration_reliance = reliance

    def mislabelled_prompt(self, case: Case) -> Prompt | None:
        """Returns the case's first prompt with wrong demonstrations, if that is to be asked."""
        if case.question.key not in self.reliance_keys:
            return None
        variant = case.prompts[0].variant.with_wrong_answers()
        if variant is None:
            return None
        return self.runner.backend.prompt(variant, max(self.runner.workload(case)[1]))

    def _rounding_noise(self, record: Record, prompt: Prompt) -> float:
        model = self.runner.model
        if not self.runner.scores_labels:
            response = record.response_ids[0][:_ROUNDING_TOKENS]
            compute = partial(model.scorer.rounding_noise, prompt, response)
            return model.memoized("rounding noise", ScoringRequest([prompt], [response]), compute)

        request = ScoringRequest([prompt], model.scorer.labels(prompt.variant.question.source))

        def batched_against_alone() -> float:
            (alone,) = model.scorer.log_probs([request])[0]
            probabilities = dict.fromkeys(record.variants[0].probabilities or (), 0.0)
            for label, probability in zip(list(probabilities), scipy.special.softmax(alone), strict=True):
                probabilities[prompt.variant.question.to_given(label) or label] += probability
            return jensen_shannon(np.array([_first_distribution(record), list(probabilities.values())]))

        return model.memoized("rounding noise", request, batched_against_alone)

    def _reliance(self, pairs: Sequence[_Mislabelled]) -> Sequence[float | None]:
        """Returns the share of each question's probability that moves under wrong demonstrations."""
        runner = self.runner
        if runner.scores_labels:
            wrong_records = runner.run(
                [Case(pair.wrong.variant.question.source, [pair.wrong]) for pair in pairs]
            )
            return [
                float(np.abs(_first_distribution(pair.record) - _first_distribution(wrong)).sum() / 2)
                for pair, wrong in zip(pairs, wrong_records, strict=True)
            ]
        if isinstance(runner.backend, ScoringBackend):
            requests = [
                ScoringRequest([original, wrong], record.response_ids[: runner.config.samples])
                for record, original, wrong in pairs
            ]
            return runner.model.total_variation(requests)
        if runner.config.temperature:  # a server's answer would then change by chance too
            return [None] * len(pairs)
        return self._changed_answers(pairs)

    def _changed_answers(self, pairs: Sequence[_Mislabelled]) -> list[float | None]:
        """A server shows no probabilities, so an answer that changes counts as 1, and any other as 0."""
        runner = self.runner
        cases = [Case(pair.wrong.variant.question.source, [pair.wrong]) for pair in pairs]
        replies = runner.generate([case.prompts for case in cases])
        compared = [record_replies(runner.data, *arguments) for arguments in zip(cases, replies, strict=True)]
        for record, pair in zip(compared, pairs, strict=True):
            record.variants.insert(0, pair.record.variants[0].model_copy(deep=True))
        merge_equivalent_answers(runner.data, [case.question for case in cases], compared, runner.comparer)
        top_answers = [{variant.top_answer for variant in record.variants} for record in compared]
        return [None if None in answers else float(len(answers) > 1) for answers in top_answers]


def _first_distribution(record: Record) -> np.ndarray:
    return np.array(list((record.variants[0].probabilities or {}).values()))
