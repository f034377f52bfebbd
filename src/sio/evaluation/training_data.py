"""The part of its data that a run uses. Training records it, and an audit of the run checks it again."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.prompts.question import Question, sample, sample_rank
from sio.storage.run import StoredRecipe
from sio.support.errors import UserError
from sio.support.files import MAX_BYTES, file_digest
from sio.support.seeds import digest

_MIN_VALIDATION_QUESTIONS = 8
_FEW_LABELS_PER_HELD_OUT = 3


def named_files(tasks: Iterable[Task]) -> dict[str, str]:
    """Returns a digest of each local file or folder that the tasks read."""
    names = (name for task in tasks for name in task.sources)
    return {name: source_digest(Path(name)) for name in names if Path(name).exists()}


def source_digest(path: Path) -> str:
    files = sorted([*path.glob("*"), *path.glob("data/*")]) if path.is_dir() else [path]
    readable = [file for file in files if file.is_file() and file.stat().st_size <= MAX_BYTES]
    return digest(list(map(file_digest, readable)))


def for_training(data: TaskData, recipe: StoredRecipe) -> TaskData:
    """Returns the questions that a run uses. Without labels they lose their targets, so none can leak."""
    questions = [*data.train, *data.validation]
    labelled = _count_labelled(questions)
    has_few_labels = recipe.few_labels and 0 < labelled < len(questions) / 2

    def usable(split: list[Question]) -> list[Question]:
        if recipe.use_labels:
            return [question for question in split if question.target is not None]
        return split if has_few_labels else list(map(_without_target, split))

    train = usable(data.train)
    validation = usable(data.validation)
    validation_size = recipe.validation.questions
    if recipe.limit:
        validation_size = min(validation_size, max(_MIN_VALIDATION_QUESTIONS, recipe.limit))
    if has_few_labels:  # the validation split's share of a few labels would check nothing
        missing = min(labelled // _FEW_LABELS_PER_HELD_OUT, validation_size) - _count_labelled(validation)
        moved = _sample_labelled_first(train, max(0, missing), recipe.seed)
        train = [question for question in train if question not in moved]
        validation = [*validation, *moved]
    if not validation:  # by chance, the hash may give a small file's validation split nothing
        train, validation = _hold_out_a_tenth(train, recipe.seed)
    train = _sample_labelled_first(train, recipe.limit, recipe.seed)
    validation = _sample_labelled_first(validation, validation_size, recipe.seed)

    if not train or not validation:
        advice = "Add rows."
        if recipe.use_labels and labelled < len(questions):
            advice = "Add rows with targets, or pass --no-labels."
        elif data.task.cluster:
            advice = (
                f"Rows with one value of {data.task.cluster} share a split, so add rows with other values."
            )
        raise UserError(
            f"{data.task.name} leaves {len(train)} questions to train on "
            f"and {len(validation)} to validate on. {advice}"
        )
    return replace(data, train=train, validation=validation)


def _hold_out_a_tenth(questions: list[Question], seed: int) -> tuple[list[Question], list[Question]]:
    """Returns the questions to train on and those to validate on. No cluster is divided between them."""

    def cluster_of(question: Question) -> str:
        return question.cluster or question.key

    clusters = sorted(set(map(cluster_of, questions)), key=lambda cluster: sample_rank(cluster, seed))
    held_out = set(clusters[: len(clusters) // 10])
    train = [question for question in questions if cluster_of(question) not in held_out]
    validation = [question for question in questions if cluster_of(question) in held_out]
    return train, validation


def _count_labelled(questions: Iterable[Question]) -> int:
    return sum(question.target is not None for question in questions)


def _without_target(question: Question) -> Question:
    return replace(question, target=None, solution=None, accepted=(), right_item=None, row={})


def _sample_labelled_first(questions: list[Question], limit: int | None, seed: int) -> list[Question]:
    return sorted(sample(questions, None, seed), key=lambda question: question.target is None)[:limit]
