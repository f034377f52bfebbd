"""SST-2 questions under many orders of 8 fixed demonstrations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sio
from benchmarks.sizes import Size
from benchmarks.timing import Contenders, Job, flops_a_token
from sio.data.dataset import load_task
from sio.evaluation.selection import choose_questions
from sio.model.packed.prefix_tree import packed_size
from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.model.source import ModelSource

SHOTS = 8


def sst2_task(size: Size, folder: str) -> sio.Task:
    demos = Path(folder, "demos.jsonl")
    with (size.sst2 / "train.jsonl").open() as rows:
        demos.write_text("".join(islice(rows, SHOTS)))
    files = {"data": size.sst2 / "train.jsonl", "test_data": size.sst2 / "test.jsonl", "demos": demos}
    return sio.Task(**files, labels="negative,positive")


def problems(size: Size, task: sio.Task) -> list[TokenizedQuestion]:
    """The prompts that `sio.evaluate` asks."""
    data = load_task(task)
    questions = choose_questions(data, None, size.questions, seed=0).questions
    prompt_encoder = PromptEncoder(ModelSource(size.model), data)
    draws = (("evaluation", 0, None if task.demos else question.key) for question in questions)
    return [
        prompt_encoder.tokenize_question(q, size.orders, 0, *draw)
        for q, draw in zip(questions, draws, strict=True)
    ]


def ours(size: Size, trained: bool = False) -> Job:
    """The whole command, with loading, intervals, checks and report."""
    folder = TemporaryDirectory()
    task, model = sst2_task(size, folder.name), size.model
    if trained:  # one step too small to change an answer
        brief = {"rollout.iterations": 1, "validation.variants": 2, "optimizer.learning_rate": 1e-12}
        brief |= {"rollout.questions": 1, "validation.questions": 1}
        model = sio.train(model, recipe="sft", task=task, settings=brief, out=Path(folder.name, "run")).folder
    options: dict[str, Any] = {"variants": size.orders, "limit": size.questions, "device": size.device}
    options |= {"dtype": str(size.dtype).removeprefix("torch."), "batch_tokens": size.memory.batch_tokens}

    def run() -> list[int]:
        done = sio.evaluate(model, task=task, out=Path(folder.name, "out"), overwrite=True, **options)
        variants = [variant for record in done.records for variant in record.variants]
        return [task.labels.index(variant.top_answer) for variant in variants]

    sequences = [
        prompt + ids[:-1]
        for problem in problems(size, task)
        for prompt in problem.ids
        for ids in problem.labels
    ]
    return Job(run, packed_size(sequences) * flops_a_token(size.load())[0])


def harness(size: Size, label_tokens: int | None = 1) -> Job:
    """Only its scoring, of prompts that are already tokens, with the model loaded.

    It reads a prompt once for all labels only if each is one token, so by default they are cut to that.
    """
    from lm_eval.models.huggingface import HFLM

    with TemporaryDirectory() as folder:
        asked = problems(size, sst2_task(size, folder))
    model = HFLM(size.load(), tokenizer=ModelSource(size.model).tokenizer, batch_size=size.peer_audit_rows)

    def predictions(order: int) -> list[int]:
        requests = [
            (None, list(problem.ids[order]), list(ids[:label_tokens]))
            for problem in asked
            for ids in problem.labels
        ]
        scores = [score for score, _ in model._loglikelihood_tokens(requests, disable_tqdm=True)]
        return [int(second > first) for first, second in zip(scores[::2], scores[1::2], strict=True)]

    def run() -> list[int]:
        return [answer for own in zip(*map(predictions, range(size.orders)), strict=True) for answer in own]

    return Job(run)


def contenders(size: Size) -> Contenders:
    return {"sio": ours, "lm-evaluation-harness": harness} if size.sst2 else {}


def after_training(size: Size) -> Contenders:
    return {"sio": ours, "sio, on a run": partial(ours, trained=True)} if size.sst2 else {}


def on_whole_labels(size: Size) -> Contenders:
    """Both score each label with its terminator, so every prediction must agree."""
    both = {"sio": ours, "lm-evaluation-harness": partial(harness, label_tokens=None)}
    return {name: partial(_on_fewer, contender) for name, contender in both.items()} if size.sst2 else {}


def _on_fewer(contender: Callable[[Size], Job], size: Size) -> Job:
    return contender(replace(size, orders=2, questions=size.questions // 4))
