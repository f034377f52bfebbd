"""This module audits the model on held-out questions while it trains."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, cast

from sio.backends.local import LocalBackend, LocalModel
from sio.data.invalid_rows import leave_out
from sio.evaluation.intervals import standard_error
from sio.evaluation.leaks import row_of
from sio.evaluation.metrics import METRICS
from sio.evaluation.warnings import collapsed, dominates
from sio.inference.positions import names_positions
from sio.inference.recording import Case
from sio.inference.runner import Runner
from sio.model.packed.prefix_tree import TokenIds
from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.storage.records import Record
from sio.storage.validations import ValidationResult
from sio.support import processes
from sio.support.progress import log
from sio.training.comparer import TrainingComparer
from sio.training.recipe import Recipe
from sio.training.rewards import Completion, built_in_reward, grade_completions, users_rewards


class Validator:
    def __init__(self, recipe: Recipe, model: LocalModel, prompt_encoders: Sequence[PromptEncoder]) -> None:
        self.settings = recipe.rollout
        self.pseudo_labels: Mapping[str, str] = {}
        """By the question's key, once the teacher has assigned them."""
        self._tasks: list[tuple[PromptEncoder, Runner, list[Case]]] = []
        for prompt_encoder in prompt_encoders:
            data = prompt_encoder.data
            backend = LocalBackend(model, prompt_encoder)
            runner = Runner(backend, data, recipe.validation, recipe.seed, comparer=TrainingComparer())
            cases, invalid = runner.cases(data.validation, recipe.rollout.questions_per_draw)
            for warning in leave_out(list(invalid.values()), len(data.validation)):
                log.warning(warning)
            self._tasks.append((prompt_encoder, runner, cases))

    @property
    def keys(self) -> set[str]:
        return {case.question.key for _, _, cases in self._tasks for case in cases}

    def leave_out_rows(self, rows: Collection[str]) -> None:
        """Stops validating on these rows, as `row_of` gives them, unless a task has no others."""
        for _, _, cases in self._tasks:
            cases[:] = [case for case in cases if row_of(case.question) not in rows] or cases

    def validate(self, iteration: int, base_responses: dict[str, list[TokenIds]]) -> ValidationResult:
        """Measures the model as it is now.

        At iteration 0 this fills `base_responses`. Later validations take Self-Inconsistency on those same
        responses, so that it moves with the model and not with the luck of the sampling.
        """
        by_task: dict[str | None, list[Record]] = {}
        rewards: dict[str, float] = {}
        for prompt_encoder, runner, cases in self._tasks:
            batches = runner.measure(cases, "Validating", base_responses if iteration > 0 else None)
            records = list(chain.from_iterable(batches))
            by_task[runner.data.task.name] = records
            if self.settings.rewards:
                rewards |= self._rewards(
                    prompt_encoder, runner, list(zip(cases, records, strict=True)), iteration
                )
            for case, record in zip(cases, records, strict=True):
                if iteration == 0:
                    base_responses[case.question.key] = record.response_ids
                scored = [prompt_encoder.decode(ids) for ids in base_responses.get(case.question.key, ())]
                if scored and names_positions(runner.data, case.prompts, scored):
                    record.self_inconsistency = None  # it would be lowest for a model that copies the order
        tasks = {name: self._metrics(records, rewards) for name, records in by_task.items()}
        overall = self._metrics(list(chain.from_iterable(by_task.values())), rewards)
        overall["collapsed"] = any(task["collapsed"] for task in tasks.values())
        if len(tasks) > 1:
            overall["tasks"] = tasks
        return cast(ValidationResult, {"event": "validation", "iteration": iteration, **overall})

    def _rewards(
        self,
        prompt_encoder: PromptEncoder,
        runner: Runner,
        measured: Sequence[tuple[Case, Record]],
        iteration: int,
    ) -> dict[str, float]:
        """Each question's mean reward, as training would give it, by the question's key."""
        means = []
        for case, record in processes.shard(measured):
            labels = prompt_encoder.labels_for(case.question)
            tokenized = TokenizedQuestion(prompt_encoder, case.question, case.prompts, "", labels)
            if runner.scores_labels:
                completions = _likeliest_labels(tokenized, record)
                built_in = [
                    self.settings.accuracy_reward * record.is_correct(variant.top_answer)
                    for variant in record.variants
                ]
            else:
                completions = _responses(record)
                grades = grade_completions(tokenized, completions, runner.comparer)
                built_in = [built_in_reward(self.settings, graded) for graded in grades]
            added = users_rewards(self.settings, tokenized, completions, iteration)
            means.append((record.key, fmean(built_in) + fmean(added)))
        return dict(processes.gather(means))

    def _metrics(self, records: Sequence[Record], rewards: Mapping[str, float]) -> dict[str, Any]:
        metrics: dict[str, Any] = {"questions": len(records), "collapsed": collapsed(records)}
        metrics |= {name: metric.mean(records) for name, metric in METRICS.items()}
        clusters = [record.cluster for record in records]
        if rewards:
            values = [rewards[record.key] for record in records]
            metrics["reward"] = fmean(values)
            metrics["reward_error"] = standard_error(values, clusters)
        if metrics["accuracy"] is not None:
            metrics["accuracy_error"] = standard_error(METRICS["accuracy"].values(records), clusters)

        pseudo_labelled = [record for record in records if record.key in self.pseudo_labels]
        if pseudo_labelled:
            labels = [self.pseudo_labels[record.key] for record in pseudo_labelled]
            agreements: list[bool] = []
            for record, label in zip(pseudo_labelled, labels, strict=True):
                agreements += [variant.top_answer == label for variant in record.variants]
            metrics["teacher_agreement"] = fmean(agreements)
            metrics["labelled"] = sum(record.target is not None for record in records)
            # Where nearly all rows have one pseudo-label, giving nearly all of them one answer is right.
            expected_share = max(Counter(labels).values()) / len(labels)
            if metrics["collapsed"] and not dominates(metrics["top_answer_share"], expected_share):
                metrics["collapsed"] = False
        return metrics


def _likeliest_labels(tokenized: TokenizedQuestion, record: Record) -> list[Completion]:
    labels = tokenized.prompt_encoder.data.answer_kind_for(tokenized.question).labels
    return [
        Completion(tokenized.labels[labels.index(variant.top_raw_answer)], index)
        for index, variant in enumerate(record.variants)
    ]


def _responses(record: Record) -> list[Completion]:
    completions = []
    for index, variant in enumerate(record.variants):
        for sample, ids in enumerate(variant.response_ids or ()):
            completions.append(Completion(tuple(ids), index, variant.is_complete(sample)))
    return completions
