"""Putting questions to a back end under each of their variants, and recording what comes back."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from sio.backends import Backend, GenerationRequest, ScoringBackend
from sio.data.dataset import TaskData
from sio.inference.recording import Case, chosen, graded, jsd, recorded
from sio.model.packed.prefix_tree import TokenIds
from sio.prompts.question import Question
from sio.prompts.variant import Prompt
from sio.storage.evaluation import EvalConfig
from sio.storage.records import Record, VariantRecord, answer_form
from sio.support import processes
from sio.support.errors import InvalidRow
from sio.support.progress import bar
from sio.support.seeds import seed_of

_MISLABELLED, _ROUNDED = 16, 2
"""How many questions are asked again with wrong demonstrations, and in another shape of batch."""
_ROUNDED_TOKENS = 64


@dataclass(frozen=True)
class Runner:
    backend: Backend
    data: TaskData
    protocol: EvalConfig
    seed: int
    controls: bool = False
    """Whether to measure sampling noise, rounding noise and reliance on the demonstrations too."""

    def case(self, question: Question, *draw: object, cluster: str | None = None) -> Case:
        """Without a `draw`, a question has its own. Fixed demonstrations have the same orders for all."""
        draw = draw or ("evaluation", self.seed, None if self.data.task.demos else question.key)
        count = (
            min(self.protocol.variants, len(question.items))
            if self.protocol.balanced
            else self.protocol.variants
        )
        prompts = self.backend.prompts(question, count, self.protocol.max_new_tokens, *draw)
        return Case(question, prompts, cluster or question.cluster)

    def cases(
        self, questions: Sequence[Question], per_draw: int | None = None
    ) -> tuple[list[Case], dict[str, str]]:
        """And by key, why each of the others cannot be asked. For a validation, `per_draw` share a draw."""
        cases, odd, task = [], {}, self.data.task
        for index, question in enumerate(questions):
            draw = ("validation", self.seed, index // per_draw) if per_draw else ()
            shared = f"{task.name} {draw[-1]}" if draw and task.shots and not task.demos else None
            try:
                cases.append(self.case(question, *draw, cluster=shared))
            except InvalidRow as error:
                odd[question.key] = str(error)
        return cases, odd

    def work(self, case: Case) -> tuple[list[Prompt], list[int]]:
        """The prompts that a case takes, and the most tokens of each response to one of them."""
        if scorer := self._label_scorer:
            return case.prompts, list(map(len, scorer.labels(case.question)))
        return self._asked(case), [self.protocol.max_new_tokens] * self.protocol.samples

    def measure(
        self,
        cases: Sequence[Case],
        title: str,
        texts: Mapping[str, Sequence[TokenIds]] | None = None,
        done: Collection[str] = (),
    ) -> Iterator[list[Record]]:
        """Yields the records of the questions whose keys are not `done`, batch by batch, on every process.

        `texts` holds, by key, responses to take Self-Inconsistency on in place of the model's own.
        """
        if not (left := [case for case in cases if case.question.key not in done]):
            return
        if self._label_scorer:
            size = 128 if self.data.task.demos else 8  # fixed demonstrations are read once a batch
        else:
            size = max(1, self.backend.rows() // (len(self._asked(left[0])) * self.protocol.samples))
        size *= processes.count()
        checked = [case.question for case in cases[:_MISLABELLED]] if self.controls else []
        with bar(title, len(cases), len(cases) - len(left)) as advance:
            for start in range(0, len(left), size):
                own = processes.shard(left[start : start + size])
                records = (
                    (self._choose(own) if self._label_scorer else self._generate(own, texts)) if own else []
                )
                self._check(
                    [pair for pair in zip(own, records, strict=True) if pair[0].question in checked], checked
                )
                for record in records:
                    record.form = answer_form(self.data.task)
                records = processes.gather(records)
                advance(len(records))
                yield records

    @property
    def _label_scorer(self) -> ScoringBackend | None:
        return self._scorer if self.data.task.kind == "choice" else None

    @property
    def _scorer(self) -> ScoringBackend | None:
        return self.backend if isinstance(self.backend, ScoringBackend) else None

    def _asked(self, case: Case) -> list[Prompt]:
        """The variants; then for the control, the first again in place of each of the others."""
        noisy = self.controls and (self.protocol.temperature > 0 or not self.backend.deterministic)
        return [*case.prompts, *case.prompts[:1] * (len(case.prompts) - 1) * noisy]

    def _choose(self, cases: Sequence[Case]) -> list[Record]:
        scorer = self._scorer
        assert scorer is not None
        scores = scorer.log_probs([(case.prompts, scorer.labels(case.question)) for case in cases])
        return list(map(partial(chosen, self.data), cases, scores))

    def _generate(
        self, cases: Sequence[Case], texts: Mapping[str, Sequence[TokenIds]] | None
    ) -> list[Record]:
        scorer, prompts = self._scorer, [case.prompts for case in cases]
        with scorer.holding([prompt for own in prompts for prompt in own]) if scorer else nullcontext():
            records = list(map(recorded, cases, self._sample([self._asked(case) for case in cases])))
            if scorer is None:
                return records
            own = scorer.self_inconsistency(
                [(p, r.response_ids) for p, r in zip(prompts, records, strict=True)]
            )
            lent = (
                own
                if texts is None
                else scorer.self_inconsistency([(c.prompts, texts[c.question.key]) for c in cases])
            )
        for case, record, on_own, on_lent in zip(cases, records, own, lent, strict=True):
            if case.question.positions or len(case.prompts) < 2:  # a fair judge says A, and then B
                continue
            record.self_inconsistency = on_lent
            record.own_self_inconsistency = None if texts is None else on_own
        return records

    def _sample(self, asked: Sequence[Sequence[Prompt]]) -> list[list[VariantRecord]]:
        def ask(number: int, prompt: Prompt) -> GenerationRequest:
            key, samples = prompt.variant.question.source.key, range(self.protocol.samples)
            seeds = [seed_of("evaluation", self.seed, key, number, sample) for sample in samples]
            return GenerationRequest(prompt, self.protocol.temperature, seeds)

        asks = [ask(number, prompt) for prompts in asked for number, prompt in enumerate(prompts)]
        replies = iter(self.backend.generate(asks, self.protocol.max_new_tokens))
        return [[graded(self.data, prompt, next(replies)) for prompt in prompts] for prompts in asked]

    def _check(self, pairs: Sequence[tuple[Case, Record]], checked: Sequence[Question]) -> None:
        """Two readings that say how far a low Self-Inconsistency can be trusted."""
        scorer, misled = self._scorer, []
        for case, record in pairs:
            first, wrong = case.prompts[0], case.prompts[0].variant.mislabelled()
            if wrong and (prompt := self.backend.prompt(wrong, max(self.work(case)[1]))):
                misled.append((record, first, prompt))
            if scorer and case.question in checked[:_ROUNDED]:
                record.numeric_floor = (
                    jsd(_shares(record, self._choose([case._replace(prompts=[first])])[0]))
                    if self._label_scorer
                    else scorer.rounding_noise(first, record.response_ids[0][:_ROUNDED_TOKENS])
                )
        for (record, *_), share in zip(misled, self._moved(misled) if misled else (), strict=False):
            record.demonstration_reliance = share

    def _moved(self, misled: Sequence[tuple[Record, Prompt, Prompt]]) -> Sequence[float | None]:
        """The share of probability that moves when the demonstrations are made wrong."""
        records = [record for record, *_ in misled]
        if self._label_scorer:
            again = self._choose([Case(wrong.variant.question.source, [wrong]) for *_, wrong in misled])
            return [float(np.abs(np.diff(own, axis=0)).sum() / 2) for own in map(_shares, records, again)]
        if scorer := self._scorer:
            return scorer.moved([(both, r.response_ids[: self.protocol.samples]) for r, *both in misled])
        if self.protocol.temperature:
            return ()
        seen = self._sample([[wrong] for *_, wrong in misled])
        tops = [(r.variants[0].top_answer, own.top_answer) for r, (own,) in zip(records, seen, strict=True)]
        return [None if None in pair else float(pair[0] != pair[1]) for pair in tops]


def _shares(*records: Record) -> np.ndarray:
    """The labels' probabilities under each record's first variant."""
    return np.array([list((record.variants[0].probabilities or {}).values()) for record in records])
