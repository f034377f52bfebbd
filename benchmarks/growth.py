"""Ten times the questions, rows or iterations, on a model so small that only sio's own work shows."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import sio
from benchmarks.sizes import SIZES, Size, save_random_model
from benchmarks.timing import Contenders, Job


def _job(command: Callable[..., Any], rows: int, size: Size, **options: Any) -> Job:
    folder = TemporaryDirectory()
    model, data = (
        save_random_model(SIZES["tiny"], Path(folder.name, "model")),
        Path(folder.name, "data.jsonl"),
    )
    data.write_text("\n".join(json.dumps({"text": f"item {n}", "label": "ab"[n % 2]}) for n in range(rows)))

    def run() -> None:
        command(model, data=data, device="cpu", dtype="float32", out=mkdtemp(dir=folder.name), **options)

    return Job(run)


def contenders(size: Size) -> Contenders:
    found: Contenders = {}
    for count in (size.questions, 10 * size.questions):
        found[f"{count:,} questions"] = partial(_job, sio.evaluate, 20_000, limit=count, shots=4)
    for count in (100 * size.questions, 1000 * size.questions):
        found[f"{count:,} rows"] = partial(_job, sio.evaluate, count, limit=10, shots=4)
    for count in (size.questions // 5, 2 * size.questions):
        settings = {"rollout.iterations": count}
        found[f"{count:,} iterations"] = partial(_job, sio.train, 20_000, settings=settings, shots=4)
    found["64 shots in 24 orders"] = partial(_job, sio.evaluate, 20_000, limit=10, shots=64, variants=24)
    return found
