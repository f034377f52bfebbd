"""`python -m benchmarks [NAME ...]` runs each benchmark's contenders, and prints their time and memory."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import audit, growth, iteration, objective, one_row, sampling, scoring, serving
from benchmarks.sizes import SIZES, BenchmarkSize, save_random_model
from benchmarks.timing import Contender, Contenders, Timing, large_matmuls, measure
from sio.support.tuning import limit_spinning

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


def _run_benchmark(contenders: Contenders, size: BenchmarkSize, rounds: int) -> None:
    """The contenders take turns in each round, so that a drift in the machine's speed meets them all."""
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    throughputs = []
    for _ in range(rounds):
        matmuls = _measure_in_new_process(large_matmuls, size)
        throughputs.append(matmuls.flops / matmuls.seconds)
        for name in list(timings):
            try:
                timings[name].append(_measure_in_new_process(contenders[name], size))
            except (ModuleNotFoundError, torch.OutOfMemoryError) as error:
                print(f"  {name}: did not run: {error}", flush=True)
                del timings[name]
    # A dip in the machine's speed while the throughput was taken would flatter every share of it.
    throughput = max(throughputs)
    print(f"  Matrix-multiply throughput: {throughput / 1e9:,.0f} GFLOP/s")
    for name, by_round in timings.items():
        sio_by_round = None if name == "sio" else timings.get("sio")
        print(f"  {name}: {_describe(by_round, sio_by_round, throughput)}", flush=True)


def _describe(by_round: Sequence[Timing], sio_by_round: Sequence[Timing] | None, throughput: float) -> str:
    """Gives the median time, the highest peak, and the median and range of the ratios within a round."""
    seconds = median(timing.seconds for timing in by_round)
    timing = max(by_round, key=lambda timing: timing.peak_bytes)
    decimals = 1 if seconds >= 1 else 4
    parts = [
        f"{seconds:,.{decimals}f} s",
        f"peak {timing.peak_bytes / 1e9:.2f} GB, {timing.working_bytes / 1e9:.2f} working",
    ]
    if timing.flops:
        parts.append(f"{timing.flops / seconds / throughput:.0%} of matrix-multiply throughput")
    if sio_by_round is None:
        return "; ".join(parts)

    ratios = [peer.seconds / sio.seconds for peer, sio in zip(by_round, sio_by_round, strict=True)]
    parts.append(f"{median(ratios):.2f}x sio's time ({min(ratios):.2f}x to {max(ratios):.2f}x)")
    sio_timing = sio_by_round[0]
    if timing.result is not None:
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
    parser.add_argument("--mawps", type=Path, help="a folder with train.jsonl and test.jsonl of worked sums")
    parser.add_argument("--gguf", help="the model for llama.cpp, with {} in place of f32 and q8_0")
    parser.add_argument("--model", help="replaces the size's model")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="replaces the size's dtype")
    parser.add_argument("--only", action="append", help="a contender to run; all by default")
    parser.add_argument("--rounds", type=int, default=1, help="how many turns each contender gets")
    return parser


def _size_from(args: argparse.Namespace) -> BenchmarkSize:
    changes = {"sst2": args.sst2, "passages": args.passages, "mawps": args.mawps, "gguf": args.gguf}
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
    limit_spinning()  # as the `sio` command does, and for the peers too
    size = _size_from(args)
    benchmarks = all_benchmarks(size)
    if set(args.names) - set(benchmarks):
        parser.error(f"the benchmarks are {', '.join(benchmarks)}")

    with TemporaryDirectory() as folder:
        if size.model is None:
            size = replace(size, model=save_random_model(size, Path(folder)))
            torch.cuda.empty_cache()
        for name in args.names or benchmarks:
            print(name if benchmarks[name] else f"{name}: needs --sst2, --passages or --mawps")
            chosen = args.only or benchmarks[name]
            contenders = {key: contender for key, contender in benchmarks[name].items() if key in chosen}
            if contenders:
                _run_benchmark(contenders, size, args.rounds)


if __name__ == "__main__":
    main()
