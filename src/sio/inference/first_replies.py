"""Looks at a job's first few replies before the rest are paid for.

They show what kind of answer the model gives, where the user has not said, and whether it can be read at all.
They go through the response cache, so the job does not ask for them again.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sio.backends import Reply, ScoringBackend
from sio.data.questions.replies import changed_fields, kind_from_replies
from sio.inference.recording import Case, grade
from sio.inference.runner import Runner
from sio.prompts.variant import Prompt
from sio.storage.evaluation import RunnerConfig
from sio.support.errors import UserError
from sio.support.progress import log

FIRST_QUESTIONS = 8
_FIRST_VARIANTS = 2
_QUOTED_CHARACTERS = 300


class Adjustment(NamedTuple):
    """What the first replies call for."""

    task_fields: dict[str, Any]
    max_new_tokens: int


def adjustment_for(runner: Runner, cases: Sequence[Case], limit_was_given: bool) -> Adjustment | None:
    """Infers the answer kind from the first replies.

    Returns None if the task and the limit suit them already.
    """
    task = runner.data.task
    if runner.scores_labels or not runner.data.answer_was_inferred or task.answer == "tool":
        return None

    # The default limit is short for a label or a span, and the model may turn out to reason first.
    limit = runner.config.max_new_tokens
    is_fixed = limit_was_given or runner.data.log is not None
    long_limit = limit if is_fixed else max(limit, RunnerConfig().max_new_tokens)
    replies = _first_replies(runner, cases)
    if long_limit > limit and any(not reply.finished for _, reply in replies):
        limit = long_limit
        replies = _first_replies(replace(runner, config=runner.config.replace(max_new_tokens=limit)), cases)

    inferred = kind_from_replies(
        task,
        cases[0].prompts[0].variant,
        [(reply.text, prompt.variant.question) for prompt, reply in replies if reply.finished],
        [case.question for case in cases[:FIRST_QUESTIONS]],
    )
    task_fields = changed_fields(task, inferred)
    if not task_fields:
        return None if limit == runner.config.max_new_tokens else Adjustment({}, limit)
    log.info(
        "Answers are read as %s: %s. --answer overrides this.", inferred.name, inferred.reason.rstrip(".")
    )
    return Adjustment(task_fields, long_limit)


def check_readable(runner: Runner, cases: Sequence[Case], questions: int) -> None:
    """Stops a job of this many questions on a server if none of its first replies holds an answer."""
    if isinstance(runner.backend, ScoringBackend) or questions <= FIRST_QUESTIONS:
        return
    replies = _first_replies(runner, cases)
    answers = [
        grade(runner.data, p.variant.question, reply.text, reply.finished).answer for p, reply in replies
    ]
    if not replies or any(answer is not None for answer in answers):
        return

    prompt, reply = replies[0]
    task = runner.data.task
    if not reply.finished:
        advice = "It was cut off: raise --max-new-tokens."
    elif task.labels:
        advice = f"The labels are {', '.join(task.labels)}. Check --labels and --answer."
    else:
        advice = "Name the right kind with --answer, or ask for that form in the prompt."
    raise UserError(
        f"None of the first {len(replies)} replies could be read as a `{task.answer}` answer, so the rest "
        f"were not asked for. The reply to {prompt.variant.question.source.place} was "
        f"{reply.text[-_QUOTED_CHARACTERS:]!r}. {advice}"
    )


def _first_replies(runner: Runner, cases: Sequence[Case]) -> list[tuple[Prompt, Reply]]:
    """Returns the first replies that were not refused, each with its prompt."""
    prompts_by_case = [case.prompts[:_FIRST_VARIANTS] for case in cases[:FIRST_QUESTIONS]]
    pairs = []
    for prompts, replies in zip(prompts_by_case, runner.generate(prompts_by_case, samples=1), strict=True):
        pairs += [
            (prompt, reply) for prompt, (reply,) in zip(prompts, replies, strict=True) if not reply.refusal
        ]
    runner.backend.forget_observed()  # the job itself will meet these replies again
    return pairs
