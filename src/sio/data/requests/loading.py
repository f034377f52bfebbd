"""Loads a log's requests as a task's questions."""

from dataclasses import replace

from sio.answers.kinds import make_answer_kind
from sio.data.requests.describing import describe_log
from sio.data.requests.questions import check_suits_a_log, infer_for_log, read_questions, target_warnings
from sio.data.requests.sampling import LogSample, sample_log
from sio.data.sources import default_name
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.prompts.question import Question, split_of


def load_log(task: Task, size: int | None = None, seed: int = 0, keeps_media: bool = False) -> TaskData:
    """Loads a log's requests, or a seeded random sample of `size` of them, all as test questions."""
    check_suits_a_log(task)
    return read_sample(task, sample_log(task, size, seed, keeps_media))


def read_sample(stated: Task, sample: LogSample) -> TaskData:
    """Reads each of the sampled requests as a test question."""
    task = infer_for_log(stated, sample)
    questions, target_errors = read_questions(task, sample, sample.requests)
    return TaskData(
        task.replace(name=task.name or default_name(task.requests or "")),
        make_answer_kind(task.answer or "text", task.labels or ()),
        demonstration=[],
        train=[],
        validation=[],
        test=questions,
        warnings=[*sample.left_out, *target_warnings(target_errors)],
        notes=describe_log(sample),
        answer_was_inferred=stated.answer is None,
        log=sample,
    )


def split_log(data: TaskData) -> TaskData:
    """Splits a log's questions for training. A request brings its own demonstrations, so none is kept."""
    splits: dict[str, list[Question]] = {"train": [], "validation": [], "test": []}
    for question in data.test:
        splits.get(split_of(question), splits["train"]).append(question)
    return replace(data, train=splits["train"], validation=splits["validation"], test=splits["test"])
