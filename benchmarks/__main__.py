"""python -m benchmarks [NAME ...] [--size cpu|gpu|tiny] [--set FIELD=NUMBER ...]. See --help."""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import audit, growth, iteration, objective, sampling, scoring, serving
from benchmarks.sizes import SIZES, Size, save_random_model
from benchmarks.timing import Contenders, Job, Timing, matrix_product, measure


def races(size: Size) -> dict[str, Contenders]:
    found: dict[str, Callable[[Size], Contenders]] = {
        "iteration": iteration.contenders,
        "scoring": scoring.contenders,
        "audit": audit.contenders,
        "audit-agreement": audit.on_whole_labels,
        "audit-trained": audit.after_training,
        "sampling": sampling.contenders,
        **{f"objective-{n}": partial(objective.contenders, n) for n in size.objective_tokens},
        "growth": growth.contenders,
    }
    return {name: contenders(size) for name, contenders in found.items()} | serving.races(size)


def alone(contender: Callable[[Size], Job], size: Size) -> Timing:
    """In a process of its own, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, contender, size).result()


def _describe(timing: Timing, ours: Timing | None, rate: float) -> str:
    parts = [
        f"{timing.seconds:,.{1 if timing.seconds >= 1 else 4}f} s",
        f"peak {timing.peak / 1e9:.2f} GB, {timing.working / 1e9:.2f} working",
    ]
    if timing.flops:
        parts.append(f"{timing.flops / timing.seconds / rate:.0%} of matrix-multiply throughput")
    if ours is not None:
        parts.append(f"{timing.seconds / ours.seconds:.2f}x sio's time")
    if ours is not None and timing.result is not None:
        exact = np.asarray(ours.result).dtype.kind == "i"
        same = np.isclose(timing.result, ours.result, rtol=0 if exact else 1e-3)
        parts.append(f"{same.sum():,} of {same.size:,} results agree")
    return "; ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", help="the benchmarks to run; all by default")
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--sst2", type=Path, help="a folder with train.jsonl and test.jsonl, for the audit")
    parser.add_argument("--set", action="append", default=[], help="a count in sizes.py, as in orders=6")
    parser.add_argument("--passages", type=Path, help="JSON lines with question, passages and answers")
    parser.add_argument("--gguf", help="the model for llama.cpp, with {} in place of f32 and q8_0")
    parser.add_argument("--model", help="in place of the size's own")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="in place of the size's own")
    parser.add_argument("--only", action="append", help="a contender to run; all by default")
    asked = parser.parse_args()
    counts = {name: int(value) for name, value in (pair.split("=") for pair in asked.set)}
    size = replace(SIZES[asked.size], sst2=asked.sst2, passages=asked.passages, gguf=asked.gguf, **counts)
    size = replace(size, dtype=getattr(torch, asked.dtype)) if asked.dtype else size
    known = races(size)
    if set(asked.names) - set(known):
        parser.error(f"the benchmarks are {', '.join(known)}")
    product = alone(matrix_product, size)
    rate = product.flops / product.seconds
    print(f"Matrix-multiply throughput: {rate / 1e9:,.0f} GFLOP/s")
    with TemporaryDirectory() as folder:
        size = replace(size, model=asked.model or size.model or save_random_model(size, Path(folder)))
        torch.cuda.empty_cache()
        for name in asked.names or known:
            print(name if known[name] else f"{name}: needs --sst2 or --passages")
            timings: dict[str, Timing] = {}
            for label, contender in known[name].items():
                if asked.only and label not in asked.only:
                    continue
                try:
                    timing = alone(contender, size)
                except (ModuleNotFoundError, torch.OutOfMemoryError) as error:
                    print(f"  {label}: did not run: {error}", flush=True)
                else:
                    print(f"  {label}: {_describe(timing, timings.get('sio'), rate)}", flush=True)
                    timings[label] = timing


if __name__ == "__main__":
    main()
