"""The `growth` benchmark shows what ten times the questions, rows or iterations cost.

Its model is so small that the time and memory are those of sio itself.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import sio
from benchmarks.sizes import SIZES, BenchmarkSize, save_random_model
from benchmarks.timing import Contenders, Workload

_ROWS = 20_000
_GROWTH = 10


def _whole_command(command: Callable[..., Any], rows: int, size: BenchmarkSize, **options: Any) -> Workload:
    folder = TemporaryDirectory()
    model = save_random_model(SIZES["tiny"], Path(folder.name, "model"))
    data = Path(folder.name, "data.jsonl")
    lines = (json.dumps({"text": f"item {number}", "label": "ab"[number % 2]}) for number in range(rows))
    data.write_text("\n".join(lines))

    def run() -> None:
        command(model, data=data, device="cpu", dtype="float32", out=mkdtemp(dir=folder.name), **options)

    return Workload(run)


def contenders(size: BenchmarkSize) -> Contenders:
    evaluate = partial(_whole_command, sio.evaluate)
    train = partial(_whole_command, sio.train)
    questions = size.questions
    rows = 100 * size.questions
    iterations = size.questions // 5

    by_name: Contenders = {}
    for count in (questions, _GROWTH * questions):
        by_name[f"{count:,} questions"] = partial(evaluate, _ROWS, limit=count, shots=4)
    for count in (rows, _GROWTH * rows):
        by_name[f"{count:,} rows"] = partial(evaluate, count, limit=10, shots=4)
    for count in (iterations, _GROWTH * iterations):
        settings = {"rollout.iterations": count}
        by_name[f"{count:,} iterations"] = partial(
            train, _ROWS, recipe="labelled", settings=settings, shots=4
        )
    by_name["64 shots in 24 orders"] = partial(evaluate, _ROWS, limit=10, shots=64, variants=24)
    return by_name
