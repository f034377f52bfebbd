"""The study's data is the public files, and what this module makes from them.

A plan asks for a derived file by a prefix, as in `harder/nq_passages/test.jsonl`.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import sio
from sio.data.dataset import load_task
from sio.data.task_files import resolve_task_paths
from sio.prompts.lists import holds_answer
from sio.prompts.question import Question, sample
from sio.support.files import read_jsonl, write_jsonl
from study.baselines import Reranker, unit_embeddings
from study.plan import TaskFields

DataRow = dict[str, Any]

_DEMONSTRATIONS = 4
_MAX_WORDS_IN_A_PAIR = 80
_MAX_WORDS_IN_A_TUNING_PAIR = 130
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_RETRIEVER = "intfloat/e5-small-v2"
_PASSAGES_RETRIEVED = 24
_PASSAGES_RERANKED = 6
_EXAMPLES_PER_CLASS = 2
_EXAMPLES_PER_CLASS_IF_BINARY = 4


def make_task(fields: TaskFields, data_dir: Path, derived_dir: Path) -> sio.Task:
    """Returns the task with full paths. A derived file is written under `derived_dir` on first use."""
    for key in ("data", "test_data", "demos"):
        name = fields.get(key, "")
        prefix, _, source = name.partition("/")
        if prefix in _DERIVATIONS and not (derived_dir / name).exists():
            rows = [row for _, row in read_jsonl(data_dir / source)]
            write_jsonl(derived_dir / name, _DERIVATIONS[prefix](rows))
    return sio.Task(**resolve_task_paths(resolve_task_paths(fields, derived_dir), data_dir))


def fixed_demonstrations(rows: Sequence[DataRow]) -> Iterator[DataRow]:
    """Draws the worked solutions that are shown before every question."""
    return iter(random.Random(0).sample(rows, _DEMONSTRATIONS))


def weather_requests(rows: Sequence[DataRow]) -> Iterator[DataRow]:
    """Keeps one intent, so that all rows share a schema."""
    return (row for row in rows if row["intent"] == "GetWeather")


def short_pairs(rows: Sequence[DataRow]) -> Iterator[DataRow]:
    """Keeps the pairs of responses that a small judge can read quickly."""
    return (row for row in rows if row["words"] <= _MAX_WORDS_IN_A_PAIR)


def tuning_pairs(rows: Sequence[DataRow]) -> Iterator[DataRow]:
    """Keeps slightly longer pairs with instructions of their own, as too few short ones can be spared."""
    trained_on = {row["instruction"] for row in short_pairs(rows)}
    unseen = (row for row in rows if row["instruction"] not in trained_on)
    return (row for row in unseen if row["words"] <= _MAX_WORDS_IN_A_TUNING_PAIR)


def with_longer_lists(rows: Sequence[DataRow], length: int) -> Iterator[DataRow]:
    """Fills each row's list up with passages of other rows that do not hold its answer."""
    passages = sorted({passage for row in rows for passage in row["passages"]})
    rng = random.Random(0)
    for row in rows:
        question = Question(row["question"], accepted=tuple(row["answers"]))
        chosen = list(row["passages"])
        for passage in rng.sample(passages, len(passages)):
            if len(chosen) >= length:
                break
            if passage not in chosen and not holds_answer(passage, question):
                chosen.append(passage)
        rng.shuffle(chosen)
        yield row | {"passages": chosen, "gold": chosen.index(row["passages"][row["gold"]])}


def with_hard_distractors(
    rows: Sequence[DataRow], reranker_name: str = _RERANKER, retriever_name: str = _RETRIEVER
) -> Iterator[DataRow]:
    """Replaces each row's distractors with the passages that a reranker prefers, of those without the answer.

    The candidates are the row's own distractors and the file's passages that are nearest to the question.
    """
    passages = sorted({passage for row in rows for passage in row["passages"]})
    vectors = unit_embeddings(retriever_name, [*passages, *(row["question"] for row in rows)])
    passage_vectors, question_vectors = np.split(vectors, [len(passages)])
    reranker = Reranker(reranker_name)
    rng = random.Random(0)
    for row, question_vector in zip(rows, question_vectors, strict=True):
        question = Question(row["question"], accepted=tuple(row["answers"]))
        distractors = list(row["passages"])
        gold_passage = distractors.pop(row["gold"])

        nearest = np.argsort(passage_vectors @ -question_vector)[:_PASSAGES_RETRIEVED]
        retrieved = [passages[index] for index in nearest if passages[index] != gold_passage]
        without_answer = [passage for passage in retrieved if not holds_answer(passage, question)]
        candidates = list(dict.fromkeys([*distractors, *without_answer[:_PASSAGES_RERANKED]]))

        ranking = reranker.rank(row["question"], candidates)
        chosen = [candidates[index] for index in ranking[: len(distractors)]]
        rng.shuffle(chosen)
        chosen.insert(row["gold"], gold_passage)
        yield row | {"passages": chosen}


_DERIVATIONS: Mapping[str, Callable[[Sequence[DataRow]], Iterator[DataRow]]] = {
    "demonstrations": fixed_demonstrations,
    "harder": with_hard_distractors,
    "short": short_pairs,
    "tuning": tuning_pairs,
    "weather": weather_requests,
}


class FewLabelSplit(NamedTuple):
    labels: tuple[str, ...]
    examples: list[Question]
    unlabelled: list[Question]
    test: list[Question]

    def as_task(self, folder: Path) -> sio.Task:
        """Writes the three files under `folder`. The unlabelled rows' targets are not written."""
        write_jsonl(folder / "demos.jsonl", _labelled_rows(self.examples))
        write_jsonl(folder / "data.jsonl", unlabelled_rows(self.unlabelled))
        write_jsonl(folder / "test_data.jsonl", _labelled_rows(self.test))
        files: dict[str, Any] = {key: folder / f"{key}.jsonl" for key in ("demos", "data", "test_data")}
        return sio.Task(**files, labels=self.labels, input=("text",), target="label")


def split_for_few_labels(task: sio.Task, test_size: int, unlabelled_size: int, draw: int) -> FewLabelSplit:
    """Deals a labelled task's rows into three disjoint parts. Every draw has the same test rows."""
    data = load_task(task.replace(shots=0))
    labels = data.task.labels or ()
    questions = sample([*data.demonstration, *data.train, *data.validation, *data.test], None, "rows")
    test = questions[:test_size]
    rest = sample(questions[test_size:], None, draw)

    per_class = _EXAMPLES_PER_CLASS_IF_BINARY if len(labels) == 2 else _EXAMPLES_PER_CLASS
    examples = []
    for label in labels:
        examples += [question for question in rest if question.target == label][:per_class]
    unlabelled = [question for question in rest if question not in examples][:unlabelled_size]
    return FewLabelSplit(labels, sample(examples, None, "order", draw), unlabelled, test)


def unlabelled_rows(questions: Sequence[Question]) -> list[DataRow]:
    return [{"text": question.text, "label": ""} for question in questions]


def _labelled_rows(questions: Sequence[Question]) -> list[DataRow]:
    return [{"text": question.text, "label": question.target} for question in questions]
