"""sio beside engines with a prefix cache. Each has its model loaded, and runs once.

sio runs its whole function. An engine gets the same prompts as tokens, and for a label draws one token.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from zlib import crc32

import sio
from benchmarks import sampling
from benchmarks.audit import problems, sst2_task
from benchmarks.engines import ENGINES, Engine, Work
from benchmarks.sizes import Size, token_ids
from benchmarks.timing import Contenders, Job, flops_a_token
from sio.model.packed.prefix_tree import packed_size
from sio.model.policy import Policy
from sio.model.source import ModelSource

NEW_TOKENS = 16


class Race(NamedTuple):
    work: Work
    ours: Callable[..., list[int]]
    """Takes the model and its tokenizer."""
    read: Callable[[Sequence[int]], int]
    """From an engine's response to what `ours` gives for it."""


def _labels(size: Size, folder: str, predicting: bool) -> Race:
    if predicting:
        size = replace(size, questions=size.questions * size.orders, orders=1)
    task = sst2_task(size, folder)
    asked = problems(size, task)
    firsts = {ids[0]: number for number, ids in enumerate(asked[0].labels)}

    def ours(model: Any, tokenizer: Any) -> list[int]:
        if predicting:
            rows = [{"sentence": problem.question.text} for problem in asked]
            own = sio.Task(data=rows, demos=task.demos, labels=task.labels)
            answers = sio.predict(model, tokenizer=tokenizer, task=own, variants=1).answers
        else:
            done = sio.evaluate(
                model,
                tokenizer=tokenizer,
                task=task,
                variants=size.orders,
                limit=size.questions,
                controls=False,
            )
            answers = [variant.top_answer for record in done.records for variant in record.variants]
        return list(map(task.labels.index, answers))

    work = Work([ids for problem in asked for ids in problem.ids], 1)
    return Race(work, ours, lambda response: firsts.get(response[0], -1))


def _passages(size: Size, folder: str) -> Race:
    file = Path(folder, "passages.jsonl")
    with size.passages.open() as rows:
        file.write_text("".join(islice(rows, size.lists)))
    task = sio.Task(test_data=file, input="question", reorder="passages", target="answers", answer="span")
    stops = ModelSource(size.model).stop_ids()

    def read(response: Sequence[int]) -> int:
        return crc32(repr([token for token in response if token not in stops]).encode())

    def ours(model: Any, tokenizer: Any) -> list[int]:
        done = sio.evaluate(model, tokenizer=tokenizer, task=task, max_new_tokens=NEW_TOKENS, controls=False)
        return [read(variant.response_ids[0]) for record in done.records for variant in record.variants]

    asked = problems(replace(size, orders=4, questions=size.lists), task)
    return Race(Work([ids for problem in asked for ids in problem.ids], NEW_TOKENS), ours, read)


def _group(size: Size, folder: str) -> Race:
    prompts = token_ids(1, size.prompt_tokens)

    def ours(model: Any, tokenizer: Any) -> list[int]:
        return list(map(len, sampling.draw(Policy(model), prompts, size)[0]))

    return Race(Work(prompts, size.response_tokens, size.responses), ours, len)


def _ours(race: Callable[[Size, str], Race], size: Size) -> Job:
    stack = ExitStack()
    (work, run, _), model = race(size, stack.enter_context(TemporaryDirectory())), size.load()
    layers, head = flops_a_token(model)
    flops = packed_size(work.prompts) * layers + len(work.prompts) * work.samples * work.new_tokens * (
        layers + head
    )
    return Job(partial(run, model, ModelSource(size.model).tokenizer), flops, once=stack)


def _theirs(
    race: Callable[[Size, str], Race],
    engine: Callable[[Size, Work], AbstractContextManager[Engine]],
    size: Size,
) -> Job:
    stack = ExitStack()
    work, _, read = race(size, stack.enter_context(TemporaryDirectory()))
    respond = stack.enter_context(engine(size, work))
    return Job(lambda: list(map(read, respond())), once=stack)


def races(size: Size) -> dict[str, Contenders]:
    known = {
        "engines-audit": size.sst2 and partial(_labels, predicting=False),
        "engines-predict": size.sst2 and partial(_labels, predicting=True),
        "engines-passages": size.passages and _passages,
        "engines-sampling": _group,
    }
    return {
        name: {"sio": partial(_ours, race)} | {k: partial(_theirs, race, v) for k, v in ENGINES.items()}
        if race
        else {}
        for name, race in known.items()
    }
