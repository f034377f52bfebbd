"""Chooses an audit's test questions, and leaves out those that the model has seen."""

from typing import NamedTuple

from sio.data.task_data import TaskData
from sio.evaluation.leaks import reordered_demonstrations
from sio.evaluation.provenance import UNKNOWN_ROWS, TrainingProvenance
from sio.prompts.question import Question, sample
from sio.support.errors import UserError


class Selection(NamedTuple):
    questions: list[Question]
    left_out: list[str]
    """The keys of the questions that the model has seen."""
    warnings: list[str]


def choose_questions(
    data: TaskData, provenance: TrainingProvenance | None, limit: int | None, seed: int
) -> Selection:
    """Samples the test split before leaving any out, so that a trained model and its base share the rest."""
    if limit is not None and limit < 1:
        raise UserError("--limit must be at least 1.")
    drawn = sample(data.test, limit, seed)
    trained_on, warnings = _trained_on(provenance, data, drawn) if provenance else ([], [])
    demonstrated = reordered_demonstrations(data, drawn)
    if demonstrated:
        warnings.append(
            f"Left out {len(demonstrated)} questions that are among the demonstrations, "
            "with their options in another order."
        )
    if trained_on:
        warnings.append(f"Left out {len(trained_on)} questions that the run was trained on.")

    left_out = {question.key for question in (*demonstrated, *trained_on)}
    questions = [question for question in drawn if question.key not in left_out]
    if not questions:
        cause = "A fifth of the rows are held out, and that is none."
        if drawn:
            cause = " ".join(["All would leak.", *warnings])
        raise UserError(f"There are no test questions. {cause} Add rows, or give --test-data FILE.")
    return Selection(questions, sorted(left_out), warnings)


def _trained_on(
    provenance: TrainingProvenance, data: TaskData, questions: list[Question]
) -> tuple[list[Question], list[str]]:
    """Returns the questions that the model was trained on, and a warning if there may be others."""
    seen = provenance.seen
    if seen is None:
        return [], [UNKNOWN_ROWS]
    reworded = not provenance.has_same_wording(data)
    warnings = []
    untraced, total = provenance.count_untraced(data) if reworded else (0, 0)
    if untraced > 0:
        warnings.append(
            f"{untraced} of the {total} rows that the run was trained on are not in this data as they were. "
            "If they were edited, sio cannot tell them from new rows, and they may leak into the test."
        )
    return [question for question in questions if seen.includes(question, reworded)], warnings
