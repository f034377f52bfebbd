"""The runner: it puts questions to a model under their variants, and returns a record of each.

Audits, predictions and a run's validation all go through it.
"""

import math
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from sio.backends import Backend, GenerationRequest, Reply, ScoringBackend, ScoringRequest
from sio.data.requests.sampling import LogSample
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.inference.calls import CachedModel
from sio.inference.controls import Controls
from sio.inference.meanings import accept_equivalent_answers, merge_equivalent_answers
from sio.inference.positions import names_positions
from sio.inference.recording import Case, record_label_scores, record_replies
from sio.meaning import Comparer, LocalComparer
from sio.model.packed.prefix_tree import TokenIds
from sio.prompts.drawing import default_variant_count
from sio.prompts.question import Question
from sio.prompts.variant import Prompt
from sio.storage.cache import ResponseCache
from sio.storage.evaluation import RunnerConfig
from sio.storage.records import Record
from sio.support import processes
from sio.support.errors import InvalidRow
from sio.support.progress import bar
from sio.support.seeds import seed_of
from sio.support.spools import batches

MAX_BALANCED_VARIANTS = 12
_SHORT_REPLY_TOKENS = 64
_VARIANTS_OF_A_LOGGED_REQUEST = 3
_MAX_LOGGED_TOKENS = 2**20

# How many questions of a choice task are scored together. Fixed demonstrations are run once for each batch,
# so their batches are large.
_QUESTIONS_PER_BATCH = 8
_QUESTIONS_PER_BATCH_WITH_FIXED_DEMONSTRATIONS = 128

ReferenceResponses = Mapping[str, Sequence[TokenIds]]
"""By a question's key, responses on which to take Self-Inconsistency in place of the model's own."""


def default_config(task: Task, served: bool, most_items: int = MAX_BALANCED_VARIANTS) -> RunnerConfig:
    """Returns the settings that suit a task, given the length of its longest list."""
    config = RunnerConfig(variants=default_variant_count(task.noise, task.shots, RunnerConfig().variants))
    writes_labels = served and task.kind == "choice"
    if task.reorder or writes_labels:  # once and greedily, as in production
        config = config.replace(samples=1, temperature=0.0)
    if writes_labels or (task.answer == "span" and not task.thinking):
        config = config.replace(max_new_tokens=_SHORT_REPLY_TOKENS)
    if task.noise == ("items",):
        config = config.replace(variants=min(max(2, most_items), MAX_BALANCED_VARIANTS), balanced=True)
    return config.replace(**task.sampling)


def config_for_log(sample: LogSample, served: bool) -> RunnerConfig:
    """Returns the settings that suit a log.

    A server is sent each request's own temperature and limit, which these only sum up. A local model uses
    them, and its limit is at most the usual one, so that prompts still fit its context.
    """
    usual_limit = RunnerConfig().max_new_tokens
    limit = min(sample.max_new_tokens or usual_limit, _MAX_LOGGED_TOKENS if served else usual_limit)
    return RunnerConfig(
        variants=_VARIANTS_OF_A_LOGGED_REQUEST,
        balanced=True,
        samples=1,
        temperature=sample.temperature,
        max_new_tokens=limit,
    )


@dataclass(frozen=True)
class Runner:
    backend: Backend
    data: TaskData
    config: RunnerConfig
    seed: int
    controls: bool = False
    """Whether to also measure sampling noise, rounding noise and reliance on the demonstrations."""
    cache: ResponseCache | None = None
    comparer: Comparer = field(default_factory=LocalComparer)
    purpose: Literal["evaluation", "prediction"] = "evaluation"
    """A prediction needs each reply's confidence. An evaluation needs Self-Inconsistency instead."""

    @cached_property
    def model(self) -> CachedModel:
        return CachedModel(self.backend, self.cache)

    @property
    def scores_labels(self) -> bool:
        """Whether the labels are scored, so that nothing is generated."""
        return isinstance(self.backend, ScoringBackend) and self.data.task.kind == "choice"

    def variant_count(self, question: Question) -> int:
        if self.config.balanced:
            return min(self.config.variants, len(question.items) or 1)
        return self.config.variants

    def case(self, question: Question, *draw: object, cluster: str | None = None, count: int = 0) -> Case:
        """Renders a question's variants, `count` of them unless that is left to the config.

        Questions with the same `draw` get the same demonstrations in the same orders. By default each
        question has a draw of its own, unless the task's demonstrations are fixed.
        """
        draw = draw or ("evaluation", self.seed, None if self.data.task.demos else question.key)
        count = count or self.variant_count(question)
        prompts = self.backend.prompts(question, count, self.config.max_new_tokens, *draw)
        return Case(question, prompts, cluster or question.cluster)

    def cases(
        self, questions: Sequence[Question], per_draw: int | None = None
    ) -> tuple[list[Case], dict[str, str]]:
        """Returns the cases that can be asked, and by key why each other question cannot.

        In a validation, `per_draw` questions share a draw of demonstrations, and so form a cluster.
        """
        task = self.data.task
        cases = []
        errors = {}
        for index, question in enumerate(questions):
            draw = ("validation", self.seed, index // per_draw) if per_draw else ()
            cluster = f"{task.name} {draw[-1]}" if draw and task.shots and not task.demos else None
            try:
                cases.append(self.case(question, *draw, cluster=cluster))
            except InvalidRow as error:
                errors[question.key] = str(error)
        return cases, errors

    def workload(self, case: Case) -> tuple[list[Prompt], list[int]]:
        """Returns the prompts that a case takes, and the most tokens of each response to one of them."""
        if self.scores_labels:
            return case.prompts, [len(label) for label in self.model.scorer.labels(case.question)]
        return self.prompts_with_repeats(case), [self.config.max_new_tokens] * self.config.samples

    def measure(
        self,
        cases: Sequence[Case],
        title: str,
        reference_responses: ReferenceResponses | None = None,
        done: Collection[str] = (),
        pause_every: int | None = None,
    ) -> Generator[list[Record], None, None]:
        """Runs the cases whose keys are not `done`, with a progress bar, and yields their records in batches.

        Several processes share the work, and each gets all the records. With `pause_every`, a batch ends at
        each multiple of that many cases, so that the caller may stop there.
        """
        remaining = [case for case in cases if case.question.key not in done]
        if not remaining:
            return
        controls = Controls(self, cases) if self.controls else None
        batch_size = self._questions_per_batch(remaining) * processes.count()
        with bar(title, len(cases), len(cases) - len(remaining)) as advance:
            for batch in _batches(cases, done, batch_size, pause_every):
                shard = processes.shard(batch)
                records = self.run(shard, reference_responses)
                if controls:
                    controls.add_to(records, shard)
                records = processes.gather(records)
                advance(len(records))
                yield records

    def run(
        self, cases: Sequence[Case], reference_responses: ReferenceResponses | None = None
    ) -> list[Record]:
        """Returns the record of each case in one batch."""
        if not cases:
            return []
        if self.scores_labels:
            scores = self.model.label_log_probs([case.prompts for case in cases])
            return [record_label_scores(self.data, *pair) for pair in zip(cases, scores, strict=True)]

        prompts_by_case = [self.prompts_with_repeats(case) for case in cases]
        takes_self_inconsistency = isinstance(self.backend, ScoringBackend) and self.purpose == "evaluation"
        # Sampling and scoring then share one run of the prompts.
        prefills = takes_self_inconsistency and not self._is_cached(cases[-1])
        all_prompts = [prompt for case in cases for prompt in case.prompts]
        with self.model.scorer.prefilled(all_prompts) if prefills else nullcontext():
            replies = self.generate(prompts_by_case)
            records = [record_replies(self.data, *pair) for pair in zip(cases, replies, strict=True)]
            if takes_self_inconsistency:
                self._add_self_inconsistency(cases, records, reference_responses)
        questions = [case.question for case in cases]
        merge_equivalent_answers(self.data, questions, records, self.comparer)
        accept_equivalent_answers(self.data, questions, records, self.comparer)
        return records

    def generate(
        self, prompts_by_case: Sequence[Sequence[Prompt]], samples: int | None = None
    ) -> list[list[list[Reply]]]:
        """Returns the replies by case, then by prompt, then by sample."""
        sample_indices = range(samples or self.config.samples)
        requests = [request for prompts in prompts_by_case for request in self.requests(prompts, samples)]
        with_confidence = self.purpose == "prediction"
        replies = iter(self.model.generate(requests, self.config.max_new_tokens, with_confidence))
        return [[[next(replies) for _ in sample_indices] for _ in prompts] for prompts in prompts_by_case]

    def requests(self, prompts: Sequence[Prompt], samples: int | None = None) -> list[GenerationRequest]:
        """Returns the requests for each sample of each of a case's prompts."""
        requests = []
        for index, prompt in enumerate(prompts):
            for sample in range(samples or self.config.samples):
                is_repeat = sample > 0 or (index > 0 and prompt is prompts[0])
                requests.append(self.request(prompt, index, sample)._replace(is_repeat=is_repeat))
        return requests

    def request(self, prompt: Prompt, index: int = 0, sample: int = 0) -> GenerationRequest:
        """Returns the request for one sample of a case's prompt number `index`."""
        if self.purpose == "prediction":  # so that rows with equal prompts make one request
            seed = seed_of("prediction", self.seed)
        else:
            seed = seed_of("evaluation", self.seed, prompt.variant.question.source.key, index, sample)
        return GenerationRequest(prompt, self.config.temperature, seed)

    def cache_key(self, prompt: Prompt) -> str:
        """Returns the key under which a prediction's cache holds what the model gave for a prompt."""
        if self.scores_labels:
            return self.model.label_key(prompt)
        return self.model.generation_key(self.request(prompt), self.config.max_new_tokens)

    def _is_cached(self, case: Case) -> bool:
        last = self.request(case.prompts[-1], len(case.prompts) - 1, self.config.samples - 1)
        return self.model.has_reply(last, self.config.max_new_tokens)

    def _questions_per_batch(self, cases: Sequence[Case]) -> int:
        if self.scores_labels:
            return (
                _QUESTIONS_PER_BATCH_WITH_FIXED_DEMONSTRATIONS
                if self.data.task.demos
                else _QUESTIONS_PER_BATCH
            )
        requests = len(self.prompts_with_repeats(cases[0])) * self.config.samples
        keeps_busy = self.backend.batch_size() // requests
        fit = min(self.backend.questions_that_fit(case.prompts) for case in cases)
        return max(1, int(min(keeps_busy, fit)))

    def prompts_with_repeats(self, case: Case) -> list[Prompt]:
        """Returns the variants, and then for the control the first again in place of each of the others."""
        is_random = self.config.temperature > 0 or not self.backend.deterministic
        repeats = len(case.prompts) - 1 if self.controls and case.controlled and is_random else 0
        return [*case.prompts, *[case.prompts[0]] * repeats]

    def _add_self_inconsistency(
        self, cases: Sequence[Case], records: Sequence[Record], reference_responses: ReferenceResponses | None
    ) -> None:
        pairs = []
        for case, record in zip(cases, records, strict=True):
            # Validation scores the base model's responses, so it leaves questions out by those.
            own = [text for variant in record.variants for text in variant.responses or ()]
            responses = own if reference_responses is None else []
            if len(case.prompts) > 1 and not names_positions(self.data, case.prompts, responses):
                pairs.append((case, record))
        requests = [ScoringRequest(case.prompts, record.response_ids) for case, record in pairs]
        for (_, record), value in zip(pairs, self.model.self_inconsistency(requests), strict=True):
            record.self_inconsistency = value
        if reference_responses is None:
            return
        requests = [ScoringRequest(case.prompts, reference_responses[case.question.key]) for case, _ in pairs]
        for (_, record), value in zip(pairs, self.model.self_inconsistency(requests), strict=True):
            record.own_self_inconsistency = record.self_inconsistency
            record.self_inconsistency = value


def _batches(
    cases: Sequence[Case], done: Collection[str], size: int, pause_every: int | None
) -> Iterator[list[Case]]:
    for stretch in batches(cases, pause_every or len(cases)):
        remaining = [case for case in stretch if case.question.key not in done]
        if remaining and pause_every:  # equal batches, since a short last one would leave the model idle
            yield from batches(remaining, math.ceil(len(remaining) / math.ceil(len(remaining) / size)))
        else:
            yield from batches(remaining, size)
