"""This module measures one contender's time and peak memory."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from benchmarks.sizes import BenchmarkSize
from sio.model.packed.onednn import frozen_linear
from sio.support.tuning import keep_freed_memory

_ENOUGH_SECONDS = 30
_MAX_RUNS = 3
_MATMUL_REPEATS = 5
_RESET_PEAK_RSS = "5"
"""Linux resets a process's peak resident size when this is written to its `clear_refs`."""


class Workload(NamedTuple):
    """Work that is ready to run. Getting it ready is not timed."""

    run: Callable[[], Any]
    """Returns what the contenders must agree on, if anything."""
    flops: float = 0
    """Of the matrix multiplications with weights that the work needs. Attention is left out."""
    returned_bytes: int = 0
    single_use: ExitStack | None = None
    """If this is given, the work runs only once, and this is then closed."""


Contender = Callable[[BenchmarkSize], Workload]
Contenders = dict[str, Contender]


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int
    working_bytes: int
    """The part of the peak that is neither what the work starts with nor what it returns."""
    flops: float
    result: Any


class FlopsPerToken(NamedTuple):
    """The cost of one forward pass."""

    layers: int
    head: int

    @property
    def total(self) -> int:
        return self.layers + self.head


def measure(contender: Contender, size: BenchmarkSize) -> Timing:
    """Returns the best of up to three runs. Long work runs once."""
    disable_progress_bar()
    keep_freed_memory()  # as the `sio` command does, and for the peers too
    workload = contender(size)
    max_runs = 1 if workload.single_use else _MAX_RUNS
    _reset_peak_memory(size)
    bytes_before = _peak_memory(size)

    times: list[float] = []
    with workload.single_use or nullcontext():
        while sum(times) < _ENOUGH_SECONDS and len(times) < max_runs:
            started = synchronized_time(size)
            result = workload.run()
            times.append(synchronized_time(size) - started)

    peak_bytes = _peak_memory(size)
    working_bytes = peak_bytes - bytes_before - workload.returned_bytes
    return Timing(min(times), peak_bytes, working_bytes, workload.flops, result)


def large_matmuls(size: BenchmarkSize) -> Workload:
    """These give the machine's throughput, which the benchmarks are held against."""
    side = 2048 if size.device == "cpu" else 16_384
    square = torch.randn(side, side, dtype=size.dtype, device=size.device)

    def run() -> None:
        for _ in range(_MATMUL_REPEATS):
            frozen_linear(square, None, square)

    return Workload(run, flops=_MATMUL_REPEATS * 2 * side**3)


def flops_per_token(model: PreTrainedModel) -> FlopsPerToken:
    """Each weight of a matrix costs one multiplication and one addition."""
    matrices = [weight for weight in model.get_decoder().layers.parameters() if weight.ndim == 2]
    return FlopsPerToken(
        layers=2 * sum(matrix.numel() for matrix in matrices),
        head=2 * model.get_output_embeddings().weight.numel(),
    )


def synchronized_time(size: BenchmarkSize) -> float:
    """Returns the time once the device has finished its work."""
    if size.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _reset_peak_memory(size: BenchmarkSize) -> None:
    if size.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK_RSS)


def _peak_memory(size: BenchmarkSize) -> int:
    if size.device == "cuda":
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status").read_text()
    kibibytes = int(status.split("VmHWM:")[1].split()[0])
    return 1024 * kibibytes
