"""A job trains its arm's model, if it has a recipe, and then scores that model on held-out questions.

Training and evaluation keep their folders under `runs/`, so a job that was stopped goes on where it was.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import sio
from sio.data.dataset import load_task
from sio.evaluation.results import Evaluation
from sio.prompts.lists import without_list
from sio.prompts.question import Question, sample
from sio.storage.run import Run
from sio.support.files import read_text, write_jsonl, write_text
from study.baselines import Reranker, k_means_labels, setfit_labels
from study.data import FewLabelSplit, make_task, split_for_few_labels, unlabelled_rows, with_longer_lists
from study.plan import StudyJob, TaskFields
from study.results import JobResult, JobScores
from study.scores import score_evaluation, score_labels, score_remedy

TRAINING_SECTIONS = ("adapter", "rollout", "objective", "optimizer")
"""The parts of a run's settings that its result keeps."""

_EVALUATION_SEED = 0
# Arms are compared after their last step, so a run's own validation is kept as small as it can be.
_MINIMAL_VALIDATION = {"validation.questions": 1, "validation.variants": 2, "validation.every": 10**9}


@dataclass
class JobRunner:
    job: StudyJob
    data_dir: Path
    runs_dir: Path
    device: str = "auto"

    def run(self) -> JobResult:
        arm = self.job.arm
        if arm.classifier is not None:
            return JobResult(job=self.job, scores=self._score_classifier())
        if arm.recipe is None:
            return JobResult(job=self.job, scores=self._score_model(self.job.setup.model))

        run_folder = self.runs_dir / "training" / self.job.training_key
        tokens_file = run_folder.with_suffix(".tokens")
        with counting_tokens(tokens_file):
            self._train(run_folder)
        settings = Run(run_folder).recipe.model_dump(mode="json")
        return JobResult(
            job=self.job,
            scores=self._score_model(run_folder),
            training_tokens=int(read_text(tokens_file)),
            settings={section: settings[section] for section in TRAINING_SECTIONS},
        )

    def _train(self, run_folder: Path) -> None:
        setup = self.job.setup
        tasks = [self._make_task(fields) for fields in setup.train_on] or [self._task]
        settings = self.job.arm.set | {"tasks": [task.model_dump(exclude_unset=True) for task in tasks]}
        # With few labels, validation is part of the method: it keeps the base model if training did harm.
        if setup.few_labels is None:
            settings |= _MINIMAL_VALIDATION
        sio.train(
            setup.model,
            recipe=self.job.arm.recipe,
            settings=settings,
            seed=self.job.seed,
            dtype=self.job.training_dtype,
            device=self.device,
            out=run_folder,
        )

    def _score_model(self, model: str | Path) -> JobScores:
        arm = self.job.arm
        task, questions = self.held_out()
        if arm.reranker is not None:
            task = self._tested_on(task, _with_top_item_only(task, questions, arm.reranker), "reranked")
            questions = load_task(task).test
        if arm.predict is not None:
            return score_labels(self._predict(model, arm.predict), questions)
        evaluation = self._evaluate(model, task)
        if arm.remedy is not None:
            return score_remedy(evaluation, arm.remedy)
        return score_evaluation(evaluation, questions)

    def _score_classifier(self) -> JobScores:
        encoder = self.job.arm.encoder
        assert encoder is not None
        split = self._few_label_split
        if self.job.arm.classifier == "k-means":
            answers = k_means_labels(encoder, split.labels, split.examples, split.unlabelled, split.test)
        else:
            answers = setfit_labels(encoder, split.labels, split.examples, split.test)
        return score_labels(answers, split.test)

    def held_out(self) -> tuple[sio.Task, list[Question]]:
        """Returns the task to evaluate, and the questions that `sio.evaluate` will ask of it."""
        setup = self.job.setup
        if setup.few_labels is not None:
            return self._task, self._few_label_split.test
        data = load_task(self._task)
        questions = data.test if setup.split == "test" else data.validation
        if setup.split == "test" and setup.list_length is None:
            return self._task, sample(questions, setup.questions, _EVALUATION_SEED)

        rows = [dict(question.row) for question in questions]
        if setup.list_length is not None:
            rows = list(with_longer_lists(rows, setup.list_length))
        # An evaluation asks test questions, so these rows take their place.
        task = self._tested_on(self._task, rows, setup.split)
        return task, sample(load_task(task).test, setup.questions, _EVALUATION_SEED)

    def _evaluate(self, model: str | Path, task: sio.Task) -> Evaluation:
        setup = self.job.setup
        # The run's own validation is too small to choose a checkpoint by.
        is_trained = self.job.arm.recipe is not None and setup.few_labels is None
        evaluation = sio.evaluate(
            model,
            checkpoint=Run(model).summary().completed if is_trained else None,
            task=task,
            limit=setup.questions,
            seed=_EVALUATION_SEED,
            variants=setup.variants,
            samples=1,
            temperature=0.0,
            max_new_tokens=setup.max_new_tokens,
            controls=setup.controls,
            dtype=setup.dtype,
            device=self.device,
            out=self.runs_dir / "evaluations" / self.job.evaluation_key,
        )
        assert isinstance(evaluation, Evaluation)
        return evaluation

    def _predict(self, model: str | Path, keywords: dict[str, Any]) -> list[str | None]:
        """The rows are given without their targets, so that no remedy can read them."""
        prediction: Any = sio.predict(
            model,
            task=self._task.replace(data=unlabelled_rows(self._few_label_split.test), test_data=None),
            dtype=self.job.setup.dtype,
            device=self.device,
            **keywords,
        )
        return prediction.answers

    def _tested_on(self, task: sio.Task, rows: Sequence[dict[str, Any]], name: str) -> sio.Task:
        file = self.runs_dir / "questions" / f"{self.job.evaluation_key}-{name}.jsonl"
        write_jsonl(file, rows)
        return task.replace(test_data=file)

    @cached_property
    def _task(self) -> sio.Task:
        if self.job.setup.few_labels is None:
            return self._make_task(self.job.setup.task)
        # A task's name seeds its training, and comes from its folder's.
        folder_name = f"{self.job.setup.task.get('name', 'rows')}-{self.job.draw}"
        return self._few_label_split.as_task(
            self.runs_dir / "questions" / self.job.training_key / folder_name
        )

    @cached_property
    def _few_label_split(self) -> FewLabelSplit:
        setup = self.job.setup
        assert setup.few_labels is not None
        task = self._make_task(setup.task)
        return split_for_few_labels(task, setup.questions, setup.few_labels.unlabelled_rows, self.job.draw)

    def _make_task(self, fields: TaskFields) -> sio.Task:
        return make_task(fields, self.data_dir, self.runs_dir)


@contextmanager
def counting_tokens(file: Path) -> Iterator[None]:
    """Adds the tokens that pass through any model to the count in `file`.

    A token with a gradient counts twice. The base weights are frozen, so a backward pass costs about as much
    as a forward pass.
    """
    total = int(read_text(file)) if file.exists() else 0

    def count(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        nonlocal total
        if isinstance(module, torch.nn.Embedding):
            passes = 2 if torch.is_grad_enabled() else 1
            total += passes * inputs[0].numel()

    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            yield
    finally:
        write_text(file, str(total))


def _with_top_item_only(
    task: sio.Task, questions: Sequence[Question], reranker_name: str
) -> list[dict[str, Any]]:
    """Returns the questions' rows, each with only the item that the reranker scores highest."""
    (column,) = task.reorder or ()
    reranker = Reranker(reranker_name)
    rows = []
    for question in questions:
        best = reranker.rank(without_list(question), question.items)[0]
        rows.append(dict(question.row) | {column: [question.values[best]]})
    return rows
