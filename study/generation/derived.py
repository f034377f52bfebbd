"""Files made from the benchmarks' own. The plan asks for one by a prefix: `harder/nq_passages/test.jsonl`."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sio.data.task import Task, anchored
from sio.model.sentence_encoder import embed
from sio.model.settings import DEFAULT_ENCODER
from sio.prompts.lists import holds_answer
from sio.prompts.question import Question
from sio.support.files import read_jsonl, write_jsonl
from study.generation.reranker import Reranker

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_SHORTLIST = 6
Row = dict[str, Any]


def task_of(fields: Mapping[str, Any], data: Path, made: Path) -> Task:
    """What is derived is written under `made`, once."""
    for name in filter(None, map(fields.get, ("data", "test_data", "demos"))):
        kind, _, source = name.partition("/")
        if kind in _KINDS and not (made / name).exists():
            (made / name).parent.mkdir(parents=True, exist_ok=True)
            write_jsonl(made / name, _KINDS[kind]([row for _, row in read_jsonl(data / source)]))
    return Task.parse(anchored(anchored(fields, made), data))


def stepwise(rows: Sequence[Row]) -> Iterator[Row]:
    """Each sum on a line of its own, where the math rule keeps it."""
    return (row | {"solution": row["solution"].replace(". ", "\n")} for row in rows)


def demonstrations(rows: Sequence[Row]) -> Iterator[Row]:
    """Returns four worked solutions, drawn once, to show before every question."""
    return stepwise(random.Random(0).sample(rows, 4))


def weather(rows: Sequence[Row]) -> Iterator[Row]:
    """One intent, and so one schema."""
    return (row for row in rows if row["intent"] == "GetWeather")


def harder(rows: Sequence[Row], reranker: str = RERANKER) -> Iterator[Row]:
    """The distractors are the file's passages that lack the answer and that the reranker scores highest.

    It reads the row's own distractors, and the passages nearest to the question.
    """
    pool = sorted({passage for row in rows for passage in row["passages"]})
    vectors = embed(DEFAULT_ENCODER, [*pool, *(row["question"] for row in rows)])
    assert vectors is not None
    passages, questions = np.split(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), [len(pool)])
    judge, rng = Reranker(reranker), random.Random(0)
    for row, asked in zip(rows, questions, strict=True):
        own, question = list(row["passages"]), Question(row["question"], accepted=tuple(row["answers"]))
        right = own.pop(row["gold"])
        nearest = (pool[index] for index in np.argsort(passages @ -asked)[: 4 * _SHORTLIST])
        wrong = [p for p in nearest if p != right and not holds_answer(p, question)]
        candidates = list(dict.fromkeys([*own, *wrong[:_SHORTLIST]]))
        chosen = [candidates[index] for index in judge.ranked(row["question"], candidates)[: len(own)]]
        rng.shuffle(chosen)
        chosen.insert(row["gold"], right)
        yield row | {"passages": chosen}


_KINDS: dict[str, Callable[[Sequence[Row]], Iterator[Row]]] = {
    "demonstrations": demonstrations,
    "harder": harder,
    "stepwise": stepwise,
    "weather": weather,
}
