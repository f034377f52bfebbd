"""Putting held-out questions to a model, a draw of demonstrations at a time.

Questions that share a draw share the cost of reading it. They also share its luck, so the draw is the unit
that is stored and resampled.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import log_softmax, logsumexp

from sio.backends.local import LocalBackend
from sio.inference.recording import Case, chosen
from sio.inference.runner import Runner
from sio.prompts.question import Question, sample
from sio.storage.evaluation import EvalConfig
from sio.storage.records import Record
from sio.support.errors import UserError
from study.plan import Job
from study.scores import Scores

_CONTENT_FREE = ("N/A", "[MASK]", " ")
_WRONG_ORDERS = 2


def examine(backend: LocalBackend, job: Job) -> dict[str, Scores]:
    """The model's scores. The base model is also scored after each calibration."""
    runner = Runner(backend, backend.prompt_encoder.data, EvalConfig(variants=job.protocol.orders), seed=0)

    def cases(questions: Sequence[Sequence[Question]]) -> list[list[Case]]:
        return [[runner.case(q, "study", job.split, draw) for q in own] for draw, own in enumerate(questions)]

    def ask(draws: Sequence[Sequence[Case]]) -> np.ndarray:
        """Log-probs among the labels: [draws, questions, orders, labels]."""
        asked = [[(case.prompts, backend.labels(case.question)) for case in own] for own in draws]
        return log_softmax(np.array(list(map(backend.log_probs, asked))), -1)

    def records(draws: Sequence[Sequence[Case]], seen: np.ndarray) -> list[list[Record]]:
        return [
            list(map(partial(chosen, runner.data), own, rows)) for own, rows in zip(draws, seen, strict=True)
        ]

    draws, wrong = cases(_questions(backend, job)), None
    seen = ask(draws)
    if job.exam.wrong_demonstrations:
        misled = [[_mislabelled(backend, case) for case in own] for own in draws]
        wrong = records(misled, ask(misled))
    scores = {"model": Scores.of(records(draws, seen), wrong)}
    if job.recipe is None:
        blanks = ask(cases([list(map(Question, _CONTENT_FREE))] * len(draws)))
        scores["contextual"] = Scores.of(records(draws, contextual_calibration(seen, blanks)))
        scores["batch"] = Scores.of(records(draws, batch_calibration(seen)))
    return scores


def contextual_calibration(seen: np.ndarray, content_free: np.ndarray) -> np.ndarray:
    """Zhao et al. 2021: each prompt's probabilities, divided by their mean over inputs that say nothing."""
    return log_softmax(seen - logsumexp(content_free, 1, keepdims=True), -1)


def batch_calibration(seen: np.ndarray) -> np.ndarray:
    """Zhou et al. 2024: each prompt's log-probs, less their mean over the questions that share it."""
    return log_softmax(seen - seen.mean(1, keepdims=True), -1)


def _questions(backend: LocalBackend, job: Job) -> list[list[Question]]:
    size = job.protocol.questions_per_draw
    wanted = size * getattr(job.protocol, f"{job.split}_draws")
    questions = sample(
        (q for q in getattr(backend.prompt_encoder.data, job.split) if q.target is not None), wanted, "study"
    )
    if len(questions) < wanted:
        raise UserError(
            f"{job.exam.task} has {len(questions)} {job.split} questions, and the plan asks {wanted}."
        )
    return [questions[start : start + size] for start in range(0, wanted, size)]


def _mislabelled(backend: LocalBackend, case: Case) -> Case:
    wrong = filter(None, (prompt.variant.mislabelled() for prompt in case.prompts[:_WRONG_ORDERS]))
    return case._replace(prompts=list(filter(None, (backend.prompt(variant, 1) for variant in wrong))))
