"""The audit benchmarks ask SST-2 questions under many orders of 8 fixed demonstrations."""

from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import sio
from benchmarks.sizes import BenchmarkSize
from benchmarks.timing import Contender, Contenders, Workload, flops_per_token
from sio.data.dataset import load_task
from sio.model.packed.prefix_tree import packed_size
from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.model.source import ModelSource
from sio.prompts.question import sample

_SHOTS = 8
_EVALUATION_SEED = 0
_STEP_THAT_CHANGES_NO_ANSWER = {
    "rollout.iterations": 1,
    "rollout.questions": 1,
    "optimizer.learning_rate": 1e-12,
    "validation.questions": 1,
    "validation.variants": 2,
}


def sst2_task(size: BenchmarkSize, folder: str) -> sio.Task:
    demos = Path(folder, "demos.jsonl")
    with (size.sst2 / "train.jsonl").open() as rows:
        demos.write_text("".join(islice(rows, _SHOTS)))
    return sio.Task(
        data=size.sst2 / "train.jsonl",
        test_data=size.sst2 / "test.jsonl",
        demos=demos,
        labels="negative,positive",
    )


def tokenized_questions(size: BenchmarkSize, task: sio.Task) -> list[TokenizedQuestion]:
    """Returns the prompts that `sio.evaluate` asks, so that a peer can be given the same."""
    data = load_task(task)
    encoder = PromptEncoder(ModelSource(size.model), data)
    tokenized = []
    for question in sample(data.test, size.questions, _EVALUATION_SEED):
        draw = ("evaluation", _EVALUATION_SEED, None if task.demos else question.key)
        tokenized.append(encoder.tokenize_question(question, size.orders, 0, *draw))
    return tokenized


def with_sio(size: BenchmarkSize, trained: bool = False) -> Workload:
    """Runs the whole command, with loading, intervals, checks and the report."""
    folder = TemporaryDirectory()
    task = sst2_task(size, folder.name)
    model = size.model
    if trained:
        model = Path(folder.name, "run")
        sio.train(size.model, recipe="sft", task=task, settings=_STEP_THAT_CHANGES_NO_ANSWER, out=model)

    def run() -> list[int]:
        evaluation = sio.evaluate(
            model,
            task=task,
            variants=size.orders,
            limit=size.questions,
            device=size.device,
            dtype=size.dtype_name,
            batch_tokens=size.memory.batch_tokens,
            out=Path(folder.name, "out"),
            overwrite=True,
        )
        variants = [variant for record in evaluation.records for variant in record.variants]
        return [task.labels.index(variant.top_answer) for variant in variants]

    sequences = []
    for question in tokenized_questions(size, task):
        sequences += [prompt + label[:-1] for prompt in question.ids for label in question.labels]
    return Workload(run, flops=packed_size(sequences) * flops_per_token(size.load_model()).layers)


def with_lm_eval(size: BenchmarkSize, label_tokens: int | None = 1) -> Workload:
    """Runs only the harness's scoring, with the model loaded and the prompts already tokenized.

    It reads a prompt once for all labels only if each is one token, so by default they are cut to that.
    """
    from lm_eval.models.huggingface import HFLM

    with TemporaryDirectory() as folder:
        questions = tokenized_questions(size, sst2_task(size, folder))
    tokenizer = ModelSource(size.model).tokenizer
    model = HFLM(size.load_model(), tokenizer=tokenizer, batch_size=size.peer_audit_rows)

    def predict(order: int) -> list[int]:
        requests = [
            (None, list(question.ids[order]), list(label[:label_tokens]))
            for question in questions
            for label in question.labels
        ]
        scores = [score for score, _ in model._loglikelihood_tokens(requests, disable_tqdm=True)]
        return [
            int(positive > negative) for negative, positive in zip(scores[::2], scores[1::2], strict=True)
        ]

    def run() -> list[int]:
        by_order = [predict(order) for order in range(size.orders)]
        by_question = zip(*by_order, strict=True)
        return [answer for answers in by_question for answer in answers]

    return Workload(run)


def _on_fewer_prompts(contender: Contender, size: BenchmarkSize) -> Workload:
    return contender(replace(size, orders=2, questions=size.questions // 4))


def benchmarks(size: BenchmarkSize) -> dict[str, Contenders]:
    contenders: dict[str, Contenders] = {
        "audit": {"sio": with_sio, "lm-evaluation-harness": with_lm_eval},
        # Here both score each label with its terminator, so every prediction must agree.
        "audit-agreement": {
            "sio": partial(_on_fewer_prompts, with_sio),
            "lm-evaluation-harness": partial(_on_fewer_prompts, partial(with_lm_eval, label_tokens=None)),
        },
        "audit-trained": {"sio": with_sio, "sio, on a run": partial(with_sio, trained=True)},
    }
    if size.sst2 is None:
        return {name: {} for name in contenders}
    return contenders
