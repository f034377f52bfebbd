"""The `engines-` benchmarks run sio beside engines with a prefix cache, each once and with its model loaded.

sio runs its whole function. An engine gets the same prompts as tokens, and generates one token for a label.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from zlib import crc32

import sio
from benchmarks.audit import sst2_task, tokenized_questions
from benchmarks.engines import ENGINES, EngineRequests, OpenEngine
from benchmarks.sampling import sample_responses
from benchmarks.sizes import BenchmarkSize, random_sequences
from benchmarks.timing import Contenders, Workload, flops_per_token
from sio.model.packed.prefix_tree import packed_size
from sio.model.policy import Policy
from sio.model.prompt_encoder import TokenizedQuestion
from sio.model.source import ModelSource
from study.data import make_task

_ANSWER_TOKENS = 16
_WORKED_ANSWER_TOKENS = 64
_GREEDY_ORDERS = 4
_NOT_A_LABEL = -1


class ServingScenario(NamedTuple):
    """The same work in two forms: requests for an engine, and a call of sio."""

    requests: EngineRequests
    run_sio: Callable[[Any, Any], list[int]]
    """Takes the model and its tokenizer, and returns a number for each response."""
    read_response: Callable[[Sequence[int]], int]
    """Returns the number that `run_sio` would give for an engine's response."""


MakeScenario = Callable[[BenchmarkSize, str], ServingScenario]
"""Takes the size and a temporary folder."""


def _audit_labels(size: BenchmarkSize, folder: str) -> ServingScenario:
    task = sst2_task(size, folder)

    def run_sio(model: Any, tokenizer: Any) -> list[int]:
        evaluation = sio.evaluate(
            model, tokenizer=tokenizer, task=task, variants=size.orders, limit=size.questions, controls=False
        )
        variants = [variant for record in evaluation.records for variant in record.variants]
        return [task.labels.index(variant.top_answer) for variant in variants]

    return _label_scenario(tokenized_questions(size, task), run_sio)


def _predict_labels(size: BenchmarkSize, folder: str) -> ServingScenario:
    """It has as many rows as the audit has prompts."""
    task = sst2_task(size, folder)
    questions = tokenized_questions(replace(size, questions=size.questions * size.orders, orders=1), task)

    def run_sio(model: Any, tokenizer: Any) -> list[int]:
        rows = [{"sentence": tokenized.question.text} for tokenized in questions]
        unlabelled = sio.Task(data=rows, demos=task.demos, labels=task.labels)
        prediction = sio.predict(model, tokenizer=tokenizer, task=unlabelled, variants=1)
        return [task.labels.index(answer) for answer in prediction.answers]

    return _label_scenario(questions, run_sio)


def _label_scenario(
    questions: Sequence[TokenizedQuestion], run_sio: Callable[[Any, Any], list[int]]
) -> ServingScenario:
    label_by_first_token = {label[0]: index for index, label in enumerate(questions[0].labels)}

    def read_response(response: Sequence[int]) -> int:
        return label_by_first_token.get(response[0], _NOT_A_LABEL)

    return ServingScenario(EngineRequests(_prompts(questions), new_tokens=1), run_sio, read_response)


def _audit_passages(size: BenchmarkSize, folder: str) -> ServingScenario:
    file = Path(folder, "passages.jsonl")
    with size.passages.open() as rows:
        file.write_text("".join(islice(rows, size.lists)))
    task = sio.Task(test_data=file, input="question", reorder="passages", target="answers", answer="span")
    return _greedy_audit(replace(size, questions=size.lists), task, _ANSWER_TOKENS)


def _audit_worked_answers(size: BenchmarkSize, folder: str) -> ServingScenario:
    """The task is the study's: every question follows the same four worked solutions."""
    fields = {
        "test_data": "test.jsonl",
        "demos": "demonstrations/train.jsonl",
        "input": "question",
        "target": "solution",
        "answer": "math",
    }
    task = make_task(fields, size.mawps, Path(folder))
    return _greedy_audit(replace(size, questions=size.sums), task, _WORKED_ANSWER_TOKENS)


def _greedy_audit(size: BenchmarkSize, task: sio.Task, new_tokens: int) -> ServingScenario:
    stop_ids = ModelSource(size.model).stop_ids()

    def checksum(response: Sequence[int]) -> int:
        return crc32(repr([token for token in response if token not in stop_ids]).encode())

    def run_sio(model: Any, tokenizer: Any) -> list[int]:
        evaluation = sio.evaluate(
            model,
            tokenizer=tokenizer,
            task=task,
            limit=size.questions,
            variants=_GREEDY_ORDERS,
            samples=1,
            temperature=0,
            max_new_tokens=new_tokens,
            controls=False,
        )
        variants = [variant for record in evaluation.records for variant in record.variants]
        return [checksum(variant.response_ids[0]) for variant in variants]

    questions = tokenized_questions(replace(size, orders=_GREEDY_ORDERS), task)
    return ServingScenario(EngineRequests(_prompts(questions), new_tokens), run_sio, checksum)


def _sample_group(size: BenchmarkSize, folder: str) -> ServingScenario:
    prompts = random_sequences(1, size.prompt_tokens)

    def run_sio(model: Any, tokenizer: Any) -> list[int]:
        return [len(response) for response in sample_responses(Policy(model), prompts, size)]

    return ServingScenario(EngineRequests(prompts, size.response_tokens, size.responses), run_sio, len)


def _prompts(questions: Sequence[TokenizedQuestion]) -> list[tuple[int, ...]]:
    return [prompt for question in questions for prompt in question.ids]


def _with_sio(make_scenario: MakeScenario, size: BenchmarkSize) -> Workload:
    resources = ExitStack()
    scenario = make_scenario(size, resources.enter_context(TemporaryDirectory()))
    model = size.load_model()
    tokenizer = ModelSource(size.model).tokenizer

    requests = scenario.requests
    per_token = flops_per_token(model)
    new_tokens = len(requests.prompts) * requests.samples * requests.new_tokens
    flops = packed_size(requests.prompts) * per_token.layers + new_tokens * per_token.total
    return Workload(partial(scenario.run_sio, model, tokenizer), flops, single_use=resources)


def _with_engine(make_scenario: MakeScenario, open_engine: OpenEngine, size: BenchmarkSize) -> Workload:
    resources = ExitStack()
    scenario = make_scenario(size, resources.enter_context(TemporaryDirectory()))
    generate = resources.enter_context(open_engine(size, scenario.requests))

    def run() -> list[int]:
        return [scenario.read_response(response) for response in generate()]

    return Workload(run, single_use=resources)


def _contenders(make_scenario: MakeScenario) -> Contenders:
    contenders: Contenders = {"sio": partial(_with_sio, make_scenario)}
    for name, open_engine in ENGINES.items():
        contenders[name] = partial(_with_engine, make_scenario, open_engine)
    return contenders


def benchmarks(size: BenchmarkSize) -> dict[str, Contenders]:
    return {
        "engines-audit": _contenders(_audit_labels) if size.sst2 else {},
        "engines-predict": _contenders(_predict_labels) if size.sst2 else {},
        "engines-passages": _contenders(_audit_passages) if size.passages else {},
        "engines-math": _contenders(_audit_worked_answers) if size.mawps else {},
        "engines-sampling": _contenders(_sample_group),
    }
