"""`python -m benchmarks [NAME ...]` runs each benchmark's contenders, and prints their time and memory."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import audit, growth, iteration, objective, one_row, sampling, scoring, serving
from benchmarks.sizes import SIZES, BenchmarkSize, save_random_model
from benchmarks.timing import Contender, Contenders, Timing, large_matmuls, measure

_FLOAT_TOLERANCE = 1e-3


def all_benchmarks(size: BenchmarkSize) -> dict[str, Contenders]:
    """A benchmark has no contenders if the size does not name the data that it needs."""
    return {
        "iteration": iteration.CONTENDERS,
        "scoring": scoring.CONTENDERS,
        **audit.benchmarks(size),
        **one_row.benchmarks(size),
        "sampling": sampling.CONTENDERS,
        **objective.benchmarks(size),
        "growth": growth.contenders(size),
        **serving.benchmarks(size),
    }


def _measure_in_new_process(contender: Contender, size: BenchmarkSize) -> Timing:
    """Its peak memory then owes nothing to the other contenders."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, contender, size).result()


def _run_benchmark(
    contenders: Contenders, size: BenchmarkSize, throughput: float, only: Sequence[str] | None
) -> None:
    sio_timing = None
    for name, contender in contenders.items():
        if only and name not in only:
            continue
        try:
            timing = _measure_in_new_process(contender, size)
        except (ModuleNotFoundError, torch.OutOfMemoryError) as error:
            print(f"  {name}: did not run: {error}", flush=True)
            continue
        print(f"  {name}: {_describe(timing, sio_timing, throughput)}", flush=True)
        if name == "sio":
            sio_timing = timing


def _describe(timing: Timing, sio_timing: Timing | None, throughput: float) -> str:
    decimals = 1 if timing.seconds >= 1 else 4
    parts = [
        f"{timing.seconds:,.{decimals}f} s",
        f"peak {timing.peak_bytes / 1e9:.2f} GB, {timing.working_bytes / 1e9:.2f} working",
    ]
    if timing.flops:
        parts.append(f"{timing.flops / timing.seconds / throughput:.0%} of matrix-multiply throughput")
    if sio_timing is not None:
        parts.append(f"{timing.seconds / sio_timing.seconds:.2f}x sio's time")
    if sio_timing is not None and timing.result is not None:
        are_integers = np.asarray(sio_timing.result).dtype.kind == "i"
        agrees = np.isclose(timing.result, sio_timing.result, rtol=0 if are_integers else _FLOAT_TOLERANCE)
        parts.append(f"{agrees.sum():,} of {agrees.size:,} results agree")
    return "; ".join(parts)


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the benchmarks to run; all by default")
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--sst2", type=Path, help="a folder with train.jsonl and test.jsonl, for the audits")
    parser.add_argument("--set", action="append", default=[], help="a count in sizes.py, as in orders=6")
    parser.add_argument("--passages", type=Path, help="JSON lines with question, passages and answers")
    parser.add_argument("--gguf", help="the model for llama.cpp, with {} in place of f32 and q8_0")
    parser.add_argument("--model", help="replaces the size's model")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="replaces the size's dtype")
    parser.add_argument("--only", action="append", help="a contender to run; all by default")
    return parser


def _size_from(args: argparse.Namespace) -> BenchmarkSize:
    changes = {"sst2": args.sst2, "passages": args.passages, "gguf": args.gguf}
    for assignment in args.set:
        name, count = assignment.split("=")
        changes[name] = int(count)
    if args.dtype:
        changes["dtype"] = getattr(torch, args.dtype)
    if args.model:
        changes["model"] = args.model
    return replace(SIZES[args.size], **changes)


def main() -> None:
    parser = _argument_parser()
    args = parser.parse_args()
    size = _size_from(args)
    benchmarks = all_benchmarks(size)
    if set(args.names) - set(benchmarks):
        parser.error(f"the benchmarks are {', '.join(benchmarks)}")

    matmuls = _measure_in_new_process(large_matmuls, size)
    throughput = matmuls.flops / matmuls.seconds
    print(f"Matrix-multiply throughput: {throughput / 1e9:,.0f} GFLOP/s")
    with TemporaryDirectory() as folder:
        if size.model is None:
            size = replace(size, model=save_random_model(size, Path(folder)))
            torch.cuda.empty_cache()
        for name in args.names or benchmarks:
            print(name if benchmarks[name] else f"{name}: needs --sst2 or --passages")
            _run_benchmark(benchmarks[name], size, throughput, args.only)


if __name__ == "__main__":
    main()
